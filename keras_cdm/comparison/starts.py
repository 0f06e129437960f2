"""Makes each run's model, so that all runs of a seed start alike whatever `build` shares."""

import contextlib
import io
import random
import re
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_cdm import _backend
from keras_cdm.attachment import fit_head
from keras_cdm.callbacks import regularizers_of
from keras_cdm.comparison.feeds import Feed
from keras_cdm.comparison.methods import Method, compile_arguments, scale_rate
from keras_cdm.comparison.pipelines import Pipeline
from keras_cdm.comparison.reuse import copy_values, describe
from keras_cdm.layers.log import idle_advice


class Builder:
    def __init__(self, build: Callable[[], keras.Model]) -> None:
        self.build = build
        self.seed: int | None = None  # the latest, whose first model had these values and config
        self.values, self.config = list[np.ndarray](), ""
        self.made = weakref.WeakValueDictionary[int, Any]()  # the parts of earlier models
        self.shared: dict[int, tuple[keras.Variable, Any]] = {}  # each with its first value
        self.same_weights = False  # whether the last two seeds gave the same initial weights

    def make(
        self, method: Method, seed: int, train: Feed | None = None, tensorflow: bool = False
    ) -> keras.Model:
        """A new model for the method. `fit_head` reads `train`, and is skipped without it."""
        self.restore()
        set_seed(seed, tensorflow)
        baseline = self.build()
        if not (isinstance(baseline, keras.Model) and baseline.compiled and baseline.optimizer):
            raise ValueError(
                "`build` must return a compiled model: call `model.compile(...)` in it. "
                f"Received: {baseline!r}"
            )
        self._start_alike(baseline, seed)
        _renumber_metrics(baseline)
        optimizer = baseline.optimizer
        if method.head_data and train:
            _fit_head(baseline, train)
        model = method.apply(baseline)
        if getattr(model, "original", None) is baseline and not model.compiled:
            keras.Model.compile(model, **compile_arguments(baseline))
        if not (isinstance(model, keras.Model) and model.compiled and model.optimizer):
            raise ValueError(
                f"Method {method.name!r} must return a compiled model. Received: {model!r}"
            )
        frozen = getattr(model, "frozen_sites", None)
        if frozen and len(frozen) == len(model.regularizers):
            raise ValueError(f"Method {method.name!r}, at {frozen}, {idle_advice()}")
        self._note_shared(model, method)
        _carry_state(optimizer, model)
        if method.rate != 1:
            scale_rate(model, method.rate)
        return model

    def restore(self) -> None:
        """Even a frozen layer has state that training moves, such as its dropout's seed."""
        for variable, value in self.shared.values():
            variable.assign(value)

    def _start_alike(self, baseline: keras.Model, seed: int) -> None:
        if seed != self.seed:
            values = [variable.numpy() for variable in baseline.variables]
            pairs = zip(baseline.variables, values, self.values, strict=False)
            equal = [np.array_equal(new, old) for variable, new, old in pairs if variable.trainable]
            self.same_weights = bool(equal) and all(equal)
            self.seed, self.values, self.config = seed, values, describe(baseline)
        elif len(baseline.variables) != len(self.values) or (
            self.shared and describe(baseline) != self.config
        ):
            raise ValueError(
                "`build` gave two different models for one seed. If a method, a callback or a "
                "first call changed a layer that all runs share, make that layer inside `build`."
            )
        else:  # `build` may draw from a generator that no seed reaches
            copy_values(self.values, baseline.variables)

    def _note_shared(self, model: keras.Model, method: Method) -> None:
        """Refuse what an earlier run trained, and remember the frozen values that runs share."""
        parts = [model.optimizer, *regularizers_of(model), *model.variables]
        for part in (part for part in parts if id(part) in self.made):
            if not isinstance(part, keras.Variable) or part.trainable:
                raise ValueError(
                    f"`build` and the methods must make a new model each time, but {method.name!r} "
                    f"trains the {type(part).__name__} {part.name!r} of an earlier one. Make the "
                    "layers, the regularizers and the optimizer inside those functions."
                )
            self.shared.setdefault(id(part), (part, part.numpy()))
        self.made.update({id(part): part for part in parts})


def set_seed(seed: int, tensorflow: bool = False) -> None:
    """TensorFlow's seed is set only on request, as it then optimises every graph again."""
    if tensorflow:
        keras.utils.set_random_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    _backend.seed_loaders(seed)


def is_trained(optimizer: keras.Optimizer) -> bool:
    return optimizer.built and bool(optimizer.iterations.numpy())


def _fit_head(model: keras.Model, train: Feed) -> None:
    if isinstance(train, Pipeline) and train.limit:
        raise ValueError("With `steps_per_epoch`, an epoch is not one pass over the data.")
    x, y, weights = (train.packed(), None, None) if isinstance(train, Pipeline) else train.data
    with contextlib.redirect_stdout(io.StringIO()):  # it shows a progress bar
        fit_head(model, x, y, sample_weight=weights)


def _carry_state(source: keras.Optimizer, model: keras.Model) -> None:
    """A loaded optimizer has state, which a method that compiles again would lose."""
    fresh = model.optimizer
    if is_trained(source) and type(fresh) is type(source) and not is_trained(fresh):
        if not fresh.built:
            fresh.build(model.trainable_variables)
        old, new = ([v for v in o.variables if v.name != "learning_rate"] for o in (source, fresh))
        if [v.shape for v in old] == [v.shape for v in new]:
            copy_values(old, new)


def _renumber_metrics(model: keras.Model) -> None:
    """Each build's `AUC()` has a new name, auc_1, auc_2, …, which monitors would not find."""
    options, counts, renamed = {}, Counter[str](), False
    with contextlib.suppress(ValueError):
        options = compile_arguments(model)
    for metric in keras.tree.flatten([options.get("metrics"), options.get("weighted_metrics")]):
        stem = re.sub(r"_\d+$", "", getattr(metric, "name", ""))
        if stem.replace("_", "") == type(metric).__name__.lower():
            name = f"{stem}_{counts[stem]}" if counts[stem] else stem
            renamed, metric.name = renamed or name != metric.name, name
            counts[stem] += 1
    if renamed:
        keras.Model.compile(model, **options)
