"""S(C) and its gradient, through the smaller of a D×D covariance and an N×N Gram matrix."""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_cdm import _backend
from keras_cdm._backend import Tensor, identity_like, product
from keras_cdm.penalties.solver import transposed

# On rows scaled to about 1, a smaller S or trace has underflowed in float32.
UNDERFLOW = 1e-34
# Up to this width, the D×D matrix is the cheaper side whatever the batch size.
NARROW = 64


def on_smaller_side(rows: Tensor, by_units: Callable, by_rows: Callable, ratio: int = 1) -> Any:
    """`ratio` is the D / N at which both sides cost the same."""
    units = rows.shape[-1]
    tall = units <= NARROW or units <= ratio * _backend.batch_size(rows, axis=-2)
    return _backend.by_size(tall, by_units, by_rows)


def off_diagonal_squares(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """For stacks of C = leftᵀ·right: S(C), and half of its gradient by X, right·offdiag(C)."""
    return on_smaller_side(
        right, lambda: _from_covariances(left, right), lambda: _from_grams(left, right), ratio=2
    )


def _from_covariances(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Equations 10 and 11: S is half the sum of the squares of C's off-diagonal entries."""
    covariances = product(transposed(left), right)
    off_diagonal = covariances * (1 - identity_like(covariances))
    return ops.sum(off_diagonal * off_diagonal, (1, 2)) / 2, product(right, off_diagonal)


def _from_grams(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """C has the norm of the Gram matrix right·leftᵀ, so S follows by subtracting the diagonal's.

    That cancels if a few units hold nearly all the variance, so the top N units get a covariance
    of their own. N rows hold at most N uncorrelated units, so S outweighs the rest's diagonal.
    """
    variances = ops.sum(left * right, axis=1, keepdims=True)
    shares = ops.sum(variances / (ops.sum(variances, 2, keepdims=True) + UNDERFLOW), (0, 1))
    size = _backend.batch_size(right, axis=1)
    if ops.is_tensor(size):  # TensorFlow's XLA then compiles this branch for tall batches too
        size = ops.minimum(size, right.shape[2])
    top = ops.top_k(shares, size)[1]
    rest = ops.cast(ops.all(top[:, None] != ops.arange(right.shape[2]), axis=0), right.dtype)
    left_top, right_top = (ops.take(rows, top, axis=2) for rows in (left, right))
    variances = variances * rest

    top_gram = product(right_top, transposed(left_top))
    rest_gram = product(right * rest, transposed(left))
    top_squares, top_gradient = _from_covariances(left_top, right_top)
    norm = ops.sum((rest_gram + 2 * top_gram) * transposed(rest_gram), (1, 2))
    squares = top_squares + (norm - ops.sum(variances * variances, (1, 2))) / 2
    top_gradient = top_gradient + product(rest_gram, right_top)
    gradient = _with_columns(product(top_gram + rest_gram, right), top, top_gradient)
    return squares, gradient - right * variances


def _with_columns(matrices: Tensor, indices: Tensor, columns: Tensor) -> Tensor:
    """Replace some columns. It flattens the stack, as Keras scatters only along leading axes."""
    count, size, units = ops.shape(matrices)
    places = ops.reshape(ops.arange(count * size)[:, None] * units + indices, (-1, 1))
    replaced = ops.scatter_update(ops.ravel(matrices), places, ops.ravel(columns))
    return ops.reshape(replaced, (count, size, units))
