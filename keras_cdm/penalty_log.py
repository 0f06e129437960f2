"""Carries a layer's penalty and its share of skipped batches into Keras's logs."""

import warnings
from typing import Any

import keras

from keras_cdm.operations import ops
from keras_cdm.tensors import Tensor, nonzero


class PenaltyLog(keras.metrics.Metric):
    """Reports `<layer>_penalty` and `<layer>_skipped` while training, and nothing otherwise.

    So `evaluate` returns just what it would without the layer.
    """

    def __init__(self, name: str, advice: str) -> None:
        super().__init__(name=name, dtype="float32")
        self.advice = advice
        # The penalties' sum, the batches skipped, and all batches.
        self.sums = self.add_variable((3,), "zeros", name="sums")
        self._step = _Step()

    def record(self, penalty: Tensor, skipped: Tensor, call: int) -> None:
        """Note the outcome of the layer's `call`-th use in this step, counting from 0."""
        one = ops.ones_like(penalty)
        entry = ops.stack([ops.cast(value, "float32") for value in (penalty, skipped, one)])
        entry = ops.stop_gradient(entry)
        self._step.training = self._step.open = True
        if keras.backend.backend() == "jax":
            # JAX's trainer lends metrics their state only later in the step, for `result`.
            self._step.deferred[call:] = [entry]
        else:
            self.sums.assign_add(entry)

    def record_inference(self) -> None:
        self._step.training, self._step.open = False, True
        self._step.deferred.clear()

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """Custom training steps feed every metric their targets, which this one does not need."""

    def reset_state(self) -> None:
        super().reset_state()
        self._step = _Step()

    def result(self) -> dict[str, Tensor]:
        while self._step.deferred:
            self.sums.assign_add(self._step.deferred.pop())
        within_step, self._step.open = self._step.open, False
        if not (self._step.training if within_step else self._review()):
            return {}
        total, skipped, batches = ops.unstack(ops.convert_to_tensor(self.sums))
        return {
            f"{self.name}_penalty": total / nonzero(batches - skipped),
            f"{self.name}_skipped": skipped / nonzero(batches),
        }

    def _review(self) -> bool:
        """At an epoch's end, warn of skipped batches. Return whether there is anything to log."""
        try:
            _, skipped, batches = ops.convert_to_numpy(ops.convert_to_tensor(self.sums))
        except (NotImplementedError, TypeError):  # a step is being traced, so there are no values
            return self._step.training
        if skipped > batches / 2:
            warnings.warn(
                f"Layer '{self.name}' skipped {skipped / batches:.0%} of this epoch's batches, "
                f"so it is not regularizing them. {self.advice}",
                stacklevel=2,
            )
        return bool(batches)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "advice": self.advice}


class _Step:
    """What the latest call left for `result`, out of sight of Keras's attribute tracking."""

    def __init__(self) -> None:
        self.training = False
        self.open = False  # until the step that made the call has asked for its logs
        self.deferred: list[Tensor] = []
