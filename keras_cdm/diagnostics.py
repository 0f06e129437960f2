"""Measurements of a layer's covariances, for the monitor and the plots."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_cdm import checks, graphs, kernels
from keras_cdm.attachment import AttachedModel, detach
from keras_cdm.centring import Scaling, Split, split
from keras_cdm.classes import Grouping, with_classes
from keras_cdm.formulas import Batch
from keras_cdm.operations import full_precision
from keras_cdm.penalties import prepare
from keras_cdm.pooling import pool
from keras_cdm.tensors import Result, Tensor, nonzero


def pooled_probe(model: keras.Model, name: str, data_format: str | None) -> keras.Model:
    """A label-free model that returns `[outputs, the named layer's pooled rows, their weights]`."""
    model = model.original if isinstance(model, AttachedModel) else model
    graphs.require_graph(model)
    layer = graphs.find_layer(model, name)
    data_format = checks.data_format(data_format or graphs.data_format(model, layer))
    probe, sources = graphs.tap(model, [layer])
    if len(sources) > 1:
        raise ValueError(
            f"Expected a layer that the model calls once. Received: {name!r}, called "
            f"{len(sources)} times. Name a layer after it."
        )
    outputs, activations = probe.output
    return detach(keras.Model(probe.input, [outputs, *_Pool(data_format)(activations)]))


def covariance_statistics(rows: Tensor, labels: Tensor, weights: Tensor) -> dict[str, float]:
    """S_mix, S_class, the gap between their logarithms, and the share of constant units."""

    def statistics(parts: Split, scaling: Scaling) -> dict[str, float]:
        s_mix, s_class = (
            float(energy) / 2 * float(scaling.scale) ** 4 * (float(energy) > kernels.UNDERFLOW)
            for energy in kernels.log_energy_ratio(parts)[:2]
        )
        gap = math.log(s_mix / s_class) if s_mix > 0 and s_class > 0 else math.nan
        dead = float(ops.mean(ops.all(parts.total() == 0, axis=0)))
        return {"s_mix": s_mix, "s_class": s_class, "gap": gap, "dead": dead}

    return _on_split(prepare(rows, labels, weights, None, None), statistics)


def correlation_matrices(
    activations: Tensor, labels: Tensor, data_format: str | None
) -> list[np.ndarray]:
    """The total and the within-class correlations. Those of constant units are 0."""

    def correlation(left: Tensor, right: Tensor) -> np.ndarray:
        deviations = nonzero(ops.sqrt(ops.relu(ops.sum(left * right, axis=0))))
        return ops.convert_to_numpy(ops.transpose(left / deviations) @ (right / deviations))

    def both(parts: Split, _: Scaling) -> list[np.ndarray]:
        total = parts.total()
        return [correlation(total, total), correlation(parts.partner, parts.within)]

    return _on_split(prepare(activations, labels, None, None, data_format), both)


def _on_split(batch: Batch, measure: Callable[[Split, Scaling], Result]) -> Result:
    def run(grouping: Grouping, weights: Tensor) -> Result:
        if not ops.any(weights != 0):
            raise ValueError(
                "Expected class labels for the sample. Received: none that are usable. "
                "Negative or fractional ids and regression targets are not classes."
            )
        return measure(*split(ops.stop_gradient(batch.rows), weights, grouping(weights)))

    with full_precision(batch.rows):
        return with_classes(batch.labels, batch.weights, run)


class _Pool(keras.layers.Layer):
    """Pools inside the probe, so that a sample's feature maps are never all in memory."""

    def __init__(self, data_format: str) -> None:
        super().__init__(autocast=False)
        self.data_format = data_format

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return pool(inputs, None, mask, self.data_format)

    def compute_mask(self, inputs: Tensor, previous_mask: Any) -> None:
        return None

    def compute_output_spec(self, inputs: Tensor, mask: Any = None) -> tuple[Tensor, Tensor]:
        units = inputs.shape[1 if self.data_format == "channels_first" else -1]
        return keras.KerasTensor((None, units)), keras.KerasTensor((None,))
