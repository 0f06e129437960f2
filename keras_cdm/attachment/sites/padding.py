"""Finds which steps of a sequence are padding, where Keras's own masks do not say."""

from typing import Any

import keras
from keras import ops

from keras_cdm._backend import Tensor
from keras_cdm.attachment.sites.structure import Call, Structure

_INPUTS = ("padding_mask", "attention_mask")


def masked_layer(found: Structure, maker: Call) -> keras.Layer | None:
    """The nearest layer that is given a mask of these steps, looking upstream first."""
    if len(maker.shape) != 3:
        return None
    steps, before = maker.shape[1], set(maker.upstream(guessing=True))
    masked = [
        call
        for call in found.calls
        if call.mask_shape
        and found.counts[id(call.layer)] == 1
        and (steps == call.mask_shape[-1] if steps and call.mask_shape[-1] else _one_length(found))
    ]
    after = [call for call in masked if maker in [*call.upstream(guessing=True), *call.members]]
    nearest = [call for call in masked[::-1] if call in before] + after
    return nearest[0].layer if nearest else None


def of_steps(mask: Tensor) -> Tensor:
    """An attention mask has a row for each query. A step that none of them may see is padding."""
    queries = tuple(range(1, len(mask.shape) - 1))
    return ops.any(ops.cast(mask, "bool"), queries) if queries else mask


def from_inputs(site: str, maker: Call | None, shape: Any, inputs: dict[str, Any]) -> Tensor | None:
    """The model's input that is named as a padding mask, if there is one."""
    names = [name for name in inputs if str(name).endswith(_INPUTS)]
    if not names or len(shape) != 3:
        return None
    if maker:
        used = {call.layer for call in maker.upstream() if call.is_input}
        # The embeddings come before the mask is used, and have its shape.
        names = [name for name in names if name in used] or names
    mask = inputs[names[0]]
    if len(names) > 1 or len(mask.shape) != 2 or len({shape[1], mask.shape[1]} - {None}) > 1:
        raise ValueError(
            f"Cannot tell which steps at '{site}' are padding from the inputs {names}, "
            "and would average it in. Name a layer after the pooling, or call `attach(model)`."
        )
    return mask


def is_known(found: Structure, maker: Call) -> bool:
    """Whether the maker's output has no padding, or a mask that is sure to fit it."""
    if masked_layer(found, maker):
        return True
    try:
        mask = from_inputs("", maker, maker.shape, found.inputs)
    except ValueError:
        return False
    return mask is None or maker.shape[1] is not None or _one_length(found)


def _one_length(found: Structure) -> bool:
    """Whether no convolution or pooling changes the number of steps."""
    windows = [call.layer for call in found.calls if hasattr(call.layer, "strides")]
    return all(
        layer.strides == (1,)
        and (getattr(layer, "padding", "") != "valid" or getattr(layer, "kernel_size", 0) == (1,))
        for layer in windows
    )
