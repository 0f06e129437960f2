"""Reads the accuracy benchmark's scores, and makes its tables and its plot."""

import json
from pathlib import Path

import numpy as np
from matplotlib import pyplot

from benchmarks import tables
from benchmarks.accuracy.tasks import DEVELOPMENT, HELD_OUT, TASKS

OURS, BOTH, SMOOTHING, GCE = "Default", "Default + smoothing", "Label smoothing", "GCE"
TUNED = "Smoothing, best for each task"

Scores = dict[str, dict[str, np.ndarray]]  # task, then method, then the accuracy in each seed


def read(output: Path, stage: str) -> Scores:
    paths = {name: output / name / f"{stage}.json" for name in TASKS}
    return {
        name: {method: np.array(row) for method, row in json.loads(path.read_text()).items()}
        for name, path in paths.items()
        if path.exists()
    }


def gains(scores: Scores, method: str, over: str = "baseline") -> np.ndarray:
    """(tasks, seeds). A method that a task does not call for leaves it as it is."""
    return np.array([row.get(method, row["baseline"]) - row[over] for row in scores.values()])


def methods(scores: Scores) -> list[str]:
    return list(dict.fromkeys(method for row in scores.values() for method in row))[1:]


def chosen(scores: Scores) -> dict[str, float]:
    """Each method's strength with the best mean gain."""
    ranked = sorted(methods(scores), key=lambda method: gains(scores, method).mean())
    return {name: float(value) for name, value in (method.rsplit(" ", 1) for method in ranked)}


def table(scores: Scores, names: list[str], intervals: bool) -> str:
    def cell(values: np.ndarray) -> str:
        margin = f" ± {tables.margin(values):.1f}" if intervals else ""
        return f"{values.mean():+.1f}{margin}"

    rows = [["Method", *scores, "Mean"]]
    rows.append(["None", *(f"{row['baseline'].mean():.1f}" for row in scores.values()), ""])
    for name in names:
        points = gains(scores, name)
        cells = [cell(g) * (name in row) for g, row in zip(points, scores.values(), strict=True)]
        mean = tables.cell(points.mean(axis=0)) if intervals else f"{points.mean():+.2f}"
        rows.append([name, *cells, mean])
    return tables.markdown(rows)


def margins(scores: Scores, smoothing: str, rivals: list[str]) -> str:
    """Paired by seed: a seed's value is its mean over the tasks."""
    clean = {name: row for name, row in scores.items() if not TASKS[name].wrong}
    rows = [[OURS, "All tasks", "Without wrong labels"]]
    for label, method, candidates in [
        ("Over the best rival", OURS, rivals),
        ("Over the best smoothing for each task", OURS, [TUNED]),
        ("On top of smoothing", BOTH, [smoothing]),
    ]:
        cells = []
        for part in (scores, clean):
            best = max(candidates, key=lambda rival: gains(part, rival).mean())  # noqa: B023
            lead = (gains(part, method) - gains(part, best)).mean(axis=0)
            cells.append(tables.cell(lead) + f" ({best})" * (len(candidates) > 1))
        rows.append([label, *cells])
    return tables.markdown(rows)


def plot(scores: Scores, names: list[str], path: Path) -> None:
    size = (2 + 1.5 * len(scores), 2.8)
    figure, axes = pyplot.subplots(
        1, len(scores), figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    for ax, (task, row) in zip(axes[0], scores.items(), strict=True):
        ax.axvline(0, color="black", linewidth=0.8)
        for place, name in enumerate(names):
            if name in row:
                points, color = row[name] - row["baseline"], "tab:blue" if name == OURS else "gray"
                ax.errorbar(points.mean(), -place, xerr=tables.margin(points), fmt="o", color=color)
        ax.set_title(f"{TASKS[task].kind}\n{task}", fontsize=10)
        ax.set_yticks(-np.arange(len(names)), names)
    label = "Points of accuracy gained on held-out tasks (95% intervals; scales differ)"
    figure.supxlabel(label, fontsize=10)
    figure.savefig(path, dpi=110)


def report(output: Path) -> None:
    tuning, tested = read(output, "strengths"), read(output, "test")
    best = chosen(tuning)
    print(table(tuning, methods(tuning), intervals=False), end="\n\n")
    smoothing = f"{SMOOTHING} {best[SMOOTHING]}"
    for group in (DEVELOPMENT, HELD_OUT):
        if not (scores := {name: row for name, row in tested.items() if name in group}):
            continue
        amounts = [name for name in methods(scores) if name.startswith(SMOOTHING)]
        rivals = [smoothing, *(x for x in methods(scores) if x not in (OURS, BOTH, *amounts))]
        for row in scores.values():  # chosen on the test data itself, which flatters it
            row[TUNED] = max((row[name] for name in amounts), key=np.mean)
        print(table(scores, [OURS, BOTH, TUNED, *rivals], intervals=True), end="\n\n")
        print(margins(scores, smoothing, rivals), end="\n\n")
        if group is HELD_OUT:
            plot(scores, [OURS, *rivals], output / "accuracy.png")
