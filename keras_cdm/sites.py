"""Where in a model a penalty acts: a named layer, or the features that enter the head."""

from dataclasses import dataclass
from typing import Any

import keras
from keras import layers

from keras_cdm import graphs
from keras_cdm.backend import Tensor
from keras_cdm.flow import Call, Flow
from keras_cdm.taps import Record

INPUT = ":input"  # after a layer's name, it means what enters the layer
_NOISE = (layers.Dropout, layers.AlphaDropout, layers.GaussianDropout, layers.GaussianNoise)
_LINEAR = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)
_PADDING = ("padding_mask", "attention_mask")


@dataclass(frozen=True)
class Site:
    name: str
    layer: keras.Layer
    entering: bool = False  # whether it is the layer's input
    number: int | None = None  # which of the layer's calls, if not all
    then: tuple[keras.Layer, ...] = ()  # what comes between a Dropout and the head
    makers: tuple[Call, ...] = ()  # of its tensors, if the graph shows them
    head: keras.Layer | None = None  # the last layer with weights, if this is the automatic site

    def read(self, records: list[Record]) -> list[Tensor]:
        tensors = [
            r.inputs if self.entering else r.outputs for r in records if r.layer is self.layer
        ]
        tensors = tensors if self.number is None else tensors[self.number : self.number + 1]
        if not tensors:
            raise ValueError(f"The model did not call '{self.layer.name}'. Name a layer in use.")
        for tensor in tensors:
            _require_one(self.name, tensor)
        return self._finished(keras.tree.flatten(tensors))

    @property
    def data_format(self) -> str | None:
        """The layout that the layers before the site give it, if they show one."""
        if self.entering and hasattr(self.layer, "data_format"):
            return self.layer.data_format
        axis = _channel_axis(self.makers[0]) if self.makers and not self.then else None
        return None if axis is None else "channels_first" if axis == 1 else "channels_last"

    def symbolic(self) -> list[keras.KerasTensor]:
        """Stand-ins for its tensors, if the graph shows them."""
        return self._finished([keras.KerasTensor(maker.shape) for maker in self.makers])

    def _finished(self, tensors: list[Tensor]) -> list[Tensor]:
        for layer in self.then:
            tensors = list(map(layer, tensors))
        return tensors

    def kernel(self, model: keras.Model) -> Tensor | None:
        """The head's, unless the features are frozen: alone, the head finds a better one."""
        if not isinstance(self.head, _LINEAR) or self.head.quantization_mode or self.frozen:
            return None
        alone = len(model.trainable_weights) == len(self.head.trainable_weights)
        return None if alone else keras.ops.convert_to_tensor(self.head.kernel)

    @property
    def frozen(self) -> bool:
        """Whether the graph shows that nothing before the site can be trained."""
        before = [call.layer for maker in self.makers for call in maker.upstream()]
        return bool(before) and not any(getattr(x, "trainable_weights", None) for x in before)

    def padding(self, activations: Tensor, inputs: dict[str, Tensor]) -> Tensor | None:
        """A transformer takes its padding as an input, where Keras's masks do not see it."""
        names = [name for name in inputs if str(name).endswith(_PADDING)]
        if not names or len(activations.shape) != 3:
            return None
        if self.makers:
            used = {call.layer for call in self.makers[0].upstream() if isinstance(call.layer, str)}
            # The embeddings come before the mask is used, and have its shape.
            names = [name for name in names if name in used] or names
        steps = {activations.shape[1], inputs[names[0]].shape[1]} - {None}
        if len(names) > 1 or len(steps) > 1:
            raise ValueError(
                f"Cannot tell which steps at '{self.name}' are padding from the inputs {names}, "
                "and would average it in. Name a layer after the pooling, or call `attach(model)`."
            )
        return inputs[names[0]]


def named(model: keras.Model, name: str, flow: Flow | None) -> Site:
    if not isinstance(name, str):
        raise TypeError(f"Expected a layer's name, such as `layer.name`. Received: {name!r}")
    layer = graphs.find_layer(model, name.removesuffix(INPUT))
    calls = [call for call in flow.calls if call.layer is layer] if flow else []
    if name.endswith(INPUT):
        return Site(name, layer, True, makers=tuple(c.parents[0] for c in calls if c.parents))
    if calls:
        _require_one(name, getattr(layer, "outputs", None) or layer.output)
    return Site(name, layer, makers=tuple(calls))


def renamed(model: keras.Model, name: str, position: int) -> str:
    """The name of a saved site, in the loaded model."""
    path = list(graphs.walk(model))[position][0]
    stem = name.removesuffix(INPUT)
    return name if path.endswith("/" + stem.lstrip("/")) else path + name.removeprefix(stem)


def find_heads(flow: Flow, target: int) -> list[Call]:
    """The last calls with weights on the way to an output."""
    output = flow.outputs[target]
    heads = [call for call in output.upstream(False) if call.weighted] if output else []
    if heads or not flow.shapes:
        return heads
    # The model's own code made the output. Of the layers whose results no other layer took, those
    # with its number of classes can have led to it.
    weighted = [call for call in flow.calls if call.weighted]
    taken = {up for call in weighted for parent in call.parents for up in parent.upstream(False)}
    ends, classes = (
        [call for call in weighted if call not in taken],
        (1, *flow.shapes[target][1:])[-1],
    )
    if heads := [call for call in ends if call.shape[-1] == classes]:
        return heads
    raise _no_single_site([call.layer.name for call in ends])


def _no_single_site(candidates: list[str]) -> ValueError:
    return ValueError(
        "Expected one last layer with weights, to penalise what enters it. Received: the "
        f"candidates {sorted(set(candidates))}. Name the sites: "
        "`attach(model, {site: regularizer})`."
    )


def before_head(heads: list[Call], from_graph: bool) -> Site:
    """What enters the head, as it would be without Dropout."""
    if len({id(head.layer) for head in heads}) != 1:
        raise _no_single_site([head.layer.name + INPUT for head in heads])
    if len(heads) > 1:  # one head, on several towers
        makers = tuple(parent for head in heads for parent in head.parents[:1]) * from_graph
        return Site(
            heads[0].layer.name + INPUT, heads[0].layer, True, makers=makers, head=heads[0].layer
        )

    chain = list(heads)  # the head, and the weightless layers before it
    while len(chain[-1].parents) == 1 and _passes_on(chain[-1].parents[0]):
        chain.append(chain[-1].parents[0])
    while len(chain) > 1 and not isinstance(chain[-1].layer, _NOISE):
        chain.pop()
    first = chain[-1]
    then = tuple(call.layer for call in chain[:0:-1] if not isinstance(call.layer, _NOISE))
    maker = first.parents[0].layer if first.parents else None
    name = maker.name if isinstance(maker, keras.Layer) else first.layer.name + INPUT
    name = then[-1].name if then else name
    makers = tuple(first.parents[:1]) * from_graph
    return Site(name, first.layer, True, first.number, then, makers, heads[0].layer)


def _passes_on(call: Call) -> bool:
    """Whether it is one of Keras's own weightless layers of one input, which we can call again."""
    module = type(call.layer).__module__
    simple = module.startswith("keras.") and ".layers." in module and ".merging." not in module
    return simple and not call.weighted or isinstance(call.layer, _NOISE)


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


def _require_one(name: str, tensors: Any) -> None:
    if len(keras.tree.flatten(tensors)) != 1:
        raise ValueError(
            f"Expected one tensor at '{name}'. Received: {tensors}. Name a layer beside it."
        )
