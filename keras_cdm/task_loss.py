"""What the penalties need to know of the task's loss. They know only Keras's own losses."""

from dataclasses import dataclass
from typing import Any

from keras import losses

# Each loss comes as a class and as a function.
_FOCAL = [
    (losses.BinaryFocalCrossentropy, losses.binary_focal_crossentropy),
    (losses.CategoricalFocalCrossentropy, losses.categorical_focal_crossentropy),
]
_SOFTMAX = [
    (losses.CategoricalCrossentropy, losses.categorical_crossentropy),
    (losses.CategoricalFocalCrossentropy, losses.categorical_focal_crossentropy),
    (losses.KLDivergence, losses.kl_divergence),
]
_BINARY = [
    (losses.BinaryCrossentropy, losses.binary_crossentropy),
    (losses.BinaryFocalCrossentropy, losses.binary_focal_crossentropy),
    (losses.Hinge, losses.hinge),
    (losses.SquaredHinge, losses.squared_hinge),
]
_REGRESSION = [
    (losses.MeanSquaredError, losses.mean_squared_error),
    (losses.MeanAbsoluteError, losses.mean_absolute_error),
    (losses.MeanAbsolutePercentageError, losses.mean_absolute_percentage_error),
    (losses.MeanSquaredLogarithmicError, losses.mean_squared_logarithmic_error),
    (losses.Huber, losses.huber),
    (losses.LogCosh, losses.log_cosh),
    (losses.Poisson, losses.poisson),
]


@dataclass(frozen=True)
class TaskLoss:
    scale: float = 1.0  # roughly how hard it pulls, beside cross-entropy
    sigmoid: bool | None = None  # whether it scores each output on its own, if that is known


UNKNOWN = TaskLoss()


def describe(loss: Any, outputs: int, activation: str | None) -> TaskLoss:
    """`activation` is the name of the one that ends the model, if any."""
    per_output = _is(loss, _BINARY + _REGRESSION)
    scale = (1 / outputs if per_output else 1.0) / (8 if _is(loss, _FOCAL) else 1)
    if outputs == 1 and _is(loss, _REGRESSION):  # fractions may be quantities, not soft labels
        return TaskLoss(scale, False)
    if per_output or _is(loss, _SOFTMAX):
        return TaskLoss(scale, per_output)
    return TaskLoss(scale, None if activation is None else activation == "sigmoid")


def require_classes(loss: Any, activation: str | None) -> None:
    if activation is None and _is(loss, _REGRESSION):
        raise ValueError(
            "Expected a classifier. Received: a model with a regression loss and no softmax or "
            f"sigmoid at its end, whose targets are not classes: loss={loss!r}. For classes, use "
            "a cross-entropy. For regression, DeCovRegularization needs no labels."
        )


def ignored_class(loss: Any) -> int | None:
    return loss.get_config().get("ignore_class") if isinstance(loss, losses.Loss) else None


def _is(loss: Any, kinds: list[tuple[type, Any]]) -> bool:
    loss = losses.get(loss)
    return any(isinstance(loss, kind) or loss is function for kind, function in kinds)
