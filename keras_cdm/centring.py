"""Centres and rescales a batch so that offsets and scale cost no precision."""

from dataclasses import dataclass

from keras import ops

from keras_cdm.classes import Classes, HardClasses, average
from keras_cdm.tensors import Tensor, nonzero


@dataclass(frozen=True)
class Centred:
    """A batch whose covariance is C_mix = scale² · totalᵀ·total (equations 4 and 5)."""

    total: Tensor  # X
    scale: Tensor
    slope: Tensor  # (N, 1) derivative of a row of X by its row of activations
    halves: Tensor  # the activations over 2, whose differences cannot overflow
    finite: Tensor


@dataclass(frozen=True)
class Split:
    """The factors of C_class = scale² · partnerᵀ·within (equations 6 to 8)."""

    total: Tensor  # X
    within: Tensor  # W = X − QX
    partner: Tensor  # W for hard labels, where Q is a projection; otherwise X


def centre(rows: Tensor, weights: Tensor) -> Centred:
    share = (weights / nonzero(ops.sum(weights)))[:, None]
    anchor = ops.take(rows, ops.argmax(weights)[None], axis=0)
    halves = 0.5 * ops.where(share == 0, anchor, rows)
    # Subtracting a row before the mean makes constant units exactly zero.
    shifted = halves - 0.5 * anchor
    half_scale = ops.clip(ops.max(ops.abs(shifted)), 1e-30, 1e36)
    shifted = shifted / half_scale
    root = ops.sqrt(share)
    mean = ops.sum(share * shifted, axis=0)
    scale = 2 * half_scale
    return Centred(
        root * (shifted - mean), scale, root / scale, halves, ops.isfinite(ops.sum(mean))
    )


def split(batch: Centred, classes: Classes) -> Split:
    if not isinstance(classes, HardClasses):
        return Split(batch.total, batch.total - average(classes, batch.total), batch.total)
    # Starting from X would round away what little spread well-separated classes have.
    shifted = 2 * batch.slope * (batch.halves - ops.take(batch.halves, classes.anchor, axis=0))
    within = shifted - average(classes, shifted)
    return Split(batch.total, within, within)
