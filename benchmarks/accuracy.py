"""Compares regularizers on seven tasks, with paired seeds. An interrupted study resumes.

python -m benchmarks.accuracy tune --data DIR   # strengths, on validation data
python -m benchmarks.accuracy test --data DIR   # the chosen strengths, on test data
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
from matplotlib import pyplot

from benchmarks import experiments, tables
from benchmarks.experiments import Task, method

CONVOLUTIONAL = {"learning_rate": 3e-3, "cosine": True, "augment": True}
TUNING_TASKS = {
    "mnist-4k": Task("mnist", "dense", 20, train_size=4096, cosine=True),
    "mnist-4k-wrong": Task("mnist", "dense", 20, train_size=4096, cosine=True, wrong_labels=0.2),
    "dna": Task("dna", "dense", 20, cosine=True),
    "cifar10": Task("cifar10", "convnet", 16, train_size=5120, **CONVOLUTIONAL),
    "cifar100": Task("cifar100", "convnet", 8, train_size=10240, **CONVOLUTIONAL),
}
HELD_OUT_TASKS = {
    "mnist": Task("mnist", "dense", 4, cosine=True),
    "letters": Task("letters", "dense", 20, cosine=True),
}
TASKS = TUNING_TASKS | HELD_OUT_TASKS

# Each method keeps, for all tasks, the strength whose mean gain in `tune` is best.
CANDIDATES = {"dropout": (0.1, 0.25, 0.5), "smoothing": (0.05, 0.1, 0.2), "logdet": (1, 2, 4)}
METHODS = {
    "Dropout": ("dropout", 0.1),
    "Label smoothing": ("smoothing", 0.1),
    "Log-det": ("logdet",),
}

Gains = dict[str, dict[str, np.ndarray]]  # method, then task, then the points gained in each seed


def table(baselines: dict[str, np.ndarray], gains: Gains) -> str:
    """The first row is accuracy in percent; the others are paired gains over it, in points."""
    rows = [["Method", *baselines, "Mean"]]
    rows.append(["None", *(tables.cell(values, ".2f") for values in baselines.values()), ""])
    for name, by_task in gains.items():
        mean = np.mean([values.mean() for values in by_task.values()])
        rows.append([name, *map(tables.cell, by_task.values()), f"{mean:+.2f}"])
    return tables.markdown(rows)


def plot(by_method: Gains, path: Path) -> None:
    tasks = list(next(iter(by_method.values())))
    figure, axes = pyplot.subplots(
        1,
        len(tasks),
        figsize=(1.5 + 1.6 * len(tasks), 2.2),
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for ax, task in zip(axes[0], tasks, strict=True):
        ax.axvline(0, color="black", linewidth=0.8)
        for row, (name, by_task) in enumerate(by_method.items()):
            color = "tab:blue" if name.lower().startswith("log") else "gray"
            ax.errorbar(
                by_task[task].mean(), -row, xerr=tables.margin(by_task[task]), fmt="o", color=color
            )
        ax.set_title(task + "\n" + ("(held out)" if task in HELD_OUT_TASKS else ""), fontsize=10)
        ax.set_yticks(-np.arange(len(by_method)), list(by_method))
    figure.supxlabel(
        "Accuracy gained over no regularizer (points; 95% intervals; scales differ)", fontsize=10
    )
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stage", choices=["tune", "test"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS)
    parser.add_argument("--methods", nargs="+", choices=CANDIDATES, default=CANDIDATES)
    experiments.add_arguments(parser, "runs/accuracy")
    options = parser.parse_args(arguments)

    tuning = options.stage == "tune"
    names = options.tasks or (TUNING_TASKS if tuning else TASKS)
    if tuning and set(names) & set(HELD_OUT_TASKS):
        parser.error(f"{list(HELD_OUT_TASKS)} are held out of tuning")
    methods = METHODS
    if tuning:
        methods = {f"{k} {v}": (k, v) for k, values in CANDIDATES.items() for v in values}
    methods = {name: method(*m) for name, m in methods.items() if m[0] in options.methods}
    seeds = range(100, 100 + (options.seeds or 2)) if tuning else range(options.seeds or 5)

    baselines, gains = {}, {name: {} for name in methods}
    for name in names:
        task = TASKS[name]
        task = dataclasses.replace(task, validate=True, test_size=10000) if tuning else task
        task = experiments.scaled(task, options)
        result = experiments.compare(f"{options.stage}/{name}", task, methods, seeds, options)
        baselines[name] = 100 * np.array([r["score"] for r in result.records[: len(seeds)]])
        for key in methods:
            gains[key][name] = 100 * result.differences(key)
    text = table(baselines, gains)
    (options.output / f"{options.stage}.md").write_text(text + "\n", encoding="utf-8")
    plot(gains, options.output / f"{options.stage}.png")
    print(text)


if __name__ == "__main__":
    main()
