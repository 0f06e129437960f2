"""The recommended layer for the features of convolutional and sequence models."""

from typing import Any, Self

from keras import ops

from keras_cdm import _checks
from keras_cdm._backend import Tensor
from keras_cdm.layers.base import serializable
from keras_cdm.layers.stateful import FACTOR, StatefulRegularization, Updates
from keras_cdm.penalties.penalty import Penalty
from keras_cdm.penalties.prototypes import prototype
from keras_cdm.penalties.targets import Targets


@serializable
class PrototypeRegularization(StatefulRegularization):
    """Pulls each sample towards a remembered direction of its class, and away from the others.

    `attach(model)` puts it at several depths of a convolutional or sequence model. A batch needs no
    two samples of a class. The site should have 32 units or more.

    Args:
        factor: The penalty's weight.
        classes: How many there are. Only a hand-built model with ids as labels must say so.
        sigmoid: Whether the model's outputs are sigmoids, which do not compete. By default
            `attach` knows it from the head or the loss, or else a row with two tags shows it.

    The other arguments and the call arguments are those of `CDMRegularization`.

    >>> import keras
    >>> features, labels = keras.Input((64,)), keras.Input(())
    >>> PrototypeRegularization(classes=10)([features, labels]).shape
    (None, 64)
    """

    strength = 0.75

    def __init__(
        self,
        factor: float = FACTOR,
        *,
        classes: int | None = None,
        sigmoid: bool | None = None,
        data_format: str | None = None,
        synchronized: bool = True,
        **kwargs: Any,
    ) -> None:
        options = {"data_format": data_format, "synchronized": synchronized, **kwargs}
        super().__init__(factor, sigmoid, **options)
        self.classes = None if classes is None else _checks.integer("classes", classes, minimum=2)
        self.older_weights = False  # see `from_config`

    def build(self, input_shape: Any) -> None:
        activations, labels = input_shape
        width = labels[1] if labels is not None and len(labels) == 2 else None
        self.class_count, self.units = self.classes or width or 1, self.units_of(activations)
        if self.class_count < 2:
            raise ValueError(
                f"Layer '{self.name}' cannot tell the number of classes from labels of shape "
                f"{labels}. Pass `classes=`, or use `keras_cdm.attach`."
            )
        super().build(input_shape)
        self.prototypes = self.add_state("prototypes", self.class_count, self.units)
        if self.older_weights:
            self.add_state("unused_counts", self.class_count)
        self.multi_label = self.add_state("multi_label")
        if self.older_weights:
            self.add_state("unused_sizes", 2)

    def step(self, rows: Tensor, targets: Targets) -> tuple[Penalty, Updates]:
        penalty, prototypes = prototype(rows, targets, ops.cast(self.prototypes, rows.dtype))
        updated = ops.where(penalty.skip, ops.cast(self.prototypes, rows.dtype), prototypes)
        return penalty, [(self.prototypes, updated)]

    def load_own_variables(self, store: Any) -> None:
        if "1" in store and not self.built:
            classes, units = store["1"].shape
            self.build([(None, units), (None, classes)])
        super().load_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        older = {"older_weights": True} if self.older_weights else {}
        return {**super().get_config(), "classes": self.classes, **older}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """A layer of format 2 keeps its five weights, as Keras's legacy .h5 reader counts them."""
        config = dict(config)
        older_weights = config.pop("older_weights", "sigmoid" not in config)
        layer = super().from_config(config)
        layer.older_weights = older_weights
        return layer
