"""The layers for DeCov and EDM, which use no labels."""

from typing import Any, ClassVar

from keras import ops

from keras_cdm import _checks
from keras_cdm._backend import Tensor
from keras_cdm.layers.base import Regularization, serializable
from keras_cdm.penalties.batches import Batch
from keras_cdm.penalties.decov import decov
from keras_cdm.penalties.penalty import Penalty


@serializable
class DeCovRegularization(Regularization):
    """Adds `factor * decov_penalty` to the loss (Cogswell et al., arXiv:1511.06068).

    It takes the activations alone. The penalty grows with the square of the layer's width and the
    fourth power of its scale, so no factor suits all networks. Without one, the layer therefore
    adds `0.001 * ln(1 + penalty)`. The CDM paper's setting is `DeCovRegularization(0.1)`.

    Args:
        damped: Whether `factor` multiplies ln(1 + penalty). By default, if no factor is given.

    Other arguments are those of `CDMRegularization`.

    >>> import keras
    >>> DeCovRegularization()(keras.Input((64,))).shape
    (None, 64)
    """

    default_factor: ClassVar[float] = 0.001

    def __init__(
        self,
        factor: float | None = None,
        *,
        damped: bool | None = None,
        data_format: str | None = None,
        synchronized: bool = True,
        **kwargs: Any,
    ) -> None:
        chosen = self.default_factor if factor is None else factor
        super().__init__(chosen, data_format, synchronized, **kwargs)
        self.damped = factor is None if damped is None else bool(damped)

    def penalty(self, batch: Batch) -> Penalty:
        return decov(batch)

    def transform(self, penalty: Tensor) -> Tensor:
        return ops.log1p(penalty) if self.damped else penalty

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "damped": self.damped}


@serializable
class EDMRegularization(DeCovRegularization):
    """Adds `factor * edm_penalty` to the loss: our reading of Gu et al., IJCAI 2018.

    It is `DeCovRegularization` on the means of `groups` groups of units, and takes the same other
    arguments. Without a factor, it adds `0.003 * ln(1 + penalty)`.

    >>> import keras
    >>> EDMRegularization(0.1, groups=8)(keras.Input((64,))).shape
    (None, 64)
    """

    default_factor = 0.003

    def __init__(self, factor: float | None = None, groups: int = 10, **kwargs: Any) -> None:
        super().__init__(factor, **kwargs)
        self.groups = _checks.integer("groups", groups, minimum=2)

    def penalty(self, batch: Batch) -> Penalty:
        return decov(batch, self.groups)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "groups": self.groups}
