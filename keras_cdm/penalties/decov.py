"""DeCov and EDM, the paper's two rivals, which use no labels."""

import numpy as np
from keras import ops

from keras_cdm import _backend, _checks
from keras_cdm._backend import Tensor
from keras_cdm.penalties import covariance
from keras_cdm.penalties.batches import Batch, Offsets, prepare
from keras_cdm.penalties.penalty import Penalty, with_gradient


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
    return decov(prepare(activations, None, sample_weight, mask, data_format)).value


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
    return decov(batch, _checks.integer("groups", groups, minimum=2)).value


def decov(batch: Batch, groups: int | None = None) -> Penalty:
    """S(C_mix), equation 10. With `groups` it is EDM: the same on means of groups of units."""
    offsets = Offsets.of(ops.stop_gradient(batch.rows), batch.weights)
    rows = offsets.total(batch.weights)
    if groups is not None:
        means = _backend.constant(_group_means(rows.shape[1], groups), rows)
        rows = _backend.product(rows, means)
    squares, halves = covariance.off_diagonal_squares(rows[None], rows[None])
    half = halves[0] if groups is None else _backend.product(halves[0], ops.transpose(means))
    square = offsets.unit * offsets.unit
    value, gradient = squares[0] * square * square, 2 * half * square * square
    undefined = (ops.sum(ops.sign(batch.weights)) < 2) | (rows.shape[1] < 2)
    return with_gradient(batch, offsets, batch.weights, value, gradient, undefined)


def _group_means(units: int, groups: int) -> np.ndarray:
    """The (units, groups) matrix that averages contiguous groups, as equal as they can be."""
    groups = min(groups, units)
    members = np.eye(groups)[np.arange(units) * groups // units]
    return members / members.sum(axis=0)
