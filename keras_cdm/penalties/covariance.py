"""Statistics of the covariances of (N, D) rows, through the smaller of N×N and D×D matrices."""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_cdm import _backend
from keras_cdm._backend import Tensor, identity_like, product
from keras_cdm.penalties.batches import Offsets, root_shares
from keras_cdm.penalties.classes import Classes, averaging, nonzero
from keras_cdm.penalties.solver import GAIN, solve, transposed

# On rows scaled to about 1, a smaller S or trace has underflowed in float32.
UNDERFLOW = 1e-34
# Up to this width, the D×D matrix is the cheaper side whatever the batch size.
NARROW = 64


def logdet_ratio(offsets: Offsets, classes: Classes, weights: Tensor) -> tuple[Tensor, ...]:
    """ln det(I + a·C_class) − ln det(I + a·C_mix), its gradient by X, and tr C_mix = GAIN / a."""

    def by_units() -> tuple[Tensor, Tensor, Tensor]:
        rows = offsets.centred(classes, weights)
        matrices = product(transposed(ops.broadcast_to(rows[:1], ops.shape(rows))), rows)
        value, trace, inverses, drift = _solved(matrices, matrices[0])
        pulls = product(rows, inverses)
        return value, pulls[1] - pulls[0] - drift * rows[0], trace

    def by_rows() -> tuple[Tensor, Tensor, Tensor]:
        root = root_shares(weights)
        total = root * offsets.total(weights)
        gram = product(total, ops.transpose(total))
        one = identity_like(gram)
        # These turn X into X and W, so one Gram matrix serves both covariances.
        makers = ops.stack([one, one - root * averaging(classes, weights) / nonzero(root[:, 0])])
        value, trace, inverses, drift = _solved(product(makers, gram), gram)
        pulls = product(inverses, makers)
        return value, product(pulls[1] - pulls[0] - drift * one, total), trace

    value, pull, trace = _on_smaller_side(offsets.rows, by_units, by_rows)
    return value, 2 * GAIN / trace * pull, trace


def _solved(matrices: Tensor, mix: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last result, *drift*, is the gradient's part that comes from the scale in a."""
    trace = ops.sum(mix * identity_like(mix)) + UNDERFLOW
    logdets, slopes, inverses = solve(matrices / trace)
    return logdets[1] - logdets[0], trace, inverses, slopes[1] - slopes[0]


def energy(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """For stacks of C = leftᵀ·right: S(C) (equations 10, 11) and its *pull*, right·offdiag C."""
    return _on_smaller_side(
        right, lambda: _energy_by_units(left, right), lambda: _energy_by_rows(left, right), 2
    )


def _on_smaller_side(rows: Tensor, by_units: Callable, by_rows: Callable, ratio: int = 1) -> Any:
    """`ratio` is the D / N at which both sides cost the same."""
    units = rows.shape[-1]
    tall = units <= NARROW or units <= ratio * _backend.batch_size(rows, axis=-2)
    return _backend.by_size(tall, by_units, by_rows)


def _energy_by_units(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    matrices = product(transposed(left), right)
    off_diagonal = matrices * (1 - identity_like(matrices))
    return ops.sum(off_diagonal * off_diagonal, (1, 2)) / 2, product(right, off_diagonal)


def _energy_by_rows(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """C has the norm of the N×N Gram matrix, so S follows by subtracting the diagonal's.

    That cancels if a few units hold nearly all the variance, so the N largest, the *head*, are
    treated by units. N rows hold at most N uncorrelated units, so S outweighs the rest's diagonal.
    """
    variances = ops.sum(left * right, axis=1, keepdims=True)
    dominance = ops.sum(variances / (ops.sum(variances, 2, keepdims=True) + UNDERFLOW), (0, 1))
    order = ops.argsort(-dominance)
    ranks, size = ops.argsort(order), _backend.batch_size(right, axis=1)
    rest = ops.cast(ranks >= size, right.dtype)
    left_head, right_head = (ops.take(rows, order[:size], axis=2) for rows in (left, right))
    right_rest, variances = right * rest, variances * rest

    head_gram = product(right_head, transposed(left_head))
    rest_gram = product(right_rest, transposed(left))
    head_energy, head_pull = _energy_by_units(left_head, right_head)
    norm = ops.sum((rest_gram + 2 * head_gram) * transposed(rest_gram), (1, 2))
    rest_energy = (norm - ops.sum(variances * variances, (1, 2))) / 2
    rest_pull = product(head_gram + rest_gram, right_rest) - right_rest * variances
    head_pull = ops.take(head_pull + product(rest_gram, right_head), ranks % size, axis=2)
    return head_energy + rest_energy, rest_pull + (1 - rest) * head_pull
