"""Trains and scores one method with one seed."""

import contextlib
import copy
import gc
import json
import random
import time
import uuid
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_cdm.attachment.samples import to_numpy
from keras_cdm.callbacks import FactorScheduler, regularizers_of
from keras_cdm.comparison.feeds import Feed
from keras_cdm.comparison.methods import BASELINE, Method
from keras_cdm.comparison.pipelines import Pipeline
from keras_cdm.comparison.report import Record
from keras_cdm.comparison.reuse import LARGEST, Pool
from keras_cdm.comparison.scoring import Scorer
from keras_cdm.comparison.starts import Builder, set_seed


@dataclass
class Runner:
    builder: Builder
    train: Feed
    validation: Feed
    test: Feed | None
    scorer: Scorer
    pool: Pool
    fit_arguments: dict[str, Any]
    verbose: bool

    def __post_init__(self) -> None:
        feeds = (self.train, self.validation, self.test)
        self.pipelines = [feed for feed in feeds if isinstance(feed, Pipeline)]
        self.recording = uuid.uuid4().hex[:8] if self.pipelines else None

    def run(self, method: Method, seed: int, purpose: str = "") -> Record:
        # Keras's own layers and our dataset of arrays never use TensorFlow's seed.
        seed_tensorflow = not (self.train.is_own_dataset and method.family in self.pool)
        control = _EpochControl(self.train, seed)
        model = self.builder.make(method, seed, self.train, seed_tensorflow)
        model = self.pool.like(model, method.family)
        set_seed(seed, seed_tensorflow or bool(self.fit_arguments["callbacks"]))
        history = self._fit(model, control)
        if method.built_in:
            model = self.pool.without_penalty(model, BASELINE)
        score = self.scorer(model, self.validation)
        broken = any(np.isnan(weight.numpy()).any() for weight in model.trainable_weights)
        record = {
            "method": method.name,
            "rate": method.rate,
            "seed": seed,
            "batches": self.recording,
            "score": score,
            "test_score": self.test and self.scorer(model, self.test),
            "diverged": broken or not np.isfinite([score, *history.get("loss", [])]).all(),
            "seconds_per_step": min(control.seconds, default=0.0),
            "history": json.loads(json.dumps(history, default=lambda x: to_numpy(x).tolist())),
        }
        if self.verbose:
            print(f"Seed {seed}, {method.name}{purpose}: {score:.4f}", flush=True)
        if model not in self.pool.values():
            self.scorer.plain_losses.pop(model, None)
        if model.count_params() > LARGEST:
            del model, control
            gc.collect()  # models hold cycles, and the next one needs their memory
        return record

    def _fit(self, model: keras.Model, control: _EpochControl) -> dict[str, Any]:
        train, validation = self.train, self.validation
        arguments = {**self.fit_arguments, **train.arguments(), "steps_per_epoch": train.steps}
        if train.is_own_dataset or isinstance(train, Pipeline) and train.recorded:
            arguments["shuffle"] = False  # the feed does that
        callbacks = _copies(arguments.pop("callbacks"), [p.source for p in self.pipelines])
        if not list(regularizers_of(model)) and getattr(model, "pending_factor", None) is None:
            callbacks = [each for each in callbacks if not isinstance(each, FactorScheduler)]
        if callbacks:  # otherwise nothing reads the validation logs
            arguments["validation_data"] = validation.packed()
            arguments["validation_batch_size"] = validation.batch_size
            arguments["validation_steps"] = validation.steps
        # The epoch's batches are drawn last, as the user's callbacks may steer the pipeline.
        last = keras.callbacks.LambdaCallback(on_epoch_begin=control.start_epoch)
        arguments = {key: value for key, value in arguments.items() if value is not None}
        return model.fit(**arguments, callbacks=[control, *callbacks, last], verbose=0).history


def _copies(callbacks: list[Any], sources: list[Any]) -> list[Any]:
    """Deep copies, without the model of an earlier `fit`. Files and the like stay shared."""
    copies = list(map(copy.copy, callbacks))
    memo = dict(zip(map(id, callbacks + sources), copies + sources, strict=True))
    for callback in copies:
        keras.callbacks.Callback.set_model(callback, None)
        for name, value in vars(callback).items():
            with contextlib.suppress(Exception):  # each library raises its own
                vars(callback)[name] = copy.deepcopy(value, extended := dict(memo))
                memo = extended
    return copies


class _EpochControl(keras.callbacks.Callback):
    """Sets each epoch's batches and seed, and times its steps without waiting for any of them."""

    def __init__(self, feed: Feed, seed: int) -> None:
        super().__init__()
        self.pipeline = feed if isinstance(feed, Pipeline) else None
        self.seeds, self.seconds, self.start = random.Random(seed), list[float](), 0.0
        if self.pipeline:
            self.pipeline.begin_epoch(0)

    def on_train_begin(self, logs: Any = None) -> None:
        set_seed(self.seeds.getrandbits(32))  # only some runs drew numbers for a first batch

    def start_epoch(self, epoch: int, logs: Any = None) -> None:
        if self.pipeline:
            self.pipeline.begin_epoch(len(self.seconds))
        set_seed(self.seeds.getrandbits(32))  # only one run drew numbers to record the epoch
        self.start = time.perf_counter()

    def on_test_begin(self, logs: Any = None) -> None:
        self.on_epoch_end(0)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.start:
            steps = self.pipeline.length if self.pipeline else self.params["steps"]
            self.seconds.append((time.perf_counter() - self.start) / (steps or 1))
        self.start = 0.0
