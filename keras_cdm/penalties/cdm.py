"""The paper's penalty, ln S(C_mix) − ln S(C_class). docs/method.md derives its gradient."""

from keras import ops

from keras_cdm import _checks
from keras_cdm._backend import Tensor
from keras_cdm.penalties.batches import Batch, Offsets, prepare
from keras_cdm.penalties.classes import Classes, Memberships, count_classes, read
from keras_cdm.penalties.covariance import UNDERFLOW, off_diagonal_squares
from keras_cdm.penalties.penalty import Penalty, mean_weight, with_gradient


def cdm_penalty(
    activations: Tensor,
    labels: Tensor,
    *,
    sample_weight: Tensor | None = None,
    mask: Tensor | None = None,
    data_format: str | None = None,
) -> Tensor:
    """The Class-Based Decorrelation penalty, ln S(C_mix) − ln S(C_class).

    S is half the sum of a matrix's squared off-diagonal entries, C_mix is the batch's covariance
    and C_class its pooled within-class covariance (Zhang, Liu and Du, 2024, equations 4 to 11).

    Args:
        activations: Shape `(batch, ..., units)`. Spatial and time axes are averaged first.
        labels: Ids of shape `(batch,)` or `(batch, 1)`, or one-hot, soft or multi-hot rows of
            shape `(batch, classes)`. A negative id or an all-zero row means unlabelled.
        sample_weight: Non-negative weights of the rows, of shape `(batch,)`.
        mask: Which steps or positions count, of shape `(batch, ...)`.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras's setting.

    Returns:
        A scalar, in float32 at least. It is 0, with zero gradient, if either S vanishes.

    >>> activations = [[3.0, 3.0], [1.0, 1.0], [-1.0, -1.0], [-3.0, -3.0]]
    >>> round(float(cdm_penalty(activations, [0, 0, 1, 1])), 4)  # ln 25 − ln 1
    3.2189
    """
    batch = prepare(activations, _checks.required_labels(labels), sample_weight, mask, data_format)
    return cdm(batch).value


def cdm(batch: Batch, weighted: bool = False) -> Penalty:
    """Equations 9 and 23: ln S(C_mix) − ln S(C_class).

    If `weighted`, the gradient shrinks with the mean sample weight, as the task's loss does.
    """
    classes, weights = read(batch.labels, batch.weights)
    offsets = Offsets.of(ops.stop_gradient(batch.rows), weights)
    squares, half_gradients = mix_and_class(offsets, classes, weights)
    s_mix, s_class = squares[0] + UNDERFLOW, squares[1] + UNDERFLOW
    value = ops.log(s_mix / s_class)
    scale = 2 * mean_weight(weights) if weighted else 2
    gradient = half_gradients[0] * (scale / s_mix) - half_gradients[1] * (scale / s_class)

    count = count_classes(classes, weights)
    # Past a ratio of e⁵⁰, all that is left of C_class is the rounding of the class means.
    undefined = count.unmeasurable | (ops.amin(squares) <= UNDERFLOW) | (value > 50)
    # When nearly every row is alone in its class, C_class rests on a few pairs. A value this
    # large then says that they are near duplicates, and the gradient is 1 / their distance.
    duplicates = (count.rows < 1.501 * count.classes) & (value > 10)
    penalty = with_gradient(batch, offsets, weights, value, gradient, undefined)
    return Penalty(penalty.value, penalty.skip | duplicates, count.unpaired)


def mix_and_class(offsets: Offsets, classes: Classes, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The stack [S(C_mix), S(C_class)], and half of each one's gradient by X."""
    left = right = ops.stack([offsets.total(weights), offsets.within(classes, weights)])
    if isinstance(classes, Memberships):
        # For hard labels XᵀW equals WᵀW, in which distant classes cost no digits.
        left = ops.where(ops.all((classes.shares == 0) | (classes.shares == 1)), right, right[:1])
    return off_diagonal_squares(left, right)
