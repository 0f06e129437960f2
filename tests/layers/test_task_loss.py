"""What the penalties are told of each kind of loss."""

import pytest
from keras import losses

from keras_cdm.layers.task_loss import TaskLoss, describe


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
