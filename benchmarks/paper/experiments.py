"""The tasks and methods of the reproduction, run through `compare`."""

import argparse
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_cdm
from benchmarks import data, networks


@dataclass(frozen=True)
class Task:
    dataset: str
    network: str
    epochs: int
    site: str = "features"
    train_size: int | None = None
    test_size: int | None = None
    image_size: int = 32  # for class folders
    enlarge: int | None = None  # the size to which the network resizes its images
    batch_size: int = 128
    test_noise: float = 0.0
    pretrained: bool = True
    monitor_every: int | None = None


def regularizer(kind: str, factor: float | None, width: int) -> keras.Layer:
    """With no factor, the layer's default."""
    options: dict[str, Any] = {} if factor is None else {"factor": factor}
    if kind == "paper":
        options["floor"] = None
    if kind == "edm":
        options["groups"] = 8 if width % 10 else 10
    return {
        "decov": keras_cdm.DeCovRegularization,
        "edm": keras_cdm.EDMRegularization,
        "paper": keras_cdm.CDMRegularization,
        "cdm": keras_cdm.CDMRegularization,
        "logdet": keras_cdm.LogDetCDMRegularization,
    }[kind](**options, name=kind)


def method(kind: str, strength: float | None = None) -> Callable[[keras.Model], keras.Model]:
    """A rival, or one of our layers, at the network's site. The default finds its own."""
    if kind == "default":
        return keras_cdm.attach

    def apply(model: keras.Model) -> keras.Model:
        site = model.get_layer(networks.SITE)
        if kind != "dropout":
            layer = regularizer(kind, strength, site.output.shape[-1])
            return keras_cdm.attach(model, {networks.SITE: layer})

        # A feature map gets its Dropout after the pooling.
        last = model.layers[model.layers.index(site) + (len(site.output.shape) == 4)]

        def call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
            outputs = layer(*args, **kwargs)
            return keras.layers.Dropout(strength)(outputs) if layer is last else outputs

        return keras.models.clone_model(model, clone_function=lambda x: x, call_function=call)

    return apply


class Extras(keras.callbacks.Callback):
    """Logs the last epoch's accuracy on further samples, and a monitor's curves."""

    def __init__(self, samples: dict[str, data.Samples], monitor: Any) -> None:
        super().__init__()
        self.samples, self.monitor = samples, monitor

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if epoch == self.params["epochs"] - 1:
            logs["monitor"] = self.monitor and self.monitor.history
            for name, (x, y) in self.samples.items():
                logs[name] = np.mean(self.model.predict(x, 500, verbose=0).argmax(axis=1) == y)


def compare(
    name: str, task: Task, methods: dict[str, Any], seeds: range, options: argparse.Namespace
) -> keras_cdm.Comparison:
    pool, test = data.load(task.dataset, options.data, task.image_size)
    classes = int(pool.y.max()) + 1
    samples = pool.take(slice(task.train_size))
    test = data.Samples(data.scale(test.x[: task.test_size]), test.y[: task.test_size])
    batch_size = min(task.batch_size, len(samples.y))
    steps = len(samples.y) // batch_size

    def build() -> keras.Model:
        shape = pool.x.shape[1:]
        model = networks.build(
            task.network, task.site, shape, task.enlarge, classes, task.pretrained
        )
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(1e-3), loss, metrics=["accuracy"])
        return model

    seen = samples.take(slice(steps * batch_size))
    seen = data.Samples(data.scale(seen.x), seen.y)
    noisy = data.add_noise(test.x, task.test_noise)
    further = {"train": seen.take(slice(len(test.y))), "noisy": test._replace(x=noisy)}
    further["clipped"] = test._replace(x=noisy.clip(-1, 1))
    monitor = task.monitor_every and keras_cdm.CovarianceMonitor(
        networks.SITE, *seen.take(slice(1024)), every=task.monitor_every
    )
    callbacks = list(filter(None, [monitor, Extras(further, monitor)]))
    return keras_cdm.compare(
        build,
        *seen,
        methods=methods,
        seeds=seeds,
        directory=options.output / name,
        validation_data=tuple(test),
        validation_batch_size=500,
        validation_freq=task.epochs + 1,
        batch_size=batch_size,
        epochs=task.epochs,
        callbacks=callbacks,
        verbose=options.verbose,
    )


def add_arguments(parser: argparse.ArgumentParser, output: str) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        help="a folder holding NAME.npz, or NAME/train and NAME/test with class folders, for each "
        "data set (default: download with tensorflow-datasets)",
    )
    parser.add_argument("--output", type=Path, default=Path(output), help="(default: %(default)s)")
    parser.add_argument("--seeds", type=int, help="how many seeds")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--train-size", type=int, help="use only so many training samples")
    parser.add_argument("--test-size", type=int, help="use only so many test samples")
    parser.add_argument("--enlarge", type=int, help="resize the images to this in the network")
    parser.add_argument("--random-weights", action="store_true", help="download no weights")
    parser.add_argument("--verbose", type=int, default=1, help="0 hides the progress bars")


def scaled(task: Task, options: argparse.Namespace) -> Task:
    """Apply the command line's overrides."""
    names = ("epochs", "train_size", "test_size", "enlarge")
    overrides = {name: getattr(options, name) for name in names}
    if options.random_weights:
        overrides["pretrained"] = False
    return dataclasses.replace(task, **{k: v for k, v in overrides.items() if v is not None})
