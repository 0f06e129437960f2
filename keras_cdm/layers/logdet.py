"""The layer for the log-determinant form of CDM."""

from typing import Any

from keras_cdm import _checks
from keras_cdm.layers.base import Regularization, serializable
from keras_cdm.layers.task_loss import UNKNOWN, TaskLoss
from keras_cdm.penalties.batches import Batch
from keras_cdm.penalties.logdet import logdet_cdm
from keras_cdm.penalties.penalty import Penalty


@serializable
class LogDetCDMRegularization(Regularization):
    """Adds `factor * logdet_cdm_penalty` to the loss. This form is this library's extension.

    It is bounded, so has no floor. Where activations or the task's loss are small, the layer passes
    on only a share of the gradient, which would swamp the task's. `trim` is as for
    `logdet_cdm_penalty`; the other arguments and the call arguments are `CDMRegularization`'s.

    >>> import keras
    >>> features, labels = keras.Input((64,)), keras.Input(())
    >>> LogDetCDMRegularization()([features, labels]).shape
    (None, 64)
    """

    needs_labels = reads_loss = True

    def __init__(
        self,
        factor: float = 2.0,
        *,
        trim: float | None = 1.5,
        data_format: str | None = None,
        synchronized: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(factor, data_format, synchronized, **kwargs)
        self.trim = _checks.trim(trim)

    def penalty(self, batch: Batch, loss: TaskLoss = UNKNOWN) -> Penalty:
        return logdet_cdm(batch, self.trim, loss.scale)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "trim": self.trim}
