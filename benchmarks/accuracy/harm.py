"""Tries the default on tasks where it could do harm. An interrupted run resumes.

Harm is a loss of over 1 point, or 2 of a rare class's recall, that exceeds label smoothing's too.

KERAS_BACKEND=jax python -m benchmarks.accuracy.harm --data DIR
"""

import argparse
import functools
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, optimizers

import keras_cdm
from benchmarks import networks, tables
from benchmarks.accuracy import backbones, rivals
from benchmarks.accuracy.hazards import HAZARDS, Hazard, Samples
from keras_cdm.penalties import logit_variance, prototypes

DEFAULT, SMOOTHING = "attach(model)", "Label smoothing"
METHODS = {
    DEFAULT: keras_cdm.attach,
    SMOOTHING: lambda model: rivals.smoothing(model, 0.1),
    "Log-det": keras_cdm.LogDetCDMRegularization(name="penalty"),
    "CDM": keras_cdm.CDMRegularization(name="penalty"),
    "DeCov": keras_cdm.DeCovRegularization(name="penalty"),
    "EDM": keras_cdm.EDMRegularization(name="penalty"),
}
OPTIMIZERS = {
    "adam": optimizers.Adam,
    "sgd": optimizers.SGD,
    "momentum": functools.partial(optimizers.SGD, momentum=0.9),
    "rmsprop": optimizers.RMSprop,
}
SCHEDULES = {
    "cosine": optimizers.schedules.CosineDecay,
    "constant": lambda rate, steps: rate,
    "warm-up": lambda rate, steps: optimizers.schedules.CosineDecay(
        0.0, steps - steps // 10, warmup_target=rate, warmup_steps=steps // 10
    ),
}
METRICS = {
    "auc": lambda: keras.metrics.AUC(2000, name="score"),
    "f1": lambda: keras.metrics.F1Score("micro", 0.5, name="score"),
}
LAST_STAGE = "stack2_block1_out"  # ResNet18 is frozen up to here
FRESH_SEEDS = range(100, 120)


def builder(task: Hazard, shape: tuple[int, ...], outputs: int, steps: int) -> Callable[[], Any]:
    def build() -> keras.Model:
        if task.network == "dense":
            body = [layers.Dense(task.hidden, "relu"), layers.Dense(task.width, task.activation)]
        elif task.network == "shallow":
            body = [layers.Dense(task.width, task.activation)]
        elif task.network == "linear":
            body = [layers.BatchNormalization(momentum=0.9)]
        elif task.network == "head":
            body = []
        elif task.network == "lenet":
            body = [layers.Rescaling(1 / 255), *networks.lenet()]
        elif task.network == "convnet":
            body = [layers.Rescaling(1 / 127.5, -1), *networks.convolutions()]
        else:
            body = [backbones.copy(backbones.resnet18(LAST_STAGE)[1])]
        pooling = [layers.GlobalAveragePooling2D()] * (task.network in ("convnet", "resnet18"))
        tags = task.labels in ("binary", "multi-hot") or task.loss.startswith("binary")
        head = layers.Dense(outputs, "sigmoid" if tags else "softmax", kernel_initializer=task.head)
        model = keras.Sequential([keras.Input(shape), *body, *pooling, head])
        loss = "binary" if tags else "sparse_categorical" if task.labels == "ids" else "categorical"
        model.compile(
            OPTIMIZERS[task.optimizer](SCHEDULES[task.schedule](task.rate, steps)),
            task.loss or f"{loss}_crossentropy",
            metrics=[METRICS[task.metric]() if task.metric in METRICS else "accuracy"],
        )
        return model

    return build


