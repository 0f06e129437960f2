"""One fine-tuning run: its settings, and how it is trained, scored and remembered."""

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

import keras_cdm
from benchmarks.accuracy import pretrained, rivals

STAGES = 25  # the learning rate changes so many times, so that one compiled step suits any length
PENALTIES: dict[str, Callable[[keras.Model], keras.Model]] = {
    "none": lambda model: keras.Model(model.input, model.output),
    "attach": keras_cdm.attach,
    "cdm": lambda model: keras_cdm.attach(model, keras_cdm.CDMRegularization()),
    "contrastive": lambda model: rivals.contrastive(model, 1.0),
}


class Run(NamedTuple):
    """First the head is set by `fit_head`, or trained for `head_steps`. Then everything trains."""

    rate: float = 0.0
    steps: int = 0
    frozen_norms: bool = False
    head_rate: float = 0.0
    head_steps: int = 0
    fit_head: bool = False
    smoothing: float = 0.0
    penalty: str = "none"
    factor: float | None = None  # if not the penalty's default


def share_of_rate(stage: int) -> float:
    """A short warm-up, and a cosine."""
    return min(1, (stage + 1) / 3) * (1 + math.cos(math.pi * stage / STAGES)) / 2


class Bench:
    """One task's data and model. All its runs share the model's weights, and reset them."""

    def __init__(self, name: str, data: Path, output: Path) -> None:
        self.task, self.path = pretrained.TASKS[name], output / name / "runs.jsonl"
        self.samples = dict(
            zip(("train", "validation", "test"), self.task.splits(name, data), strict=True)
        )
        keras.utils.set_random_seed(0)  # for dropout, so that a resumed run is still paired
        self.classes, self.model = self.task.classes, self.task.build()
        self.head = self.model.layers[-1]
        self.restore = restorer(self.model.variables)
        self.trainer, self.first_head = map(functools.cache, (self._trainer, self._first_head))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        records = map(json.loads, self.path.read_text().splitlines())
        self.scores = {(Run(**run), seed, split): score for run, seed, split, score in records}

    def score(self, run: Run, seed: int = 100, split: str = "validation") -> float:
        """The accuracy in percent, after the last step."""
        if (run, seed, split) not in self.scores:
            head = self.first_head(run._replace(**SECOND_PHASE), 0 if run.fit_head else seed)
            self.restore()
            self.head.set_weights(head)
            self.train(run, seed)
            x, y = self.samples[split]
            logits = predict(self.model, x)
            self.scores[run, seed, split] = score = 100 * float(np.mean(logits.argmax(1) == y))
            with self.path.open("a") as file:
                print(json.dumps([run._asdict(), seed, split, score]), file=file)
        return self.scores[run, seed, split]

    def train(self, run: Run, seed: int, head_alone: bool = False) -> None:
        rate, steps = (run.head_rate, run.head_steps) if head_alone else (run.rate, run.steps)
        if not steps:
            return
        for layer in self.model.layers[:-1]:
            layer.trainable = not head_alone
            for inner in getattr(layer, "layers", []):
                if run.frozen_norms and isinstance(inner, keras.layers.BatchNormalization):
                    inner.trainable = False
        trainer, restore = self.trainer(run.penalty, run.frozen_norms, head_alone)
        restore()
        keras.utils.set_random_seed(seed)
        if run.factor is not None:
            set_factor(trainer, run.factor)
        x, y = self.samples["train"]
        rows = (1 - run.smoothing) * np.eye(self.classes)[y] + run.smoothing / self.classes
        trainer.fit(
            pretrained.batches(x, rows.astype("float32"), 2 * seed + head_alone),
            epochs=STAGES,
            steps_per_epoch=steps // STAGES,
            callbacks=[keras.callbacks.LearningRateScheduler(lambda i: rate * share_of_rate(i))],
            shuffle=False,
            verbose=0,
        )

    def _first_head(self, run: Run, seed: int) -> list[np.ndarray]:
        self.restore()
        kernel = keras.initializers.GlorotUniform(seed)(self.head.kernel.shape)
        self.head.kernel.assign(kernel)
        if run.fit_head:
            keras_cdm.fit_head(self.model, *self.samples["train"])
        self.train(run, seed, head_alone=True)
        return self.head.get_weights()

    def _trainer(self, penalty: str, *frozen: bool) -> tuple[keras.Model, Callable[[], None]]:
        """A model for each way to train, and a call that resets the state that is its own."""
        trainer = PENALTIES[penalty](self.model)
        loss = keras.losses.CategoricalCrossentropy(from_logits=True)
        trainer.compile(keras.optimizers.AdamW(), loss)
        trainer.optimizer.build(trainer.trainable_variables)
        shared = set(map(id, self.model.variables))
        own = [variable for variable in trainer.variables if id(variable) not in shared]
        restore, layers = restorer(own + trainer.optimizer.variables), regularizers(trainer)
        factors = [layer.factor for layer in layers]

        def reset() -> None:
            restore()
            for layer, factor in zip(layers, factors, strict=True):
                layer.factor = factor

        return trainer, reset


# What does not bear on the head's phase. A penalty on frozen features would do nothing there.
SECOND_PHASE = {"rate": 0.0, "steps": 0, "frozen_norms": False, "penalty": "none", "factor": None}


def predict(model: keras.Model, x: np.ndarray) -> np.ndarray:
    """In whole batches, as a last, smaller one would be compiled anew."""
    filled = x[np.arange(math.ceil(len(x) / 32) * 32) % len(x)]
    return model.predict(filled, 32, verbose=0)[: len(x)]


def regularizers(trainer: keras.Model) -> list[keras.Layer]:
    return list(getattr(trainer, "regularizers", {}).values())


def set_factor(trainer: keras.Model, factor: float) -> None:
    for layer in regularizers(trainer):
        layer.factor = factor


def restorer(variables: list[keras.Variable]) -> Callable[[], None]:
    values = [np.array(variable.numpy()) for variable in variables]

    def restore() -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value.copy())

    return restore
