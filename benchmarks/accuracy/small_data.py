"""The default against tuned rivals, on eighteen small tasks. An interrupted run resumes.

test       runs every method, and scores it on test data
report     prints the table
schedules  tunes each baseline's learning rate and length, on validation data
strengths  tries three strengths of each rival, on validation data

What the last two found is recorded in `tasks.SCHEDULES` and `RIVALS`.
"""

import argparse
import contextlib
import functools
import io
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_cdm
from benchmarks import tables
from benchmarks.accuracy import rivals
from benchmarks.accuracy.backbones import NETWORKS
from benchmarks.accuracy.tasks import SCHEDULES, TASKS, splits

ATTACH, BOTH, INSIDE, GCE = "attach", "fit_head + attach", "The same, backbone inside", "GCE"
# The method, its best strength, and all that were tried.
RIVALS = {
    "Label smoothing": (rivals.smoothing, 0.05, (0.05, 0.15, 0.3)),
    "Supervised contrastive": (rivals.contrastive, 0.4, (0.4, 1.6, 5)),
    GCE: (rivals.generalised_cross_entropy, 0.5, (0.3, 0.5, 0.7)),
}
# Where a task does not call for a method, this one's score stands in the mean.
STAND_INS = {INSIDE: BOTH, BOTH: ATTACH, GCE: "baseline"}
ENOUGH = 0.003  # what twice the epochs must add to the accuracy

type Method = Callable[[keras.Model], keras.Model]


class Bench:
    """One task's data and baseline."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.task, self.schedule, self.folder = TASKS[name], SCHEDULES[name], options.output / name
        self.network = NETWORKS[self.task.network]
        samples = splits(name, options.data)
        self.classes = int(samples[1][1].max()) + 1
        rows = np.eye(self.classes, dtype="float32")
        (x, y), self.validation, self.test = ((x, rows[y]) for x, y in samples)
        self.steps = len(x) // self.task.batch  # a last, smaller batch would double the compiling
        self.train = x[: self.steps * self.task.batch], y[: self.steps * self.task.batch]
        self.folder.mkdir(parents=True, exist_ok=True)

    def build(self, rate: float, epochs: int) -> keras.Model:
        inputs, head = keras.Input(self.train[0].shape[1:]), keras.layers.Dense(self.classes)
        model = keras.Sequential([inputs, *self.network.trained(), head])
        schedule = keras.optimizers.schedules.CosineDecay(rate, epochs * self.steps)
        loss = keras.losses.CategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(schedule), loss, metrics=["accuracy"])
        return model

    def tune(self) -> dict[str, Any]:
        """Climb until neither another rate nor twice the epochs helps."""

        @functools.cache
        def score(notches: int, epochs: int) -> float:
            scores = []
            for seed in range(200, 201 if self.task.network in ("resnet18", "minilm") else 202):
                keras.utils.set_random_seed(seed)
                model = self.build(rate * 3.0**notches, epochs)
                model.fit(*self.train, batch_size=self.task.batch, epochs=epochs, verbose=0)
                scores.append(model.evaluate(*self.validation, batch_size=125, verbose=0)[1])
            print(f"rate {rate * 3.0**notches:.2g}, {epochs} epochs: {np.mean(scores):.2%}")
            return np.mean(scores)

        (rate, epochs), notches = self.network.start, 0
        while True:
            here = notches, epochs
            best = max(
                [here, (notches + 1, epochs), (notches - 1, epochs)], key=lambda p: score(*p)
            )
            if best == here:
                best = max(
                    [(notches, 2 * epochs), (notches - 1, 2 * epochs)], key=lambda p: score(*p)
                )
                if score(*best) < score(*here) + ENOUGH:
                    return {"rate": float(f"{rate * 3.0**notches:.2g}"), "epochs": epochs}
            notches, epochs = best

    def methods(self, stage: str) -> dict[str, Method]:
        def at(rival: str, strength: float) -> Method:
            return lambda model: RIVALS[rival][0](model, strength)

        def both(model: keras.Model) -> keras.Model:
            with contextlib.redirect_stdout(io.StringIO()):
                keras_cdm.fit_head(model, *self.train)
            return keras_cdm.attach(model)

        names = [name for name in RIVALS if self.task.wrong or name != GCE]
        if stage == "strengths":
            return {f"{name} {x}": at(name, x) for name in names for x in RIVALS[name][2]}
        methods: dict[str, Method] = {ATTACH: keras_cdm.attach}
        if self.task.network.startswith(("resnet18", "minilm")):
            methods[BOTH] = both
        if self.task.network.endswith("frozen") or self.task.network == "resnet18":
            methods[INSIDE] = lambda model: both(behind_a_backbone(model))
        return methods | {name: at(name, RIVALS[name][1]) for name in names}

    def compare(self, stage: str, seeds: range) -> dict[str, list[float]]:
        """Each method's accuracy for each seed. Nothing reads the scored data during a run."""
        rate, epochs = self.schedule
        result = keras_cdm.compare(
            lambda: self.build(rate, epochs),
            *self.train,
            methods=self.methods(stage),
            seeds=seeds,
            directory=self.folder / stage,
            validation_data=self.test if stage == "test" else self.validation,
            validation_batch_size=125,
            validation_freq=epochs + 1,
            batch_size=self.task.batch,
            epochs=epochs,
            verbose=0,
        )
        scores: dict[str, list[float]] = {}
        for record in result.records:
            scores.setdefault(record["method"], []).append(100 * record["score"])
        return scores


def behind_a_backbone(model: keras.Model) -> keras.Model:
    """The same function, after a frozen convolution that stands for the cached backbone."""
    shape = model.input_shape[1:]
    block = layers.DepthwiseConv1D(1, depthwise_initializer="ones", trainable=False)
    front = [layers.Reshape((-1, shape[-1])), block, layers.Reshape(shape)]
    return rivals.recompiled(keras.Sequential([keras.Input(shape), *front, *model.layers]), model)


def table(output: Path, stage: str) -> str:
    paths = {name: output / name / f"{stage}.json" for name in TASKS}
    scores = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    methods = list(max(scores.values(), key=len))[1:]

    def gains(row: dict[str, list[float]], method: str) -> np.ndarray:
        if method not in row:
            return gains(row, STAND_INS.get(method, "baseline"))
        return np.subtract(row[method], row["baseline"])

    rows = [["Task", "None", *methods]]
    for name, row in scores.items():
        cells = [f"{gains(row, method).mean():+.1f}" * (method in row) for method in methods]
        rows.append([name, f"{np.mean(row['baseline']):.1f}", *cells])
    means = [np.mean([gains(row, method) for row in scores.values()], 0) for method in methods]
    return tables.markdown([*rows, ["Mean", "", *map(tables.cell, means)]])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stage", choices=["test", "report", "schedules", "strengths"])
    parser.add_argument("--data", type=Path, default=Path("data"), help="(default: %(default)s)")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs/small-data"))
    options = parser.parse_args(arguments)
    if options.stage == "report":
        return print(table(options.output, "test"))
    warnings.filterwarnings("ignore", ".*skipped")

    for name in options.tasks:
        print(name, flush=True)
        bench = Bench(name, options)
        if options.stage == "schedules":
            print(bench.tune())
            continue
        first = 0 if options.stage == "test" else 100
        result = bench.compare(options.stage, range(first, first + options.seeds))
        (bench.folder / f"{options.stage}.json").write_text(json.dumps(result))
    if options.stage != "schedules":
        print(table(options.output, options.stage))


if __name__ == "__main__":
    main()
