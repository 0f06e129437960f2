"""The paper's layer. Its equation is in `penalties/cdm.py`."""

from typing import Any

from keras_cdm import _checks
from keras_cdm._backend import Tensor
from keras_cdm.layers.base import Regularization, serializable
from keras_cdm.penalties.batches import Batch
from keras_cdm.penalties.cdm import cdm
from keras_cdm.penalties.penalty import Penalty, at_least


@serializable
class CDMRegularization(Regularization):
    """Adds `factor * max(cdm_penalty, floor)` to the loss (Zhang, Liu and Du, 2024).

    The penalty applies unless `training=False`. The paper's setting is `factor=0.3, floor=None`.

    Args:
        factor: The penalty's weight.
        floor: The value below which the penalty stops pulling, or `None`. The formula has no lower
            bound, and networks that chase it lose accuracy.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras's setting or,
            in `attach`, to that of the layers before it.
        synchronized: Whether replicas pool their rows, so that several devices act as one.

    Call arguments:
        inputs: `[activations, labels]`, as for `cdm_penalty`. A Keras mask is honoured.
        sample_weight: Optional weights of the rows, of shape `(batch,)`.

    Returns:
        The activations, unchanged.

    >>> import keras
    >>> images, labels = keras.Input((8, 8, 3)), keras.Input(())
    >>> CDMRegularization()([keras.layers.Conv2D(16, 3)(images), labels]).shape
    (None, 6, 6, 16)
    """

    needs_labels = True

    def __init__(
        self,
        factor: float = 0.003,
        *,
        floor: float | None = 0.0,
        data_format: str | None = None,
        synchronized: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(factor, data_format, synchronized, **kwargs)
        self.floor = None if floor is None else _checks.number("floor", floor)

    def penalty(self, batch: Batch) -> Penalty:
        return cdm(batch, weighted=True)

    def transform(self, penalty: Tensor) -> Tensor:
        return penalty if self.floor is None else at_least(penalty, self.floor)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "floor": self.floor}
