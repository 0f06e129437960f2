"""Turns labels into the class-averaging operator Q = AΓAᵀ, where Γ is nearly always I.

A has one column per class. Its entry for a row of weight w and membership m, in a class of total
weight c, is m·√(w/c). Hard labels leave one entry per row, so they never form A.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from keras.backend import is_float_dtype, result_type

from keras_cdm.operations import add_product, identity_like, on_cpu, ops
from keras_cdm.tensors import Result, Tensor, branch, dot, dtype_of, nonzero

# So many columns of labels are cheap whatever the batch size, and need no branch on it.
FEW_CLASSES = 32
# Up to this batch size, comparing every pair of ids is quicker than sorting them.
FEW_ROWS = 256


@dataclass(frozen=True)
class Classes:
    """The general form, for soft labels: A is a dense matrix, and Γ = I."""

    count: Tensor  # tr Q, which is the number of classes present when labels are hard
    entries: Tensor  # of AΓ, shape (N, columns)

    def collect(self, rows: Tensor) -> Tensor:
        """Aᵀ·rows."""
        return ops.transpose(self.entries) @ rows

    def weigh(self, class_rows: Tensor) -> Tensor:
        """Γ·class_rows."""
        return class_rows

    def spread(self, class_rows: Tensor) -> Tensor:
        """AΓ·class_rows."""
        return self.entries @ class_rows

    def add_spread(self, rows: Tensor, class_rows: Tensor) -> Tensor:
        """rows + AΓ·class_rows. It may overwrite `rows`."""
        rows += self.spread(class_rows)
        return rows


@dataclass(frozen=True)
class PairedClasses(Classes):
    """With more soft classes than rows, Q is smaller than A. So here A = I and Γ = Q."""

    def collect(self, rows: Tensor) -> Tensor:
        return rows

    def weigh(self, class_rows: Tensor) -> Tensor:
        return self.spread(class_rows)


@dataclass(frozen=True)
class HardClasses(Classes):
    """Every row belongs to one class, so `entries` keeps only its non-zero one: shape (N, 1)."""

    index: Tensor  # (N,) each row's column
    weights: Tensor  # (columns,) of the classes
    columns: int | Tensor  # of A; some may be zero

    def collect(self, rows: Tensor) -> Tensor:
        return ops.segment_sum(self.entries * rows, self.index, self.columns)

    def spread(self, class_rows: Tensor) -> Tensor:
        rows = ops.take(class_rows, self.index, axis=0)
        rows *= self.entries
        return rows

    def add_spread(self, rows: Tensor, class_rows: Tensor) -> Tensor:
        return add_product(rows, ops.take(class_rows, self.index, axis=0), self.entries)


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
        # Small ids can be columns as they are. So few make the class-sized work negligible,
        # but on a GPU that work costs less than finding out.
        few = size // 8 + 1
        return branch(
            on_cpu(ids)
            and ops.all((ids >= 0) & (ops.cast(ids, "float32") < ops.cast(few, "float32"))),
            lambda: hard(ops.cast(ids, "int32"), few),
            lambda: hard(_renumber(ids), size),
        )

    labels = ops.cast(labels, weights.dtype)
    lowest, highest = ops.min(labels, axis=1), ops.max(labels, axis=1)
    total = ops.sum(labels, axis=1)
    impossible = (highest != total) & (highest > 1.01) | (lowest < 0) & (highest > 0)
    weights = weights * ops.cast((total > 0) & ~ops.any(impossible & (weights != 0)), weights.dtype)
    classes = labels.shape[1]
    columns = classes if classes <= FEW_CLASSES else _smaller(size, classes)
    many = columns < classes

    def soft(paired: bool) -> Result:
        return compute(partial(_soft_classes, labels / nonzero(total)[:, None], paired), weights)

    def one_hot() -> Result:
        ids = ops.argmax(labels, axis=1)
        return hard(branch(many, lambda: _renumber(ids), lambda: ids), columns)

    return branch(
        ops.all((highest == total) | (weights == 0)),
        one_hot,
        lambda: branch(many, partial(soft, True), partial(soft, False)),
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
    """Give the distinct ids distinct numbers below N."""
    size = ops.shape(ids)[0]

    def by_first_match() -> Tensor:
        return ops.argmax(ops.cast(ids[:, None] == ids, "int32"), axis=1)

    def by_sorting() -> Tensor:
        order = ops.argsort(ids)
        ordered = ops.take(ids, order, axis=0)
        changes = ops.cast(ordered[1:] != ordered[:-1], order.dtype)
        numbers = ops.cumsum(ops.concatenate([ops.zeros_like(order[:1]), changes]))
        return ops.segment_sum(numbers, order, size)

    few = _smaller(size, FEW_ROWS + 1) <= FEW_ROWS  # JAX cannot compare an abstract size itself
    return branch(few, by_first_match, by_sorting)


def _hard_classes(index: Tensor, columns: int | Tensor, weights: Tensor) -> HardClasses:
    class_weights = ops.segment_sum(weights, index, columns)
    entry = ops.sqrt(weights / nonzero(ops.take(class_weights, index, axis=0)))
    count = ops.sum(ops.cast(class_weights != 0, weights.dtype))
    return HardClasses(count, entry[:, None], index, class_weights, columns)


def _soft_classes(memberships: Tensor, paired: bool, weights: Tensor) -> Classes:
    weights = weights[:, None]
    memberships = ops.where(weights == 0, ops.zeros((), weights.dtype), memberships)
    matrix = memberships * ops.sqrt(weights / nonzero(ops.sum(weights * memberships, axis=0)))
    count = dot(matrix, matrix)
    if not paired:
        return Classes(count, matrix)
    # A sum over many classes rounds one way. Restore Q·√w = √w, or class means would leak into W.
    pairs, root = matrix @ ops.transpose(matrix), ops.sqrt(weights[:, 0])
    shortfall = (root - dot(pairs, root, axis=1)) / nonzero(root)
    return PairedClasses(count, add_product(pairs, identity_like(pairs), shortfall))


def _smaller(size: int | Tensor, limit: int) -> int | Tensor:
    if ops.is_tensor(size):
        return ops.minimum(size, limit)
    return min(size, limit) if isinstance(size, int) else limit  # JAX's abstract size
