"""The paper's penalty, ln S(C_mix) − ln S(C_class). docs/method.md derives its gradient."""

from keras import ops

from keras_cdm import _checks
from keras_cdm._backend import Tensor
from keras_cdm.penalties import covariance
from keras_cdm.penalties.batches import Batch, Offsets, prepare
from keras_cdm.penalties.classes import Classes, Memberships, census, read
from keras_cdm.penalties.covariance import UNDERFLOW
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


def cdm(batch: Batch, weighed: bool = False) -> Penalty:
    """Equations 9 and 23: ln S(C_mix) − ln S(C_class). If `weighed`, small weights pull less."""
    classes, weights = read(batch.labels, batch.weights)
    offsets, count = Offsets.of(ops.stop_gradient(batch.rows), weights), census(classes, weights)
    energies, pulls = energies_and_pulls(offsets.centred(classes, weights), classes)
    mix, within = energies[0] + UNDERFLOW, energies[1] + UNDERFLOW
    value = ops.log(mix / within)
    gradient = 2 * (pulls[0] / mix - pulls[1] / within) * (mean_weight(weights) if weighed else 1)

    # Past a ratio of e⁵⁰, all that is left of C_class is the rounding of the class means.
    undefined = count.unmeasurable | (ops.amin(energies) <= UNDERFLOW) | (value > 50)
    # When nearly every row is alone in its class, C_class rests on a few pairs. A value this
    # large then says that they are near duplicates, and the gradient is 1 / their distance.
    duplicates = (count.rows < 1.501 * count.classes) & (value > 10)
    penalty = with_gradient(batch, offsets, weights, value, gradient, undefined)
    return Penalty(penalty.value, penalty.skip | duplicates, count.unpaired)


def energies_and_pulls(rows: Tensor, classes: Classes) -> tuple[Tensor, Tensor]:
    """Of C_mix and C_class. For hard labels XᵀW is WᵀW, in which distant classes cost no digits."""
    left = rows
    if isinstance(classes, Memberships):
        left = ops.where(ops.all((classes.shares == 0) | (classes.shares == 1)), rows, rows[:1])
    return covariance.energy(left, rows)
