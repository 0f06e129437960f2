"""The logit variance: each row's logits are pulled towards the running mean of its class."""

from typing import NamedTuple

from keras import ops

from keras_cdm._backend import Tensor, matmul
from keras_cdm.penalties.classes import nonzero
from keras_cdm.penalties.penalty import Penalty, at_most
from keras_cdm.penalties.targets import Targets

MEMORY = 8  # a class's mean is of about so many of its last rows


class Running(NamedTuple):
    means: Tensor  # (K, K) for a softmax: the logits of each class
    sigmoid_means: Tensor  # (2, 1, K) for sigmoids: each one's logit where it is yes, and no
    counts: Tensor  # (2, 1, K) the rows of each class so far


def logit_variance(logits: Tensor, targets: Targets, running: Running) -> tuple[Penalty, Running]:
    """e² · mean over rows of ln(1 + mean over classes of (z − m[label])²), and the next state."""
    y, weights = targets.shares, targets.weights
    counts = running.counts[: y.shape[0]]
    # A sigmoid's logit stands for two, (−z/2, z/2), which deviate from their means alike.
    z = targets.either(lambda: logits - ops.mean(logits, 1, keepdims=True), lambda: logits / 2)
    variance = targets.either(
        lambda: ops.mean(ops.square(z - matmul(y[0], running.means)), 1, keepdims=True),
        lambda: ops.square(z - ops.sum(y * running.sigmoid_means, 0)),
    )
    e = _evenness(targets, counts)
    seen = ops.sign(counts)  # a class not yet seen has no mean, and adds 0
    value = ops.mean(e * e * targets.group_sum(weights * y * seen * ops.log1p(variance)))

    running = _updated(running, z, targets)
    classes = targets.group_sum(ops.sign(running.counts[: y.shape[0]]))
    return Penalty(value, ops.all(classes < 2) | (targets.rows == 0)), running


def _evenness(targets: Targets, counts: Tensor) -> Tensor:
    """The harmonic mean of the classes' counts over their arithmetic mean.

    Only classes that have been seen take part, as a head may have outputs that no label uses.
    """
    seen, padded = ops.sign(counts), counts + MEMORY
    classes, total, inverses = map(targets.group_sum, (seen, seen * padded, seen / padded))
    return ops.cast(classes > 1, counts.dtype) * classes * classes / nonzero(total * inverses)


def _updated(running: Running, z: Tensor, targets: Targets) -> Running:
    means, sigmoid_means, counts = running
    members = targets.weights * targets.shares
    members = members / nonzero(ops.sum(members, 1, keepdims=True))
    step = targets.counts / nonzero(at_most(counts, MEMORY) + targets.counts)
    if targets.sigmoid is not True:
        means = means + ops.transpose(step[0]) * (matmul(ops.transpose(members[0]), z) - means)
    if targets.sigmoid is not False:
        batch_means = ops.sum(members * z, 1, keepdims=True)
        sigmoid_means = sigmoid_means + step * (batch_means - sigmoid_means)
    return Running(means, sigmoid_means, counts + targets.counts)
