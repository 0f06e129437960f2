"""Turns labels of any form into Q, the operator that averages rows within their class."""

from typing import NamedTuple

from keras import ops
from keras.backend import is_float_dtype, result_type

from keras_cdm import _backend, _checks
from keras_cdm._backend import Tensor, product

# Up to this batch size, comparing all pairs of ids is quicker than sorting them.
FEW_ROWS = 256


def nonzero(divisor: Tensor) -> Tensor:
    """Replace zeros by ones, for quotients whose numerator is then zero too."""
    return divisor + ops.cast(divisor == 0, divisor.dtype)


class Ids(NamedTuple):
    ids: Tensor  # (N,)
    invalid: Tensor  # (N,) whether a row's label cannot be a class

    def pairs(self, weights: Tensor) -> Tensor:
        """Q, but for the scale of each row."""
        return ops.cast(self.ids[:, None] == self.ids, weights.dtype) * weights

    def mean_by_classes(self, values: Tensor, weights: Tensor) -> Tensor:
        return self._totals((weights / nonzero(self.class_weights(weights)))[:, None] * values)

    def class_weights(self, weights: Tensor) -> Tensor:
        """For each row, the total weight of its class."""
        few = _backend.batch_size(weights) <= FEW_ROWS
        return _backend.by_size(
            few, lambda: ops.sum(self.pairs(weights), axis=1), lambda: self._totals(weights)
        )

    def _totals(self, values: Tensor) -> Tensor:
        """Sorting numbers the classes from 0, so that no class count is needed."""
        order = ops.argsort(self.ids)
        ordered = ops.take(self.ids, order, axis=0)
        numbers = ops.cumsum(ops.cast(ordered != ops.roll(ordered, 1, 0), "int32"))
        segments = _backend.segment_sum(numbers - numbers[0], order)
        return ops.take(_backend.segment_sum(values, segments), segments, axis=0)


class Memberships(NamedTuple):
    shares: Tensor  # (N, K), of each row in each class
    top: Tensor  # (N, K), a row's shares if only its largest counted
    invalid: Tensor  # (N,) whether a row cannot be class memberships
    tags: Tensor  # (N,) the sum of each label row

    def pairs(self, weights: Tensor) -> Tensor:
        return product(self.shares, self._to_means(weights))

    def mean_by_classes(self, values: Tensor, weights: Tensor) -> Tensor:
        return product(self.shares, product(self._to_means(weights), values))

    def _to_means(self, weights: Tensor) -> Tensor:
        weighted = self.shares * weights[:, None]
        return ops.transpose(weighted / nonzero(ops.sum(weighted, axis=0)))

    def class_weights(self, weights: Tensor) -> Tensor:
        """A row counts for its largest classes alone, so that smoothing adds no classmates."""
        return ops.sum(self.top * ops.sum(ops.sign(self.top) * weights[:, None], axis=0), axis=1)


type Classes = Ids | Memberships


def class_mean(classes: Classes, values: Tensor, weights: Tensor) -> Tensor:
    """Q·values: for each row, the weighted mean of its class. A short batch makes Q a matrix."""
    units = values.shape[1]
    most_rows = max(FEW_ROWS, units) if isinstance(classes, Ids) else 2 * classes.shares.shape[1]
    return _backend.by_size(
        _backend.batch_size(values) <= most_rows,
        lambda: product(averaging(classes, weights), values),
        lambda: classes.mean_by_classes(values, weights),
    )


def averaging(classes: Classes, weights: Tensor) -> Tensor:
    """Q as a matrix. Its rows must sum to 1 after rounding, or class means would stay in W."""
    pairs = classes.pairs(weights)
    return pairs / nonzero(ops.sum(pairs, axis=1, keepdims=True))


def read(labels: Tensor, weights: Tensor) -> tuple[Classes, Tensor]:
    """Return the classes, and the weights with those of unlabelled rows set to zero."""
    counted = weights != 0
    if len(labels.shape) == 1 or labels.shape[1] == 1:
        ids, dtype = ops.reshape(labels, (-1,)), _checks.dtype_of(labels)
        if is_float_dtype(dtype):
            ids = ops.cast(ids, result_type(dtype, "float32"))
        else:
            ids = ops.cast(ids, "int64" if dtype.endswith("64") else "int32")
        if not dtype.startswith("uint"):  # a large unsigned id wraps around, but stays distinct
            weights = weights * ops.cast(ids >= 0, weights.dtype)
        return Ids(ids, counted & (ids % 1 > 0)), weights

    labels = ops.cast(labels, weights.dtype)
    labels = ops.where(counted[:, None], labels, ops.zeros_like(labels))
    lowest, highest, total = (reduce(labels, axis=1) for reduce in (ops.amin, ops.amax, ops.sum))
    # Quantities have an entry above 1 beside others, or entries of both signs.
    invalid = (highest != total) & (highest > 1.01) | (lowest < 0) & (highest > 0)
    top = ops.cast(labels == highest[:, None], weights.dtype)
    shares, top = labels / nonzero(total)[:, None], top / ops.sum(top, 1)[:, None]
    classes = Memberships(shares, top, invalid, total)
    return classes, weights * ops.cast(total > 0, weights.dtype)


class ClassCounts(NamedTuple):
    rows: Tensor  # N, of those with weight
    classes: Tensor  # K
    entropy: Tensor  # of the classes' shares
    paired: Tensor  # the weight of the rows that have a classmate
    unmeasurable: Tensor  # one class, no pair, or targets that are not classes

    @property
    def unpaired(self) -> Tensor:
        return self.rows * ops.cast(self.paired == 0, self.rows.dtype)


def count_classes(classes: Classes, weights: Tensor) -> ClassCounts:
    class_weights, counted = nonzero(classes.class_weights(weights)), ops.sign(weights)
    parts = weights / class_weights  # each row's share of its class, so they sum to K
    paired = ops.cast(parts < 1 - 1e-6, weights.dtype)
    invalid = ops.cast(classes.invalid, weights.dtype)
    count, total, paired = ops.sum(parts), nonzero(ops.sum(weights)), ops.sum(weights * paired)
    entropy = ops.log(total) - ops.sum(weights * ops.log(class_weights)) / total
    unmeasurable = (count < 1.001) | (paired == 0) | (ops.sum(invalid) > 0)
    return ClassCounts(ops.sum(counted), count, entropy, paired, unmeasurable)
