"""Where in a model a penalty acts: a named layer, or the features that enter the head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers

from keras_cdm._backend import Tensor
from keras_cdm.attachment import graphs, padding
from keras_cdm.attachment.flow import Call, Flow
from keras_cdm.attachment.taps import Record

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
    makers: tuple[Call, ...] = ()  # of the tensors that are read, if they are known
    head_calls: tuple[Call, ...] = ()  # if this is the site before the head
    masked_layer: keras.Layer | None = None  # one that is given the mask of its padding
    output: int | None = None  # if `layer` is the whole model, which of its outputs

    def read(self, records: list[Record]) -> list[Tensor]:
        """The site's tensor in each of the layer's calls."""
        found = [r.inputs if self.entering else r.outputs for r in records if r.layer is self.layer]
        found = found if self.number is None else found[self.number : self.number + 1]
        if not found:
            raise ValueError(f"The model did not call '{self.layer.name}'. Name a layer in use.")
        if self.output is not None:
            return [keras.tree.flatten(found[-1])[self.output]]
        for tensors in found:
            _require_one(self.name, tensors)
        return self._finished(keras.tree.flatten(found))

    def mask(self, tensor: Tensor, records: list[Record], inputs: dict[str, Any]) -> Tensor | None:
        """A transformer takes its padding as an argument, where Keras's masks do not see it."""
        if self.masked_layer is None:
            return padding.from_inputs(
                self.name, next(iter(self.makers), None), tensor.shape, inputs
            )
        masks = (r.mask for r in records if r.layer is self.masked_layer and r.mask is not None)
        return next(map(padding.of_steps, masks), None)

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
        return self._finished([keras.KerasTensor(maker.shape) for maker in self.makers])

    def _finished(self, tensors: list[Tensor]) -> list[Tensor]:
        for function in self.then:
            tensors = list(map(function, tensors))
        return tensors

    @property
    def frozen(self) -> bool:
        """Whether the graph shows that nothing before the site can be trained."""
        before = [call.layer for maker in self.makers for call in maker.upstream()]
        if not before or None in before:  # part of the way is unseen
            return False
        before += [self.layer] * self.name.endswith(LOGITS)
        return not any(w.trainable for layer in before for w in getattr(layer, "weights", ()))


def named(model: keras.Model, name: str, flow: Flow | None) -> Site:
    if not isinstance(name, str):
        raise TypeError(f"Expected a layer's name, such as `layer.name`. Received: {name!r}")
    layer, entering = graphs.find_layer(model, _stem(name)), name.endswith(INPUT)
    if flow is None:
        return Site(name, layer, entering)
    makers = [x for call in flow.calls for x in (*call.members, call) if x.layer is layer]
    if entering:
        makers = [call.parents[0] for call in makers if call.parents]
    elif makers and hasattr(layer, "output"):
        _require_one(name, getattr(layer, "outputs", None) or layer.output)
    masked = padding.masked_layer(flow, makers[0]) if len(makers) == 1 else None
    return Site(name, layer, entering, makers=tuple(makers), masked_layer=masked)


def _stem(name: str) -> str:
    return name.removesuffix(INPUT).removesuffix(LOGITS)


def renamed(model: keras.Model, name: str, position: int) -> str:
    """The name of a saved site, in the loaded model."""
    path, stem = graphs.walk_all(model)[position][0], _stem(name)
    return name if path.endswith("/" + stem.lstrip("/")) else path + name.removeprefix(stem)


def find_heads(flow: Flow, target: int, past_norms: bool = True) -> list[Call]:
    """The last calls with weights on the way to an output, but for a normalization after them."""

    def is_head(call: Call) -> bool:
        return call.mixes or bool(call.members) if past_norms else call.weighted

    output = flow.outputs[target]
    heads = list(filter(is_head, output.upstream(is_head))) if output else []
    if heads or not flow.shapes:
        return heads
    # The model's own code made the output. Of the layers whose results no other layer took, those
    # with its number of classes can have led to it.
    weighted = list(filter(is_head, flow.calls))
    taken = {up for call in weighted for parent in call.parents for up in parent.upstream(is_head)}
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


def before_head(heads: list[Call]) -> Site:
    """What enters the head, as it would be without Dropout."""
    if len({id(head.layer) for head in heads}) != 1:
        raise _no_single_site([head.layer.name + INPUT for head in heads])
    if len(heads) > 1:  # one head, on several towers
        makers = tuple(parent for head in heads for parent in head.parents[:1])
        return Site(
            heads[0].layer.name + INPUT,
            heads[0].layer,
            True,
            makers=makers,
            head_calls=tuple(heads),
        )

    chain = list(heads)  # the head, and the weightless layers before it
    while len(chain[-1].parents) == 1 and _passes_on(chain[-1].parents[0]):
        chain.append(chain[-1].parents[0])
    while len(chain) > 1 and not isinstance(chain[-1].layer, NOISE):
        chain.pop()
    first = chain[-1]
    then = tuple(call.layer for call in chain[:0:-1] if not isinstance(call.layer, NOISE))
    maker = first.parents[0].layer if first.parents else None
    name = maker.name if isinstance(maker, keras.Layer) else first.layer.name + INPUT
    name = then[-1].name if then else name
    return Site(name, first.layer, True, first.number, then, tuple(first.parents[:1]), tuple(heads))


def _passes_on(call: Call) -> bool:
    """Whether it is one of Keras's own weightless layers of one input, which we can call again."""
    module = type(call.layer).__module__
    simple = module.startswith("keras.") and ".layers." in module and ".merging." not in module
    return simple and not call.weighted or isinstance(call.layer, NOISE)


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
