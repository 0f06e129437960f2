"""Functions of I + GAIN·V from matrix products alone, for V with eigenvalues in [0, 1].

A factorisation is a loop under TensorFlow's XLA, and a library call elsewhere. But the eigenvalues
are bounded, so polynomials serve. The pairwise products of an *inner* list of degrees 0 to 7 and an
*outer* list of degrees 0, 8, … 32 span all degrees up to 39.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from keras_cdm import _backend
from keras_cdm._backend import Tensor, product

# The trace of a·C_mix in the log-det form.
GAIN = 32.0
# The polynomials are fitted up to here, beyond 1, as they amplify rounding at their range's end.
REACH = 1.15


def solve(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each V in the stack: ln det(I + GAIN·V), tr V(I + GAIN·V)⁻¹ and (I + GAIN·V)⁻¹."""
    one = ops.stack([_backend.identity_like(matrices)] * matrices.shape[0])
    inner, outer = _terms(matrices, one, _times)
    # The trace of a product is the dot product of one factor with the other's transpose.
    traces = product(_flat(inner), transposed(_flat(list(map(transposed, outer)))))
    sums = ops.sum(traces[:, None] * _backend.constant(_TRACE_WEIGHTS, traces), (2, 3))
    inverse = product(_weighted(_INNER_WEIGHTS, inner), _weighted(_OUTER_WEIGHTS, outer))
    return sums[:, 0], sums[:, 1], inverse


def transposed(matrices: Tensor) -> Tensor:
    return ops.transpose(matrices, (0, 2, 1))


def _terms(v: Any, one: Any, times: Callable[..., list[Any]]) -> tuple[list[Any], list[Any]]:
    """v → 4v(1 − v) doubles the degree but keeps to [0, 1], so no term or weight is large."""
    inner, v = [one], v / REACH
    for _ in range(3):
        *products, square = times([*inner[1:], v], v)
        inner += [v, *products]
        v = 4 * (v - square)
    [square] = times([v], v)
    return inner, [one, v, square, *times([v, square], square)]


def _times(terms: list[Tensor], factor: Tensor) -> list[Tensor]:
    """Each term times the factor, in one launch."""
    return list(ops.split(product(ops.concatenate(terms, axis=1), factor), len(terms), axis=1))


def _weighted(weights: list[float], terms: list[Tensor]) -> Tensor:
    return sum(weight * term for weight, term in zip(weights, terms, strict=True))


def _flat(terms: list[Tensor]) -> Tensor:
    return ops.reshape(ops.stack(terms, axis=1), (terms[0].shape[0], len(terms), -1))


def _fit() -> tuple[np.ndarray, list[float], list[float]]:
    """The terms' weights, by least squares on numbers in place of matrices."""

    def times(terms: list[Any], factor: Any) -> list[Any]:
        return [term * factor for term in terms]

    v = REACH * np.sin(np.linspace(0, np.pi / 2, 400)) ** 2
    inner, outer = map(np.array, _terms(v, np.ones_like(v), times))
    # No constant term, so that ln 1 is exactly 0 however many units are dead.
    basis = (inner[:, None] * outer).reshape(40, -1).T[:, 1:]
    traces = np.linalg.lstsq(basis, np.c_[np.log1p(GAIN * v), v / (1 + GAIN * v)], None)[0]
    # This has degree 8 and the root of 1 + GAIN·v, so their quotient is a sum of inner terms. Its
    # own inverse is a sum of outer ones.
    multiple = outer[1] - _terms(-1 / GAIN, 1, times)[1][1]
    first = np.linalg.lstsq(inner.T, multiple / (1 + GAIN * v), None)[0]
    second = np.linalg.lstsq(outer.T, 1 / multiple, None)[0]
    return np.pad(traces.T, [(0, 0), (1, 0)]).reshape(2, 8, 5), first.tolist(), second.tolist()


_TRACE_WEIGHTS, _INNER_WEIGHTS, _OUTER_WEIGHTS = _fit()
