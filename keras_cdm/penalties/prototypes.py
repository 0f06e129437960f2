"""The prototype penalty: each row is pulled towards a remembered direction of its class."""

import math

from keras import ops

from keras_cdm._backend import Tensor, matmul
from keras_cdm.penalties.classes import nonzero
from keras_cdm.penalties.penalty import Penalty, at_least
from keras_cdm.penalties.targets import Targets

SHARPNESS = 1.5  # times ln max(K, 10), it turns similarities into logits
MEMORY = 0.9  # what is left of a prototype after a batch that holds its class
TINY = 1e-30  # keeps the slope of a square root finite


def prototype(features: Tensor, targets: Targets, prototypes: Tensor) -> tuple[Penalty, Tensor]:
    """b² · (−2 ln mean √p[label]), and the (K, D) prototypes for the next batch."""
    y, weights, count = targets.shares, targets.weights, prototypes.shape[0]
    x, constant = _standardized(features, weights)
    logits = SHARPNESS * math.log(max(count, 10)) * matmul(x, ops.transpose(_unit(prototypes)))
    p = targets.either(
        lambda: ops.softmax(logits)[None], lambda: ops.sigmoid(ops.stack([logits, -logits]))
    )
    # The root, and the mean inside the logarithm, mute rows that sit far from their label.
    overlap = targets.group_sum(weights * y * ops.sqrt(p + TINY))
    b = _balance(targets)
    value = ops.mean(b * b * -2 * ops.log(nonzero(overlap)))

    # Learning from the errors, not the class means, keeps similar classes' prototypes apart.
    errors = weights * (y[0] - p[0])
    kept = 1 - (1 - MEMORY) * ops.transpose(ops.sign(targets.counts[0]))
    updated = kept * prototypes + matmul(ops.transpose(errors), x)
    return Penalty(value, constant | (ops.sum(b) == 0)), updated


def _standardized(rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Centred rows of mean squared length 1, and whether they differ by no more than rounding."""
    mean = ops.sum(weights * rows, axis=0)
    centred = rows - mean
    variance = ops.sum(weights * (centred * centred - 1e-12 * mean * mean))
    constant = variance <= TINY
    return centred / ops.sqrt(ops.where(constant, ops.ones_like(variance), variance)), constant


def _unit(rows: Tensor) -> Tensor:
    """A class that the first batch lacks gets only rounding errors, which give it no direction."""
    squares = ops.sum(rows * rows, axis=1, keepdims=True)
    return rows * ops.rsqrt(squares + TINY) * ops.cast(squares > 1e-12, rows.dtype)


def _balance(targets: Targets) -> Tensor:
    """The entropy of the batch's classes, over the most that so many can have."""
    counts = targets.counts
    rows, classes = nonzero(targets.rows), targets.group_sum(ops.sign(counts))
    entropy = ops.log(rows) - targets.group_sum(counts * ops.log(nonzero(counts))) / rows
    return ops.cast(classes > 1, counts.dtype) * entropy / ops.log(at_least(classes, 2))
