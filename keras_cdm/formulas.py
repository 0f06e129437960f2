"""Each penalty's value and gradient on one batch. docs/method.md derives the gradients."""

from typing import NamedTuple

import numpy as np
from keras import ops

from keras_cdm import backend, covariance
from keras_cdm.backend import Tensor
from keras_cdm.batches import Batch, Offsets, root_shares
from keras_cdm.classes import Census, Classes, Memberships, census, class_mean, nonzero, read
from keras_cdm.covariance import UNDERFLOW

GROWN = 20  # the tr C_mix at which the log-det layer passes on half of its gradient


class Penalty(NamedTuple):
    value: Tensor  # differentiable; 0 where the formula is undefined
    skip: Tensor  # whether training should leave this batch unpenalised
    unpaired: Tensor | None = None  # N if no two rows share a class, else 0


def cdm(batch: Batch, weighed: bool = False) -> Penalty:
    """Equations 9 and 23: ln S(C_mix) − ln S(C_class). If `weighed`, small weights pull less."""
    classes, weights = read(batch.labels, batch.weights)
    offsets, count = Offsets.of(ops.stop_gradient(batch.rows), weights), census(classes, weights)
    energies, pulls = energies_and_pulls(offsets.centred(classes, weights), classes)
    mix, within = energies[0] + UNDERFLOW, energies[1] + UNDERFLOW
    value = ops.log(mix / within)
    gradient = 2 * (pulls[0] / mix - pulls[1] / within) * (_mean_weight(weights) if weighed else 1)

    # Past a ratio of e⁵⁰, all that is left of C_class is the rounding of the class means.
    undefined = count.unmeasurable | (ops.amin(energies) <= UNDERFLOW) | (value > 50)
    # When nearly every row is alone in its class, C_class rests on a few pairs. A value this
    # large then says that they are near duplicates, and the gradient is 1 / their distance.
    duplicates = (count.rows < 1.501 * count.classes) & (value > 10)
    penalty = _penalty(batch, offsets, weights, value, gradient, undefined)
    return Penalty(penalty.value, penalty.skip | duplicates, count.unpaired)


def logdet_cdm(batch: Batch, trim: float | None, loss_scale: float | None = None) -> Penalty:
    """strength · (ln det(I + a·C_class) − ln det(I + a·C_mix)), with a = GAIN / tr C_mix.

    Given the scale of a task's loss, it holds its gradient back so as not to swamp that one's.
    """
    classes, weights = read(batch.labels, batch.weights)
    offsets, count = Offsets.of(ops.stop_gradient(batch.rows), weights), census(classes, weights)
    given = weights
    if trim is not None:
        weights = _trimmed(offsets, classes, weights, count, trim)
    ratio, slope, trace = covariance.logdet_ratio(offsets, classes, weights)
    strength = _strength(count, units=batch.rows.shape[1])
    value, gradient = strength * ratio, strength * slope
    if loss_scale is not None:  # the gradient grows as the activations shrink
        grown = trace / (trace + ops.square(GROWN**0.5 / offsets.unit))
        gradient *= grown * loss_share(classes, given, loss_scale)
    undefined = count.unmeasurable | (trace <= UNDERFLOW)
    penalty = _penalty(batch, offsets, weights, value, gradient, undefined)
    return Penalty(penalty.value, penalty.skip, count.unpaired)


def decov(batch: Batch, groups: int | None = None) -> Penalty:
    """S(C_mix), equation 10. With `groups` it is EDM: the same on means of groups of units."""
    offsets = Offsets.of(ops.stop_gradient(batch.rows), batch.weights)
    rows = root_shares(batch.weights) * offsets.total(batch.weights)
    if groups is not None:
        means = backend.constant(_group_means(rows.shape[1], groups), rows)
        rows = backend.product(rows, means)
    energies, pulls = covariance.energy(rows[None], rows[None])
    pull = pulls[0] if groups is None else backend.product(pulls[0], ops.transpose(means))
    square = offsets.unit * offsets.unit
    value, gradient = energies[0] * square * square, 2 * pull * square * square
    undefined = (ops.sum(ops.sign(batch.weights)) < 2) | (rows.shape[1] < 2)
    return _penalty(batch, offsets, batch.weights, value, gradient, undefined)


def energies_and_pulls(rows: Tensor, classes: Classes) -> tuple[Tensor, Tensor]:
    """Of C_mix and C_class. For hard labels XᵀW is WᵀW, in which distant classes cost no digits."""
    left = rows
    if isinstance(classes, Memberships):
        left = ops.where(ops.all((classes.shares == 0) | (classes.shares == 1)), rows, rows[:1])
    return covariance.energy(left, rows)


def loss_share(classes: Classes, weights: Tensor, loss_scale: float) -> Tensor:
    """How the task's loss shrinks: by its kind, as a mean over many tags, and by small weights."""
    share = _mean_weight(weights)
    if not isinstance(classes, Memberships):
        return share * loss_scale
    multi_label = ops.cast(ops.any(classes.tags > 1.5), share.dtype)
    return share * (loss_scale - max(0, loss_scale - 1 / classes.shares.shape[1]) * multi_label)


def at_most(value: Tensor, bound: float) -> Tensor:
    return -at_least(-value, -bound)


def at_least(value: Tensor, bound: float) -> Tensor:
    """Unlike `ops.maximum`, it keeps NaN on every device, and sends torch's GPU no scalar."""
    return ops.where(value < bound, ops.zeros_like(value) + bound, value)


def _mean_weight(weights: Tensor) -> Tensor:
    """Of the rows that count, but at most 1: a loss may normalise its weights."""
    return at_most(ops.sum(weights) / nonzero(ops.sum(ops.sign(weights))), 1)


def _strength(count: Census, units: int) -> Tensor:
    """1 / K but at most 1 / 14, and less where a class is rare or has under four units."""
    balance = count.entropy / ops.log(at_least(count.classes, 2))
    room = units / at_least(4 * count.classes, units)
    return balance * balance * room / at_least(count.classes, 14)


def _trimmed(
    offsets: Offsets, classes: Classes, weights: Tensor, count: Census, trim: float
) -> Tensor:
    """Zero the weights of rows far from their class's mean, which are often mislabelled."""
    within = offsets.within(classes, weights)
    distances = ops.sum(within * within, axis=1)
    # A row that is alone in its class lies on its mean, and says nothing about usual distances.
    in_batch = ops.sum(weights * distances) / nonzero(count.paired)
    # A row must stand out in its own class too, or a class that is merely wide would vanish.
    in_class = class_mean(classes, distances[:, None], weights)[:, 0]
    far = (distances > trim * in_batch) & (distances > trim * in_class)
    return weights * ops.cast(~far, weights.dtype)


def _group_means(units: int, groups: int) -> np.ndarray:
    """The (units, groups) matrix that averages contiguous groups, as equal as they can be."""
    groups = min(groups, units)
    members = np.eye(groups)[np.arange(units) * groups // units]
    return members / members.sum(axis=0)


def _penalty(
    batch: Batch, offsets: Offsets, weights: Tensor, value: Tensor, by_x: Tensor, undefined: Tensor
) -> Penalty:
    """Hand the gradient by X on to autodiff. A NaN is passed on, never skipped."""
    undefined, zero = undefined & ~ops.isnan(value), ops.zeros_like(value)
    gradient = ops.where(undefined, zero, by_x * (root_shares(weights) / offsets.unit))
    value = backend.with_gradient(ops.where(undefined, zero, value), batch.rows, gradient)
    return Penalty(value, undefined)
