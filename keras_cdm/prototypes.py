"""The prototype penalty: one remembered direction for each class, for the features and the head."""

import math
from typing import NamedTuple

from keras import ops

from keras_cdm.backend import Tensor, matmul
from keras_cdm.batches import Batch, Offsets
from keras_cdm.classes import Classes, Ids, nonzero, read
from keras_cdm.covariance import UNDERFLOW
from keras_cdm.formulas import Penalty, at_least, at_most_1, loss_share

SHARPNESS = 1.5  # times ln max(K, 10), it turns similarities into logits
HEAD = 0.3  # times ln K, it weighs the head's part
EVIDENCE = 100  # the rows of a class after which that weight has halved
FEW = 40  # the training samples for each class, up to which the penalty acts in full
MEMORY = 0.9  # what is left of a prototype after a batch that holds its class
DIMENSIONS = 7  # that the prototypes must span, for the penalty to act in full
SURPLUS = 32  # the trainable weights for each training sample, for the penalty to act in full
WARM_UP = 200  # in batches; it times the pull where there is no head to go by


class State(NamedTuple):
    prototypes: Tensor  # (K, D)
    seen: Tensor  # (K,) how many rows of each class
    steps: Tensor  # () how many batches


class Task(NamedTuple):
    """What is known of the training around the site."""

    samples: Tensor  # () how many there are in an epoch
    capacity: int  # the number of trainable weights
    head: Tensor | None = None  # the last layer's kernel, as (K, D)
    loss_scale: float = 1.0  # how hard the task's loss pulls, beside cross-entropy


def prototype(batch: Batch, state: State, task: Task) -> tuple[Penalty, State]:
    """strength · (−2 ln mean √p(label) + the head's part), and the state for the next batch."""
    (prototypes, seen, steps), head = state, task.head
    count, units = prototypes.shape
    classes, weights = read(batch.labels, batch.weights)
    members, top, invalid = _memberships(classes, weights, count)
    scale, counted = loss_share(classes, weights, task.loss_scale), ops.sign(weights)[:, None]
    offsets = Offsets.of(batch.rows, weights)
    rows = offsets.total(weights)
    size, weights = ops.sum(counted), (weights / nonzero(ops.sum(weights)))[:, None]
    variance = ops.sum(weights * rows * rows)
    rows, directions = rows * ops.rsqrt(variance + 1e-12), _unit(prototypes)

    logits = SHARPNESS * math.log(max(count, 10)) * matmul(rows, ops.transpose(directions))
    roots = ops.exp(ops.log_softmax(logits) / 2)
    nearest = ops.cast(logits >= ops.amax(logits, axis=1, keepdims=True), logits.dtype)
    # Stacked sums share their launches.
    overlap, hits = ops.unstack(
        ops.sum(weights * ops.stack([members * roots, top * nearest]), (1, 2))
    )
    arrivals, counts = ops.unstack(ops.sum(counted * ops.stack([members, top]), axis=1))
    # The root, and the mean inside the logarithm, mute rows that sit far from their label.
    value = -2 * ops.log(overlap + UNDERFLOW)

    shares = counts / nonzero(size)  # class weights must not hide that a class is rare
    # Until the head can read the prototypes, pulling features towards them only slows learning.
    if head is None:
        # Go by signs of that: time has passed, and the features have grown large enough to fit.
        grown = variance / (variance + ops.square(2 * math.log(count) / offsets.unit))
        value = _with_gradient_times(ops.square(steps / (steps + WARM_UP)) * grown / 2, value)
    else:
        cosines = _cosines(head, directions)
        agreement = ops.relu(ops.sum(shares * cosines))
        few = _fading(task.samples / (FEW * count))
        # With ample samples, misses are a sign of classes that one direction cannot describe.
        described = few + (1 - few) * hits * hits
        value = _with_gradient_times(agreement * agreement * agreement * described, value)
        # Like a prior, it fades: with enough rows the head knows better than the prototypes.
        turn = HEAD * math.log(count) * ops.mean((1 - cosines) / (1 + seen / EVIDENCE))
        value += _with_gradient_times(few, turn)
    # In few dimensions, tighter classes cost the detail that draws their borders.
    span = at_most_1(_effective_rank(directions) / DIMENSIONS)
    # So they do in a network that is small for its data, and has no weights to spare.
    spare = _fading(task.samples * (SURPLUS / task.capacity))
    value = _with_gradient_times(span * span * span * spare, value)

    balance = _balance(shares)
    room = min(1, units / (8 * math.log(count)))
    sample = 1 - at_least(8 - size, 0) / 7  # few rows give a poor centre
    value *= balance * balance * sample * scale * (room * room * (1 - 1 / count))

    # Learning from the errors, not the class means, keeps similar classes' prototypes apart.
    trust = ops.sum(members * ops.sqrt(roots), axis=1, keepdims=True)  # low for a wrong label
    errors = matmul(ops.transpose(weights * trust * (members - roots * roots)), rows)
    kept = at_least(1 - (1 - MEMORY) * arrivals, MEMORY)[:, None]
    updated = ops.stop_gradient(kept * prototypes + errors), seen + arrivals, steps + 1

    skip = ((balance < 1e-6) | (variance <= UNDERFLOW) | invalid) & ~ops.isnan(value)
    forget = skip | ops.isnan(value)
    state = State(*(ops.where(forget, *pair) for pair in zip(state, updated, strict=True)))
    return Penalty(ops.where(skip, ops.zeros_like(value), value), skip), state


