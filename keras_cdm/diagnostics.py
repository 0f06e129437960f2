"""Measurements of a layer's covariances, for the monitor and the plots."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_cdm import graphs
from keras_cdm.attachment import detach
from keras_cdm.backend import Tensor
from keras_cdm.batches import Batch, Offsets, prepare
from keras_cdm.classes import Classes, read
from keras_cdm.covariance import UNDERFLOW
from keras_cdm.formulas import energies_and_pulls
from keras_cdm.layers import DeCovRegularization, Regularization
from keras_cdm.trainer import AttachedModel
from keras_cdm.wiring import Wiring


class Probe(keras.Model):
    """Predicts a layer's pooled rows and their weights, so its maps are never all in memory."""

    def __init__(self, model: keras.Model, name: str, data_format: str | None) -> None:
        super().__init__(autocast=False, name="probe")
        model = model.original if isinstance(model, AttachedModel) else model
        stand_in = DeCovRegularization(data_format=data_format, name="probe")
        site = Wiring(model, {name: stand_in}, None).sites[name]
        if len(site.makers) > 1:
            raise ValueError(
                f"Expected a layer that the model calls once. Received: {name!r}, called "
                f"{len(site.makers)} times. Name a layer after it."
            )
        if isinstance(site.layer, Regularization) and site.makers:  # which `detach` takes out
            name = site.makers[0].parents[0].layer.name
        self.model = detach(model) if graphs.has_graph(model) else model
        self.wiring = Wiring(self.model, {name: stand_in}, None)
        self.pool = Pool()
        self.built = True

    def call(self, inputs: Any) -> tuple[Tensor, Tensor]:
        _, [(layer, activations, options), *_] = self.wiring.run(inputs, training=False)
        return self.pool(activations, data_format=layer.data_format, **options)


def covariance_statistics(rows: Tensor, labels: Tensor, weights: Tensor) -> dict[str, float]:
    """S_mix, S_class, the gap between their logarithms, and the share of constant units."""
    centred, classes, unit = _centred(prepare(rows, labels, weights, None, None))
    s_mix, s_class = (
        float(energy) * unit**4 * (float(energy) > UNDERFLOW)
        for energy in ops.unstack(energies_and_pulls(centred, classes)[0])
    )
    gap = math.log(s_mix / s_class) if s_mix > 0 and s_class > 0 else math.nan
    dead = float(ops.mean(ops.all(centred[0] == 0, axis=0)))
    return {"s_mix": s_mix, "s_class": s_class, "gap": gap, "dead": dead}


def correlation_matrices(
    activations: Tensor, labels: Tensor, data_format: str | None
) -> list[np.ndarray]:
    """The total and the within-class correlations. Those of constant units are 0."""
    centred = _centred(prepare(activations, labels, None, None, data_format))[0]
    total, within = ops.convert_to_numpy(centred).astype("float64")

    def correlation(matrix: np.ndarray) -> np.ndarray:
        deviations = np.sqrt(matrix.diagonal().clip(0))
        return matrix / np.outer(*[deviations + (deviations == 0)] * 2)

    return [correlation(total.T @ total), correlation(total.T @ within)]


def _centred(batch: Batch) -> tuple[Tensor, Classes, float]:
    classes, weights = read(batch.labels, batch.weights)
    if ops.any(classes.invalid) or not ops.any(weights != 0):
        raise ValueError(
            "Expected class labels for the sample. Received: none that are usable. "
            "Negative or fractional ids and regression targets are not classes."
        )
    offsets = Offsets.of(batch.rows, weights)
    return offsets.centred(classes, weights), classes, float(offsets.unit)


class Pool(keras.Layer):
    """A layer, so that Keras hands it the activations' mask."""

    def __init__(self) -> None:
        super().__init__(autocast=False)
        self.built = True

    def call(self, inputs: Tensor, data_format: str, mask: Any = None) -> tuple[Tensor, Tensor]:
        return prepare(inputs, None, None, mask, data_format)[:2]

    def compute_mask(self, inputs: Tensor, previous_mask: Any) -> None:
        return None