def prepare(task: Hazard, folder: Path, split: str) -> tuple[Samples, Samples, int, int]:
    """The training and scoring samples, the number of outputs, and the number of epochs."""
    (x, y), validation, test = task.splits(folder)
    size = len(x) // task.batch * task.batch  # a last, smaller batch would double the compiling
    x, y, epochs = x[:size], y[:size], round(task.steps * task.batch / size)
    held_x, held_y = validation if split == "validation" else test
    if task.metric == "recall":
        held_x, held_y = held_x[held_y == 1], held_y[held_y == 1]
    if task.network == "resnet18":
        held_x, held_y = held_x[:5000], held_y[:5000]
        early = [layers.Resizing(64, 64), layers.Rescaling(1 / 127.5, -1)]
        early = keras.Sequential([*early, backbones.resnet18(LAST_STAGE)[0]])
        x, held_x = (early.predict(a.astype("float32"), 128, 0) for a in (x, held_x))
    outputs = 1 if task.labels == "binary" else y.shape[1] if y.ndim == 2 else int(y.max()) + 1
    if task.labels in ("one-hot", "smoothed", "mixed"):
        y, held_y = (np.eye(outputs, dtype="float32")[ids] for ids in (y, held_y))
    if task.labels == "smoothed":
        y = 0.9 * y + 0.1 / outputs
    if task.labels == "mixed":  # every epoch's mixtures at once
        random = np.random.default_rng(0)
        first, second = (random.permutation(size * epochs) % size for _ in range(2))
        share = random.beta(0.4, 0.4, (size * epochs, 1)).astype("float32")
        x, y, epochs = *(share * a[first] + (1 - share) * a[second] for a in (x, y)), 1
    return (x, y), (held_x, held_y), outputs, epochs


def measure(name: str, options: argparse.Namespace) -> tuple[list[str], list[np.ndarray]]:
    """A row of the table, and each method's gain in each of the first seeds."""
    task = HAZARDS[name]
    (x, y), held_out, outputs, epochs = prepare(task, options.data, options.split)
    weights = None
    if task.class_weight:
        weights = dict(enumerate(task.class_weight * len(y) / outputs / np.bincount(y)))

    def compare(names: list[str], seeds: range) -> keras_cdm.Comparison:
        return keras_cdm.compare(
            builder(task, x.shape[1:], outputs, epochs * len(x) // task.batch),
            x,
            y,
            methods={name: METHODS[name] for name in names},
            seeds=seeds,
            monitor="score" if task.metric in METRICS else "accuracy",
            directory=options.output / options.split / re.sub(r"\W+", "-", name),
            validation_data=held_out,
            validation_batch_size=1000,
            validation_freq=epochs + 1,
            batch_size=task.batch,
            epochs=epochs,
            class_weight=weights,
            verbose=0,
        )

    def harms(result: keras_cdm.Comparison, method: str) -> bool:
        gain, smoothing = (100 * result.differences(each).mean() for each in (method, SMOOTHING))
        return gain < min(-2 if task.metric == "recall" else -1, smoothing)

    result = compare([*options.methods, SMOOTHING], range(options.seeds))
    baseline = [record["score"] for record in result.records if record["method"] == "baseline"]
    gains = [100 * result.differences(method) for method in (*options.methods, SMOOTHING)]
    cells = list(map(tables.cell, gains))
    for index, method in enumerate(options.methods):
        if harms(result, method):
            again = compare([method, SMOOTHING], FRESH_SEEDS)
            ours, theirs = (tables.cell(100 * again.differences(m)) for m in (method, SMOOTHING))
            verdict = "**harm**" if harms(again, method) else "no harm"
            cells[index] += f"; on fresh seeds {ours} against {theirs}: {verdict}"
    return [name, f"{100 * np.mean(baseline):.1f}", *cells], gains


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="as docs/accuracy.md describes")
    parser.add_argument("--tasks", nargs="+", choices=HAZARDS, default=list(HAZARDS), metavar="")
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS.keys() - {SMOOTHING}, default=[DEFAULT]
    )
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("runs/harm"))
    parser.add_argument("--no-multipliers", action="store_true", help="set b and e to 1")
    options = parser.parse_args(arguments)
    if options.no_multipliers:
        options.output /= "no-multipliers"
        for module, name in [(prototypes, "_balance"), (logit_variance, "_evenness")]:
            multiplier = getattr(module, name)
            setattr(module, name, lambda *args, f=multiplier: keras.ops.sign(f(*args)))
    warnings.filterwarnings("ignore", ".*skipped")  # some tasks are there to cause that

    print(tables.markdown([["Task", "None", *options.methods, SMOOTHING]]))
    gains = []
    for name in options.tasks:
        row, task_gains = measure(name, options)
        gains.append(task_gains)
        print(f"| {' | '.join(row)} |", flush=True)
    print(f"| Mean | | {' | '.join(map(tables.cell, np.mean(gains, axis=0)))} |")


if __name__ == "__main__":
    main()
