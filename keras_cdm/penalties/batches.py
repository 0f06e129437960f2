"""From activations, labels, masks and weights to centred rows, once, for every penalty."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops
from keras.backend import result_type

from keras_cdm import _backend, _checks
from keras_cdm._backend import Tensor
from keras_cdm.penalties.classes import Classes, class_mean, nonzero

# Offsets are kept this much smaller, so that their differences and sums do not overflow.
HEADROOM = 256


class Batch(NamedTuple):
    rows: Tensor  # (N, D), in float32 at least
    weights: Tensor  # (N,)
    labels: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> Batch:
        return Batch(*(None if tensor is None else function(tensor) for tensor in self))


def prepare(
    activations: Any, labels: Any, sample_weight: Any, mask: Any, data_format: str | None
) -> Batch:
    """Convert and check a batch, and average each sample over space or time (equation 18)."""
    if labels is not None and not ops.is_tensor(labels):
        labels = np.asarray(labels)
        _checks.numeric_labels(labels)
    labels = _backend.narrow_ids(labels)
    activations, labels, sample_weight, mask = (
        None if value is None else ops.convert_to_tensor(value)
        for value in (activations, labels, sample_weight, mask)
    )
    _checks.shapes(activations, labels, sample_weight)
    labels = None if labels is None else _backend.with_size_of(activations, labels)
    if _checks.data_format(data_format) == "channels_first":
        activations = ops.moveaxis(activations, 1, -1)
    dtype = result_type(_checks.dtype_of(activations), "float32")
    space = tuple(range(1, len(activations.shape) - 1))

    weights = ops.ones(ops.shape(activations)[:1], dtype)
    if sample_weight is not None:
        weights = ops.reshape(ops.cast(sample_weight, dtype), (-1,))
    if mask is not None:
        _checks.mask_shape(mask, tuple(activations.shape[:-1]))
        mask = ops.cast(mask, "bool")[(..., *[None] * (len(activations.shape) - len(mask.shape)))]
        activations = ops.where(mask, activations, ops.zeros((), activations.dtype))
    rows = ops.mean(ops.cast(activations, dtype), space) if space else ops.cast(activations, dtype)
    if mask is not None:
        coverage = ops.mean(ops.cast(mask, dtype), (*space, -1))
        rows, weights = rows / nonzero(coverage)[:, None], weights * ops.sign(coverage)
    labels = None if labels is None else ops.stop_gradient(labels)
    return _padded(Batch(rows, ops.stop_gradient(weights), labels))


class Offsets(NamedTuple):
    """A batch less one of its own rows.

    Subtracting an actual row is exact for nearby values, and results come in units of the largest
    offset. So shift and scale cost no precision, constant units are exactly 0, and no formula
    needs an absolute epsilon.
    """

    rows: Tensor  # divided by HEADROOM
    largest: Tensor

    @classmethod
    def of(cls, rows: Tensor, weights: Tensor) -> Offsets:
        anchor = ops.take(ops.stop_gradient(rows), ops.argmax(weights)[None], axis=0)
        rows = rows / HEADROOM - anchor / HEADROOM
        # A row of weight 0 drops out here, even if it is NaN.
        rows = ops.where(weights[:, None] == 0, ops.zeros_like(anchor), rows)
        return cls(rows, ops.amax(ops.abs(ops.stop_gradient(rows))) + 1e-33)

    @property
    def unit(self) -> Tensor:
        return HEADROOM * self.largest

    def total(self, weights: Tensor) -> Tensor:
        """X: each row less the batch's mean, so that C_mix = XᵀX (equations 4 and 5)."""
        mean = ops.sum(weights[:, None] * self.rows, axis=0) / nonzero(ops.sum(weights))
        return (self.rows - mean) * (root_shares(weights) / self.largest)

    def within(self, classes: Classes, weights: Tensor) -> Tensor:
        """W: each row less the mean of its class, so that C_class = XᵀW (equations 6 to 8)."""
        means = class_mean(classes, self.rows, weights)
        return (self.rows - means) * (root_shares(weights) / self.largest)


def root_shares(weights: Tensor) -> Tensor:
    """The factor in each row of X and W, which is 1/√N for equal weights."""
    return ops.sqrt(weights / nonzero(ops.sum(weights)))[:, None]


def _padded(batch: Batch) -> Batch:
    """Give an empty batch one row of weight 0, to subtract."""
    size = _backend.batch_size(batch.rows)
    if not ops.is_tensor(size) and size:
        return batch
    missing = 1 - ops.minimum(size, 1) if ops.is_tensor(size) else 1
    return batch.map(lambda x: ops.concatenate([x, ops.zeros((missing, *x.shape[1:]), x.dtype)]))
