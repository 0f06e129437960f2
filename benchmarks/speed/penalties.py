"""Times each penalty, forward plus backward, beside other ways to compute it.

KERAS_BACKEND=jax python -m benchmarks.speed.penalties
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import tables
from benchmarks.speed import peers, timing
from benchmarks.speed.cases import PENALTIES, Case

CASES = ["16x64,4", "128x100,10", "1024x256,10", "4096x512,100", "32x512,10", "128x2048,10"]
CASES += ["128x2048,1000,soft", "128x7x7x2048,10"]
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
        name: timing.compiled(step, mode, x, labels) for name, step in steps.items()
    }
    # A comparison is fair only between equal results.
    ours, theirs = (
        float(calls[name]()[0]) for name in ("cdm", "gram" if size <= units else "direct")
    )
    assert abs(ours - theirs) < 1e-2, (ours, theirs)
    return timing.interleaved(calls, seconds)


def table(rows: dict[str, dict[str, float]]) -> str:
    columns = list(dict.fromkeys(name for times in rows.values() for name in times))
    lines = [
        [case, *(f"{times[k]:.2f}" if k in times else "" for k in columns)]
        for case, times in rows.items()
    ]
    return tables.markdown([["Case", *columns], *lines])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", default=CASES, help=Case.parse.__doc__)
    parser.add_argument("--penalties", nargs="*", choices=PENALTIES, default=list(PENALTIES))
    parser.add_argument("--modes", nargs="+", choices=timing.MODES, default=timing.MODES)
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing per row")
    options = parser.parse_args(arguments)

    for mode in options.modes:
        rows = {
            case: measure(Case.parse(case), mode, options.penalties, options.seconds)
            for case in options.cases
        }
        print(f"{timing.BACKEND} {mode} {timing.DEVICE}, milliseconds\n\n{table(rows)}\n")


if __name__ == "__main__":
    main()
