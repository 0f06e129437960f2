"""What `compare` tries when it is given no methods."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import losses, ops
from keras.optimizers import schedules

from keras_cdm import compiling
from keras_cdm.attachment import attach
from keras_cdm.backend import Tensor
from keras_cdm.layers import Regularization, serializable
from keras_cdm.prototype_layer import PrototypeRegularization

BASELINE = "baseline"
RATES = {"learning rate × 3": 3.0, "learning rate ÷ 3": 1 / 3}
FACTORS, SMOOTHINGS = (2, 4, 8), (0.1, 0.3)


class Method(NamedTuple):
    name: str
    apply: Callable[[keras.Model], keras.Model]
    family: str  # methods of one family differ in numbers alone, and can share compiled code
    rate: float = 1.0  # times the baseline's learning rate


UNCHANGED = Method(BASELINE, lambda model: model, BASELINE)


def given(name: Any, method: Any) -> Method:
    if not isinstance(name, str) or name == BASELINE:
        raise ValueError(
            f"Name each method with a string other than {BASELINE!r}. Received: {name!r}"
        )
    if isinstance(method, Regularization):
        return Method(name, functools.partial(_attach_copy, method), name)
    if isinstance(method, type | keras.Layer) or not callable(method):
        raise TypeError(
            "Expected a regularizer such as `CDMRegularization()`, or a function from a model to "
            f"the model to train. Received for {name!r}: {method!r}"
        )
    return Method(name, method, name)


def usual(model: keras.Model) -> tuple[list[Method], list[str]]:
    """The recommended regularizer and label smoothing, with notes on what was left out."""
    if len(getattr(model, "outputs", [])) > 1:
        raise ValueError(
            "A model with several outputs needs `methods`, such as "
            '`{"ours": lambda model: keras_cdm.attach(model, target="name")}`.'
        )
    methods = [
        given(f"prototypes, factor {factor}", PrototypeRegularization(factor))._replace(
            family="prototypes"
        )
        for factor in FACTORS
    ]
    if _smoothed_loss(model, 0.1) is None:
        return methods, [
            "Label smoothing was left out, as the loss is not one plain cross-entropy."
        ]
    for amount in SMOOTHINGS:
        name = f"label smoothing {amount}"
        methods.append(Method(name, functools.partial(smooth, amount=amount), name))
    return methods, []


def smooth(model: keras.Model, amount: float) -> keras.Model:
    """Compile the model again, with label smoothing."""
    options = compiling.arguments(model)
    if options is None:
        raise ValueError(compiling.ADVICE)
    keras.Model.compile(model, **{**options, "loss": _smoothed_loss(model, amount)})
    return model


def scale_rate(optimizer: keras.optimizers.Optimizer, scale: float) -> None:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    rate = optimizer.get_config()["learning_rate"]
    is_number = isinstance(rate, float)
    optimizer.learning_rate = rate * scale if is_number else ScaledSchedule(rate, scale)


def _attach_copy(regularizer: Regularization, model: keras.Model) -> keras.Model:
    config = regularizer.get_config()
    if not regularizer.data_format_given:
        config["data_format"] = None
    return attach(model, type(regularizer)(**config))


def _smoothed_loss(model: keras.Model, amount: float) -> losses.Loss | None:
    loss = keras.tree.flatten(vars(model).get("loss"))
    if len(loss) != 1 or loss[0] is None:
        return None
    loss = losses.get(loss[0])
    for function, kind, smoothed in [
        (
            losses.sparse_categorical_crossentropy,
            losses.SparseCategoricalCrossentropy,
            SmoothedSparse,
        ),
        (losses.categorical_crossentropy, *[losses.CategoricalCrossentropy] * 2),
        (losses.binary_crossentropy, *[losses.BinaryCrossentropy] * 2),
    ]:
        if loss is function or type(loss) is kind:
            config = {} if loss is function else loss.get_config()
            return smoothed.from_config({**config, "label_smoothing": amount})
    return None


@serializable
class SmoothedSparse(losses.Loss):
    """Sparse cross-entropy with label smoothing, which Keras's lacks before 3.16."""

    def __init__(
        self,
        label_smoothing: float,
        from_logits: bool = False,
        ignore_class: int | None = None,
        axis: int = -1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.options = {
            "label_smoothing": label_smoothing,
            "from_logits": from_logits,
            "axis": axis,
        }
        self.ignore_class = ignore_class

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        axis = self.options["axis"]
        ids = ops.squeeze(y_true, axis) if len(y_true.shape) == len(y_pred.shape) else y_true
        ids = ops.cast(ids, "int32")
        counted = ops.ones_like(ids) if self.ignore_class is None else ids != self.ignore_class
        rows = ops.one_hot(ids * ops.cast(counted, "int32"), y_pred.shape[axis], axis)
        values = losses.categorical_crossentropy(rows, y_pred, **self.options)
        counted = ops.cast(counted, values.dtype)
        return ops.divide_no_nan(values * counted, ops.mean(counted))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self.options, "ignore_class": self.ignore_class}


@serializable
class ScaledSchedule(schedules.LearningRateSchedule):
    def __init__(self, schedule: dict[str, Any], scale: float) -> None:
        self.schedule, self.scale = schedules.deserialize(schedule), scale

    def __call__(self, step: Tensor) -> Tensor:
        return self.scale * self.schedule(step)

    def get_config(self) -> dict[str, Any]:
        return {"schedule": schedules.serialize(self.schedule), "scale": self.scale}
