"""The penalties' formulas, on one pooled batch."""

import math
from collections.abc import Callable
from typing import NamedTuple

from keras_cdm import kernels
from keras_cdm.centring import Scaling, Split, anchor_row, centre, split
from keras_cdm.classes import Classes, Grouping, with_classes
from keras_cdm.logdet import logdet_ratio
from keras_cdm.operations import full_precision, ops
from keras_cdm.tensors import Tensor, dot, nonzero, with_gradient


class Batch(NamedTuple):
    rows: Tensor  # (N, D)
    weights: Tensor  # (N,)
    labels: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        labels = None if self.labels is None else function(self.labels)
        return Batch(function(self.rows), function(self.weights), labels)


class Penalty(NamedTuple):
    value: Tensor  # differentiable; 0 where the formula is undefined
    skip: Tensor  # whether training should leave this batch unpenalised


class _Terms(NamedTuple):
    value: Tensor
    gradient: Tensor  # by the centred batch X
    scaling: Scaling
    undefined: Tensor
    unreliable: Tensor | bool = False


def cdm(batch: Batch) -> Penalty:
    """Equations 9 and 23: ln S(C_mix) − ln S(C_class)."""

    def formula(rows: Tensor, grouping: Grouping, weights: Tensor) -> _Terms:
        classes, size = grouping(weights), _size(weights)
        parts, scaling = split(rows, weights, classes)
        mix_energy, class_energy, gradient = kernels.log_energy_ratio(parts)
        value = ops.log(mix_energy / class_energy)
        vanishes = ops.minimum(mix_energy, class_energy) <= kernels.UNDERFLOW
        # When nearly every row is alone in its class, C_class rests on a few pairs. A value this
        # large then says that they are near duplicates, and the gradient is 1 / their distance.
        duplicates = (2 * size <= 3 * classes.count) & (value > 10)
        return _Terms(value, gradient, scaling, vanishes | _no_classes(classes, size), duplicates)

    return _evaluate(formula, batch)


def logdet_cdm(batch: Batch, trim: float | None) -> Penalty:
    """(ln det(I + a·C_class) − ln det(I + a·C_mix)) / (K − 1), for K classes present."""

    def formula(rows: Tensor, grouping: Grouping, weights: Tensor) -> _Terms:
        if trim is not None:
            weights = _trimmed(split(rows, weights, grouping(weights))[0], weights, trim)
        classes = grouping(weights)
        parts, scaling = split(rows, weights, classes)
        value, gradient, constant = logdet_ratio(parts)
        contrasts = ops.maximum(classes.count - 1, 1)
        undefined = constant | _no_classes(classes, _size(weights))
        scaling = scaling._replace(slope=scaling.slope / contrasts)
        return _Terms(value / contrasts, gradient, scaling, undefined)

    return _evaluate(formula, batch)


def decov(batch: Batch) -> Penalty:
    """S(C_mix), equation 10."""

    def formula(rows: Tensor, weights: Tensor) -> _Terms:
        total, scaling = centre(rows, weights)
        energy, pull = kernels.energy_and_pull(total)
        square = scaling.scale * scaling.scale
        value, gradient = energy / 2 * square * square, pull * (2 * square) * square
        return _Terms(value, gradient, scaling, (_size(weights) < 2) | (rows.shape[1] < 2))

    return _evaluate(formula, batch)


def edm(batch: Batch, groups: int) -> Penalty:
    """DeCov on the means of equal, contiguous groups of units."""
    batch = _nonempty(batch)
    # Averaging first would round away the spread of units with a large offset.
    offsets = batch.rows - ops.stop_gradient(anchor_row(batch.rows, batch.weights))
    grouped = ops.reshape(offsets, (-1, groups, batch.rows.shape[1] // groups))
    return decov(batch._replace(rows=ops.mean(grouped, axis=2)))


def _trimmed(parts: Split, weights: Tensor, trim: float) -> Tensor:
    """Zero the weights of rows far from their class's mean, which are often mislabelled."""
    share = weights / nonzero(ops.sum(weights))
    spread = dot(parts.within, parts.within, axis=1)  # a row's share · its squared distance
    even_spread = share * ops.sum(spread)
    # A row that is alone in its class lies on its mean, and says nothing about usual distances.
    coverage = ops.sum(share * ops.cast(spread > 1e-6 * even_spread, share.dtype))
    # A row must stand out in its own class too, or a class that is merely wide would vanish.
    root = ops.sqrt(share)
    class_spread = parts.classes.spread(parts.classes.collect((spread / nonzero(root))[:, None]))
    far = (spread * coverage > trim * even_spread) & (spread > trim * root * class_spread[:, 0])
    return weights * ops.cast(~far, share.dtype)


def _size(weights: Tensor) -> Tensor:
    return ops.sum(ops.cast(weights != 0, weights.dtype))


def _no_classes(classes: Classes, size: Tensor) -> Tensor:
    """One class only, or no two rows that share one. Soft counts carry rounding."""
    return (classes.count < 1 + 1e-4) | (classes.count >= size)


def _evaluate(formula: Callable[..., _Terms], batch: Batch) -> Penalty:
    """Run a formula outside autodiff, then hand its closed-form gradient to autodiff."""
    batch = _nonempty(batch)
    rows, weights = ops.stop_gradient(batch.rows), ops.stop_gradient(batch.weights)

    def run(*arguments: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        terms = formula(rows, *arguments)
        zero, finite = ops.zeros_like(terms.value), terms.scaling.finite
        value = ops.where(finite, ops.where(terms.undefined, zero, terms.value), zero + math.nan)
        slope = ops.where(terms.undefined, zero, terms.scaling.slope)
        skip = (terms.undefined | terms.unreliable) & finite
        return value, slope, terms.gradient, skip

    with full_precision(rows):
        value, slope, gradient, skip = (
            run(weights)
            if batch.labels is None
            else with_classes(ops.stop_gradient(batch.labels), weights, run)
        )
    return Penalty(with_gradient(batch.rows, value, slope, gradient), skip)


def _nonempty(batch: Batch) -> Batch:
    """Give an empty batch one row of weight 0. XLA cannot even compile an anchor without rows."""
    size = ops.shape(batch.rows)[0]
    if not ops.is_tensor(size) and size != 0:
        return batch
    missing = 1 - ops.minimum(size, 1) if ops.is_tensor(size) else 1

    def padded(tensor: Tensor) -> Tensor:
        return ops.concatenate([tensor, ops.zeros((missing, *tensor.shape[1:]), tensor.dtype)])

    return batch.map(padded)
