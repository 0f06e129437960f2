"""Centres and rescales a batch so that offsets and scale cost no precision.

Both functions subtract actual activations before any mean, which is exact for nearby values and
makes constant units exactly zero. They halve the rows first, so that no difference can overflow.
Here and in the kernels, `+=` and its like on a fresh array spare torch an allocation.
"""

from typing import NamedTuple

from keras_cdm.classes import Classes, HardClasses
from keras_cdm.operations import add_product, largest_magnitude, ops
from keras_cdm.tensors import Tensor, dot, nonzero


class Scaling(NamedTuple):
    scale: Tensor  # covariances are in units of scale²
    slope: Tensor  # (N, 1) the derivative of a row of X by its row of activations
    finite: Tensor  # whether all activations were


class Split(NamedTuple):
    """X = W + AΓB, so that C_class = partnerᵀ·W (equations 6 to 8) and C_mix = C_class + BᵀΓB."""

    within: Tensor  # W = X − QX
    between: Tensor  # B = AᵀX
    partner: Tensor  # W for hard labels, where Q is a projection; otherwise X
    classes: Classes

    def total(self) -> Tensor:
        """X, which the fast kernels never form for hard labels."""
        if not isinstance(self.classes, HardClasses):
            return self.partner
        total = self.classes.spread(self.between)
        total += self.within
        return total


def anchor_row(rows: Tensor, weights: Tensor) -> Tensor:
    """A row that counts, of shape (1, D)."""
    return ops.take(rows, ops.argmax(weights)[None], axis=0)


def centre(rows: Tensor, weights: Tensor) -> tuple[Tensor, Scaling]:
    """Return X, where C_mix = XᵀX (equations 4 and 5)."""
    share = (weights / nonzero(ops.sum(weights)))[:, None]
    anchor = anchor_row(rows, weights)
    offsets = ops.where(share == 0, anchor, rows)
    offsets *= 0.5
    offsets -= 0.5 * anchor
    unit = _unit(largest_magnitude(offsets))
    offsets *= 1 / unit
    mean, root = dot(share, offsets, axis=0), ops.sqrt(share)
    offsets -= mean
    offsets *= root
    return offsets, _scaling(unit, root, mean)


def split(rows: Tensor, weights: Tensor, classes: Classes) -> tuple[Split, Scaling]:
    if not isinstance(classes, HardClasses):
        total, scaling = centre(rows, weights)
        between = classes.collect(total)
        return Split(total - classes.spread(between), between, total, classes), scaling

    # Each class gets its own anchor: starting from X would round away what little spread
    # well-separated classes have. A row without weight is its own anchor, and so drops out.
    positions, used = ops.arange(ops.shape(rows)[0], dtype="int32"), weights != 0
    candidates = positions * ops.cast(used, "int32")
    class_anchors = ops.segment_max(candidates, classes.index, classes.columns)
    class_anchors = ops.where(classes.weights != 0, class_anchors, ops.max(candidates))
    row_anchors = ops.where(used, ops.take(class_anchors, classes.index, axis=0), positions)

    offsets = 0.5 * rows
    anchor_rows = ops.take(offsets, class_anchors, axis=0)
    offsets -= ops.take(offsets, row_anchors, axis=0)
    class_offsets = anchor_rows - ops.max(anchor_rows, axis=0)
    unit = _unit(ops.maximum(largest_magnitude(offsets), -ops.min(class_offsets)))
    total_weight = nonzero(ops.sum(weights))
    root, class_root = (ops.sqrt(w / total_weight)[:, None] for w in (weights, classes.weights))

    offsets *= root / unit
    shifts = classes.collect(offsets)  # from each class's anchor to its mean
    within = classes.add_spread(offsets, -shifts)
    means = add_product(shifts, class_offsets, class_root / unit)
    mean = dot(class_root, means, axis=0)
    between = add_product(means, class_root, -mean)
    return Split(within, between, within, classes), _scaling(unit, root, mean)


def _unit(largest: Tensor) -> Tensor:
    return ops.clip(largest, 1e-30, 1e35)  # so that dividing by it neither overflows nor flushes


def _scaling(unit: Tensor, root: Tensor, mean: Tensor) -> Scaling:
    scale = unit + unit
    return Scaling(scale, root / scale, ops.isfinite(ops.sum(mean)))
