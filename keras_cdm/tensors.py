"""Small tensor helpers that behave alike on every backend."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import keras

from keras_cdm.operations import ops

Tensor: TypeAlias = Any
Result = TypeVar("Result")


def dtype_of(tensor: Tensor) -> str:
    return keras.backend.standardize_dtype(tensor.dtype)


def branch(
    condition: bool | Tensor, if_true: Callable[[], Result], if_false: Callable[[], Result]
) -> Result:
    """Like `ops.cond`, but traces nothing when shapes or eager values settle the condition."""
    try:
        chosen = if_true if bool(condition) else if_false
    except (TypeError, RuntimeError):  # the condition is symbolic
        return ops.cond(condition, if_true, if_false)
    return chosen()


def nonzero(divisor: Tensor) -> Tensor:
    """Replace zeros by ones, for quotients whose numerator is then zero too."""
    return divisor + ops.cast(divisor == 0, divisor.dtype)


def dot(left: Tensor, right: Tensor, axis: int | None = None) -> Tensor:
    """Σ left·right. Unlike a matrix product, it keeps float32's precision on a GPU."""
    return ops.sum(left * right, axis=axis)


def backward_pass(function: Callable[[Tensor], Result]) -> Callable[..., Result]:
    """Adapt a function of the upstream gradient, which torch alone passes by keyword."""
    return lambda *args, upstream=None: function(args[0] if upstream is None else upstream)


@ops.custom_gradient
def with_gradient(rows: Tensor, value: Tensor, slope: Tensor, gradient: Tensor) -> Tensor:
    """Return the scalar `value`, and tell autodiff that d value / d rows is slope · gradient."""
    backward = backward_pass(lambda upstream: (upstream * slope * gradient, None, None, None))
    return value + 0, backward  # torch wants a new tensor, not one of the arguments
