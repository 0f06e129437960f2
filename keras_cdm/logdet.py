"""ln det(I + a·C_class) − ln det(I + a·C_mix) and its gradient, on the smaller of N and D."""

from keras_cdm.centring import Split
from keras_cdm.classes import Classes
from keras_cdm.kernels import contrast_by_units, is_tall
from keras_cdm.operations import ops
from keras_cdm.tensors import Tensor, branch, identity_like

# The batch is scaled to about 1, unless it is constant or its spread is subnormal.
NO_VARIANCE = 1e-12


def logdet_ratio(parts: Split, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the value, its gradient by X and whether X is constant. 1/a is ridge·tr(C_mix)."""
    total = parts.total()
    trace = ops.maximum(ops.sum(total * total), NO_VARIANCE)
    gain = 1 / (ridge * trace)  # a

    def logdet(covariance: Tensor) -> tuple[Tensor, Tensor]:
        factor = _cholesky_plus_identity(gain * covariance)
        inverse_factor = ops.solve_triangular(factor, identity_like(factor), lower=True)
        return _logdet(factor), 2 * gain * (ops.transpose(inverse_factor) @ inverse_factor)

    def by_units() -> tuple[Tensor, Tensor]:
        mix_logdet, class_logdet, gradient = contrast_by_units(parts, logdet)
        return class_logdet - mix_logdet, -gradient

    def by_rows() -> tuple[Tensor, Tensor]:
        factor = _cholesky_plus_identity(gain * (total @ ops.transpose(total)))
        value, operator = _by_classes(factor, parts.classes)
        return value, (gain * operator) @ total

    value, gradient = branch(is_tall(total), by_units, by_rows)
    # The gain follows the batch's scale, which removes the gradient's component along X.
    return value, gradient - total * (ops.sum(gradient * total) / trace), trace <= NO_VARIANCE


def _by_classes(factor: Tensor, classes: Classes) -> tuple[Tensor, Tensor]:
    """With S = (I + a·XXᵀ)⁻¹ = (factor·factorᵀ)⁻¹, the ratio is ln det(I − AᵀA + AᵀSA)."""
    identity = ops.eye(classes.columns, dtype=factor.dtype)
    matrix = classes.spread(identity)
    overlap = classes.collect(matrix)
    # Hard classes overlap by exactly 0 or 1, and the small AᵀSA would feel any rounding.
    overlap = ops.round(overlap) if classes.hard else overlap
    whitened = ops.solve_triangular(factor, matrix, lower=True)
    class_factor = ops.cholesky(identity - overlap + ops.transpose(whitened) @ whitened)
    solved = ops.solve_triangular(ops.transpose(factor), whitened, lower=False)
    root = ops.solve_triangular(class_factor, ops.transpose(solved), lower=True)
    return _logdet(class_factor), -2 * (ops.transpose(root) @ root)


def _cholesky_plus_identity(matrix: Tensor) -> Tensor:
    # Backends raise on NaN here. The caller restores it, so that TerminateOnNaN can act.
    matrix = ops.where(ops.isfinite(matrix), matrix, ops.zeros((), matrix.dtype))
    return ops.cholesky(identity_like(matrix) + matrix)


def _logdet(factor: Tensor) -> Tensor:
    return 2 * ops.sum(ops.log(ops.sum(factor * identity_like(factor), axis=0)))
