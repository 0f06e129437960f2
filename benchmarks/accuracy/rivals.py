"""Other regularizers, as methods for `compare`. Each takes a `Sequential` that gives logits."""

from typing import Any

import keras
from keras import ops

import keras_cdm
from keras_cdm.attachment import compiling
from keras_cdm.comparison.methods import smooth
from keras_cdm.layers import Regularization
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


def supervised_contrastive(rows: Any, labels: Any, temperature: float = 0.1) -> Any:
    """Khosla et al. (2020), with one view and no projection."""
    rows, others = ops.normalize(rows), 1 - ops.eye(rows.shape[0])
    odds = ops.log_softmax(rows @ ops.transpose(rows) / temperature - 1e9 * (1 - others))
    pairs = labels @ ops.transpose(labels) * others
    return -ops.mean(ops.sum(pairs * odds, 1) / ops.maximum(ops.sum(pairs, 1), 1))


@keras.saving.register_keras_serializable("benchmarks")
class ContrastiveRegularization(Regularization):
    needs_labels = True

    def __init__(self, factor: float, **kwargs: Any) -> None:
        super().__init__(factor, **{"data_format": None, "synchronized": True, **kwargs})

    def penalty(self, batch: Any) -> Penalty:
        return Penalty(supervised_contrastive(batch.rows, batch.labels), ops.zeros((), "bool"))


def contrastive(model: keras.Model, factor: float) -> keras.Model:
    """On the features that enter the head."""
    return keras_cdm.attach(model, ContrastiveRegularization(factor))
