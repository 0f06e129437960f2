"""The recommended layer, which alone keeps a state between batches."""

import functools
from typing import Any

import keras
from keras import ops

from keras_cdm import checks
from keras_cdm.backend import Tensor
from keras_cdm.batches import Batch
from keras_cdm.formulas import Penalty
from keras_cdm.layers import UNKNOWN, Regularization, Surroundings, serializable
from keras_cdm.prototypes import State, Task, prototype


@serializable
class PrototypeRegularization(Regularization):
    """Pulls each sample towards a remembered direction of its class, and away from the others.

    This is the library's own formula, and what `attach(model)` uses. There it also turns the last
    layer's kernel towards those *prototypes*, and pulls harder as the two agree. Elsewhere it
    cannot see that, so it pulls less and starts slowly. A batch needs no two samples of a class.
    It fades out where a network is small for its data, whose size it reads from the epochs.

    Args:
        factor: The penalty's weight.
        classes: How many there are. Only a hand-built model with ids as labels must say so.

    The other arguments and the call arguments are those of `CDMRegularization`.

    >>> features, labels = keras.Input((64,)), keras.Input(())
    >>> PrototypeRegularization(classes=10)([features, labels]).shape
    (None, 64)
    """

    needs_labels = needs_sizes = looks_around = True

    def __init__(
        self,
        factor: float = 4.0,
        *,
        classes: int | None = None,
        data_format: str | None = None,
        synchronized: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(factor, data_format, synchronized, **kwargs)
        self.classes = None if classes is None else checks.integer("classes", classes, minimum=2)
        self.log.advice = (
            "A batch needs two classes, and features that differ. Check that the labels are "
            "classes from 0 up to their number, not regression targets, fractions or ±1 (negative "
            "means unlabelled), and that batches are shuffled."
        )

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.built:  # `build` would stumble over these faults before the call named them
            checks.not_a_keras_regularizer(self, inputs)
            checks.shapes(*self._unpack(inputs), None)
        return super().__call__(inputs, *args, **kwargs)

    def build(self, input_shape: Any) -> None:
        activations, labels = input_shape
        width = labels[1] if labels is not None and len(labels) == 2 else None
        classes = self.classes or width or 1
        units = activations[1 if self.data_format == "channels_first" else -1]
        if classes < 2:
            raise ValueError(
                f"Layer '{self.name}' cannot tell the number of classes from labels of shape "
                f"{labels}. Pass `classes=`, or use `keras_cdm.attach`."
            )
        if units is None:
            raise ValueError(f"Expected a known number of units. Received: shape {activations}")
        super().build(input_shape)
        options = {"dtype": "float32", "trainable": False, "autocast": False, "aggregation": "mean"}
        self.prototypes = self.add_weight((classes, units), "zeros", name="prototypes", **options)
        self.seen = self.add_weight((classes,), "zeros", name="seen", **options)
        self.steps = self.add_weight((), "zeros", name="steps", **options)
        # The rows seen before this epoch, and those of the last one.
        self.epochs = self.add_weight((2,), "zeros", name="epochs", **options)
        self.log.on_reset = functools.partial(_end_epoch, self.epochs, self.seen)

    def penalty(self, batch: Batch, around: Surroundings = UNKNOWN) -> Penalty:
        classes, units = self.prototypes.shape
        width = (1, *batch.labels.shape[1:])[-1]  # type: ignore[union-attr]
        if batch.rows.shape[1] != units or width not in (1, classes):
            raise ValueError(
                f"Layer '{self.name}' was built for {units} units and {classes} classes. Received: "
                f"{batch.rows.shape[1]} units and labels of width {width}. Give each site a layer "
                "of its own and, if the model has not one output for each class, pass `classes=`."
            )
        if (head := around.head) is not None:
            head = _directions(ops.cast(head, batch.rows.dtype), classes, units)
        state = State(*(ops.cast(variable, batch.rows.dtype) for variable in self._state()))
        before, last = ops.unstack(ops.cast(self.epochs, batch.rows.dtype))
        samples = ops.maximum(ops.sum(state.seen) - before, last)
        capacity = around.capacity or 16 * units * units  # a guess, from the width
        penalty, state = prototype(batch, state, Task(samples, capacity, head, around.loss_scale))
        for variable, value in zip(self._state(), state, strict=True):
            variable.assign(ops.cast(value, "float32"))
        return penalty

    def _state(self) -> list[keras.Variable]:
        return [self.prototypes, self.seen, self.steps]

    def load_own_variables(self, store: Any) -> None:
        if "1" in store and not self.built:
            classes, units = store["1"].shape
            self.build([(None, units), (None, classes)])
        if self.built:
            super().load_own_variables(store)
            saved = "1" in store and store["1"].shape == self.prototypes.shape
            for key, variable in zip("1234", [*self._state(), self.epochs], strict=True):
                variable.assign(store[key] if saved and key in store else ops.zeros(variable.shape))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "classes": self.classes}


def _end_epoch(epochs: keras.Variable, seen: keras.Variable) -> None:
    """Keras resets its metrics around each epoch, and for `evaluate`, which sees no rows."""
    total, known = ops.sum(ops.convert_to_tensor(seen)), ops.convert_to_tensor(epochs)
    epochs.assign(ops.where(total > known[0], ops.stack([total, total - known[0]]), known))


def _directions(kernel: Tensor, classes: int, units: int) -> Tensor | None:
    """A dense or convolutional kernel as one row for each class, if that is what it holds."""
    if len(kernel.shape) > 2:
        kernel = ops.sum(kernel, tuple(range(len(kernel.shape) - 2)))
    if kernel.shape[1] == 1:  # one logit, for two classes
        kernel = ops.concatenate([-kernel, kernel], axis=1)
    return ops.transpose(kernel) if tuple(kernel.shape) == (units, classes) else None
