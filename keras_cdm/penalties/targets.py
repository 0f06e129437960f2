"""Labels as shares in a known number of classes, for the prototypes and the logit variance."""

from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from keras_cdm._backend import Tensor
from keras_cdm.penalties.classes import Ids, nonzero, read
from keras_cdm.penalties.penalty import at_most


class Targets(NamedTuple):
    """The labels of N rows, for K outputs.

    A softmax's outputs are one group of classes that compete. Each sigmoid output is a group of its
    own, with the classes yes and no. So `shares` and `counts` stack yes and, if needed, no.
    """

    shares: Tensor  # (1 or 2, N, K)
    counts: Tensor  # (1 or 2, 1, K) the rows of each class, whatever their weights
    weights: Tensor  # (N, 1), summing to 1. Those of unlabelled rows are 0
    rows: Tensor  # how many are labelled
    mean_weight: Tensor  # of those, before that scaling
    invalid: Tensor  # whether a label cannot be a class
    sigmoid: bool | Tensor  # a tensor where only the labels can tell

    def either(self, softmax: Callable[[], Tensor], sigmoid: Callable[[], Tensor]) -> Tensor:
        return _either(self.sigmoid, softmax, sigmoid)

    def group_sum(self, values: Tensor) -> Tensor:
        """For each output, the sum of `values` over the rows and the classes of its group."""
        sums = ops.sum(values, axis=(0, 1))
        if isinstance(self.sigmoid, bool):
            return sums if self.sigmoid else ops.sum(sums)
        own = sums * ops.cast(self.sigmoid, sums.dtype)  # with `either`, XLA would sum it all twice
        return own + ops.sum(sums - own)


def read_targets(
    labels: Tensor, weights: Tensor, count: int, sigmoid: bool | None, seen_tags: Tensor
) -> Targets:
    """If `sigmoid` is None, a row with several tags decides, be it now or `seen_tags` before."""
    if sigmoid and count == 2 and tuple(labels.shape[1:]) in ((), (1,)):  # it may be a soft label
        yes = ops.reshape(ops.cast(labels, weights.dtype), (-1, 1))
        labels, sigmoid = ops.concatenate([1 - yes, yes], 1) * ops.cast(yes >= 0, yes.dtype), False
    classes, labelled = read(labels, weights)
    if isinstance(classes, Ids):
        ids = ops.cast(classes.ids, weights.dtype)
        one_hot = ops.cast(ids[None, :, None] == ops.arange(count, dtype=weights.dtype), ids.dtype)
        return _targets(one_hot, one_hot, labelled, classes.invalid | (ids >= count), False)
    shares, top, invalid, tags = classes
    if sigmoid is False:
        return _targets(shares[None], top[None], labelled, invalid, False)

    sigmoid = sigmoid or ops.any((tags > 1.5) & ~invalid | seen_tags)
    yes, zeros = at_most(shares * tags[:, None], 1), ops.zeros_like(shares)
    both = _either(sigmoid, lambda: ops.stack([shares, zeros]), lambda: ops.stack([yes, 1 - yes]))
    likely = _either(sigmoid, lambda: ops.stack([top, zeros]), lambda: ops.round(both))
    # For sigmoids a row of zeros is a sample with no tag, and only a negative row is unlabelled.
    labelled = _either(sigmoid, lambda: labelled, lambda: weights * ops.cast(tags >= 0, tags.dtype))
    return _targets(both, likely, labelled, invalid, sigmoid)


def _either(
    sigmoid: bool | Tensor, if_not: Callable[[], Tensor], if_so: Callable[[], Tensor]
) -> Tensor:
    if isinstance(sigmoid, bool):
        return if_so() if sigmoid else if_not()
    return ops.where(sigmoid, if_so(), if_not())  # a branch on a value would make a GPU wait


def _targets(
    shares: Tensor, top: Tensor, weights: Tensor, invalid: Tensor, sigmoid: bool | Tensor
) -> Targets:
    """A row counts for its largest classes alone, `top`, so that smoothing hides no rare class."""
    counted = ops.sign(weights)
    counts = ops.sum(top * counted[:, None], axis=1, keepdims=True)
    total, rows = ops.sum(weights), ops.sum(counted)
    invalid = ops.sum(counted * ops.cast(invalid, weights.dtype)) > 0
    weights, mean_weight = weights[:, None] / nonzero(total), total / nonzero(rows)
    return Targets(shares, counts, weights, rows, mean_weight, invalid, sigmoid)
