"""What the penalties need to know of the task's loss."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import losses, ops

from keras_cdm import _backend

# Each loss comes as a class and as a function.
_FOCAL = [
    (losses.BinaryFocalCrossentropy, losses.binary_focal_crossentropy),
    (losses.CategoricalFocalCrossentropy, losses.categorical_focal_crossentropy),
]
_SOFTMAX = [
    (losses.SparseCategoricalCrossentropy, losses.sparse_categorical_crossentropy),
    (losses.CategoricalCrossentropy, losses.categorical_crossentropy),
    (losses.CategoricalFocalCrossentropy, losses.categorical_focal_crossentropy),
    (losses.KLDivergence, losses.kl_divergence),
]
_BINARY = [
    (losses.BinaryCrossentropy, losses.binary_crossentropy),
    (losses.BinaryFocalCrossentropy, losses.binary_focal_crossentropy),
]
_HINGE = [(losses.Hinge, losses.hinge), (losses.SquaredHinge, losses.squared_hinge)]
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
    probabilities: bool = False  # whether the model's outputs are known to be
    size: float = 1.0  # see `measure_size`


UNKNOWN = TaskLoss()


def describe(loss: Any, outputs: int, ending: str | None) -> TaskLoss:
    """`ending` is the model's last activation: "softmax", "sigmoid", "neither", or None."""
    loss = _resolved(loss)
    per_output = _is(loss, _BINARY + _HINGE + _REGRESSION)
    squashed = ending in ("softmax", "sigmoid")
    # A mean over the outputs pulls less than their sum, and a focal loss fades on easy samples.
    scale = (1 / outputs if per_output else 1.0) / (8 if _is(loss, _FOCAL) else 1)
    sigmoid: bool | None = ending == "sigmoid" if squashed else None
    if per_output or _is(loss, _SOFTMAX):
        # Under a regression loss, one column of fractions may be quantities, not soft labels.
        sigmoid = per_output and not (outputs == 1 and _is(loss, _REGRESSION))
    expects_them = _is(loss, _SOFTMAX + _BINARY) and not _config(loss).get("from_logits")
    return TaskLoss(scale, sigmoid, squashed or ending is None and expects_them)


def measure_size(loss: Any, outputs: int, ending: str | None, label_shape: tuple) -> float:
    """What an unusual loss charges for an even guess, as a share of 1/2, and at most 1.

    A cross-entropy charges at least ln 2. Squared error on K probabilities charges about 1/K.
    """
    loss = _resolved(loss)
    usual = loss is None or _is(loss, _SOFTMAX + _BINARY + _HINGE)
    if usual or outputs == 1 or ending not in ("softmax", "neither"):
        return 1.0
    ids = np.arange(min(outputs, 32))
    labels = ids[:, None] == np.arange(outputs) if label_shape[1:] == (outputs,) else ids
    guess = np.full((len(ids), outputs), 1 / outputs)
    try:
        with _backend.outside_trace():
            arrays = labels.reshape(-1, *label_shape[1:]), guess
            charge = float(ops.mean(loss(*(ops.convert_to_tensor(x, "float32") for x in arrays))))
    except Exception:  # the user's code may need its real batch
        return 1.0
    return 2 * charge if 0 < charge < 1 / 2 else 1.0


def require_classes(loss: Any, ending: str | None) -> None:
    if ending == "neither" and _is(_resolved(loss), _REGRESSION):
        raise ValueError(
            "Expected a classifier. Received: a model with a regression loss and no softmax or "
            f"sigmoid at its end, whose targets are not classes: loss={loss!r}. For classes, use "
            "a cross-entropy. For regression, DeCovRegularization needs no labels."
        )


def ignored_class(loss: Any) -> int | None:
    return _config(loss).get("ignore_class")


def _config(loss: Any) -> dict[str, Any]:
    return loss.get_config() if isinstance(loss, losses.Loss) else {}


def _resolved(loss: Any) -> Any:
    # Only `compile` knows these two names, and picks a cross-entropy for them by the shapes.
    return None if loss in ("crossentropy", "ce") else losses.get(loss)


def _is(loss: Any, kinds: list[tuple[type, Any]]) -> bool:
    return any(isinstance(loss, kind) or loss is function for kind, function in kinds)
