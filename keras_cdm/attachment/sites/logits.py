"""How a model ends, and where its logits can be read."""

import functools
from dataclasses import replace
from typing import Any

import keras
from keras import activations, layers, ops

from keras_cdm._backend import Tensor
from keras_cdm.attachment import graphs
from keras_cdm.attachment.sites.site import INPUT, LINEAR, LOGITS, Site
from keras_cdm.attachment.sites.structure import Call, Structure
from keras_cdm.layers.task_loss import TaskLoss, sums_to_one

_ACTIVATIONS = {
    **dict.fromkeys([activations.softmax, ops.softmax, "Softmax"], "softmax"),
    **dict.fromkeys([activations.sigmoid, ops.sigmoid, "Sigmoid"], "sigmoid"),
}
SMALLEST = 1e-30  # of a probability whose logarithm is taken


def squashing(layer: Any) -> str | None:
    """The softmax or sigmoid in which a layer or an operation ends, by name."""
    by_class = _ACTIVATIONS.get(type(layer).__name__)  # Keras exports no class for its operations
    return by_class or _ACTIVATIONS.get(getattr(layer, "activation", None))


def ending(found: Structure, position: int) -> str | None:
    """One of "softmax", "sigmoid" and "neither", or None if the user's own code ends the model."""
    calls = from_head(found, position)
    if name := next(filter(None, (squashing(call.layer) for call in calls)), None):
        return name
    return "neither" if calls and all(is_stock(call.layer) for call in calls) else None


def from_head(found: Structure, position: int) -> list[Call]:
    """The calls from the output back to the head."""
    output = found.makers[position]
    return list(output.upstream(lambda call: call.has_kernel)) if output else []


def is_stock(layer: Any) -> bool:
    """Whether it runs only Keras's own code."""
    if layer is None or isinstance(layer, layers.Lambda | layers.Wrapper):
        return False
    activation = getattr(layer, "activation", activations.linear)
    own_activation = not getattr(activation, "__module__", "").startswith("keras.")
    return isinstance(layer, str) or not (own_activation or graphs.overrides(layer, "call"))


def at_head(model: keras.Model, found: Structure, position: int, head: Site) -> Site:
    """The head's output before its activation, or that of a normalization after it.

    Where that is not the logits, or cannot be read, the site is the model's output.
    """
    call, *others = head.heads
    norms = [x for x in from_head(found, position) if x.has_weights and call in x.parents]
    readable = _is_plain(call.layer) and call.layer.kernel.shape[-1] == found.width(position)
    if others or not readable:
        return Site("output", model, output=position)
    if norms and not squashing(call.layer):
        call = norms[0]
    site = Site(call.layer.name, call.layer, makers=(call,))
    return replace(before_activation(site), number=call.number)


def before_activation(site: Site) -> Site:
    """Probabilities saturate, so a layer that holds its own activation is computed again."""
    layer, name = site.layer, site.name.removesuffix(LOGITS)
    if site.entering or not squashing(layer):
        return site
    inputs = tuple(parent for maker in site.makers for parent in maker.parents[:1])
    if not layer.weights:
        return Site(name + INPUT, layer, entering=True, makers=inputs)
    if not _is_plain(layer):
        raise ValueError(
            f"Cannot read the logits inside '{name}', which is quantized, or not a dense or "
            "convolutional layer. Give its activation a layer of its own, or name no site."
        )
    linear = functools.partial(_linear, layer)
    return Site(name + LOGITS, layer, entering=True, then=(linear,), makers=inputs)


def _is_plain(layer: Any) -> bool:
    return isinstance(layer, LINEAR) and is_stock(layer) and not layer.quantization_mode


def _linear(layer: Any, x: Tensor) -> Tensor:
    """The layer without its activation. Compilers share the product with the layer's own."""
    if isinstance(x, keras.KerasTensor):
        return keras.KerasTensor(layer.compute_output_shape(x.shape))
    x, kernel = (ops.cast(each, layer.compute_dtype) for each in (x, layer.kernel))
    if isinstance(layer, layers.Dense):
        z, shape = ops.matmul(x, kernel), [-1]
    else:
        z, first = layer.convolution_op(x, kernel), layer.data_format == "channels_first"
        shape = [-1] + [1] * (layer.rank * first)
    return z + ops.reshape(ops.cast(layer.bias, z.dtype), shape) if layer.use_bias else z


def of_output(output: Tensor, loss: TaskLoss) -> Tensor:
    """The logits behind a model's output."""
    output = output[:, None] if len(output.shape) == 1 else output
    if not loss.probabilities and (loss.sigmoid or output.shape[1] == 1):
        return output
    p = ops.cast(output, "float32")
    # A probability that has underflowed gets no gradient, which would be infinite.
    logits = ops.log(ops.where(p < SMALLEST, SMALLEST, p))
    if not loss.probabilities:  # the user's code may hide a softmax
        return ops.where(sums_to_one(p), logits, p)
    # Near 1, a float's spacing is the smallest that 1 − p can be.
    return logits - ops.log(1 - p + 1e-7) if loss.sigmoid or p.shape[1] == 1 else logits
