"""The log-determinant form of CDM. docs/method.md derives its gradient."""

from keras import ops

from keras_cdm import _checks
from keras_cdm._backend import Tensor, identity_like, product
from keras_cdm.penalties.batches import Batch, Offsets, prepare, root_shares
from keras_cdm.penalties.classes import (
    ClassCounts,
    Classes,
    Memberships,
    averaging,
    class_mean,
    count_classes,
    nonzero,
    read,
)
from keras_cdm.penalties.covariance import UNDERFLOW, on_smaller_side
from keras_cdm.penalties.penalty import Penalty, at_least, mean_weight, with_gradient
from keras_cdm.penalties.solver import GAIN, solve, transposed

HALF_VARIANCE = 20  # the tr C_mix at which the layer passes on half of the gradient


def logdet_cdm_penalty(
    activations: Tensor,
    labels: Tensor,
    *,
    trim: float | None = 1.5,
    sample_weight: Tensor | None = None,
    mask: Tensor | None = None,
    data_format: str | None = None,
) -> Tensor:
    """This library's log-determinant form of CDM, between −1 and 0.

    It is s · (ln det(I + a·C_class) − ln det(I + a·C_mix)), with a = 32 / tr(C_mix): minus an
    estimate of what the activations tell about the class. For K classes in the batch, the strength
    s is 1 / max(K, 14), and less if a class is rare or has fewer than four units to itself.

    Args:
        trim: Leaves out rows whose squared distance from their class's mean exceeds `trim` times
            the usual one, in both the batch and the class, so that wrong labels are not pulled
            in. `None` keeps all rows.

    Other arguments are those of `cdm_penalty`.

    >>> activations = [[3.0, 3.0], [1.0, 1.0], [-1.0, -1.0], [-3.0, -3.0]]
    >>> round(float(logdet_cdm_penalty(activations, [0, 0, 1, 1])), 3)  # ln(7.4 / 33) / 56
    -0.027
    """
    batch = prepare(activations, _checks.required_labels(labels), sample_weight, mask, data_format)
    return logdet_cdm(batch, _checks.trim(trim)).value


def logdet_cdm(batch: Batch, trim: float | None, loss_scale: float | None = None) -> Penalty:
    """strength · (ln det(I + a·C_class) − ln det(I + a·C_mix)), with a = GAIN / tr C_mix.

    With a `loss_scale`, the gradient is scaled down where it would swamp that of the task's loss.
    """
    classes, weights = read(batch.labels, batch.weights)
    offsets = Offsets.of(ops.stop_gradient(batch.rows), weights)
    count = count_classes(classes, weights)
    untrimmed = weights
    if trim is not None:
        weights = _trimmed(offsets, classes, weights, count, trim)
    ratio, slope, trace = _logdet_ratio(offsets, classes, weights)
    strength = _strength(count, units=batch.rows.shape[1])
    value, gradient = strength * ratio, strength * slope
    if loss_scale is not None:  # the gradient grows as the activations shrink
        scale_share = trace / (trace + ops.square(HALF_VARIANCE**0.5 / offsets.unit))
        gradient *= scale_share * loss_share(classes, untrimmed, loss_scale)
    undefined = count.unmeasurable | (trace <= UNDERFLOW)
    penalty = with_gradient(batch, offsets, weights, value, gradient, undefined)
    return Penalty(penalty.value, penalty.skip, count.unpaired)


def _logdet_ratio(offsets: Offsets, classes: Classes, weights: Tensor) -> tuple[Tensor, ...]:
    """ln det(I + a·C_class) − ln det(I + a·C_mix), its gradient by X, and tr C_mix = GAIN / a."""
    total = offsets.total(weights)

    def by_units() -> tuple[Tensor, Tensor, Tensor]:
        rows = ops.stack([total, offsets.within(classes, weights)])
        matrices = product(transposed(ops.broadcast_to(rows[:1], ops.shape(rows))), rows)
        value, trace, inverses, by_scale = _solved(matrices, matrices[0])
        gradients = product(rows, inverses)
        return value, gradients[1] - gradients[0] - by_scale * total, trace

    def by_rows() -> tuple[Tensor, Tensor, Tensor]:
        gram = product(total, ops.transpose(total))
        one, root = identity_like(gram), root_shares(weights)
        # These turn X into X and W, so one Gram matrix serves both covariances.
        maps = ops.stack([one, one - root * averaging(classes, weights) / nonzero(root[:, 0])])
        value, trace, inverses, by_scale = _solved(product(maps, gram), gram)
        gradients = product(inverses, maps)
        return value, product(gradients[1] - gradients[0] - by_scale * one, total), trace

    value, gradient, trace = on_smaller_side(total, by_units, by_rows)
    return value, 2 * GAIN / trace * gradient, trace


def _solved(matrices: Tensor, mix: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last result is the part of the gradient that comes from the trace in a."""
    trace = ops.sum(mix * identity_like(mix)) + UNDERFLOW
    logdets, slopes, inverses = solve(matrices / trace)
    return logdets[1] - logdets[0], trace, inverses, slopes[1] - slopes[0]


def loss_share(classes: Classes, weights: Tensor, loss_scale: float) -> Tensor:
    """How the task's loss shrinks: by its kind, as a mean over many tags, and by small weights."""
    share = mean_weight(weights)
    if not isinstance(classes, Memberships):
        return share * loss_scale
    multi_label = ops.cast(ops.any(classes.tags > 1.5), share.dtype)
    return share * (loss_scale - max(0, loss_scale - 1 / classes.shares.shape[1]) * multi_label)


def _strength(count: ClassCounts, units: int) -> Tensor:
    """1 / K but at most 1 / 14, and less where a class is rare or has under four units."""
    balance = count.entropy / ops.log(at_least(count.classes, 2))
    width_share = units / at_least(4 * count.classes, units)
    return balance * balance * width_share / at_least(count.classes, 14)


def _trimmed(
    offsets: Offsets, classes: Classes, weights: Tensor, count: ClassCounts, trim: float
) -> Tensor:
    """Zero the weights of rows far from their class's mean, which are often mislabelled."""
    within = (offsets.rows - class_mean(classes, offsets.rows, weights)) / offsets.largest
    distances = ops.sum(within * within, axis=1)
    # A row that is alone in its class lies on its mean, and says nothing about usual distances.
    in_batch = ops.sum(weights * distances) / nonzero(count.paired)
    # A row must stand out in its own class too, or a class that is merely wide would vanish.
    in_class = class_mean(classes, distances[:, None], weights)[:, 0]
    far = (distances > trim * in_batch) & (distances > trim * in_class)
    return weights * ops.cast(~far, weights.dtype)