def _memberships(classes: Classes, weights: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's shares in the classes and in its largest ones, and whether any label is bad."""
    if not isinstance(classes, Ids):
        return classes.shares, classes.top, ops.any(classes.invalid)
    ids = ops.cast(classes.ids, weights.dtype)
    members = ops.cast(ids[:, None] == ops.arange(count, dtype=weights.dtype), weights.dtype)
    return members, members, ops.any((weights != 0) & (ops.sum(members, axis=1) == 0))


def _with_gradient_times(share: Tensor, value: Tensor) -> Tensor:
    """The value stays whole, or callbacks that watch `loss` would see it rise with the share."""
    fixed = ops.stop_gradient(value)
    return fixed + ops.stop_gradient(share) * (value - fixed)


def _cosines(head: Tensor, directions: Tensor) -> Tensor:
    """Their gradient would grow as 1 / length, and swamp Adam where a head starts near 0."""
    lengths = ops.sqrt(ops.stop_gradient(ops.sum(head * head, axis=1)))
    return _with_gradient_times(at_most_1(lengths), ops.sum(_unit(head) * directions, axis=1))


def _effective_rank(directions: Tensor) -> Tensor:
    """How many dimensions they span. Summed into 64 rows, they cost little and still show a few."""
    count, units = directions.shape
    if count > 64:
        padded = ops.pad(directions, [(0, -count % 64), (0, 0)])
        directions = ops.sum(ops.reshape(padded, (-1, 64, units)), axis=0)
    gram = matmul(directions, ops.transpose(directions))
    return ops.square(ops.trace(gram)) / nonzero(ops.sum(gram * gram))


def _fading(x: Tensor) -> Tensor:
    """1 up to x = 1, and then 1 / x²."""
    return 1 / ops.square(at_least(x, 1))


def _balance(shares: Tensor) -> Tensor:
    """The entropy of the batch's classes, over the most that so many can have."""
    entropy = -ops.sum(shares * ops.log(nonzero(shares)))
    return entropy / ops.log(at_least(ops.sum(ops.sign(shares)), 2))


def _unit(rows: Tensor) -> Tensor:
    return rows * ops.rsqrt(nonzero(ops.sum(rows * rows, axis=1, keepdims=True)))
