"""The result of every penalty, and the small steps that they share."""

from typing import NamedTuple

from keras import ops

from keras_cdm import _backend
from keras_cdm._backend import Tensor
from keras_cdm.penalties.batches import Batch, Offsets, root_shares
from keras_cdm.penalties.classes import nonzero


class Penalty(NamedTuple):
    value: Tensor  # differentiable; 0 where the formula is undefined
    skip: Tensor  # whether training should leave this batch unpenalised
    unpaired: Tensor | None = None  # N if no two rows share a class, else 0


def with_gradient(
    batch: Batch, offsets: Offsets, weights: Tensor, value: Tensor, by_x: Tensor, undefined: Tensor
) -> Penalty:
    """Hand the gradient by X on to autodiff. A NaN is passed on, never skipped."""
    undefined, zero = undefined & ~ops.isnan(value), ops.zeros_like(value)
    gradient = ops.where(undefined, zero, by_x * (root_shares(weights) / offsets.unit))
    value = _backend.with_gradient(ops.where(undefined, zero, value), batch.rows, gradient)
    return Penalty(value, undefined)


def at_least(value: Tensor, bound: float) -> Tensor:
    """Unlike `ops.maximum`, it keeps NaN on every device, and sends torch's GPU no scalar."""
    return ops.where(value < bound, ops.zeros_like(value) + bound, value)


def at_most(value: Tensor, bound: float) -> Tensor:
    return -at_least(-value, -bound)


def mean_weight(weights: Tensor) -> Tensor:
    """Of the rows that count, but at most 1: a loss may normalise its weights."""
    return at_most(ops.sum(weights) / nonzero(ops.sum(ops.sign(weights))), 1)
