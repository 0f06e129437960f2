"""Makes the fine-tuning benchmark's tables and its plot."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot

from benchmarks import tables
from benchmarks.accuracy.pretrained import DEVELOPMENT, FULL_SIZE, HELD_OUT, TASKS

BASELINE, BOTH = "Baseline", "fit_head + attach"
SMOOTHING, CONTRASTIVE = "Label smoothing", "Supervised contrastive"
METHODS = [BOTH, "fit_head", "attach", "CDMRegularization", SMOOTHING, CONTRASTIVE]

Results = dict[str, Any]  # by task


def read(output: Path, stage: str) -> Results:
    paths = {name: output / name / f"{stage}.json" for name in TASKS}
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}


def gains(result: dict[str, Any], method: str) -> np.ndarray:
    return np.subtract(*(result["methods"][name]["scores"] for name in (method, BASELINE)))


def settings_table(tuned: Results) -> str:
    rows = [["Task", "Head alone", "Everything", "Batch norms", "Smoothing", "Contrastive"]]
    for name, runs in tuned.items():
        run = runs[BASELINE]
        head = f"{run['head_steps']} at {run['head_rate']:g}" if run["head_steps"] else "skipped"
        norms = ("frozen" if run["frozen_norms"] else "train") * ("resnet" in TASKS[name].network)
        strengths = [str(runs[SMOOTHING]["smoothing"]), str(runs[CONTRASTIVE]["factor"])]
        rows.append([name, head, f"{run['steps']} at {run['rate']:g}", norms, *strengths])
    return tables.markdown(rows)


def gains_table(tested: Results) -> str:
    baselines = [f"{np.mean(x['methods'][BASELINE]['scores']):.1f}" for x in tested.values()]
    rows = [["Method", *tested, "Mean"], [BASELINE, *baselines, ""]]
    for method in METHODS:
        points = np.array([gains(result, method) for result in tested.values()])
        rows.append([method, *(tables.cell(x, "+.1f") for x in (*points, points.mean(axis=0)))])
    return tables.markdown(rows)


def heads_table(tested: Results, probed: Results) -> str:
    untrained = [tested[name]["untrained"] for name in probed]
    regression = [x["score"] for x in probed.values()]
    rows = {"fit_head, no training": untrained, "Logistic regression": regression}
    rows[BASELINE] = [np.mean(tested[name]["methods"][BASELINE]["scores"]) for name in probed]
    lines = [[name, *(f"{x:.1f}" for x in (*row, np.mean(row)))] for name, row in rows.items()]
    return tables.markdown([["Head", *probed, "Mean"], *lines])


def time_table(tested: Results, timed: Results) -> str:
    """The quickest run of each kind whose mean accuracy is at least the tuned baseline's."""
    rows = [["Task", "Baseline, s", "Ours: steps", "Ours, s", "Ours over the baseline"]]
    for name, cost in timed.items():
        theirs, ours = (x and x["run"] for x in map(tested[name]["shortest"].get, (BASELINE, BOTH)))
        slow = theirs["head_steps"] * cost["head"] + theirs["steps"] * cost["none"]
        cells = ["never", "", ""]
        if ours:
            quick = cost["fit_head"] + ours["steps"] * cost["attach"]
            cells = [str(ours["steps"]), f"{quick:.0f}", f"{quick / slow:.2f}"]
        rows.append([name, f"{slow:.0f}", *cells])
    return tables.markdown(rows)


def plot(tested: Results, path: Path) -> None:
    figure, axes = pyplot.subplots(
        1, len(tested), figsize=(2 + 1.6 * len(tested), 2.9), squeeze=False, layout="constrained"
    )
    for ax, (name, result) in zip(axes[0], tested.items(), strict=True):
        ax.axvline(0, color="black", linewidth=0.8)
        for place, method in enumerate(METHODS):
            points, color = gains(result, method), "tab:blue" if method == BOTH else "silver"
            ax.barh(-place, points.mean(), color=color)
            ax.plot(points, [-place] * len(points), ".", color="black", markersize=3)
        role = "held out" if name in HELD_OUT else "development"
        ax.set_title(f"{name}\n{TASKS[name].network}, {role}", fontsize=9)
        ax.set_yticks(
            -np.arange(len(METHODS)), METHODS if ax is axes[0, 0] else [""] * len(METHODS)
        )
    label = "Points of test accuracy gained over tuned fine-tuning (dots are seeds; scales differ)"
    figure.supxlabel(label, fontsize=10)
    figure.savefig(path, dpi=110)


def report(output: Path) -> None:
    tested = read(output, "test")
    print(settings_table(read(output, "tune")), end="\n\n")
    for group in (HELD_OUT, DEVELOPMENT, FULL_SIZE):
        if part := {name: tested[name] for name in group if name in tested}:
            print(gains_table(part), end="\n\n")
    print(heads_table(tested, read(output, "probe")), end="\n\n")
    print(time_table(tested, read(output, "time")))
    plot({x: tested[x] for x in HELD_OUT | DEVELOPMENT if x in tested}, output / "finetuning.png")
