"""Tries each layer's default on tasks where it could do harm. An interrupted run resumes.

KERAS_BACKEND=jax python -m benchmarks.harm --data DIR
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
from benchmarks import backbones, networks, tables
from benchmarks.hazards import HAZARDS, Hazard, Samples

DEFAULTS = {
    "Prototypes": keras_cdm.PrototypeRegularization,
    "Prototypes, named site": lambda name: functools.partial(at_named_site, name),
    "Log-det": keras_cdm.LogDetCDMRegularization,
    "CDM": keras_cdm.CDMRegularization,
    "DeCov": keras_cdm.DeCovRegularization,
    "EDM": keras_cdm.EDMRegularization,
}
PENALTIES = {
    "Log-det": keras_cdm.logdet_cdm_penalty,
    "CDM": keras_cdm.cdm_penalty,
    "DeCov": lambda x, _: keras_cdm.decov_penalty(x),
    "EDM": lambda x, _: keras_cdm.edm_penalty(x, 10),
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


def at_named_site(name: str, model: keras.Model) -> keras.Model:
    """As in a hand-built model, the layer does not know the head there."""
    layer = keras_cdm.PrototypeRegularization(name=name)
    return keras_cdm.attach(model, {f"{model.layers[-1].name}:input": layer})


class Penalties(keras.callbacks.Callback):
    """Logs each penalty of the trained features, whichever was trained on."""

    def __init__(self, sample: Samples) -> None:
        super().__init__()
        self.sample = sample

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if epoch == self.params["epochs"] - 1:
            x, y = self.sample
            for layer in self.model.layers[:-1]:
                x = keras.ops.stop_gradient(layer(x))
            logs.update({name: float(penalty(x, y)) for name, penalty in PENALTIES.items()})


def builder(task: Hazard, shape: tuple[int, ...], outputs: int, steps: int) -> Callable[[], Any]:
    def build() -> keras.Model:
        if task.network == "dense":
            body = [layers.Dense(task.hidden, "relu"), layers.Dense(task.width, task.activation)]
        elif task.network == "shallow":
            body = [layers.Dense(task.width, task.activation)]
        elif task.network == "linear":
            body = [layers.BatchNormalization(momentum=0.9)]
        elif task.network == "convnet":
            body = [layers.Rescaling(1 / 127.5, -1), *networks.convolutions()]
        else:
            body = [backbones.copy(backbones.resnet18(LAST_STAGE)[1])]
        pooling = [layers.GlobalAveragePooling2D()] * (len(shape) == 3)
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


def measure(name: str, options: argparse.Namespace) -> tuple[list[str], dict[str, list[float]]]:
    """A row of the table, and each penalty's mean value without and with its layer."""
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
            methods={name: DEFAULTS[name](name="penalty") for name in names},
            seeds=seeds,
            monitor="score" if task.metric in METRICS else "accuracy",
            directory=options.output / options.split / re.sub(r"\W+", "-", name),
            validation_data=held_out,
            validation_batch_size=1000,
            validation_freq=epochs + 1,
            batch_size=task.batch,
            epochs=epochs,
            class_weight=weights,
            callbacks=[Penalties((x[:256].astype("float32"), y[:256]))],
            verbose=0,
        )

    result = compare(options.layers, range(options.seeds))
    baseline = [record for record in result.records if record["method"] == "baseline"]
    row, penalties = [name, f"{100 * np.mean([record['score'] for record in baseline]):.1f}"], {}
    limit = 2 if task.metric == "recall" else 0.5
    for layer in options.layers:
        gains, mark = 100 * result.differences(layer), ""
        if gains.mean() < -limit:
            gains, mark = 100 * compare([layer], FRESH_SEEDS).differences(layer), "†"
        cell = tables.cell(gains) + mark
        row.append(f"**{cell}**" if gains.mean() < -limit else cell)
        trained = [record for record in result.records if record["method"] == layer]
        if layer in PENALTIES:
            ends = [[run["history"][layer][-1] for run in runs] for runs in (baseline, trained)]
        else:  # it needs its prototypes, so is known only in its own run
            ends = [[run["history"]["penalty_penalty"][i] for run in trained] for i in (0, -1)]
        penalties[layer] = list(np.mean(ends, axis=1))
    return row, penalties


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, required=True, help="holds mnist.npz, fashion_mnist.npz, cifar10.npz"
    )
    parser.add_argument("--tasks", nargs="+", choices=HAZARDS, default=list(HAZARDS), metavar="")
    parser.add_argument("--layers", nargs="+", choices=DEFAULTS, default=list(DEFAULTS))
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("runs/harm"))
    options = parser.parse_args(arguments)
    warnings.filterwarnings("ignore", ".*skipped")  # some tasks are there to cause that

    print(tables.markdown([["Task", "None", *options.layers]]))
    penalties = []
    for name in options.tasks:
        row, values = measure(name, options)
        penalties.append(values)
        print(f"| {' | '.join(row)} |", flush=True)
    print("\n† On 20 fresh seeds, as the first ones fell below the limit. Bold is harm.\n")
    for layer in options.layers:
        without, trained = np.transpose([values[layer] for values in penalties])
        change = np.median((trained - without) / np.abs(without).clip(1e-12))
        print(
            f"{layer} lowered its own penalty on {(trained < without).sum()} of {len(trained)} "
            f"tasks, by a median of {-change:.0%}."
        )


if __name__ == "__main__":
    main()
