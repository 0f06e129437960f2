"""Carries a layer's penalty into Keras's logs, and warns when the layer is not doing its job."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_cdm._backend import BACKEND, Tensor
from keras_cdm.penalties.classes import nonzero


class IdlePenaltyWarning(UserWarning):
    """No trainable weight comes before the penalty."""


class PenaltyLog(keras.metrics.Metric):
    """Reports `<layer>_penalty` and `<layer>_skipped` while training, and nothing otherwise.

    So `evaluate` returns just what it would without the layer.
    """

    def __init__(self, name: str, advice: str) -> None:
        super().__init__(name=name, dtype="float32")
        self.advice = advice
        # The penalties' sum, the batches skipped, all batches, and the rows in those with no pair.
        self.sums = self.add_variable((4,), "zeros", name="sums")
        self._step, self._warned = _Step(), set[str]()

    def begin(self, mode_given: bool, gradient_used: Callable[[], bool]) -> None:
        """Note whether the layer was told that it is training, and a test of its gradient's use."""
        self._step.training, self._step.running = True, True
        self._step.mode_given, self._step.gradient_used = mode_given, gradient_used

    def record(self, penalty: Tensor, skipped: Tensor, unpaired: Tensor | None, call: int) -> None:
        """Note the outcome of the layer's `call`-th use in this step, counting from 0."""
        unpaired = ops.zeros_like(penalty) if unpaired is None else unpaired
        entry = [penalty, skipped, ops.ones_like(penalty), unpaired]
        entry = ops.stop_gradient(ops.stack([ops.cast(value, "float32") for value in entry]))
        if BACKEND == "jax":
            # JAX's trainer lends metrics their state only later in the step, for `result`.
            self._step.deferred[call:] = [entry]
        else:
            self.sums.assign_add(entry)

    @property
    def calls(self) -> int:
        return len(self._step.deferred)

    def record_inference(self) -> None:
        self._step.training, self._step.running = False, True
        self._step.deferred.clear()

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """Custom training steps feed every metric their targets, which this one does not need."""

    def reset_state(self) -> None:
        super().reset_state()
        self._step = _Step()

    def result(self) -> dict[str, Tensor]:
        while self._step.deferred:
            self.sums.assign_add(self._step.deferred.pop())
        within_step, self._step.running = self._step.running, False
        if not (self._review_step() if within_step else self._review_epoch()):
            return {}
        total, skipped, batches, _ = ops.unstack(ops.convert_to_tensor(self.sums))
        return {
            f"{self.name}_penalty": total / nonzero(batches - skipped),
            f"{self.name}_skipped": skipped / nonzero(batches),
        }

    def _review_step(self) -> bool:
        """After a step's backward pass. Return whether there is anything to log."""
        if self._step.training and not self._step.mode_given:
            self._warn_once(
                "was not told whether the model is training, so its penalty enters `val_loss` too. "
                "Give the model's `call` a `training` argument, or use `keras_cdm.attach`.",
                UserWarning,
            )
        elif self._step.training and not self._step.gradient_used():
            self._warn_once(idle_advice(), IdlePenaltyWarning)
        return self._step.training

    def _review_epoch(self) -> bool:
        """Warn of skipped batches. Return whether there is anything to log."""
        try:
            _, skipped, batches, unpaired = ops.convert_to_numpy(ops.convert_to_tensor(self.sums))
        except NotImplementedError, TypeError:  # a step is being traced, so there are no values
            return self._step.training
        if skipped > batches / 2:
            warnings.warn(
                f"Layer '{self.name}' skipped {skipped / batches:.0%} of this epoch's batches, "
                f"so it is not regularizing them. {self.advice}"
                + _batch_size_advice(unpaired / skipped, skipped / (batches + 0.5)),
                stacklevel=2,
            )
        return bool(batches)

    def _warn_once(self, message: str, category: type[Warning]) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"Layer '{self.name}' {message}", category, stacklevel=2)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "advice": self.advice}


def idle_advice() -> str:
    return (
        "trains nothing: a penalty trains only the layers before its site, and all of those are "
        "frozen or have no weights. Unfreeze some, or add a hidden layer before the last one."
    )


def _batch_size_advice(size: float, share: float) -> str:
    """With K classes, a share exp(−size·(size − 1) / 2K) of batches has no pair. Aim for 5%."""
    if size < 2:
        return ""
    enough = math.sqrt(size * (size - 1) * math.log(0.05) / math.log(share))
    return f" Most batches had no pair: a batch size of {math.ceil(enough) + 1} or more should do."


class _Step:
    """What the latest call left for `result`, out of sight of Keras's attribute tracking."""

    def __init__(self) -> None:
        self.training = self.mode_given = False
        self.gradient_used: Callable[[], bool] = bool
        self.running = False  # until the step that made the call has asked for its logs
        self.deferred: list[Tensor] = []
