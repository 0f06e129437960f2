"""Adds regularizers to an existing model, and takes them out again."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_cdm import compiling, graphs
from keras_cdm.layers import Regularization
from keras_cdm.penalty_log import PenaltyLog
from keras_cdm.prototype_layer import PrototypeRegularization
from keras_cdm.trainer import AttachedModel


def attach(
    model: keras.Model,
    regularizers: Regularization | Mapping[str, Regularization] | None = None,
    *,
    target: str | int | None = None,
) -> AttachedModel:
    """Return a model that trains `model`'s weights with a penalty, from plain `fit(x, y)`.

    `model` keeps its structure. If it is compiled, so is the result, with a fresh optimizer,
    unless a custom metric or schedule is not registered with Keras: `fit` then asks for `compile`.

    Args:
        model: A Functional, Sequential or subclassed model.
        regularizers: A regularizer for the features that enter the model's last layer with
            weights, by default `PrototypeRegularization()`. Or a dict from the name of a layer to
            the regularizer of its output. Layers of nested models go by their name or, if that is
            ambiguous, a path such as `"backbone/conv1"`. `"name:input"` means a layer's input.
        target: For a model with several outputs, the name or position of the one whose targets
            are the classes.

    >>> hidden = keras.layers.Dense(16, "relu", name="hidden")
    >>> model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(3)])
    >>> trainer = attach(model)
    >>> list(trainer.regularizers), detach(trainer) is model
    (['hidden'], True)
    """
    if regularizers is None:
        regularizers = PrototypeRegularization()
    by_site: Any = (
        {None: regularizers} if isinstance(regularizers, Regularization) else regularizers
    )
    _check(model, by_site)
    trainer = AttachedModel(model, by_site, target)
    if options := compiling.arguments(model):
        keras.Model.compile(trainer, **options)
    return trainer


def detach(model: keras.Model) -> keras.Model:
    """Return a stock Keras model with the same weights, no regularizers and no label inputs.

    Args:
        model: The result of `attach`, or a Functional or Sequential model built with the layers.
    """
    if isinstance(model, AttachedModel):
        model = model.original
    plain = graphs.without(model, Regularization) if graphs.has_graph(model) else model
    if hidden := {log.name for log in plain.metrics if isinstance(log, PenaltyLog)}:
        raise ValueError(
            f"Cannot remove {sorted(hidden)}, which a custom layer or model calls in its own code. "
            "Call regularizers in the functional graph, or add them with `attach`."
        )
    return plain


def with_labels(x: Any, y: Any, sample_weight: Any = None) -> tuple[Any, ...]:
    """Repeat a batch's targets as a second input, for a hand-built model: `dataset.map(...)`.

    >>> with_labels("x", "y")
    (('x', 'y'), 'y')
    """
    return keras.utils.pack_x_y_sample_weight((x, y), y, sample_weight)


def _check(model: keras.Model, regularizers: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a Keras model. Received: model={model!r}")
    if isinstance(model, AttachedModel):
        raise ValueError(
            "This model is already attached. Attach all regularizers at once, to `detach(model)`."
        )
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
    logs = {log for log in model.metrics if isinstance(log, PenaltyLog)}
    names = sorted(log.name for log in logs | {layer.log for layer in regularizers.values()})
    if len(set(names)) < len(names):
        raise ValueError(
            f"Regularizers need distinct names, which label their logs. Received: {names}"
        )
    steps = [
        name
        for name in ("train_step", "test_step", "predict_step")
        if graphs.overrides(model, name)
    ]
    if steps:
        raise ValueError(
            f"Expected a model that trains in Keras's steps. Received: a {type(model).__name__}, "
            f"which overrides {steps}. Attach to the network that your step runs, call it there as "
            '`network(x, labels=y, training=True)`, and add its `losses`. See "Custom training '
            'steps" in the manual.'
        )
