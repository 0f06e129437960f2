"""Turns labels into the class-averaging operator Q = AAᵀ.

A has one column per class. Its entry for a row of weight w and membership m, in a class of total
weight c, is m·√(w/c). Hard labels leave one entry per row, so they never form A.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from keras.backend import is_float_dtype, result_type

from keras_cdm.operations import ops
from keras_cdm.tensors import Result, Tensor, branch, dtype_of, nonzero


@dataclass(frozen=True)
class HardClasses:
    """Every row belongs to one class."""

    hard: ClassVar[bool] = True
    index: Tensor  # (N,) each row's column
    entry: Tensor  # (N, 1) each row's entry of A
    weights: Tensor  # (columns,) of the classes
    columns: int | Tensor  # of A; some may be zero
    count: Tensor  # classes present

    def collect(self, rows: Tensor) -> Tensor:
        """Aᵀ·rows."""
        return ops.segment_sum(self.entry * rows, self.index, self.columns)

    def spread(self, class_rows: Tensor) -> Tensor:
        """A·class_rows."""
        rows = ops.take(class_rows, self.index, axis=0)
        rows *= self.entry
        return rows


@dataclass(frozen=True)
class SoftClasses:
    """Rows may belong to several classes in part."""

    hard: ClassVar[bool] = False
    matrix: Tensor  # A
    columns: int | Tensor
    count: Tensor  # tr Q, which is the number of classes present when labels are hard

    def collect(self, rows: Tensor) -> Tensor:
        return ops.transpose(self.matrix) @ rows

    def spread(self, class_rows: Tensor) -> Tensor:
        return self.matrix @ class_rows


Classes = HardClasses | SoftClasses
Grouping = Callable[[Tensor], Classes]  # from the rows' weights


def with_classes(
    labels: Tensor, weights: Tensor, compute: Callable[[Grouping, Tensor], Result]
) -> Result:
    """Call `compute(grouping, weights)`, with the weights of unlabelled rows set to zero.

    Targets that cannot be classes, such as those of a regression, leave every row unlabelled.
    """
    size = ops.shape(weights)[0]

    def hard(index: Tensor, columns: int | Tensor) -> Result:
        return compute(partial(_hard_classes, index, columns), weights)

    if len(labels.shape) == 1 or labels.shape[1] == 1:
        ids, weights = _labelled_ids(ops.reshape(labels, (-1,)), weights)
        ids = ops.where(weights == 0, ops.zeros_like(ids), ids)
        # Small ids can be columns as they are. So few make the class-sized work negligible.
        few = size // 8 + 1
        return branch(
            ops.all((ids >= 0) & (ops.cast(ids, "float32") < ops.cast(few, "float32"))),
            lambda: hard(ops.cast(ids, "int32"), few),
            lambda: hard(_renumber(ids), size),
        )

    labels = ops.cast(labels, weights.dtype)
    lowest, highest = ops.min(labels, axis=1), ops.max(labels, axis=1)
    total = ops.sum(labels, axis=1)
    impossible = (highest != total) & (highest > 1.01) | (lowest < 0) & (highest > 0)
    weights = weights * ops.cast((total > 0) & ~ops.any(impossible & (weights != 0)), weights.dtype)
    return branch(
        ops.all((highest == total) | (weights == 0)),
        lambda: hard(_renumber(ops.argmax(labels, axis=1)), _smaller(size, labels.shape[1])),
        lambda: compute(partial(_soft_classes, labels / nonzero(total)[:, None]), weights),
    )


def _labelled_ids(ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ids in a signed type that every backend sorts, and the labelled rows' weights."""
    dtype = dtype_of(ids)
    if is_float_dtype(dtype):
        ids = ops.cast(ids, result_type(dtype, "float32"))
        fractions = ops.any((ids % 1 > 0) & (weights != 0))
        return ids, weights * ops.cast((ids >= 0) & ~fractions, weights.dtype)
    ids = ops.cast(ids, "int64" if dtype.endswith("64") else "int32")
    if dtype.startswith("int"):
        return ids, weights * ops.cast(ids >= 0, weights.dtype)
    return ids, weights  # a large unsigned id wraps around, but stays distinct


def _renumber(ids: Tensor) -> Tensor:
    """Number the distinct ids from 0, by sorting."""
    order = ops.argsort(ids)
    ordered = ops.take(ids, order, axis=0)
    changes = ops.cast(ordered[1:] != ordered[:-1], order.dtype)
    numbers = ops.cumsum(ops.concatenate([ops.zeros_like(order[:1]), changes]))
    return ops.segment_sum(numbers, order, ops.shape(ids)[0])


def _hard_classes(index: Tensor, columns: int | Tensor, weights: Tensor) -> HardClasses:
    class_weights = ops.segment_sum(weights, index, columns)
    entry = ops.sqrt(weights / nonzero(ops.take(class_weights, index, axis=0)))
    count = ops.sum(ops.cast(class_weights != 0, weights.dtype))
    return HardClasses(index, entry[:, None], class_weights, columns, count)


def _soft_classes(memberships: Tensor, weights: Tensor) -> SoftClasses:
    weights = weights[:, None]
    memberships = ops.where(weights == 0, ops.zeros((), weights.dtype), memberships)
    matrix = memberships * ops.sqrt(weights / nonzero(ops.sum(weights * memberships, axis=0)))
    size, classes = ops.shape(matrix)
    columns = _smaller(size, classes)
    # Only AAᵀ matters, so with more classes than rows a square factor of it serves as well.
    # XLA wants one shape from both sides, hence the slice.
    narrow = branch(
        columns < classes,
        lambda: ops.transpose(ops.qr(ops.transpose(matrix))[1]),
        lambda: matrix[:, :columns],
    )
    return SoftClasses(narrow, columns, ops.sum(matrix * matrix))


def _smaller(size: int | Tensor, classes: int) -> int | Tensor:
    if ops.is_tensor(size):
        return ops.minimum(size, classes)
    return min(size, classes) if isinstance(size, int) else classes  # JAX's abstract size
