"""`attach`: adds regularizers to an existing model."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import keras

from keras_cdm import _checks
from keras_cdm.attachment import compiling
from keras_cdm.attachment.trainer import AttachedModel, check_overrides
from keras_cdm.layers import Regularization
from keras_cdm.layers.log import PenaltyLog
from keras_cdm.layers.stateful import FACTOR


def attach(
    model: keras.Model,
    regularizers: Regularization | Mapping[str, Regularization] | None = None,
    *,
    factor: float | None = None,
    target: str | int | None = None,
) -> AttachedModel:
    """Return a model that trains `model`'s weights with a penalty, from plain `fit(x, y)`.

    `model` keeps its structure. If it is compiled, so is the result, with a fresh optimizer,
    unless a metric or a schedule cannot be copied: `fit` then asks you to `compile` the result.

    Args:
        model: A Functional, Sequential or subclassed model.
        regularizers: By default, `PrototypeRegularization` at up to three depths of a model with
            convolutional or sequence blocks, and `LogitVarianceRegularization` for a dense one.
            Or one regularizer, for the features that enter the model's last layer with weights.
            Or a dict from the name of a layer to the regularizer of its output. Layers of nested
            models go by their name or, if that is ambiguous, a path such as `"backbone/conv1"`.
            `"name:input"` means a layer's input.
        factor: The weight of each of the default's layers, if not 4.
        target: For a model with several outputs, the name or position of the one whose targets
            are the classes.

    >>> hidden = keras.layers.Dense(16, "relu", name="hidden")
    >>> model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(3, name="head")])
    >>> trainer = attach(model)
    >>> list(trainer.regularizers), trainer.original is model
    (['head'], True)
    """
    _check_model(model)
    if regularizers is None:
        factor = FACTOR if factor is None else _checks.number("factor", factor, minimum=0)
        trainer = AttachedModel(model, {}, target, factor=factor)
    elif factor is not None:
        raise ValueError(
            "`factor` is for the default. Give a regularizer its own, as in "
            f"`CDMRegularization({factor})`. Received: regularizers={regularizers!r}"
        )
    else:
        trainer = AttachedModel(model, _by_site(regularizers), target)
    _name_logs(model, list(trainer.regularizers.values()))
    if options := compiling.arguments(model):
        trainer.compile(**options)
    return trainer


def with_labels(x: Any, y: Any, sample_weight: Any = None) -> tuple[Any, ...]:
    """Repeat a batch's targets as a second input, for a hand-built model: `dataset.map(...)`.

    >>> with_labels("x", "y")
    (('x', 'y'), 'y')
    """
    return keras.utils.pack_x_y_sample_weight((x, y), y, sample_weight)


def _by_site(regularizers: Any) -> Mapping[Any, Regularization]:
    if isinstance(regularizers, Regularization):
        return {None: regularizers}
    if not (
        isinstance(regularizers, Mapping)
        and regularizers
        and all(isinstance(layer, Regularization) for layer in regularizers.values())
    ):
        raise TypeError(
            "Expected a regularizer, or a dict such as "
            '`{"layer_name": keras_cdm.CDMRegularization()}`. '
            f"Received: regularizers={regularizers!r}"
        )
    return regularizers


def _name_logs(model: keras.Model, layers: list[Regularization]) -> None:
    """Number automatic names within the trainer, so that its log keys depend on it alone."""
    own = {log for log in model.metrics if isinstance(log, PenaltyLog)}
    names = sorted(log.name for log in own | {x.log for x in layers if x.name_given})
    if len(set(names)) < len(names):
        raise ValueError(
            f"Regularizers need distinct names, which label their logs. Received: {names}"
        )
    for layer in layers:
        if not layer.name_given:
            stem = re.sub(r"_\d+$", "", layer.name)
            numbered = (f"{stem}_{number}" if number else stem for number in itertools.count())
            layer.name = layer.log.name = next(name for name in numbered if name not in names)
            layer.name_given = True
            names.append(layer.name)


def _check_model(model: keras.Model) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a Keras model. Received: model={model!r}")
    if isinstance(model, AttachedModel):
        raise ValueError(
            "This model is already attached. Attach all regularizers at once, to `detach(model)`."
        )
    check_overrides(model)
