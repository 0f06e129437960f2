"""Compares regularizers on eight tasks, with paired seeds. An interrupted study resumes.

python -m benchmarks.accuracy tune --data DIR   # strengths, on validation data
python -m benchmarks.accuracy test --data DIR   # the chosen strengths, on test data
"""

import argparse
import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib import pyplot
from scipy import stats

import keras_cdm
from examples.experiments import runner
from examples.experiments.runner import Method, Run, Task

CONVOLUTIONAL = {"learning_rate": 3e-3, "cosine": True, "augment": True}
TUNING_TASKS = {
    "mnist-4k": Task("mnist", "dense", 20, train_size=4096, cosine=True),
    "mnist-4k-wrong": Task("mnist", "dense", 20, train_size=4096, cosine=True, wrong_labels=0.2),
    "dna": Task("dna", "dense", 20, cosine=True),
    "cifar10": Task("cifar10", "convnet", 16, train_size=5120, **CONVOLUTIONAL),
    "cifar100": Task("cifar100", "convnet", 8, train_size=10240, **CONVOLUTIONAL),
}
FINE_TUNING = Task(
    "cifar10",
    "resnet18",
    3,
    train_size=2048,
    test_size=5000,
    enlarge=64,
    batch_size=64,
    cosine=True,
)
HELD_OUT_TASKS = {
    "mnist": Task("mnist", "dense", 4, cosine=True),
    "letters": Task("letters", "dense", 20, cosine=True),
}
TASKS = TUNING_TASKS | {"resnet18": FINE_TUNING} | HELD_OUT_TASKS

# Each method keeps, for all tasks, the strength whose mean gain in `tune` is best.
CANDIDATES = {
    "dropout": (0.1, 0.25, 0.5),
    "smoothing": (0.05, 0.1, 0.2),
    "decov": (0.001, 0.01, 0.1),
    "edm": (0.01, 0.1, 1.0),
    "cdm": (0.003, 0.01, 0.03),
    "logdet": (0.5, 1.0, 2.0),
    "untrimmed": (1.0,),  # the log-det form with trim=None, to show what trimming does
}
METHODS = {
    "Dropout": Method("dropout", 0.1),
    "Label smoothing": Method("smoothing", 0.1),
    "DeCov": Method("decov", 0.001),
    "EDM": Method("edm", 0.1),
    "Paper's CDM": Method("paper", 0.3),
    "CDM": Method("cdm", keras_cdm.CDMRegularization().factor),
    "Log-det CDM": Method("logdet", keras_cdm.LogDetCDMRegularization().factor),
}

Scores = dict[str, dict[str, np.ndarray]]  # method, then task, then one accuracy per seed


def measure(
    tasks: dict[str, Task],
    methods: dict[str, Method],
    seeds: Callable[[Task], range],
    options: argparse.Namespace,
) -> Scores:
    runs = {
        (method_name, task_name): [Run(task, method, seed) for seed in seeds(task)]
        for task_name, task in tasks.items()
        for method_name, method in {"None": Method(), **methods}.items()
    }
    results = runner.results((run for group in runs.values() for run in group), options)
    scores: Scores = {}
    for (method_name, task_name), group in runs.items():
        accuracies = np.array([results[run]["test"] for run in group])
        scores.setdefault(method_name, {})[task_name] = accuracies
    return scores


def margin(values: np.ndarray) -> float:
    """Half the width of the mean's 95% Student interval."""
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else np.nan


def cell(values: np.ndarray, sign: str = "+") -> str:
    return f"{values.mean():{sign}.2f}" + (f" ± {margin(values):.2f}" if len(values) > 1 else "")


def gains(scores: Scores) -> Scores:
    return {
        method: {task: values - scores["None"][task] for task, values in by_task.items()}
        for method, by_task in scores.items()
        if method != "None"
    }


def table(scores: Scores) -> str:
    """The first row is accuracy in percent; the others are paired gains over it, in points."""
    rows = [["Method", *scores["None"], "Mean", "Worst"]]
    rows.append(["None", *(cell(values, "") for values in scores["None"].values()), "", ""])
    for method, by_task in gains(scores).items():
        means = [values.mean() for values in by_task.values()]
        rows.append(
            [method, *map(cell, by_task.values()), f"{np.mean(means):+.2f}", f"{min(means):+.2f}"]
        )
    return runner.markdown_table(rows)


def plot(scores: Scores, path: Path) -> None:
    tasks, by_method = list(scores["None"]), gains(scores)
    figure, axes = pyplot.subplots(
        1,
        len(tasks),
        figsize=(1.5 + 1.6 * len(tasks), 3),
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for ax, task in zip(axes[0], tasks, strict=True):
        ax.axvline(0, color="black", linewidth=0.8)
        for row, (method, by_task) in enumerate(by_method.items()):
            color = "tab:blue" if method in ("CDM", "Log-det CDM") else "gray"
            ax.errorbar(
                by_task[task].mean(), -row, xerr=margin(by_task[task]), fmt="o", color=color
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
    parser.add_argument("--methods", nargs="+", choices=[*CANDIDATES, "paper"])
    runner.add_arguments(parser, "runs/accuracy")
    options = parser.parse_args(arguments)

    tuning = options.stage == "tune"
    names = options.tasks or (TUNING_TASKS if tuning else TASKS)
    if tuning and set(names) & set(HELD_OUT_TASKS):
        parser.error(f"{list(HELD_OUT_TASKS)} are held out of tuning")
    tasks, methods = {name: TASKS[name] for name in names}, METHODS
    if tuning:
        tasks = {
            k: dataclasses.replace(t, validate=True, test_size=10000) for k, t in tasks.items()
        }
        methods = {f"{k} {v}": Method(k, v) for k, values in CANDIDATES.items() for v in values}
    tasks = {name: runner.scaled(task, options) for name, task in tasks.items()}
    methods = {k: m for k, m in methods.items() if m.kind in (options.methods or [m.kind])}

    def seeds(task: Task) -> range:
        if tuning:  # other seeds than the test's
            return range(100, 100 + (options.seeds or (2 if task.network == "dense" else 1)))
        return range(options.seeds or (3 if task.network == "resnet18" else 5))

    scores = measure(tasks, methods, seeds, options)
    (options.output / f"{options.stage}.md").write_text(table(scores) + "\n", encoding="utf-8")
    plot(scores, options.output / f"{options.stage}.png")
    print(table(scores))


if __name__ == "__main__":
    main()
