"""The recommended layer for the logits of dense networks."""

from typing import Any

from keras import ops

from keras_cdm._backend import Tensor
from keras_cdm.layers.base import serializable
from keras_cdm.layers.stateful import FACTOR, StatefulRegularization, Updates
from keras_cdm.layers.task_loss import UNKNOWN, TaskLoss
from keras_cdm.penalties.batches import Batch
from keras_cdm.penalties.logit_variance import Running, logit_variance
from keras_cdm.penalties.penalty import Penalty
from keras_cdm.penalties.targets import Targets


@serializable
class LogitVarianceRegularization(StatefulRegularization):
    """Pulls each sample's logits towards a running mean of those of its class.

    `attach(model)` uses it on dense networks. By hand, call it on the logits, before the softmax
    or the sigmoid. One logit stands for two classes.

    The arguments and the call arguments are those of `PrototypeRegularization`, less `classes`.

    >>> import keras
    >>> features, labels = keras.Input((64,)), keras.Input(())
    >>> logits = LogitVarianceRegularization()([keras.layers.Dense(10)(features), labels])
    >>> keras.layers.Softmax()(logits).shape
    (None, 10)
    """

    strength = 0.4
    takes_logits = True

    def __init__(
        self,
        factor: float = FACTOR,
        *,
        sigmoid: bool | None = None,
        data_format: str | None = None,
        synchronized: bool = True,
        **kwargs: Any,
    ) -> None:
        options = {"data_format": data_format, "synchronized": synchronized, **kwargs}
        super().__init__(factor, sigmoid, **options)

    def build(self, input_shape: Any) -> None:
        self.units = self.units_of(input_shape[0])
        self.class_count = classes = max(2, self.units)
        super().build(input_shape)
        # A softmax and sigmoids have a state each, as the loss or the labels may decide later.
        self.means = self.add_state("means", classes, classes)
        self.sigmoid_means = self.add_state("sigmoid_means", 2, 1, classes)
        self.counts = self.add_state("counts", 2, 1, classes)
        self.multi_label = self.add_state("multi_label")

    def penalty(self, batch: Batch, loss: TaskLoss = UNKNOWN) -> Penalty:
        penalty = super().penalty(batch, loss)
        if isinstance(loss.pull, float) and loss.pull == 1:
            return penalty
        # Scale down beside a small loss, which could not keep the penalty from flattening logits.
        return penalty._replace(value=ops.multiply(penalty.value, loss.pull))

    def step(self, rows: Tensor, targets: Targets) -> tuple[Penalty, Updates]:
        logits = ops.concatenate([-rows, rows], axis=1) / 2 if self.units == 1 else rows
        state = [self.means, self.sigmoid_means, self.counts]
        running = Running(*(ops.cast(variable, rows.dtype) for variable in state))
        penalty, updated = logit_variance(logits, targets, running)
        changes = zip(state, running, updated, strict=True)
        return penalty, [(variable, new) for variable, old, new in changes if new is not old]
