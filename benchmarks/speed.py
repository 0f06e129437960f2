"""Times each penalty, forward plus backward, beside other ways to compute it.

KERAS_BACKEND=jax python -m benchmarks.speed
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot
from tqdm import tqdm

from benchmarks import peers, timing
from benchmarks.cases import PENALTIES, Case
from examples.experiments.runner import markdown_table

CASES = [
    *["128x100,10", "1001x333,37", "1024x256,10", "4096x512,100", "16384x64,10"],  # tall
    *["16x64,4", "128x512,10", "128x2048,10", "128x2048,100", "32x2048,100"],  # wide
    *["257x1531,7", "64x16384,5"],
    *["1024x256,10,one-hot", "128x2048,10,soft", "128x2048,1000,soft", "128x2048,10,bfloat16"],
    *["128x7x7x2048,10", "128x56x56x256,10,bfloat16"],
]
RATIOS = {  # each column's numerator and denominator
    "CDM / floor": ("cdm", "floor"),
    "Direct / CDM": ("direct", "cdm"),
    "Gram / CDM": ("gram", "cdm"),
    "Log-det / CDM": ("logdet", "cdm"),
    "DeCov / CDM": ("decov", "cdm"),
    "EDM / CDM": ("edm", "cdm"),
    "lightly / DeCov": ("lightly", "decov"),
    "PML / DeCov": ("pml", "decov"),
}
WIDEST_COVARIANCE = 4096  # beyond this, forms that make a D×D matrix take seconds and gigabytes


def measure(case: Case, mode: str, penalties: list[str], seconds: float) -> dict[str, float]:
    """Median milliseconds of each way to compute the case."""
    x, labels = case.arrays()
    size, units = case.shape[0], case.shape[-1]
    forms = {name: PENALTIES[name] for name in ["cdm", *penalties]}
    if units <= WIDEST_COVARIANCE:
        forms["direct"] = partial(peers.plain_cdm, peers.direct_energy, case.classes)
        if timing.BACKEND == "torch" and "decov" in forms and x.ndim == 2:
            forms |= peers.covariance_losses() if case.dtype == "float32" else {}
    if size <= units:
        forms["gram"] = partial(peers.plain_cdm, peers.gram_energy, case.classes)
    steps = {name: timing.differentiated(form) for name, form in forms.items()}
    calls: dict[str, Callable[[], Any]] = {
        name: timing.compiled(step, mode, x, labels)
        for name, step in {**steps, "floor": partial(peers.floor, size <= units)}.items()
    }
    # A comparison is fair only between equal results.
    ours, theirs = (
        float(calls[name]()[0]) for name in ("cdm", "gram" if size <= units else "direct")
    )
    assert abs(ours - theirs) < 1e-2, (ours, theirs)
    return timing.interleaved(calls, seconds)


def ratios(times: dict[str, float]) -> dict[str, float]:
    return {k: times[a] / times[b] for k, (a, b) in RATIOS.items() if a in times and b in times}


def table(rows: dict[str, dict[str, float]]) -> str:
    columns = [key for key in RATIOS if any(key in ratios(times) for times in rows.values())]
    lines = [["Case", "CDM, ms", *columns]]
    for case, times in rows.items():
        found = ratios(times)
        cells = (f"{found[key]:.1f}" if key in found else "" for key in columns)
        lines.append([case, f"{times['cdm']:.2f}", *cells])
    return markdown_table(lines)


def plot(folder: Path) -> None:
    """Draw every backend's results that the folder holds."""
    results = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    cases = list(dict.fromkeys(case for rows in results.values() for case in rows))
    figure, axes = pyplot.subplots(
        1, 2, figsize=(9, 1.5 + 0.23 * len(cases)), sharey=True, layout="constrained"
    )
    for (name, rows), marker in zip(results.items(), "osD^v<>", strict=False):
        cost = [times["cdm"] / times["floor"] for times in rows.values()]
        lead = [
            min(t.get("direct", np.inf), t.get("gram", np.inf)) / t["cdm"] for t in rows.values()
        ]
        for ax, values in zip(axes, (cost, lead), strict=True):
            ax.plot(values, [-cases.index(case) for case in rows], marker, label=name, ms=5)
    titles = ["CDM's time / the floor (lower is better)", "Quickest plain form's time / CDM's"]
    for ax, title in zip(axes, titles, strict=True):
        ax.axvline(1, color="black", linewidth=0.8)
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:g}×")
        ax.set_yticks(-np.arange(len(cases)), cases)
        ax.set_title(title, fontsize=10)
        ax.grid(alpha=0.3)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(folder / "speed.png", dpi=100)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", default=CASES, help=Case.parse.__doc__)
    parser.add_argument("--penalties", nargs="*", choices=PENALTIES, default=list(PENALTIES))
    parser.add_argument("--modes", nargs="+", choices=timing.MODES, default=timing.MODES)
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing per row")
    parser.add_argument("--output", type=Path, default=Path("runs/speed"))
    options = parser.parse_args(arguments)

    options.output.mkdir(parents=True, exist_ok=True)
    for mode in options.modes:
        name, rows = f"{timing.BACKEND} {mode} {timing.DEVICE}", {}
        for case in tqdm(options.cases, name):
            rows[case] = measure(Case.parse(case), mode, options.penalties, options.seconds)
            (options.output / f"{name.replace(' ', '-')}.json").write_text(json.dumps(rows))
        print(f"{name}\n\n{table(rows)}\n")
    plot(options.output)


if __name__ == "__main__":
    main()
