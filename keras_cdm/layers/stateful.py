"""What the two recommended layers share: they remember something of each class between batches."""

from typing import Any, ClassVar

import keras
from keras import ops

from keras_cdm import _checks
from keras_cdm._backend import Tensor
from keras_cdm.layers.base import Regularization
from keras_cdm.layers.task_loss import UNKNOWN, TaskLoss
from keras_cdm.penalties.batches import Batch
from keras_cdm.penalties.penalty import Penalty
from keras_cdm.penalties.targets import Targets, read_targets

FACTOR = 4.0  # of both layers, so that one schedule suits all that `attach` places

type Updates = list[tuple[keras.Variable, Tensor]]


class StatefulRegularization(Regularization):
    """Subclasses supply `step`, and in `build` their state and the attributes below."""

    needs_labels = needs_sizes = reads_loss = True
    strength: ClassVar[float]  # the formula's weight in the loss, at the default factor
    units: int
    class_count: int
    multi_label: keras.Variable  # −1 after a row with several tags; files of format 2 hold ≥ 0

    def __init__(self, factor: float, sigmoid: bool | None, **kwargs: Any) -> None:
        super().__init__(factor, **kwargs)
        self.sigmoid = None if sigmoid is None else bool(sigmoid)
        self.log.advice = (
            "They had no classes to tell apart, or features that were all equal. Check that the "
            "labels are classes from 0 up to their number, not regression targets, fractions or ±1 "
            "(negative means unlabelled), and that batches are shuffled."
        )

    def step(self, rows: Tensor, targets: Targets) -> tuple[Penalty, Updates]:
        """The bare formula, and the state's next values."""
        raise NotImplementedError

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.built:  # check now, since `build` would fail on these with an unclear error
            _checks.not_a_weight(self, inputs)
            _checks.shapes(*self._unpack(inputs), None)
        return super().__call__(inputs, *args, **kwargs)

    def penalty(self, batch: Batch, loss: TaskLoss = UNKNOWN) -> Penalty:
        rows, weights, labels = batch
        self._check_sizes(rows.shape[1], labels)
        sigmoid = loss.sigmoid if self.sigmoid is None else self.sigmoid
        seen_tags = ops.convert_to_tensor(self.multi_label) < 0
        targets = read_targets(labels, weights, self.class_count, sigmoid, seen_tags)
        if not isinstance(targets.sigmoid, bool):
            self.multi_label.assign(-ops.cast(targets.sigmoid, "float32"))

        # A row that does not count drops out here, even if it is NaN.
        rows = ops.where(targets.weights == 0, ops.zeros_like(targets.weights), rows)
        (value, skip, _), updates = self.step(rows, targets)
        finite = ops.isfinite(value)
        for variable, updated in updates:
            updated = ops.cast(ops.stop_gradient(updated), "float32")
            old = ops.convert_to_tensor(variable)
            variable.assign(ops.where(finite & ~targets.invalid, updated, old))
        value = self.strength / FACTOR * targets.mean_weight * value
        return Penalty(value, (skip | targets.invalid) & finite)

    def _check_sizes(self, units: int, labels: Tensor) -> None:
        width = (1, *labels.shape[1:])[-1]
        if units != self.units or width not in (1, self.class_count):
            raise ValueError(
                f"Layer '{self.name}' was built for {self.units} units and {self.class_count} "
                f"classes. Received: {units} units and labels of width {width}. Give each site a "
                "layer of its own, and the model one output for each class."
            )

    def add_state(self, name: str, *shape: int) -> keras.Variable:
        options = {"dtype": "float32", "trainable": False, "autocast": False, "aggregation": "mean"}
        return self.add_weight(shape, "zeros", name=name, **options)

    def units_of(self, shape: tuple[int | None, ...]) -> int:
        if (units := shape[1 if self.data_format == "channels_first" else -1]) is None:
            raise ValueError(f"Expected a known number of units. Received: shape {shape}")
        return units

    def load_own_variables(self, store: Any) -> None:
        """State that the file lacks, or holds for another site's size, starts afresh."""
        if self.built:
            super().load_own_variables(store)
            for index, variable in enumerate(self.weights[1:], start=1):
                fits = str(index) in store and store[str(index)].shape == tuple(variable.shape)
                variable.assign(store[str(index)] if fits else ops.zeros(variable.shape))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "sigmoid": self.sigmoid}
