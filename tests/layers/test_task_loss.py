"""What the penalties are told of each kind of loss."""

import numpy as np
import pytest
from keras import losses, ops

from keras_cdm.layers.task_loss import TaskLoss, describe, measure_pull


@pytest.mark.parametrize(
    "loss, ending, expected",
    [
        ("sparse_categorical_crossentropy", None, TaskLoss(1, False, True)),
        (losses.CategoricalCrossentropy(from_logits=True), None, TaskLoss(1, False, False)),
        ("categorical_focal_crossentropy", "softmax", TaskLoss(1 / 8, False, True)),
        ("binary_crossentropy", None, TaskLoss(1 / 4, True, True)),
        (losses.BinaryFocalCrossentropy(), "sigmoid", TaskLoss(1 / 32, True, True)),
        ("hinge", "neither", TaskLoss(1 / 4, True, False)),
        ("mse", "softmax", TaskLoss(1 / 4, True, True)),
        ("mse", "sigmoid", TaskLoss(1 / 4, True, True)),
        (lambda y, p: p, "sigmoid", TaskLoss(1, True, True)),
        (lambda y, p: p, None, TaskLoss(1, None, False)),
    ],
)
def test_a_loss_of_four_outputs(loss, ending, expected):
    assert describe(loss, 4, ending) == expected


def on_probabilities(y, p):
    return ops.mean(ops.square(y - p), axis=-1)


def on_logits(y, z):
    return on_probabilities(y, ops.softmax(z))


def own_binary_crossentropy(y, p):
    assert ops.all((p > 0) & (p < 1))  # torch's stops the process's GPU otherwise
    return losses.binary_crossentropy(y, p)


LOGITS = np.random.default_rng(0).normal(size=(4, 100)).astype("float32")
ENDINGS = {"softmax": ops.softmax, "sigmoid": ops.sigmoid, "neither": ops.convert_to_tensor}


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize(
    "loss, ending, pull",
    [
        # The slopes of squared error sum to 4 (K − 1) / K³.
        (on_probabilities, "softmax", 8 * 99e-6),
        (on_logits, "neither", 8 * 99e-6),
        (on_probabilities, "sigmoid", 1),
        (lambda y, p: losses.categorical_crossentropy(y, p), "softmax", 1),
        (lambda y, z: losses.categorical_crossentropy(y, z, from_logits=True), "neither", 1),
        (lambda y, z: losses.binary_crossentropy(y, z, from_logits=True), "neither", 1),
        (own_binary_crossentropy, "sigmoid", 1),
        (own_binary_crossentropy, "softmax", 4 / 100),
    ],
)
def test_the_pull_of_a_loss_on_a_hundred_outputs(loss, ending, pull, hidden):
    measured = measure_pull(loss, 100, None if hidden else ending, (None, 100))
    assert float(measured.at(ENDINGS[ending](LOGITS))) == pytest.approx(pull, rel=0.02)
