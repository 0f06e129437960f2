"""A site is a place in a model where a penalty acts, and says how to read it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers

from keras_cdm._backend import Tensor
from keras_cdm.attachment import graphs
from keras_cdm.attachment.sites import padding
from keras_cdm.attachment.sites.structure import Call, Structure

# After a layer's name, these mean what enters the layer, and its output before its activation.
INPUT, LOGITS = ":input", ":logits"
NOISE = (layers.Dropout, layers.AlphaDropout, layers.GaussianDropout, layers.GaussianNoise)
LINEAR = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)


@dataclass(frozen=True)
class Site:
    name: str
    layer: keras.Layer
    entering: bool = False  # whether it is read from the layer's input
    number: int | None = None  # which of the layer's calls, if not all
    then: tuple[Callable[[Tensor], Tensor], ...] = ()  # what is applied to the tensor that is read
    makers: tuple[Call, ...] = ()  # the calls that make the tensors that are read, if known
    heads: tuple[Call, ...] = ()  # the head's calls, if this is the site before it
    masked_layer: keras.Layer | None = None  # a layer that is given the mask of its padding
    output: int | None = None  # if `layer` is the whole model, which of its outputs

    @property
    def data_format(self) -> str | None:
        """The layout that the layers before the site give it, if they show one."""
        if self.entering and hasattr(self.layer, "data_format"):
            return self.layer.data_format
        axis = _channel_axis(self.makers[0]) if self.makers and not self.then else None
        return None if axis is None else "channels_first" if axis == 1 else "channels_last"

    @property
    def units(self) -> int | None:
        first = (self.data_format or keras.config.image_data_format()) == "channels_first"
        return next((x.shape[1 if first else -1] for x in self.symbolic() if x.ndim > 1), None)

    def symbolic(self) -> list[keras.KerasTensor]:
        """Stand-ins for its tensors, if they are known."""
        return [self.finish(keras.KerasTensor(maker.shape)) for maker in self.makers]

    def finish(self, tensor: Tensor) -> Tensor:
        for function in self.then:
            tensor = function(tensor)
        return tensor

    @property
    def frozen(self) -> bool:
        """Whether the graph shows that nothing before the site can be trained."""
        before = [call.layer for maker in self.makers for call in maker.upstream()]
        if not before or None in before:  # the model's own code hides part of the way
            return False
        if self.name.endswith(LOGITS):
            before.append(self.layer)
        return not any(w.trainable for layer in before for w in getattr(layer, "weights", ()))


def named(model: keras.Model, name: str, found: Structure | None) -> Site:
    if not isinstance(name, str):
        raise TypeError(f"Expected a layer's name, such as `layer.name`. Received: {name!r}")
    layer, entering = layer_of(model, name), name.endswith(INPUT)
    if found is None:
        return Site(name, layer, entering)
    makers = [x for call in found.calls for x in (*call.members, call) if x.layer is layer]
    if entering:
        makers = [call.parents[0] for call in makers if call.parents]
    elif makers and hasattr(layer, "output"):
        require_one(name, getattr(layer, "outputs", None) or layer.output)
    masked = padding.masked_layer(found, makers[0]) if len(makers) == 1 else None
    return Site(name, layer, entering, makers=tuple(makers), masked_layer=masked)


def layer_of(model: keras.Model, name: str) -> keras.Layer:
    return graphs.find_layer(model, _stem(name))


def _stem(name: str) -> str:
    return name.removesuffix(INPUT).removesuffix(LOGITS)


def renamed(model: keras.Model, name: str, position: int) -> str:
    """The name of a saved site, in the loaded model."""
    path, stem = graphs.walk_all(model)[position][0], _stem(name)
    return name if path.endswith("/" + stem.lstrip("/")) else path + name.removeprefix(stem)


def _channel_axis(call: Call) -> int | None:
    """1 or −1, from the nearest layer that has channels, through any transposition since."""
    orders = []
    while not hasattr(call.layer, "data_format") or graphs.has_graph(call.layer):
        if hasattr(call.layer, "units") or isinstance(call.layer, layers.Embedding):
            break
        if not call.parents or len(call.parents[0].shape) != len(call.shape):
            return None
        if isinstance(call.layer, layers.Permute):
            orders.append((0, *call.layer.dims))
        elif type(call.layer).__name__ == "Transpose" and call.layer.axes:
            orders.append(tuple(call.layer.axes))
        elif isinstance(call.layer, layers.Reshape):
            return None
        call = call.parents[0]
    first = getattr(call.layer, "data_format", None) == "channels_first"
    axis = 1 if first else len(call.shape) - 1
    for order in reversed(orders):
        axis = [position % len(order) for position in order].index(axis)
    return 1 if axis == 1 and len(call.shape) > 2 else -1


def require_one(name: str, tensors: Any) -> None:
    if len(keras.tree.flatten(tensors)) != 1:
        raise ValueError(
            f"Expected one tensor at '{name}'. Received: {tensors}. Name a layer beside it."
        )
