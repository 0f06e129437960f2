"""Our default against tuned rivals. Run the stages in order; each resumes.

schedules  tunes each baseline's learning rate and length, on validation data
strengths  tries three strengths of each method, on the development tasks' validation data
test       runs each method's best strength, and scores it on test data
report     prints the tables, and draws the plot
"""

import argparse
import functools
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_cdm
from benchmarks.accuracy import rivals, standings
from benchmarks.accuracy.backbones import NETWORKS
from benchmarks.accuracy.standings import BOTH, GCE, OURS, SMOOTHING
from benchmarks.accuracy.tasks import DEVELOPMENT, TASKS, splits


def ours(model: keras.Model, factor: float) -> keras.Model:
    return keras_cdm.attach(model, factor=factor)


def logdet(model: keras.Model, factor: float) -> keras.Model:
    return keras_cdm.attach(model, keras_cdm.LogDetCDMRegularization(factor))


METHODS = {
    OURS: (ours, (4,)),
    "Log-det": (logdet, (2,)),
    SMOOTHING: (rivals.smoothing, (0.05, 0.15, 0.3)),
    "Dropout": (rivals.dropout, (0.1, 0.25, 0.5)),
    "MixUp": (rivals.mixup, (0.1, 0.3, 1)),
    "Supervised contrastive": (rivals.on_features(rivals.supervised_contrastive), (0.4, 1.6, 5)),
    "Within-class variance": (rivals.on_features(rivals.within_class_variance), (0.3, 1, 3)),
    "MCR²": (rivals.on_features(rivals.coding_rate), (0.03, 0.1, 0.3)),
    GCE: (rivals.generalised_cross_entropy, (0.3, 0.5, 0.7)),
}
ENOUGH = 0.003  # what twice the epochs must add to the accuracy


class Bench:
    """One task's data and baseline."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.task, self.folder = TASKS[name], options.output / name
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

    def compare(self, stage: str, methods: dict[str, Any], seeds: range) -> dict[str, list[float]]:
        """Each method's accuracy for each seed. Nothing reads the scored data during a run."""
        schedule = json.loads((self.folder / "schedules.json").read_text())
        result = keras_cdm.compare(
            lambda: self.build(schedule["rate"], schedule["epochs"]),
            *self.train,
            methods={k: v for k, v in methods.items() if self.task.wrong or GCE not in k},
            seeds=seeds,
            directory=self.folder / stage,
            validation_data=self.test if stage == "test" else self.validation,
            validation_batch_size=125,
            batch_size=self.task.batch,
            epochs=schedule["epochs"],
        )
        scores: dict[str, list[float]] = {}
        for record in result.records:
            scores.setdefault(record["method"], []).append(100 * record["score"])
        return scores


def at(name: str, strength: float) -> Callable[[keras.Model], keras.Model]:
    apply = METHODS[name][0]
    return lambda model: apply(model, strength)


def candidates(names: list[str]) -> dict[str, Any]:
    return {f"{name} {value}": at(name, value) for name in names for value in METHODS[name][1]}


def finalists(output: Path) -> dict[str, Any]:
    """Ours is the plain `attach(model)`. Smoothing runs at every amount, to be tuned per task."""
    chosen = standings.chosen(standings.read(output, "strengths"))
    rest = [name for name in METHODS if name not in (OURS, "Log-det", SMOOTHING)]
    smooth = at(SMOOTHING, chosen[SMOOTHING])
    return {
        OURS: keras_cdm.attach,
        BOTH: lambda model: keras_cdm.attach(smooth(model)),
        **candidates([SMOOTHING]),
        **{name: at(name, chosen[name]) for name in rest},
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stage", choices=["schedules", "strengths", "test", "report"])
    parser.add_argument("--data", type=Path, default=Path("data"), help="(default: %(default)s)")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, metavar="")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), metavar="")
    parser.add_argument("--output", type=Path, default=Path("runs/accuracy"))
    options = parser.parse_args(arguments)
    if options.stage == "report":
        return standings.report(options.output)
    allowed = DEVELOPMENT if options.stage == "strengths" else TASKS
    if held_out := set(options.tasks or ()) - set(allowed):
        parser.error(f"{sorted(held_out)} are held out of tuning")
    warnings.filterwarnings("ignore", ".*skipped")

    for name in options.tasks or allowed:
        print(name)
        bench = Bench(name, options)
        path = bench.folder / f"{options.stage}.json"
        known = json.loads(path.read_text()) if path.exists() else {}
        if options.stage == "schedules":
            result = known or bench.tune()
        elif options.stage == "strengths":
            result = bench.compare("strengths", candidates(options.methods), range(100, 102))
        else:
            asked = tuple(options.methods)
            methods = {k: v for k, v in finalists(options.output).items() if k.startswith(asked)}
            result = bench.compare("test", methods, range(5))
        path.write_text(json.dumps(known | result))  # `--methods` must not drop the others


if __name__ == "__main__":
    main()
