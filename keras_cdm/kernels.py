"""Sums of squared off-diagonal covariances, and their gradients, at the cost of two products.

For a symmetric C = leftᵀ·right, the *energy* is F = ‖offdiag C‖² = 2·S (equations 10 and 11) and
the *pull* is right·offdiag(C), a quarter of F's gradient. docs/method.md derives every form.
"""

from collections.abc import Callable

from keras_cdm.centring import Split
from keras_cdm.classes import HardClasses
from keras_cdm.operations import add_product, identity_like, ops
from keras_cdm.tensors import Tensor, branch, dot, dtype_of

# ‖C‖² − ‖diag C‖² is trusted while it keeps this share of ‖C‖², that is, loses 4 bits at most.
MIN_SURVIVING_SHARE = 1 / 16
# Energies below this have underflowed in float32. The batch is already scaled to about 1.
UNDERFLOW = 1e-34
# A trace of C_class below this makes its energy underflow.
NO_SPREAD = 1e-18
# Up to this width, a D×D matrix costs less than a run-time branch on an unknown batch size.
NARROW_LAYER = 128


def is_tall(rows: Tensor) -> bool | Tensor:
    size, units = ops.shape(rows)
    if ops.is_tensor(size):
        return units <= NARROW_LAYER or size > units
    return not isinstance(size, int) or size > units  # JAX infers shapes with an abstract size


def energy_and_pull(rows: Tensor) -> tuple[Tensor, Tensor]:
    """C = rowsᵀ·rows, through whichever of the D×D and N×N products is smaller."""

    def by_rows() -> tuple[Tensor, Tensor]:
        gram, variances = rows @ ops.transpose(rows), dot(rows, rows, axis=0)
        norm = _squared_norm(gram)
        energy = norm - _squared_norm(variances)
        pull = add_product(gram @ rows, rows, -variances)
        return branch(_cancels(energy, norm), lambda: _peeled(rows, rows), lambda: (energy, pull))

    return branch(is_tall(rows), lambda: _by_units(rows, rows), by_rows)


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
    within, between, classes = parts.within, parts.between, parts.classes
    class_covariance = ops.transpose(parts.partner) @ within
    between_covariance = ops.transpose(between) @ classes.weigh(between)
    mix_value, mix_slope = statistic(class_covariance + between_covariance)
    class_value, class_slope = statistic(class_covariance)
    gradient = classes.add_spread(within @ (mix_slope - class_slope), between @ mix_slope)
    return mix_value, class_value, gradient


