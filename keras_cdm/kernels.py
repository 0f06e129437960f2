"""Sums of squared off-diagonal covariances, and their gradients, at the cost of two products.

For a symmetric C = leftᵀ·right, the *energy* is F = ‖offdiag C‖² = 2·S (equations 10 and 11) and
the *pull* is right·offdiag(C), a quarter of F's gradient. docs/method.md derives every form.
"""

from collections.abc import Callable

from keras import ops

from keras_cdm.centring import Split
from keras_cdm.classes import average
from keras_cdm.tensors import Tensor, branch, identity_like, nonzero

# ‖C‖² − ‖diag C‖² is trusted while it keeps this share of ‖C‖², that is, loses 4 bits at most.
MIN_SURVIVING_SHARE = 1 / 16
# Energies below this have underflowed in float32. The batch is already scaled to about 1.
UNDERFLOW = 1e-34
# Up to this width, a D×D matrix costs less than a run-time branch on an unknown batch size.
NARROW_LAYER = 128


def is_tall(rows: Tensor) -> bool | Tensor:
    size, units = ops.shape(rows)
    if ops.is_tensor(size):
        return units <= NARROW_LAYER or size > units
    return not isinstance(size, int) or size > units  # JAX infers shapes with an abstract size


def energy_and_pull(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """One covariance, through whichever of the D×D and N×N products is smaller."""

    def by_rows() -> tuple[Tensor, Tensor]:
        gram, variances = right @ ops.transpose(left), ops.sum(left * right, axis=0)
        energy, cancels = _gram_energy(gram, variances)
        return branch(
            cancels,
            lambda: _peeled(left, right),
            lambda: (energy, gram @ right - right * variances),
        )

    return branch(is_tall(right), lambda: _by_units(left, right), by_rows)


def log_energy_ratio(parts: Split) -> tuple[Tensor, Tensor, Tensor]:
    """Return F(C_mix), F(C_class) and the gradient of ln F(C_mix) − ln F(C_class) by X."""

    def log_energy(covariance: Tensor) -> tuple[Tensor, Tensor]:
        energy, off_diagonal = _off_diagonal(covariance)
        return energy, _log_slope(energy) * off_diagonal

    return branch(
        is_tall(parts.within),
        lambda: contrast_by_units(parts, log_energy),
        lambda: _contrast_by_rows(parts),
    )


def contrast_by_units(
    parts: Split, statistic: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return f(C_mix), f(C_class) and the gradient of their difference by X, for tall batches.

    `statistic(C)` gives a value and twice f's derivative. C_mix is C_class plus a term of rank K,
    so one large product forms both matrices and one more carries both gradients back.
    """
    within, between = parts.within, parts.between
    class_covariance = ops.transpose(parts.partner) @ within
    mix_value, mix_slope = statistic(class_covariance + ops.transpose(between) @ between)
    class_value, class_slope = statistic(class_covariance)
    gradient = within @ (mix_slope - class_slope) + parts.classes.spread(between @ mix_slope)
    return mix_value, class_value, gradient


def _contrast_by_rows(parts: Split) -> tuple[Tensor, Tensor, Tensor]:
    """Wide batches: one N×N Gram matrix, of a blend Z of X and W, serves both covariances."""
    within, between, classes = parts.within, parts.between, parts.classes
    class_variances = ops.sum(parts.partner * within, axis=0)
    mix_variances = class_variances + ops.sum(between * between, axis=0)
    class_trace = ops.sum(class_variances)

    # Shrink the class means to W's size, or they would drown it in the shared product.
    blend, shrink = parts.partner, None
    if classes.hard:
        shrink = ops.sqrt(nonzero(class_trace) / nonzero(ops.sum(mix_variances)))
        blend = within + classes.spread(shrink * between)

    def to_total(rows: Tensor) -> Tensor:  # T, where X = TZ
        return rows if shrink is None else rows + (1 / shrink - 1) * average(classes, rows)

    def to_within(rows: Tensor) -> Tensor:  # P, where W = PZ
        return rows - average(classes, rows)

    gram = blend @ ops.transpose(blend)
    mix_gram = to_total(ops.transpose(to_total(gram)))
    class_gram = to_within(gram) * ops.cast(class_trace != 0, gram.dtype)  # or rounding noise
    mix_energy, mix_cancels = _gram_energy(mix_gram, mix_variances)
    class_energy, class_cancels = _gram_energy(class_gram, class_variances)

    def shared() -> tuple[Tensor, Tensor, Tensor]:
        mix_slope, class_slope = _log_slope(mix_energy), _log_slope(class_energy)
        operator = mix_slope * ops.transpose(to_total(mix_gram))
        operator = operator - class_slope * to_within(ops.transpose(class_gram))
        mix_diagonal, class_diagonal = mix_slope * mix_variances, class_slope * class_variances
        diagonals = within * (class_diagonal - mix_diagonal) - classes.spread(
            between * mix_diagonal
        )
        return mix_energy, class_energy, operator @ blend + diagonals

    def separate() -> tuple[Tensor, Tensor, Tensor]:
        total = parts.total()
        mix_energy, mix_pull = _peeled(total, total)
        class_energy, class_pull = _peeled(parts.partner, within)
        gradient = _log_slope(mix_energy) * mix_pull - _log_slope(class_energy) * class_pull
        return mix_energy, class_energy, gradient

    return branch(mix_cancels | class_cancels, separate, shared)


def _log_slope(energy: Tensor) -> Tensor:
    """What turns a pull into the gradient of ln F. Callers discard it where F underflows."""
    return 4 / ops.maximum(energy, UNDERFLOW)


def _off_diagonal(covariance: Tensor) -> tuple[Tensor, Tensor]:
    # Masked, not subtracted from the norm: a large variance must not swamp the rest.
    off_diagonal = covariance * (1 - identity_like(covariance))
    return ops.sum(off_diagonal * off_diagonal), off_diagonal


def _by_units(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    energy, off_diagonal = _off_diagonal(ops.transpose(left) @ right)
    return energy, right @ off_diagonal


def _gram_energy(gram: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """F = ‖C‖² − ‖diag C‖² from the N×N Gram matrix, and whether that difference cancels."""
    squared_norm = ops.sum(gram * ops.transpose(gram))
    energy = squared_norm - ops.sum(variances * variances)
    return energy, energy < MIN_SURVIVING_SHARE * squared_norm


def _peeled(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """A wide batch with dominant units: peel off the N largest and treat them one by one.

    N rows cannot hold more than N uncorrelated units, so F outweighs the diagonal of the rest.
    """
    size = ops.shape(right)[0]
    order = ops.argsort(-ops.sum(left * right, axis=0))
    head, rest = order[:size], order[size:]
    left_head, right_head = ops.take(left, head, axis=1), ops.take(right, head, axis=1)
    left_rest, right_rest = ops.take(left, rest, axis=1), ops.take(right, rest, axis=1)
    head_gram = right_head @ ops.transpose(left_head)
    rest_gram = right_rest @ ops.transpose(left_rest)
    rest_variances = ops.sum(left_rest * right_rest, axis=0)

    head_energy, head_pull = _by_units(left_head, right_head)
    rest_energy, _ = _gram_energy(rest_gram, rest_variances)
    energy = head_energy + rest_energy + 2 * ops.sum(head_gram * ops.transpose(rest_gram))
    head_pull = head_pull + rest_gram @ right_head
    rest_pull = (head_gram + rest_gram) @ right_rest - right_rest * rest_variances
    pull = ops.concatenate([head_pull, rest_pull], axis=1)
    return energy, ops.take(pull, ops.argsort(order), axis=1)
