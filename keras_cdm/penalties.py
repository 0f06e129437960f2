"""The penalties as differentiable functions, with no factor and no floor."""

from keras_cdm import checks, formulas
from keras_cdm.backend import Tensor
from keras_cdm.batches import prepare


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
    batch = prepare(activations, checks.required_labels(labels), sample_weight, mask, data_format)
    return formulas.cdm(batch).value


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
    batch = prepare(activations, checks.required_labels(labels), sample_weight, mask, data_format)
    return formulas.logdet_cdm(batch, checks.trim(trim)).value


def decov_penalty(
    activations: Tensor,
    *,
    sample_weight: Tensor | None = None,
    mask: Tensor | None = None,
    data_format: str | None = None,
) -> Tensor:
    """The DeCov penalty, S(C_mix) (Cogswell et al., arXiv:1511.06068).

    Arguments are those of `cdm_penalty`. The value grows with the fourth power of the scale.

    >>> round(float(decov_penalty([[3.0, 3.0], [1.0, 1.0], [-1.0, -1.0], [-3.0, -3.0]])), 3)
    25.0
    """
    return formulas.decov(prepare(activations, None, sample_weight, mask, data_format)).value


def edm_penalty(
    activations: Tensor,
    groups: int,
    *,
    sample_weight: Tensor | None = None,
    mask: Tensor | None = None,
    data_format: str | None = None,
) -> Tensor:
    """DeCov on the means of `groups` contiguous groups of units, as equal as they can be.

    This is our reading of EDM (Gu et al., IJCAI 2018), from its abstract. Other arguments are
    those of `cdm_penalty`.

    >>> round(float(edm_penalty([[0.0, 2.0, 2.0, 2.0], [-2.0, 0.0, -4.0, 0.0]], groups=2)), 3)
    4.0
    """
    batch = prepare(activations, None, sample_weight, mask, data_format)
    return formulas.decov(batch, checks.integer("groups", groups, minimum=2)).value