def _contrast_by_rows(parts: Split) -> tuple[Tensor, Tensor, Tensor]:
    """Wide batches: one N×N Gram matrix, of a blend Z of X and W, serves both covariances."""
    within, between, classes = parts.within, parts.between, parts.classes
    class_variances = dot(parts.partner, within, axis=0)
    if isinstance(classes, HardClasses):
        between_variances = dot(between, between, axis=0)
        mix_variances = class_variances + between_variances
        # Shrink the class means below W's size, or they would drown it in the shared product.
        ratio = ops.sum(between_variances) / ops.maximum(ops.sum(class_variances), NO_SPREAD)
        size = ops.sum(ops.ones_like(classes.entries))  # N as a float, even if it is symbolic
        stretch = ops.sqrt(1 + ratio * ops.sqrt(size))  # X = Z + (stretch − 1)·QZ
        blend = classes.spread(between * (1 / stretch))
        blend += within
    else:
        blend, stretch = parts.partner, 1.0
        mix_variances = dot(blend, blend, axis=0)
    boost = stretch * stretch - 1  # C_mix = Zᵀ(I + boost·Q)Z, and C_class = Zᵀ(I − Q)Z

    gram = blend @ ops.transpose(blend)  # G
    edge = classes.collect(gram)  # AᵀG
    core = classes.collect(ops.transpose(edge))  # AᵀGA
    gram_norm, edge_norm = _squared_norm(gram), dot(edge, classes.weigh(edge))
    weighed_core = classes.weigh(core)
    mix_norm = gram_norm + 2 * boost * edge_norm + _squared_norm(boost * core)  # Γ = I, or no boost
    class_norm = gram_norm - 2 * edge_norm + dot(weighed_core, ops.transpose(weighed_core))
    mix_energy = mix_norm - _squared_norm(mix_variances)
    class_energy = class_norm - _squared_norm(class_variances)

    mix_slope, class_slope = _log_slope(mix_energy), _log_slope(class_energy)
    # (I + (stretch − 1)Q)G(I + boost·Q) for the mix, less (I − Q)G(I − Q), multiplied out.
    left = mix_slope * (stretch - 1)
    corner = left * (boost * core) - class_slope * core
    operator = (
        (mix_slope - class_slope) * gram
        + classes.spread((left + class_slope) * edge + ops.transpose(classes.spread(corner)))
        + ops.transpose(classes.spread(mix_slope * (boost * edge) + class_slope * edge))
    )
    # The diagonals' part, in which X is stretch·Z − (stretch − 1)·W.
    gradient = add_product(operator @ blend, blend, -stretch * mix_slope * mix_variances)
    gradient = add_product(gradient, within, class_slope * class_variances + left * mix_variances)

    def separate() -> tuple[Tensor, Tensor, Tensor]:
        total = parts.total()
        mix_energy, mix_pull = _peeled(total, total)
        class_energy, class_pull = _peeled(parts.partner, within)
        gradient = _log_slope(mix_energy) * mix_pull - _log_slope(class_energy) * class_pull
        return mix_energy, class_energy, gradient

    # With nearly hard soft labels, class_norm is itself a small difference of large terms.
    cancels = _cancels(mix_energy, mix_norm) | _cancels(class_energy, class_norm + gram_norm / 8)
    # The usual path stays outside the branch: on a GPU, operations inside one cost more.
    return branch(cancels, separate, lambda: (mix_energy, class_energy, gradient))


def _log_slope(energy: Tensor) -> Tensor:
    """What turns a pull into the gradient of ln F. Callers discard it where F underflows."""
    return 4 / ops.maximum(energy, UNDERFLOW)


def _off_diagonal(covariance: Tensor) -> tuple[Tensor, Tensor]:
    # Masked, not subtracted from the norm: a large variance must not swamp the rest.
    off_diagonal = covariance * (1 - identity_like(covariance))
    return _squared_norm(off_diagonal), off_diagonal


def _by_units(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    energy, off_diagonal = _off_diagonal(ops.transpose(left) @ right)
    return energy, right @ off_diagonal


def _squared_norm(tensor: Tensor) -> Tensor:
    return dot(tensor, tensor)


def _cancels(difference: Tensor, minuend: Tensor) -> Tensor:
    return difference < MIN_SURVIVING_SHARE * minuend


def _peeled(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """A wide batch with dominant units: peel off the N largest and treat them one by one.

    N rows cannot hold more than N uncorrelated units, so F outweighs the diagonal of the rest.
    """
    size, units = ops.shape(right)
    variances = dot(left, right, axis=0)
    # A product picks the columns. Gathering them makes XLA transpose the usual path's result too.
    pick = ops.one_hot(ops.argsort(-variances)[:size], units, dtype=dtype_of(right))
    rest = 1 - ops.sum(pick, axis=0)
    left_head, right_head = left @ ops.transpose(pick), right @ ops.transpose(pick)
    right_rest, rest_variances = right * rest, variances * rest
    head_gram, rest_gram = right_head @ ops.transpose(left_head), right_rest @ ops.transpose(left)

    energy, head_pull = _by_units(left_head, right_head)
    rest_norm = dot(rest_gram + 2 * head_gram, ops.transpose(rest_gram))
    rest_pull = (head_gram + rest_gram) @ right_rest - right_rest * rest_variances
    pull = rest_pull + (head_pull + rest_gram @ right_head) @ pick
    return energy + (rest_norm - _squared_norm(rest_variances)), pull
