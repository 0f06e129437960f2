"""Measurements of a layer's covariances, for the monitor and the plots."""

import math

import numpy as np
from keras import ops

from keras_cdm._backend import Tensor
from keras_cdm.penalties.batches import Batch, Offsets, prepare
from keras_cdm.penalties.cdm import mix_and_class
from keras_cdm.penalties.classes import Classes, read
from keras_cdm.penalties.covariance import UNDERFLOW


def covariance_statistics(rows: Tensor, labels: Tensor, weights: Tensor) -> dict[str, float]:
    """S_mix, S_class, the gap between their logarithms, and the share of constant units."""
    offsets, classes, weights = _read(prepare(rows, labels, weights, None, None))
    s_mix, s_class = (
        float(squares) * float(offsets.unit) ** 4 * (float(squares) > UNDERFLOW)
        for squares in ops.unstack(mix_and_class(offsets, classes, weights)[0])
    )
    gap = math.log(s_mix / s_class) if s_mix > 0 and s_class > 0 else math.nan
    dead = float(ops.mean(ops.all(offsets.total(weights) == 0, axis=0)))
    return {"s_mix": s_mix, "s_class": s_class, "gap": gap, "dead": dead}


def correlation_matrices(
    activations: Tensor, labels: Tensor, data_format: str | None
) -> list[np.ndarray]:
    """The total and the within-class correlations. Those of constant units are 0."""
    offsets, classes, weights = _read(prepare(activations, labels, None, None, data_format))
    centred = ops.stack([offsets.total(weights), offsets.within(classes, weights)])
    total, within = ops.convert_to_numpy(centred).astype("float64")

    def correlation(matrix: np.ndarray) -> np.ndarray:
        deviations = np.sqrt(matrix.diagonal().clip(0))
        return matrix / np.outer(*[deviations + (deviations == 0)] * 2)

    return [correlation(total.T @ total), correlation(total.T @ within)]


def _read(batch: Batch) -> tuple[Offsets, Classes, Tensor]:
    classes, weights = read(batch.labels, batch.weights)
    if ops.any(classes.invalid) or not ops.any(weights != 0):
        raise ValueError(
            "Expected class labels for the sample. Received: none that are usable. "
            "Negative or fractional ids and regression targets are not classes."
        )
    return Offsets.of(batch.rows, weights), classes, weights
