"""Trains and scores one method with one seed."""

import copy
import gc
import json
import random
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_cdm import backend, compiling
from keras_cdm.callbacks import FactorScheduler, regularizers_of
from keras_cdm.comparison.feeds import Feed
from keras_cdm.comparison.methods import Method, scale_rate
from keras_cdm.comparison.reuse import Pool
from keras_cdm.comparison.scoring import Scorer
from keras_cdm.penalty_log import IdlePenaltyWarning, idle_advice


def make(
    build: Callable[[], keras.Model], method: Method, seed: int, lightly: bool = False
) -> keras.Model:
    """A new model for the method, whose initial weights and dropout masks depend on the seed."""
    _set_seed(seed, lightly)
    baseline = build()
    if not (isinstance(baseline, keras.Model) and baseline.compiled and baseline.optimizer):
        raise ValueError(
            "`build` must return a compiled model: call `model.compile(...)` in it. "
            f"Received: {baseline!r}"
        )
    _steady_names(baseline)
    model = method.apply(baseline)
    if not (isinstance(model, keras.Model) and model.compiled):
        raise ValueError(
            f"Method {method.name!r} must return a compiled model. Received: {model!r}. "
            + compiling.ADVICE * (compiling.arguments(baseline) is None)
        )
    if frozen := getattr(model, "frozen_sites", None):
        raise ValueError(f"Method {method.name!r}, at {frozen}, {idle_advice()}")
    if method.rate != 1:
        scale_rate(model.optimizer, method.rate)
    return model


def _set_seed(seed: int, lightly: bool) -> None:
    """Setting TensorFlow's seed makes it optimise every graph again, so `lightly` does not."""
    if not lightly:
        keras.utils.set_random_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    backend.seed_loaders(seed)


def _steady_names(model: keras.Model) -> None:
    """Each build's `AUC()` has a new name, auc_1, auc_2, …, which monitors would not find."""
    options, counts, renamed = compiling.arguments(model) or {}, Counter[str](), False
    for metric in keras.tree.flatten([options.get("metrics"), options.get("weighted_metrics")]):
        stem = re.sub(r"_\d+$", "", getattr(metric, "name", ""))
        if stem.replace("_", "") == type(metric).__name__.lower():
            name = f"{stem}_{counts[stem]}" if counts[stem] else stem
            renamed, metric.name = renamed or name != metric.name, name
            counts[stem] += 1
    if renamed:
        keras.Model.compile(model, **{**options, "optimizer": model.optimizer})


@dataclass
class Runner:
    build: Callable[[], keras.Model]
    train: Feed
    validation: Feed
    test: Feed | None
    scorer: Scorer
    fit_arguments: dict[str, Any]
    pool: Pool = field(default_factory=Pool)
    light: dict[str, bool] = field(default_factory=dict)  # families that need no TensorFlow seed

    def run(self, method: Method, seed: int) -> dict[str, Any]:
        lightly = self.light.get(method.family, False)
        fresh = make(self.build, method, seed, lightly)
        if self.train.dataset is not None and method.family not in self.light:
            twin = make(self.build, method, seed, lightly=True).get_weights()
            self.light[method.family] = all(map(np.array_equal, fresh.get_weights(), twin))
        model = self.pool.like(fresh, method.family)
        if model not in self.pool.kept.values():  # only Keras's own layers are known to need none
            self.light[method.family] = False
        arguments = {**self.fit_arguments, **self.train.arguments(), "verbose": 0}
        callbacks = copy.deepcopy(arguments.pop("callbacks"))
        if not any(regularizers_of(model)):
            callbacks = [each for each in callbacks if not isinstance(each, FactorScheduler)]
        if callbacks:  # otherwise nothing reads the validation logs
            arguments.setdefault("validation_batch_size", self.fit_arguments.get("batch_size"))
            arguments["validation_data"] = self.validation.as_validation()
        self.train.begin_epoch(0)
        clock = _Clock(self.train, seed)

        _set_seed(seed, lightly and not callbacks)
        with warnings.catch_warnings():
            warnings.simplefilter("error", IdlePenaltyWarning)  # where no graph showed it before
            history = model.fit(**arguments, callbacks=[clock, *callbacks]).history
        score = self.scorer(model, self.validation)
        record = {
            "method": method.name,
            "rate": method.rate,
            "seed": seed,
            "batches": self.train.name,
            "score": score,
            "test_score": self.test and self.scorer(model, self.test),
            "diverged": not np.isfinite([score, *history.get("loss", [])]).all(),
            "seconds_per_step": min(clock.seconds, default=0.0),
            "history": json.loads(json.dumps(history, default=_to_list)),
        }
        if model not in self.pool.kept.values():
            del model, fresh, clock, callbacks
            gc.collect()  # models hold cycles, and the next one needs their memory
        return record


def _to_list(value: Any) -> Any:
    return keras.ops.convert_to_numpy(value).tolist()


class _Clock(keras.callbacks.Callback):
    """Sets each epoch's batches, and times its steps without stopping after any of them."""

    def __init__(self, feed: Feed, seed: int) -> None:
        super().__init__()
        self.feed, self.seed, self.seconds = feed, seed, list[float]()
        self.start: float | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.feed.begin_epoch(epoch)
        # Before a model's first epoch, Keras may or may not draw a batch to look at.
        _set_seed(
            int(np.random.SeedSequence([self.seed, epoch]).generate_state(1)[0]), lightly=True
        )
        self.feed.reshuffle()
        self.start = time.perf_counter()

    def on_test_begin(self, logs: Any = None) -> None:
        self.on_epoch_end(0)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.start is not None:
            steps = self.params["steps"] or sum(1 for _ in self.feed.batches())
            self.seconds.append((time.perf_counter() - self.start) / steps)
        self.start = None
