"""Fine-tunes whole pretrained networks. Run the stages in order; each resumes.

tune    finds each task's best baseline, and each rival's best strength, on validation data
test    runs every method with three paired seeds, and scores it on test data
probe   scores a tuned logistic regression on the pretrained features, to hold `fit_head` against
time    times the steps and `fit_head`. It needs a quiet machine
report  prints the tables, and draws the plot
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import keras
import numpy as np

import keras_cdm
from benchmarks.accuracy import finetuning_report
from benchmarks.accuracy.finetuning_report import BASELINE, BOTH, CONTRASTIVE, SMOOTHING
from benchmarks.accuracy.pretrained import DEVELOPMENT, HELD_OUT, TASKS, Task
from benchmarks.accuracy.runs import STAGES, Bench, Run, predict
from benchmarks.speed import timing

SEEDS = range(3)
FIRST_STEPS, MOST_STEPS = 100, 400  # of a phase: where the search begins, and its limit
SHORTENINGS = 8, 4, 2, 1  # the shortest run that reaches the baseline is sought among these
ENOUGH = 0.3  # the points that twice the steps must add


def neighbours(run: Run, task: Task) -> Iterator[Run]:
    """Runs that differ in one setting of this one's last phase."""
    rate, steps = ("rate", "steps") if run.steps else ("head_rate", "head_steps")
    if run.steps and task.network.startswith("resnet"):
        yield run._replace(frozen_norms=not run.frozen_norms)
    for change in (10**0.5, 10**-0.5):
        yield run._replace(**{rate: on_grid(getattr(run, rate) * change)})
    for length in (getattr(run, steps) // 2, 2 * getattr(run, steps)):
        if STAGES <= length <= MOST_STEPS:
            yield run._replace(**{steps: length})


def on_grid(rate: float) -> float:
    """The nearest of …, 0.001, 0.003, 0.01, …"""
    grid = [float(f"{digit}e{power}") for power in range(-8, 2) for digit in (1, 3)]
    return min(grid, key=lambda point: max(point / rate, rate / point))


def climb(bench: Bench, run: Run) -> Run:
    """Move to a better neighbour until there is none. Of equal runs, the shorter is better."""

    def merit(run: Run) -> float:
        return bench.score(run) - ENOUGH * (run.steps.bit_length() + run.head_steps.bit_length())

    while better := next((x for x in neighbours(run, bench.task) if merit(x) > merit(run)), None):
        run = better
    return run


def best_strength(bench: Bench, runs: list[Run]) -> Run:
    """Try the three weakest, and go on for as long as the strongest so far is the best."""
    tried = 3
    while (best := max(runs[:tried], key=bench.score)) == runs[tried - 1] and tried < len(runs):
        tried += 1
    return best


def tune(bench: Bench) -> dict[str, Any]:
    plain = climb(bench, Run(bench.task.rate, FIRST_STEPS))
    head = climb(bench, Run(head_rate=0.01, head_steps=FIRST_STEPS))
    head = head._replace(steps=plain.steps, frozen_norms=plain.frozen_norms)
    two_phases = climb(bench, head._replace(rate=on_grid(plain.rate / 3)))
    baseline = max(plain, two_phases, key=bench.score)
    smoothed = [baseline._replace(smoothing=amount) for amount in (0.05, 0.15, 0.3, 0.5)]
    contrastive = [baseline._replace(penalty="contrastive", factor=4**k / 10) for k in range(6)]
    runs = {
        "Plain": plain,
        "Two phases": two_phases,
        BASELINE: baseline,
        SMOOTHING: best_strength(bench, smoothed),
        CONTRASTIVE: best_strength(bench, contrastive),
    }
    return {name: run._asdict() for name, run in runs.items()}


def test(bench: Bench) -> dict[str, Any]:
    """Ours take the baseline's settings as they are. `fit_head` replaces the head's phase."""
    tuned = json.loads(bench.path.with_name("tune.json").read_text())
    runs = {name: Run(**tuned[name]) for name in (BASELINE, SMOOTHING, CONTRASTIVE)}
    baseline = runs[BASELINE]
    headed = baseline._replace(fit_head=True, head_rate=0.0, head_steps=0)
    runs[BOTH] = both = headed._replace(penalty="attach")
    runs["fit_head"] = headed
    runs["attach"] = baseline._replace(penalty="attach")
    runs["CDMRegularization"] = baseline._replace(penalty="cdm")

    def scored(run: Run) -> dict[str, Any]:
        return {"run": run._asdict(), "scores": [bench.score(run, seed, "test") for seed in SEEDS]}

    def shorter(run: Run, times: int) -> Run:
        steps, head_steps = (x and max(STAGES, x // times) for x in (run.steps, run.head_steps))
        return run._replace(steps=steps, head_steps=head_steps)

    def first_to_reach(ladder: list[Run]) -> dict[str, Any] | None:
        goal = fmean(methods[BASELINE]["scores"])
        return next((x for x in map(scored, ladder) if fmean(x["scores"]) >= goal), None)

    methods, untrained = {name: scored(run) for name, run in runs.items()}, both._replace(steps=0)
    theirs = [shorter(baseline, times) for times in SHORTENINGS]
    theirs += [run._replace(steps=0) for run in theirs if run.head_steps]
    theirs.sort(key=lambda run: run.steps + run.head_steps / 3)  # a frozen step is only forward
    shortest = {
        BASELINE: first_to_reach(theirs),
        BOTH: first_to_reach([untrained, *(shorter(both, times) for times in SHORTENINGS)]),
    }
    return {
        "methods": methods,
        "shortest": shortest,
        "untrained": bench.score(untrained, 0, "test"),
    }


def probe(bench: Bench) -> dict[str, Any]:
    from sklearn.linear_model import LogisticRegression

    backbone = keras.Model(bench.model.input, bench.head.input)
    train, validation, test = ((predict(backbone, x), y) for x, y in bench.samples.values())
    scale = train[0].var(axis=0).sum()
    fits = [LogisticRegression(alpha=scale / 10**k, max_iter=300).fit(*train) for k in range(6)]
    return {"score": 100 * max(fits, key=lambda fit: fit.score(*validation)).score(*test)}


def clock(bench: Bench) -> dict[str, Any]:
    """Seconds for `fit_head`, and for one step of each kind. Use torch, which compiles neither."""
    run = Run(**json.loads(bench.path.with_name("tune.json").read_text())[BASELINE])
    run = run._replace(steps=STAGES, head_rate=0.01, head_steps=STAGES)
    kinds: dict[str, Callable[[], None]] = {
        "head": lambda: bench.train(run._replace(frozen_norms=False), 0, head_alone=True),
        "none": lambda: bench.train(run, 0),
        "attach": lambda: bench.train(run._replace(penalty="attach"), 0),
    }
    kinds["fit_head"] = lambda: keras_cdm.fit_head(bench.model, *bench.samples["train"])
    rounds = timing.shuffled_rounds([partial(timed, call) for call in kinds.values()], 3)
    return dict(zip(kinds, np.median(rounds, axis=0) / [STAGES, STAGES, STAGES, 1], strict=True))


def timed(call: Callable[[], None]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    stages = {"tune": tune, "test": test, "probe": probe, "time": clock}
    parser.add_argument("stage", choices=[*stages, "report"])
    parser.add_argument("--data", type=Path, default=Path("data"), help="(default: %(default)s)")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*DEVELOPMENT, *HELD_OUT])
    parser.add_argument("--output", type=Path, default=Path("runs/finetuning"))
    options = parser.parse_args(arguments)
    if options.stage == "report":
        return finetuning_report.report(options.output)
    for name in options.tasks:
        result = stages[options.stage](Bench(name, options.data, options.output))
        (options.output / name / f"{options.stage}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
