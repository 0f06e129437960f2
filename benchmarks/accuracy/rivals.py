"""Other regularizers, as methods for `compare`. Each takes a `Sequential` that gives logits."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_cdm
from keras_cdm.attachment import compiling
from keras_cdm.comparison.methods import smooth
from keras_cdm.layers import Regularization
from keras_cdm.layers.base import serializable
from keras_cdm.penalties.penalty import Penalty


def recompiled(model: keras.Model, like: keras.Model, **changes: Any) -> keras.Model:
    model.compile(**{**compiling.arguments(like), **changes})
    return model


def smoothing(model: keras.Model, amount: float) -> keras.Model:
    """Any cross-entropy, with label smoothing."""
    if model.loss == "categorical_focal_crossentropy":
        loss = keras.losses.CategoricalFocalCrossentropy(label_smoothing=amount)
        return recompiled(model, model, loss=loss)
    return smooth(model, amount)


def generalised_cross_entropy(model: keras.Model, q: float) -> keras.Model:
    """Zhang and Sabuncu (2018)."""
    loss = keras.losses.CategoricalGeneralizedCrossEntropy(q)

    def from_logits(labels: Any, logits: Any) -> Any:
        return loss(ops.argmax(labels, -1), ops.softmax(logits))

    return recompiled(model, model, loss=from_logits)


def dropout(model: keras.Model, rate: float) -> keras.Model:
    *body, head = model.layers
    stack = [keras.Input(model.input_shape[1:]), *body, keras.layers.Dropout(rate), head]
    return recompiled(keras.Sequential(stack), model)


class MixUp(keras.Model):
    """Zhang et al. (2018), on what enters the layers that train."""

    def __init__(self, model: keras.Model, alpha: float) -> None:
        super().__init__(model.inputs[0], model.outputs[0])
        # One share for each step, read by the step's number.
        self.shares = np.random.beta(alpha, alpha, 4096).astype("float32")

    def train_step(self, *args: Any) -> Any:
        *state, (x, y, *_) = args  # JAX passes its state first, which holds the step's number
        step = state[0][2][0] if state else self.optimizer.iterations
        share = ops.take(self.shares, ops.cast(step, "int32") % len(self.shares))
        x, y = (share * part + (1 - share) * ops.roll(part, 1, 0) for part in (x, y))
        return super().train_step(*state, (x, y))


def mixup(model: keras.Model, alpha: float) -> keras.Model:
    return recompiled(MixUp(model, alpha), model)


def supervised_contrastive(rows: Any, labels: Any, temperature: float = 0.1) -> Any:
    """Khosla et al. (2020), with one view and no projection."""
    rows, others = ops.normalize(rows), 1 - ops.eye(rows.shape[0])
    odds = ops.log_softmax(rows @ ops.transpose(rows) / temperature - 1e9 * (1 - others))
    pairs = labels @ ops.transpose(labels) * others
    return -ops.mean(ops.sum(pairs * odds, 1) / ops.maximum(ops.sum(pairs, 1), 1))


def within_class_variance(rows: Any, labels: Any) -> Any:
    """Choi and Rhee's cw-VR (2019), which is center loss with the batch's own centres."""
    pairs = labels @ ops.transpose(labels)
    return ops.mean(ops.square(rows - pairs @ rows / ops.sum(pairs, 1, keepdims=True)))


def coding_rate(rows: Any, labels: Any, distortion: float = 0.5) -> Any:
    """MCR² (Yu et al., 2020), over the batch size. The classes' matrices are blocks of one."""
    rows, (size, units) = ops.normalize(rows), rows.shape
    gram, pairs = rows @ ops.transpose(rows) * units / distortion, labels @ ops.transpose(labels)
    counts = ops.sum(pairs, 1)
    whole, blocks = (
        ops.log(ops.diagonal(ops.cholesky(ops.eye(size) + matrix)))
        for matrix in (gram / size, gram * pairs / counts)
    )
    return ops.mean(blocks * counts / size - whole)


FORMULAS = {f.__name__: f for f in (supervised_contrastive, within_class_variance, coding_rate)}


@serializable
class FeaturePenalty(Regularization):
    """One of `FORMULAS`, at the site that our own layer gets."""

    needs_labels = True

    def __init__(self, formula: str, factor: float, **kwargs: Any) -> None:
        super().__init__(factor, **{"data_format": None, "synchronized": True, **kwargs})
        self.formula = formula

    def penalty(self, batch: Any) -> Penalty:
        value = FORMULAS[self.formula](batch.rows, batch.labels)
        return Penalty(value, ops.zeros((), "bool"))

    def get_config(self) -> dict[str, Any]:
        return {"formula": self.formula, **super().get_config()}


def on_features(formula: Callable[..., Any]) -> Callable[[keras.Model, float], keras.Model]:
    return lambda model, factor: keras_cdm.attach(model, FeaturePenalty(formula.__name__, factor))
