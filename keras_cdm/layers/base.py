"""The base of all the layers, which add a penalty to the loss and pass activations through."""

import itertools
import re
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import keras
from keras import ops

from keras_cdm import _backend, _checks
from keras_cdm._backend import Tensor
from keras_cdm.layers.log import PenaltyLog
from keras_cdm.penalties.batches import Batch, prepare
from keras_cdm.penalties.penalty import Penalty

serializable = keras.saving.register_keras_serializable(package="keras_cdm")


class Regularization(keras.layers.Layer):
    """What all the layers share. Subclasses supply `penalty`."""

    needs_labels: ClassVar[bool] = False
    needs_sizes: ClassVar[bool] = False  # whether it must know the units and classes, to be built
    reads_loss: ClassVar[bool] = False  # whether `penalty` takes a `TaskLoss`, as `loss`
    takes_logits: ClassVar[bool] = False

    def __init__(
        self, factor: float, data_format: str | None, synchronized: bool, **kwargs: Any
    ) -> None:
        # Autocasting would round float labels, and change the activations' dtype.
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True
        self.name_given = kwargs.get("name") is not None
        self.data_format = _checks.data_format(data_format)
        self.data_format_given = data_format is not None  # if not, `attach` takes the site's
        self.synchronized = bool(synchronized)
        self._initial_factor = _checks.number("factor", factor, minimum=0)
        advice = "A batch needs at least two units, and two rows of non-zero weight."
        if self.needs_labels:
            advice = (
                "They had no class to measure: a batch needs two classes, two different rows of "
                "one class, and two live units. Check that the labels are classes, not regression "
                "targets, fractions or ±1 (negative means unlabelled), and that batches are "
                "shuffled."
            )
        self.log = PenaltyLog(self.name, advice)
        self._added = SimpleNamespace()  # Keras would track a list, and treat it as state

    def penalty(self, batch: Batch) -> Penalty:
        """A subclass may take further arguments, which a call passes on."""
        raise NotImplementedError

    def transform(self, penalty: Tensor) -> Tensor:
        """What `factor` multiplies."""
        return penalty

    @property
    def factor(self) -> float:
        """The penalty's weight in the loss. Setting it between epochs needs no recompiling."""
        changed = float(self.changed_factor.numpy()) if self.built else -1.0
        return self._initial_factor if changed < 0 else changed

    @factor.setter
    def factor(self, value: float) -> None:
        value = _checks.number("factor", value, minimum=0)
        if self.built:
            self.changed_factor.assign(value)
        else:
            self._initial_factor = value

    def build(self, input_shape: Any) -> None:
        # Negative until `factor` is set, so that weights copied from a model with another factor
        # leave this one's alone, while a checkpoint still resumes a schedule.
        self.changed_factor = self.add_weight(
            shape=(),
            initializer=keras.initializers.Constant(-1),
            dtype="float32",
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
            name="changed_factor",
        )

    def load_own_variables(self, store: Any) -> None:
        if "0" in store:  # the checkpoint of a model without penalties has no entry
            self.changed_factor.assign(store["0"])

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        _checks.not_a_weight(self, inputs)
        for value in keras.tree.flatten(inputs):
            _checks.numeric_labels(value)  # before Keras fails to convert strings
        return super().__call__(inputs, *args, **kwargs)

    def call(
        self,
        inputs: Any,
        sample_weight: Tensor | None = None,
        training: bool | None = None,
        mask: Any = None,
        inputs_mask: Any = None,  # Keras's name for `mask` when `sample_weight` is given too
        **extras: Any,  # for `penalty`
    ) -> Tensor:
        activations, labels = self._unpack(inputs)
        unlabelled = self.needs_labels and labels is None
        if unlabelled and training:
            raise ValueError(
                f"Layer '{self.name}' needs labels to train. Received: labels=None. Feed them as "
                "an input (see `keras_cdm.with_labels`), or use `keras_cdm.attach`."
            )
        if unlabelled or (training is not None and not training):
            self.log.record_inference()
            return activations

        mask = keras.tree.flatten(inputs_mask if mask is None else mask)[0]
        batch = prepare(activations, labels, sample_weight, mask, self.data_format)
        rows, gradient_used = _backend.watch_gradient(batch.rows)
        batch = batch._replace(rows=rows)
        self.log.begin(training is not None, gradient_used)
        calls = itertools.count(self.log.calls if self.losses else 0)  # earlier ones in this step
        loss = _backend.loss_across_replicas(
            lambda part: self._loss(self.penalty(part, **extras), next(calls)),
            batch,
            self.synchronized,
        )
        # On JAX, Keras drops the losses whose `id` a layer's last ones had. If those were freed,
        # another layer's new loss could get such an id.
        self._added.losses = [*self.losses, loss]
        self.add_loss(loss)
        return activations

    def compute_output_spec(
        self, inputs: Any, sample_weight: Tensor | None = None, **kwargs: Any
    ) -> keras.KerasTensor:
        activations, labels = self._unpack(inputs)
        _checks.shapes(activations, labels, sample_weight)
        return keras.KerasTensor(activations.shape, dtype=activations.dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0] if self.needs_labels else input_shape

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return keras.tree.flatten(previous_mask)[0]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "factor": self.factor,
            "data_format": self.data_format,
            "synchronized": self.synchronized,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        # Names label the logs. Use up the automatic ones as far as this one, so that a layer made
        # later does not get it too.
        if automatic := re.fullmatch(r"[a-z_]+_regularization(_\d{1,4})?", config.get("name", "")):
            namesake = type(cls.__name__, (keras.Layer,), {})
            while _number(namesake().name) < _number(automatic[0]):
                pass
        return super().from_config(config)

    def _loss(self, penalty: Penalty, call: int) -> Tensor:
        value, skip, unpaired = penalty
        zero = ops.zeros_like(value)
        self.log.record(ops.where(skip, zero, value), skip, unpaired, call)
        changed = ops.convert_to_tensor(self.changed_factor)
        factor = ops.relu(changed) + ops.cast(changed < 0, "float32") * self._initial_factor
        loss = ops.cast(factor, value.dtype) * ops.where(skip, zero, self.transform(value))
        return ops.cast(loss, keras.config.floatx())

    def _unpack(self, inputs: Any) -> tuple[Tensor, Tensor | None]:
        pair = isinstance(inputs, list | tuple) and len(inputs) == 2
        if self.needs_labels and pair and not any(map(keras.tree.is_nested, inputs)):
            return inputs[0], inputs[1]
        if not self.needs_labels and not keras.tree.is_nested(inputs):
            return inputs, None
        received = keras.tree.map_structure(lambda x: x is not None and list(x.shape), inputs)
        usage = (
            "`layer([activations, labels])`. To train on plain (x, y), use `keras_cdm.attach`"
            if self.needs_labels
            else "`layer(activations)`, without labels"
        )
        raise ValueError(
            f"{type(self).__name__} must be called as {usage}. Received inputs of shape {received}."
        )


def _number(automatic_name: str) -> int:
    ending = automatic_name.rpartition("_")[2]
    return int(ending) if ending.isdigit() else 0
