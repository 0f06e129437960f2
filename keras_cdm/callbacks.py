"""Callbacks that steer a penalty and show what it does."""

from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_cdm import _checks
from keras_cdm._backend import Tensor
from keras_cdm.attachment import AttachedModel
from keras_cdm.attachment.probe import probe_layer
from keras_cdm.layers import Regularization
from keras_cdm.penalties.measurements import covariance_statistics


class FactorScheduler(keras.callbacks.Callback):
    """Sets the regularizers' factor at the start of each epoch, without recompiling.

    The factor in force is logged as `<layer>_factor`.

    Args:
        schedule: Takes the epoch, counted from 0, and the current factor; returns the new one.
        layers: The regularizers to steer, or their names. Defaults to all in the model.

    >>> warm_up = FactorScheduler(lambda epoch, factor: 0.1 * min(1, epoch / 5))
    """

    def __init__(
        self,
        schedule: Callable[[int, float], float],
        layers: list[str | Regularization] | None = None,
    ) -> None:
        super().__init__()
        self.schedule = schedule
        self.layers = layers

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        if not self._waiting():
            self._steered()

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if self._waiting():
            self.model.pending_factor = self.schedule(epoch, self.model.pending_factor)
            return
        for layer in self._steered():
            layer.factor = self.schedule(epoch, layer.factor)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if logs is not None:
            logs.update({f"{layer.name}_factor": layer.factor for layer in self._steered()})

    def _waiting(self) -> bool:
        """Whether the default's layers do not exist yet, as the model is not built."""
        return not self.layers and getattr(self.model, "pending_factor", None) is not None

    def _steered(self) -> list[Regularization]:
        wanted = keras.tree.flatten(self.layers or [])
        given = [layer for layer in wanted if isinstance(layer, Regularization)]
        available = list(dict.fromkeys([*regularizers_of(self.model), *given]))
        names = {getattr(layer, "name", layer) for layer in wanted or available}
        if not names or names - {layer.name for layer in available}:
            raise ValueError(
                f"FactorScheduler expected regularizers of this model, which has "
                f"{[layer.name for layer in available]}. Received: layers={self.layers}. "
                "Fit the model that `attach` returned, or one built with the layers. To name the "
                "default's layers, build the model before `attach`."
            )
        return [layer for layer in available if layer.name in names]


def regularizers_of(model: keras.Model) -> Iterator[Regularization]:
    if isinstance(model, AttachedModel):
        yield from model.regularizers.values()
    for layer in model.layers:
        if isinstance(layer, Regularization):
            yield layer
        elif isinstance(layer, keras.Model):
            yield from regularizers_of(layer)


class CovarianceMonitor(keras.callbacks.Callback):
    """Measures a layer's covariances on a fixed sample, whether or not it has a penalty.

    It logs `<layer>_s_mix`, `<layer>_s_class`, `<layer>_gap` (ln S_mix − ln S_class, which is the
    CDM penalty) and `<layer>_dead` (the share of units that never vary). List it before callbacks
    that read the logs, such as `CSVLogger` and `TensorBoard`.

    Args:
        layer: The layer's name or path, as for `attach`.
        x: The sample's inputs, as `predict` takes them, without any label input.
        y: The sample's labels.
        every: Also measure after every so many steps. Each epoch's end is always measured.
        batch_size: How many samples to run at once. It does not change the result.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to the model's own.

    Attributes:
        history: Lists under `"step"`, `"s_mix"`, `"s_class"`, `"gap"` and `"dead"`, from step 0.
        activations: The sample's latest activations, averaged over space.

    >>> import numpy as np
    >>> monitor = CovarianceMonitor("hidden", np.ones((256, 4)), np.arange(256) % 3, every=50)
    """

    def __init__(
        self,
        layer: str,
        x: Any,
        y: Tensor,
        *,
        every: int | None = None,
        batch_size: int = 128,
        data_format: str | None = None,
    ) -> None:
        super().__init__()
        self.layer, self.x, self.batch_size = layer, x, batch_size
        self.y = _checks.required_labels(y)
        self.every = None if every is None else _checks.integer("every", every, minimum=1)
        self.data_format = data_format and _checks.data_format(data_format)
        self.history: dict[str, list[float]] = {"step": []}
        self.activations: Tensor = None
        self._steps = 0

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._probe = probe_layer(self.model, self.layer, self.data_format)
        self._probe.run_like(self.model)
        preprocessor = getattr(self.model, "preprocessor", None)  # keras-hub runs it in `predict`
        self._inputs = self.x if preprocessor is None else preprocessor(self.x)
        self._measure(None)

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._earlier_steps = self._steps

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        # With `steps_per_execution`, several steps pass between two calls.
        previous, self._steps = self._steps, self._earlier_steps + batch + 1
        if self.params.get("steps"):
            self._steps = min(self._steps, self._earlier_steps + self.params["steps"])
        if self.every and self._steps // self.every > previous // self.every:
            self._measure(logs)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._measure(logs)

    def _measure(self, logs: dict[str, Any] | None) -> None:
        _ = self.model  # on JAX, reading this brings the layers' weights up to date
        self.activations, weights = self._probe.predict(self._inputs, self.batch_size, verbose=0)
        values = covariance_statistics(self.activations, self.y, weights)
        if self.history["step"][-1:] != [self._steps]:
            for key, value in {"step": self._steps, **values}.items():
                self.history.setdefault(key, []).append(value)
        if logs is not None:
            prefix = self.layer.strip("/").replace("/", "_")
            logs.update({f"{prefix}_{key}": value for key, value in values.items()})
