"""What the penalties need to know of the task's loss."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import losses, ops

from keras_cdm import _backend
from keras_cdm._backend import Tensor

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
    pull: float | Tensor = 1.0  # see `measure_pull`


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


class Pull(NamedTuple):
    """What `measure_pull` found. Any code may follow the head, so the outputs pick one."""

    behind_softmax: float = 1.0
    otherwise: float = 1.0

    def at(self, output: Tensor) -> float | Tensor:
        if self.behind_softmax == self.otherwise:
            return self.otherwise
        return ops.where(sums_to_one(output), *self)


def sums_to_one(output: Tensor) -> Tensor:
    """Whether every row does, as closely as a softmax in bfloat16 would."""
    return ops.all(ops.abs(ops.sum(ops.cast(output, "float32"), axis=-1) - 1) < 0.01)


def measure_pull(loss: Any, outputs: int, ending: str | None, label_shape: tuple) -> Pull:
    """Twice the sum of an unusual loss's slopes by the logits at an even guess, and at most 1.

    That sum is at least 1/2 for a cross-entropy, but 4/K² for squared error on K probabilities.
    """
    loss = _resolved(loss)
    usual = loss is None or _is(loss, _SOFTMAX + _BINARY + _HINGE)
    if usual or outputs == 1 or ending == "sigmoid":
        return Pull()
    ids = np.arange(min(outputs, 32))
    rows = ids[:, None] == np.arange(outputs)
    labels = rows if label_shape[1:] == (outputs,) else ids[:, None] if label_shape[1:] else ids

    def charge(guess: np.ndarray) -> float:
        value = loss(*(ops.convert_to_tensor(x, "float32") for x in (labels, guess)))
        return float(ops.stop_gradient(ops.mean(value)))

    def pull(guesses: np.ndarray) -> float:
        better, worse = map(charge, guesses)
        slopes = (worse - better) / step
        return slopes if 0 < slopes < 0.99 else 1.0

    step = 0.1
    logits = np.where([rows, ~rows], step, -step)  # which lean towards the labels, and away
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=2, keepdims=True)
    try:
        with _backend.outside_trace(), keras.StatelessScope():
            if ending == "neither":
                return Pull(*[pull(logits)] * 2)
            # Values near 1/2 suit both logits and sigmoids.
            return Pull(pull(probabilities), pull(logits + 0.5))
    except Exception as error:  # the user's code may need its real batch
        warnings.warn(
            f"Could not try your loss on made-up labels ({type(error).__name__}), so the penalty "
            "has its whole strength. If the loss is far smaller than a cross-entropy, lower "
            "`factor` to match.",
            stacklevel=2,
        )
        return Pull()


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
