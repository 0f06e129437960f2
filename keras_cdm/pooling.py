"""Turns activations of any rank into one weighted row per sample (equation 18)."""

from keras.backend import result_type

from keras_cdm import checks
from keras_cdm.operations import ops
from keras_cdm.tensors import Tensor, backward_pass, dtype_of, nonzero


def pool(
    activations: Tensor, sample_weight: Tensor | None, mask: Tensor | None, data_format: str
) -> tuple[Tensor, Tensor]:
    """Return the rows (N, D) and their weights (N,), in float32 at least."""
    dtype = result_type(dtype_of(activations), "float32")
    rank = len(activations.shape)
    channel_axis = 1 if data_format == "channels_first" else rank - 1
    spatial_axes = tuple(axis for axis in range(1, rank) if axis != channel_axis)

    if sample_weight is None:
        weights = ops.ones(ops.shape(activations)[:1], dtype)
    else:
        weights = ops.reshape(ops.cast(sample_weight, dtype), (-1,))

    coverage = None
    if mask is not None:
        checks.mask_shape(mask, tuple(activations.shape[axis] for axis in (0, *spatial_axes)))
        while len(mask.shape) < rank - 1:
            mask = mask[..., None]
        mask = ops.expand_dims(ops.cast(mask, "bool"), channel_axis)
        activations = ops.where(mask, activations, ops.zeros((), activations.dtype))
        coverage = ops.mean(ops.cast(mask, dtype), axis=tuple(range(1, rank)))
        weights = weights * ops.cast(coverage > 0, dtype)

    if not spatial_axes:
        return ops.cast(activations, dtype), weights
    rows = _spatial_mean(activations, spatial_axes, dtype)
    return (rows if coverage is None else rows / nonzero(coverage)[:, None]), weights


def _spatial_mean(maps: Tensor, axes: tuple[int, ...], dtype: str) -> Tensor:
    """A mean in `dtype` whose backward pass stays in the maps' own, often half, precision."""

    @ops.custom_gradient
    def mean(maps: Tensor) -> Tensor:
        shape, map_dtype = ops.shape(maps), maps.dtype

        @backward_pass
        def backward(gradient: Tensor) -> Tensor:
            for axis in axes:
                gradient = ops.expand_dims(gradient, axis) / ops.cast(shape[axis], dtype)
            return ops.broadcast_to(ops.cast(gradient, map_dtype), shape)

        return ops.mean(ops.cast(maps, dtype), axis=axes), backward

    return mean(maps)
