"""Early errors for bad arguments and shapes. Run-time asserts would vanish under XLA."""

import math
from numbers import Integral, Real
from typing import Any

import keras

from keras_cdm._backend import Tensor


def dtype_of(tensor: Tensor) -> str:
    return keras.backend.standardize_dtype(tensor.dtype)


def number(name: str, value: Any, minimum: float = -math.inf) -> float:
    """Return `value` as a float, if it is a finite number of at least `minimum`."""
    if getattr(value, "shape", None) == ():
        value = keras.ops.convert_to_numpy(value).item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"`{name}` must be a number, such as 0.1. Received: {name}={value!r}")
    if not math.isfinite(value) or value < minimum:
        bound = f" and at least {minimum}" if math.isfinite(minimum) else ""
        raise ValueError(f"`{name}` must be finite{bound}. Received: {name}={value!r}")
    return float(value)


def trim(value: Any) -> float | None:
    return None if value is None else number("trim", value, minimum=1.1)


def integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(
            f"`{name}` must be an integer of at least {minimum}. Received: {name}={value!r}"
        )
    return int(value)


def data_format(value: str | None) -> str:
    if value not in (None, "channels_last", "channels_first"):
        raise ValueError(
            '`data_format` must be "channels_last", "channels_first" or None. '
            f"Received: data_format={value!r}"
        )
    return value or keras.config.image_data_format()


def required_labels(labels: Any) -> Any:
    if labels is None:
        raise ValueError("Expected one class label per sample. Received: labels=None")
    return labels


def not_a_weight(layer: keras.Layer, inputs: Any) -> None:
    """Keras takes any callable as a weight's regularizer, and would add its output to the loss."""
    if isinstance(inputs, keras.Variable):
        raise TypeError(
            f"{type(layer).__name__} is a layer. Received it as a weight's regularizer. "
            "Call it on the activations, or use `keras_cdm.attach`."
        )


def numeric_labels(labels: Any) -> None:
    if any(word in str(getattr(labels, "dtype", "")) for word in ("str", "object", "<U", "|S")):
        raise ValueError(
            f"Labels must be numbers. Received labels of dtype {labels.dtype}. "
            "Map class names to ids first, for example with `keras.layers.StringLookup`."
        )


def shapes(activations: Tensor, labels: Tensor | None, sample_weight: Tensor | None) -> None:
    """Check all that static shapes and dtypes can tell about one batch."""
    shape = tuple(activations.shape)
    swapped = (
        " If the labels came first, swap them: the order is activations, labels."
        if labels is not None
        else ""
    )
    if len(shape) < 2 or _look_swapped(activations, labels):
        raise ValueError(
            "Activations must be floats of shape (batch, ..., units). Received: "
            f"shape {shape} and dtype {dtype_of(activations)}. Pass a layer's output.{swapped}"
        )
    if labels is not None:
        numeric_labels(labels)
        _label_shape(labels, shape, swapped)
    if sample_weight is not None and (
        not len(sample_weight.shape) or tuple(sample_weight.shape[1:]) not in ((), (1,))
    ):
        raise ValueError(
            "`sample_weight` must have shape (batch,) or (batch, 1). Received: shape "
            f"{tuple(sample_weight.shape)}. Give one weight per sample; use a mask for steps."
        )
    for name, tensor in (("labels", labels), ("sample_weight", sample_weight)):
        sizes = [shape[0], shape[0] if tensor is None else tensor.shape[0]]
        if all(isinstance(size, int) for size in sizes) and sizes[0] != sizes[1]:
            raise ValueError(
                f"Activations and {name} must have the same batch size. Received: "
                f"{sizes[0]} and {sizes[1]}. Batch them together."
            )


def _look_swapped(activations: Tensor, labels: Tensor | None) -> bool:
    """Whether integers stand in the activations' place, and a float matrix in the labels'."""
    return (
        labels is not None
        and tuple(labels.shape[1:]) not in ((), (1,))
        and keras.backend.is_float_dtype(dtype_of(labels))
        and not keras.backend.is_float_dtype(dtype_of(activations))
    )


def _label_shape(labels: Tensor, activation_shape: tuple[int | None, ...], swapped: str) -> None:
    shape = tuple(labels.shape)
    expected = (
        "Labels must be class ids of shape (batch,) or (batch, 1), or class memberships of "
        f"shape (batch, classes). Received: shape {shape} and dtype {dtype_of(labels)}."
    )
    if len(shape) not in (1, 2) or shape[1:] == (None,):
        raise ValueError(
            f"{expected} Give one label per sample, not per pixel or step, "
            f"and a known number of classes.{swapped}"
        )
    if (
        len(activation_shape) == 3
        and shape[1:] == activation_shape[1:2] != (1,)
        and keras.backend.is_int_dtype(dtype_of(labels))
    ):
        raise ValueError(
            f"{expected} These look like one id per step of the activations {activation_shape}. "
            "Give one label per sample; if they are one-hot rows, cast them to float32."
        )


def mask_shape(mask: Tensor, positions: tuple[int | None, ...]) -> None:
    shape = tuple(mask.shape)
    if len(shape) > len(positions) or any(
        isinstance(got, int) and isinstance(wanted, int) and got != wanted
        for got, wanted in zip(shape, positions, strict=False)
    ):
        raise ValueError(
            f"The mask must cover the leading batch and spatial axes, {positions}. "
            f"Received: shape {shape}. Check `data_format`."
        )
