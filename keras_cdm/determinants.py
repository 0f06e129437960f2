"""Solves with I + B, and its log-determinant, for a matrix B whose eigenvalues are bounded."""

import functools
from typing import Any

import numpy as np

from keras_cdm.operations import BACKEND, identity_like, ops
from keras_cdm.tensors import Tensor

# Polynomials of degree 8·4 − 1 are within 3·10⁻⁶ of ln x and 10⁻³ of 1/x, over the 33-fold range
# that `logdet.GAIN` allows.
INNER_TERMS, OUTER_TERMS = 8, 4
# Halving a larger matrix saves more in arithmetic than it costs in operations.
LARGEST_WHOLE = 160


def solve(excess: Tensor, right: Tensor, bound: float, symmetric: bool) -> tuple[Tensor, Tensor]:
    """Return (I + excess)⁻¹·right and ln det(I + excess).

    The eigenvalues of `excess` must lie between 0 and `bound`, which may be negative.
    """
    if _factorises_slowly(excess):
        size = excess.shape[0]
        halve = symmetric and isinstance(size, int) and size > LARGEST_WHOLE
        return (_by_halves if halve else _by_products)(excess, right, bound)

    # Backends raise on NaN here. The caller restores it, so that TerminateOnNaN can act.
    matrix = identity_like(excess) + ops.nan_to_num(excess, 0.0, 0.0, 0.0)
    if not symmetric:
        return ops.solve(matrix, right), ops.slogdet(matrix)[1]
    factor = ops.cholesky(matrix)
    whitened = ops.solve_triangular(factor, right, lower=True)
    logdet = 2 * ops.sum(ops.log(ops.sum(factor * identity_like(factor), axis=0)))
    return ops.solve_triangular(ops.transpose(factor), whitened, lower=False), logdet


def _factorises_slowly(matrix: Tensor) -> bool:
    """TensorFlow's XLA calls no LAPACK or cuSOLVER, but loops over the columns itself."""
    if BACKEND != "tensorflow" or matrix.dtype != "float32":
        return False
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is not None


def _by_halves(excess: Tensor, right: Tensor, bound: float) -> tuple[Tensor, Tensor]:
    """Block elimination. A symmetric matrix's blocks and Schur complements keep its bounds."""
    half, rest = excess.shape[0] // 2, (excess.shape[0] + 1) // 2
    rows = ops.concatenate([excess[:, half:], right], axis=1)
    top, top_logdet = _by_products(excess[:half, :half], rows[:half], bound)
    rows = rows[half:] - excess[half:, :half] @ top
    bottom, bottom_logdet = _by_products(rows[:, :rest], rows[:, rest:], bound)
    top = top[:, rest:] - top[:, :rest] @ bottom
    return ops.concatenate([top, bottom]), top_logdet + bottom_logdet


def _by_products(excess: Tensor, right: Tensor, bound: float) -> tuple[Tensor, Tensor]:
    """Chebyshev approximations of both functions, from a dozen matrix products and no loop."""
    inner, outer = _terms(excess / bound, identity_like(excess))
    inner_weights, outer_weights, log_weights = _weights(bound)
    inverse = _combine(inner_weights, inner) @ _combine(outer_weights, outer)
    solution = inverse @ right
    solution += inverse @ (right - solution - excess @ solution)  # squares the error, TF32's too
    # tr(U·V) is the dot product of U and Vᵀ.
    traces = _flatten(inner) @ ops.transpose(_flatten([ops.transpose(term) for term in outer]))
    return solution, ops.sum(log_weights * traces)


def _terms(matrix: Any, identity: Any) -> tuple[list[Any], list[Any]]:
    """Two short lists, whose pairwise products span all polynomials up to the full degree.

    The inner list has degrees 0 to 7, and the outer 0, 8, 16 and 24, as T_j(T_8) = T_8j. Terms are
    I − T_k(I − 2·matrix), not T_k, so that small eigenvalues keep their precision.
    """

    def shifted_chebyshev(first: Any, count: int) -> list[Any]:
        terms = [first, 4 * first - 2 * (first @ first)]
        while len(terms) < count:
            terms.append(2 * (first + terms[-1] - first @ terms[-1]) - terms[-2])
        return terms

    *inner, last = shifted_chebyshev(2 * matrix, INNER_TERMS)
    return [identity, *inner], [identity, *shifted_chebyshev(last, OUTER_TERMS - 1)]


@functools.cache
def _weights(bound: float) -> tuple[list[float], list[float], np.ndarray]:
    """Fit the terms' weights on a diagonal matrix of Chebyshev nodes."""
    nodes = (1 - np.cos(np.linspace(0, np.pi, 4 * INNER_TERMS * OUTER_TERMS))) / 2
    inner, outer = (
        np.array([term.diagonal() for term in terms])
        for terms in _terms(np.diag(nodes), np.eye(len(nodes)))
    )
    products = (inner[:, None] * outer).reshape(-1, len(nodes)).T
    inverse = (np.linalg.pinv(products) @ (1 / (1 + bound * nodes))).reshape(len(inner), -1)
    log = np.zeros(inverse.shape, "float32")  # with no constant term, so that ln 1 is exactly 0
    log.flat[1:] = np.linalg.pinv(products[:, 1:]) @ np.log1p(bound * nodes)
    # These weights have rank one: 1/(z − u) is (T_8(z) − T_8(u))/(z − u), an inner polynomial,
    # times 1/(T_8(z) − T_8(u)), a function of the outer terms.
    return inverse[:, 0].tolist(), (inverse[0] / inverse[0, 0]).tolist(), log


def _combine(weights: list[float], terms: list[Tensor]) -> Tensor:
    return sum(weight * term for weight, term in zip(weights, terms, strict=True))


def _flatten(terms: list[Tensor]) -> Tensor:
    return ops.reshape(ops.stack(terms), (len(terms), -1))
