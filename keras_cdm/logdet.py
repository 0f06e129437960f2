"""ln det(I + a·C_class) − ln det(I + a·C_mix) and its gradient, on the smaller of N and D."""

from keras_cdm.centring import Split
from keras_cdm.classes import Classes, PairedClasses
from keras_cdm.determinants import solve
from keras_cdm.kernels import contrast_by_units, is_tall
from keras_cdm.operations import add_product, identity_like, ops
from keras_cdm.tensors import Tensor, branch, dot

# a·tr(C_mix). It also bounds the eigenvalues of a·C, and so the matrices' condition number.
GAIN = 32.0
# The batch is scaled to about 1, unless it is constant or its spread is subnormal.
NO_VARIANCE = 1e-12


def logdet_ratio(parts: Split) -> tuple[Tensor, Tensor, Tensor]:
    """Return the value, its gradient by X and whether X is constant."""
    total = parts.total()
    trace = ops.maximum(dot(total, total), NO_VARIANCE)
    gain = GAIN / trace  # a

    def negative_logdet(covariance: Tensor) -> tuple[Tensor, Tensor]:
        inverse, logdet = solve(gain * covariance, identity_like(covariance), GAIN, symmetric=True)
        return -logdet, -2 * gain * inverse

    def by_units() -> tuple[Tensor, Tensor]:
        mix_value, class_value, gradient = contrast_by_units(parts, negative_logdet)
        return mix_value - class_value, gradient

    def by_rows() -> tuple[Tensor, Tensor]:
        value, operator = _by_classes(gain * (total @ ops.transpose(total)), parts.classes)
        return value, (-2 * gain * operator) @ total

    value, gradient = branch(is_tall(total), by_units, by_rows)
    # The gain follows the batch's scale, which removes the gradient's component along X.
    return value, add_product(gradient, total, -dot(gradient, total) / trace), trace <= NO_VARIANCE


def _by_classes(gram: Tensor, classes: Classes) -> tuple[Tensor, Tensor]:
    """With R = (I + gram)⁻¹ and E = I + Γ·Aᵀ(R − I)A, return ln det E and RA·E⁻¹Γ·AᵀR."""
    basis = ops.transpose(classes.collect(identity_like(gram)))  # A
    solved = solve(gram, basis, GAIN, symmetric=True)[0]
    operator, value = solve(
        classes.weigh(classes.collect(solved - basis)),
        classes.weigh(ops.transpose(solved)),
        bound=-GAIN / (1 + GAIN),  # R is at least I / (1 + GAIN), and so is E
        symmetric=not isinstance(classes, PairedClasses),
    )
    return value, solved @ operator
