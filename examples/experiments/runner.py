"""Trains one network per run, and keeps each result so that an interrupted study resumes."""

import argparse
import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

import keras_cdm
from examples.experiments import data, networks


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
    learning_rate: float = 1e-3
    cosine: bool = False
    augment: bool = False
    wrong_labels: float = 0.0
    test_noise: float = 0.0
    pretrained: bool = True
    validate: bool = False  # score on unused training samples, and leave the test set alone
    monitor_every: int | None = None


@dataclass(frozen=True)
class Method:
    kind: str = "none"
    strength: float = 0.0


@dataclass(frozen=True)
class Run:
    task: Task
    method: Method
    seed: int


def regularizer(method: Method, width: int) -> keras.layers.Layer | None:
    factor = method.strength
    return {
        "decov": lambda: keras_cdm.DeCovRegularization(factor),
        "edm": lambda: keras_cdm.EDMRegularization(factor, groups=8 if width % 10 else 10),
        "paper": lambda: keras_cdm.CDMRegularization(factor, floor=None),
        "cdm": lambda: keras_cdm.CDMRegularization(factor),
        "logdet": lambda: keras_cdm.LogDetCDMRegularization(factor),
        "untrimmed": lambda: keras_cdm.LogDetCDMRegularization(factor, trim=None),
        **dict.fromkeys(["none", "dropout", "smoothing"], lambda: None),
    }[method.kind]()


def train(run: Run, folder: Path | None, verbose: int = 0) -> dict[str, Any]:
    """Return accuracies in percent. Runs with one seed share initial weights and batches."""
    task, method = run.task, run.method
    pool, test = data.load(task.dataset, folder, task.image_size)
    classes = int(pool.y.max()) + 1
    size = task.train_size or (len(pool.y) * 2 // 3 if task.validate else None)
    samples = data.mislabel(pool.take(slice(size)), task.wrong_labels, classes)
    if task.validate:
        test = pool.take(slice(len(samples.y), None))
    test = test.take(slice(task.test_size))

    keras.backend.clear_session()
    keras.utils.set_random_seed(run.seed)
    # An explicit seed keeps Dropout from shifting the seeds of the initializers.
    dropout = (
        keras.layers.Dropout(method.strength, seed=run.seed) if method.kind == "dropout" else None
    )
    model = networks.build(
        task.network, task.site, pool.x.shape[1:], task.enlarge, classes, task.pretrained, dropout
    )
    layer = regularizer(method, model.get_layer(networks.SITE).output.shape[-1])
    trainer = model if layer is None else keras_cdm.attach(model, {networks.SITE: layer})

    one_hot, loss = None, keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if method.kind == "smoothing":
        one_hot = classes
        loss = keras.losses.CategoricalCrossentropy(True, label_smoothing=method.strength)
    batches = data.Batches(samples, task.batch_size, run.seed, task.augment, one_hot)
    rate: Any = task.learning_rate
    if task.cosine:
        rate = keras.optimizers.schedules.CosineDecay(rate, task.epochs * len(batches))
    trainer.compile(keras.optimizers.Adam(rate), loss)

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=batches.start_epoch)]
    if task.monitor_every:
        x, y = samples.take(slice(1024))
        monitor = keras_cdm.CovarianceMonitor(
            networks.SITE, data.scale(x), y, every=task.monitor_every
        )
        callbacks.append(monitor)
    trainer.fit(batches, epochs=task.epochs, shuffle=False, callbacks=callbacks, verbose=verbose)

    def accuracy(x: np.ndarray, y: np.ndarray) -> float:
        logits = [model.predict_on_batch(x[start : start + 500]) for start in range(0, len(x), 500)]
        return round(100 * float(np.mean(np.concatenate(logits).argmax(axis=1) == y)), 3)

    result: dict[str, Any] = {"test": accuracy(data.scale(test.x), test.y)}
    if task.test_noise:
        seen, noisy = (
            samples.take(slice(len(test.y))),
            data.add_noise(data.scale(test.x), task.test_noise),
        )
        result["train"] = accuracy(data.scale(seen.x), seen.y)
        result["noisy"] = accuracy(noisy, test.y)
        result["clipped"] = accuracy(noisy.clip(-1, 1), test.y)
    if task.monitor_every:
        result["monitor"] = monitor.history
    return result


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
    parser.add_argument("--random-weights", action="store_true", help="download no weights")
    parser.add_argument("--verbose", type=int, default=0, help="1 shows each run's progress bars")


def scaled(task: Task, options: argparse.Namespace) -> Task:
    """Apply the command line's overrides."""
    overrides = {name: getattr(options, name) for name in ("epochs", "train_size", "test_size")}
    if options.random_weights:
        overrides["pretrained"] = False
    return dataclasses.replace(task, **{k: v for k, v in overrides.items() if v is not None})


def results(runs: Iterable[Run], options: argparse.Namespace) -> dict[Run, dict[str, Any]]:
    """Train the runs that `runs.jsonl` in the output folder does not hold yet."""
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "runs.jsonl"
    path.touch()
    found = {}
    for run in (progress := tqdm(list(dict.fromkeys(runs)), unit="run")):
        key = {**dataclasses.asdict(run), "data": str(options.data)}
        # Read afresh, as other processes may share the file. A line cut short has no "}" ending.
        lines = [line for line in path.read_text().splitlines() if line.endswith('"done": true}')]
        record = next((r for r in map(json.loads, lines) if r["run"] == key), None)
        if record is None:
            progress.set_description(f"{run.task.dataset} {run.task.network} {run.method.kind}")
            record = {"run": key, "result": train(run, options.data, options.verbose), "done": True}
            with path.open("a") as file:
                file.write("\n" + json.dumps(record))
        found[run] = record["result"]
    return found


def markdown_table(rows: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    )
