"""What the penalties are told of each kind of loss."""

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


@pytest.mark.parametrize(
    "loss, ending, pull",
    [
        # The slopes of squared error sum to 4 (K − 1) / K³.
        (on_probabilities, "softmax", 8 * 99e-6),
        (on_probabilities, None, 8 * 99e-6),
        (on_logits, "neither", 8 * 99e-6),
        (on_logits, None, 8 * 99e-6),
        (on_probabilities, "sigmoid", 1),
        (lambda y, p: losses.categorical_crossentropy(y, p), None, 1),
        (lambda y, z: losses.categorical_crossentropy(y, z, from_logits=True), None, 1),
        (lambda y, z: losses.binary_crossentropy(y, z, from_logits=True), "neither", 1),
    ],
)
def test_the_pull_of_a_loss_on_a_hundred_outputs(loss, ending, pull):
    assert measure_pull(loss, 100, ending, (None, 100)) == pytest.approx(pull, rel=0.02)
