"""Trains and scores one method with one seed."""

import contextlib
import copy
import gc
import json
import random
import time
import warnings
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_cdm.attachment.samples import to_numpy
from keras_cdm.callbacks import FactorScheduler, regularizers_of
from keras_cdm.comparison.arrays import Arrays
from keras_cdm.comparison.feeds import Feed
from keras_cdm.comparison.methods import Method
from keras_cdm.comparison.pipelines import Pipeline
from keras_cdm.comparison.report import Record
from keras_cdm.comparison.reuse import LARGEST, Pool
from keras_cdm.comparison.scoring import Scorer
from keras_cdm.comparison.starts import Builder, set_seed
from keras_cdm.layers.log import IdlePenaltyWarning


@dataclass
class Runner:
    builder: Builder
    train: Feed
    validation: Feed
    test: Feed | None
    scorer: Scorer
    pool: Pool
    fit_arguments: dict[str, Any]

    @property
    def pipelines(self) -> list[Pipeline]:
        return [x for x in (self.train, self.validation, self.test) if isinstance(x, Pipeline)]

    def run(self, method: Method, seed: int) -> Record:
        self.train.begin_epoch(0)
        model = self.builder.make(method, seed, self.train, self._is_light(method))
        model = self.pool.like(model, method.family)
        clock = _Clock(self.train, seed)
        history = self._fit(model, clock, self._is_light(method))
        score = self.scorer(model, self.validation)
        broken = any(np.isnan(weight.numpy()).any() for weight in model.trainable_weights)
        record = {
            "method": method.name,
            "rate": method.rate,
            "seed": seed,
            "batches": "".join(pipeline.recording for pipeline in self.pipelines) or None,
            "score": score,
            "test_score": self.test and self.scorer(model, self.test),
            "diverged": broken or not np.isfinite([score, *history.get("loss", [])]).all(),
            "seconds_per_step": min(clock.seconds, default=0.0),
            "history": json.loads(json.dumps(history, default=lambda x: to_numpy(x).tolist())),
        }
        if model not in self.pool.kept.values():
            self.scorer.judges.pop(model, None)
        if model.count_params() > LARGEST:
            del model, clock
            gc.collect()  # models hold cycles, and the next one needs their memory
        return record

    def _is_light(self, method: Method) -> bool:
        """Whether TensorFlow's seed is idle: Keras's own layers and these batches never use it."""
        direct = isinstance(self.train, Arrays) and self.train.batched
        return direct and method.family in self.pool.kept

    def _fit(self, model: keras.Model, clock: _Clock, lightly: bool) -> dict[str, Any]:
        train, validation = self.train, self.validation
        arguments = {**self.fit_arguments, **train.arguments(), "steps_per_epoch": train.steps}
        if train.batched:
            arguments["shuffle"] = False  # the feed does that
        callbacks = _copies(arguments.pop("callbacks"), [p.source for p in self.pipelines])
        regularizers = set(regularizers_of(model))
        if not regularizers and getattr(model, "pending_factor", None) is None:
            callbacks = [each for each in callbacks if not isinstance(each, FactorScheduler)]
        if callbacks:  # otherwise nothing reads the validation logs
            arguments["validation_data"] = validation.packed()
            arguments["validation_batch_size"] = validation.batch_size
            arguments["validation_steps"] = validation.steps
        # The epoch's batches are drawn last, as the user's callbacks may steer the pipeline.
        last = keras.callbacks.LambdaCallback(on_epoch_begin=clock.start_epoch)
        set_seed(clock.seed, lightly and not callbacks)
        with warnings.catch_warnings():
            if len(regularizers) < 2:  # without a graph, only training shows that it is idle
                warnings.simplefilter("error", IdlePenaltyWarning)
            elif getattr(model, "frozen_sites", None):
                warnings.simplefilter("ignore", IdlePenaltyWarning)
            arguments = {key: value for key, value in arguments.items() if value is not None}
            return model.fit(**arguments, callbacks=[clock, *callbacks, last], verbose=0).history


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


class _Clock(keras.callbacks.Callback):
    """Sets each epoch's batches, and times its steps without stopping after any of them."""

    def __init__(self, feed: Feed, seed: int) -> None:
        super().__init__()
        self.feed, self.seed, self.seconds = feed, seed, list[float]()
        self.seeds = random.Random(seed)
        self.start: float | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self.params["steps"] = self.params["steps"] or self.feed.length  # all callbacks share this
        self._reseed()

    def start_epoch(self, epoch: int, logs: Any = None) -> None:
        self.feed.begin_epoch(len(self.seconds))
        self._reseed()
        self.start = time.perf_counter()

    def on_test_begin(self, logs: Any = None) -> None:
        self.on_epoch_end(0)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.start is not None:
            steps = self.feed.length or self.params["steps"] or 1
            self.seconds.append((time.perf_counter() - self.start) / steps)
        self.start = None

    def _reseed(self) -> None:
        """Only some runs draw random numbers to record an epoch, or to look at a first batch."""
        set_seed(self.seeds.getrandbits(32), lightly=True)
