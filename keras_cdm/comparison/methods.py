"""The methods that `compare` tries, and the code that applies each."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import losses, ops
from keras.optimizers import schedules

from keras_cdm import _checks
from keras_cdm._backend import Tensor
from keras_cdm.attachment import compiling
from keras_cdm.attachment.attaching import attach
from keras_cdm.layers import CDMRegularization, Regularization
from keras_cdm.layers.base import serializable

BASELINE = "baseline"
RATES = {"learning rate × 3": 3.0, "learning rate ÷ 3": 1 / 3}
FACTORS, SMOOTHINGS = (2.0, 4.0, 8.0), (0.1, 0.3)


class Method(NamedTuple):
    name: str
    apply: Callable[[keras.Model], keras.Model]
    family: str  # methods of one family differ in numbers alone, and can share compiled code
    call: str = ""  # `apply`, as the user would write it
    rate: float = 1.0  # times the baseline's learning rate
    head_data: str = ""  # the arguments of `fit_head` in `code`, if that comes first
    built_in: bool = False  # whether it is known to share nothing, and to leave the network alone
    optional: bool = False  # whether it is left out where it does not suit the model

    @property
    def code(self) -> str:
        steps = {
            "model = build()": True,
            f"keras_cdm.fit_head(model, {self.head_data})": self.head_data,
            f"model = {self.call}": self.call,
            f"keras_cdm.comparison.scale_rate(model, {self.rate:.4g})": self.rate != 1,
        }
        return "; ".join(step for step, wanted in steps.items() if wanted)


UNCHANGED = Method(BASELINE, lambda model: model, BASELINE, built_in=True)


def given(name: Any, method: Any) -> Method:
    if not isinstance(name, str) or name == BASELINE:
        raise ValueError(
            f"Name each method with a string other than {BASELINE!r}. Received: {name!r}"
        )
    if isinstance(method, Regularization):
        call = f"keras_cdm.attach(model, methods[{name!r}])"
        return Method(name, functools.partial(_attach_copy, method), name, call, built_in=True)
    if isinstance(method, type | keras.Layer) or not callable(method):
        raise TypeError(
            "Expected a regularizer such as `CDMRegularization()`, or a function from a model to "
            f"the model to train. Received for {name!r}: {method!r}"
        )
    return Method(name, method, name, f"methods[{name!r}](model)", built_in=method is attach)


def usual(model: keras.Model, data: str) -> list[Method]:
    """What is tried when the user names no methods. `data` is how their code names the data."""
    if len(getattr(model, "outputs", None) or []) > 1:
        raise ValueError(
            "A model with several outputs needs `methods`, such as "
            '`{"ours": lambda model: keras_cdm.attach(model, target="name")}`.'
        )
    methods = []
    for factor in FACTORS:
        name, call = f"attach, factor {factor:g}", f"keras_cdm.attach(model, {factor=})"
        methods.append(Method(name, functools.partial(attach, factor=factor), "attach", call))
    call = "keras_cdm.attach(model)"
    others = [Method("fit_head and attach", attach, "attach", call, head_data=data)]
    call = "keras_cdm.attach(model, keras_cdm.CDMRegularization())"
    others.append(
        Method("CDMRegularization", lambda m: attach(m, CDMRegularization()), "CDM", call)
    )
    for amount in SMOOTHINGS:
        name, call = f"label smoothing {amount}", f"keras_cdm.comparison.smooth(model, {amount})"
        others.append(Method(name, functools.partial(smooth, amount=amount), name, call))
    return [m._replace(built_in=True, optional=m in others) for m in methods + others]


def smooth(model: keras.Model, amount: float) -> keras.Model:
    """Compile `model` again with label smoothing in its cross-entropy, and return it."""
    if _checks.number("amount", amount, minimum=0) > 1:
        raise ValueError(f"`amount` must be at most 1. Received: {amount=}")
    loss = _smoothed_loss(vars(model).get("loss"), amount)
    keras.Model.compile(model, **{**compile_arguments(model), "loss": loss})
    return model


def scale_rate(model: keras.Model, scale: float) -> None:
    """Multiply a compiled model's learning rate, or its schedule, by `scale`."""
    _checks.number("scale", scale, minimum=0)
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    try:
        with warnings.catch_warnings(action="ignore"):  # about saving lambdas, which this is not
            rate = optimizer.get_config()["learning_rate"]
        rate = rate * scale if isinstance(rate, float) else ScaledSchedule(rate, scale)
        optimizer.learning_rate = rate
    except (KeyError, NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            "Only one learning rate can be scaled, and it must be a number or a schedule that is "
            "registered with Keras."
        ) from error


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The model's arguments for `compile`, with its own optimizer rather than a copy."""
    optimizer, model.optimizer = model.optimizer, None  # a callable rate could not be copied
    try:
        options = compiling.arguments(model)
    finally:
        model.optimizer = optimizer
    if options is None:
        raise ValueError(compiling.ADVICE)
    return {**options, "optimizer": optimizer}


def _attach_copy(regularizer: Regularization, model: keras.Model) -> keras.Model:
    config = regularizer.get_config()
    if not regularizer.data_format_given:
        config["data_format"] = None
    return attach(model, type(regularizer)(**config))


def _smoothed_loss(loss: Any, amount: float) -> losses.Loss:
    kinds = {
        losses.sparse_categorical_crossentropy: SmoothedSparse,
        losses.SparseCategoricalCrossentropy: SmoothedSparse,
        losses.categorical_crossentropy: losses.CategoricalCrossentropy,
        losses.CategoricalCrossentropy: losses.CategoricalCrossentropy,
        losses.binary_crossentropy: losses.BinaryCrossentropy,
        losses.BinaryCrossentropy: losses.BinaryCrossentropy,
    }
    given = keras.tree.flatten(loss)
    loss = losses.get(given[0]) if len(given) == 1 else None
    config = loss.get_config() if type(loss) in kinds else {}
    kind = kinds.get(type(loss) if config else loss)
    if not kind or config.pop("ignore_class", None) is not None or config.get("axis", -1) != -1:
        raise ValueError("Label smoothing needs a loss that is one plain cross-entropy.")
    return kind.from_config({**config, "label_smoothing": amount})


@serializable
class SmoothedSparse(losses.CategoricalCrossentropy):
    """Sparse cross-entropy with label smoothing, which Keras's lacks before 3.16."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        ids = ops.squeeze(y_true, -1) if len(y_true.shape) == len(y_pred.shape) else y_true
        return super().call(ops.one_hot(ops.cast(ids, "int32"), y_pred.shape[-1]), y_pred)


@serializable
class ScaledSchedule(schedules.LearningRateSchedule):
    def __init__(self, schedule: dict[str, Any], scale: float) -> None:
        self.schedule, self.scale = schedules.deserialize(schedule), scale
        self(0)  # a plain function, which takes no step, fails here

    def __call__(self, step: Tensor) -> Tensor:
        return self.scale * self.schedule(step)

    def get_config(self) -> dict[str, Any]:
        return {"schedule": schedules.serialize(self.schedule), "scale": self.scale}
