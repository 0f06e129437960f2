"""Where in a model a penalty acts: a named layer, or the features that enter the head."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import keras
from keras import layers, ops

from keras_cdm import graphs
from keras_cdm.backend import Tensor
from keras_cdm.flow import Call, Flow
from keras_cdm.taps import Record

# After a layer's name, these mean what enters the layer, and its output before its activation.
INPUT, LOGITS = ":input", ":logits"
NOISE = (layers.Dropout, layers.AlphaDropout, layers.GaussianDropout, layers.GaussianNoise)
LINEAR = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)
_PADDING = ("padding_mask", "attention_mask")
_SQUASHING = {
    keras.activations.softmax: "softmax",
    keras.activations.log_softmax: "softmax",
    keras.activations.sigmoid: "sigmoid",
    keras.ops.softmax: "softmax",
    keras.ops.log_softmax: "softmax",
    keras.ops.sigmoid: "sigmoid",
}


@dataclass(frozen=True)
class Site:
    name: str
    layer: keras.Layer
    entering: bool = False  # whether it is read from the layer's input
    number: int | None = None  # which of the layer's calls, if not all
    then: tuple[Callable[[Tensor], Tensor], ...] = ()  # what is applied to the tensor that is read
    makers: tuple[Call, ...] = ()  # of the tensors that are read, if they are known
    head_calls: tuple[Call, ...] = ()  # if this is the site before the head

    def read(self, records: list[Record], inputs: dict[str, Tensor]) -> list[tuple[Tensor, Any]]:
        """The site's tensor in each of the layer's calls, with the mask of its padding or None."""
        records = [record for record in records if record.layer is self.layer]
        records = records if self.number is None else records[self.number : self.number + 1]
        if not records:
            raise ValueError(f"The model did not call '{self.layer.name}'. Name a layer in use.")
        found = []
        for record in records:
            tensors = record.inputs if self.entering else record.outputs
            _require_one(self.name, tensors)
            [tensor] = self._finished(keras.tree.flatten(tensors))
            own = record.padding_mask is not None and len(tensor.shape) == 3
            found.append((tensor, record.padding_mask if own else self.padding(tensor, inputs)))
        return found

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

    def padding(self, activations: Tensor, inputs: dict[str, Tensor]) -> Tensor | None:
        """A transformer takes its padding as an input, where Keras's masks do not see it."""
        names = [name for name in inputs if str(name).endswith(_PADDING)]
        if not names or len(activations.shape) != 3:
            return None
        if self.makers:
            used = {call.layer for call in self.makers[0].upstream() if isinstance(call.layer, str)}
            # The embeddings come before the mask is used, and have its shape.
            names = [name for name in names if name in used] or names
        mask = inputs[names[0]]
        steps = {activations.shape[1], mask.shape[1]} - {None}
        if len(names) > 1 or len(steps) > 1 or len(mask.shape) != 2:
            raise ValueError(
                f"Cannot tell which steps at '{self.name}' are padding from the inputs {names}, "
                "and would average it in. Name a layer after the pooling, or call `attach(model)`."
            )
        return mask

    def knows_padding(self, inputs: dict[str, Tensor]) -> bool:
        try:
            for activations in self.symbolic():
                self.padding(activations, inputs)
        except ValueError:
            return False
        return True


def named(model: keras.Model, name: str, flow: Flow | None, logits: bool = False) -> Site:
    """With `logits`, a layer that ends in a softmax or sigmoid is read before that."""
    if not isinstance(name, str):
        raise TypeError(f"Expected a layer's name, such as `layer.name`. Received: {name!r}")
    layer = graphs.find_layer(model, _stem(name))
    calls = [x for call in flow.calls for x in (*call.members, call)] if flow else []
    calls = [call for call in calls if call.layer is layer]
    inputs = tuple(call.parents[0] for call in calls if call.parents)
    if name.endswith(INPUT):
        return Site(name, layer, True, makers=inputs)
    if name.endswith(LOGITS) or logits and squashes(layer):
        return _logits_of(_stem(name), layer, inputs)
    if calls and hasattr(layer, "output"):
        _require_one(name, getattr(layer, "outputs", None) or layer.output)
    return Site(name, layer, makers=tuple(calls))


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


def ending(flow: Flow, target: int) -> Call | None:
    """The call that applies the model's last softmax or sigmoid, if one is seen."""
    output = flow.outputs[target]
    after_heads = output.upstream(lambda call: call.mixes) if output else ()
    return next((call for call in after_heads if squashes(call.layer)), None)


def activation(flow: Flow, target: int) -> str | None:
    """The name of the softmax or sigmoid in which the model is seen to end."""
    return squashes(call.layer) if (call := ending(flow, target)) else None


def squashes(layer: Any) -> str | None:
    kind = type(layer).__name__  # Keras exports no class for its operations
    by_class = {"Softmax": "softmax", "LogSoftmax": "softmax", "Sigmoid": "sigmoid"}.get(kind)
    return by_class or _SQUASHING.get(getattr(layer, "activation", None))


def at_logits(flow: Flow, target: int, head: Site) -> Site:
    """What enters the model's last softmax or sigmoid, or else its output."""
    call = ending(flow, target) or flow.outputs[target]
    if len(head.head_calls) > 1 or call is None or head.head_calls[0] not in call.upstream():
        call = head.head_calls[0]
    while not isinstance(call.layer, keras.Layer):  # only layers can be read
        call = next(x for x in call.parents if head.head_calls[0] in x.upstream())
    number = None if len(head.head_calls) > 1 else call.number
    if not squashes(call.layer):
        return Site(call.layer.name, call.layer, number=number, makers=(call,))
    return replace(_logits_of(call.layer.name, call.layer, tuple(call.parents[:1])), number=number)


def _logits_of(name: str, layer: keras.Layer, inputs: tuple[Call, ...]) -> Site:
    """Probabilities saturate, so a layer that holds its own activation is computed again."""
    if not layer.weights:
        return Site(name + INPUT, layer, True, makers=inputs)
    if not isinstance(layer, LINEAR) or layer.quantization_mode:
        raise ValueError(
            f"Cannot read the logits inside '{name}', a {type(layer).__name__} that is not a plain "
            "dense or convolutional layer. Give its activation a layer of its own."
        )
    return Site(
        name + LOGITS, layer, True, then=(functools.partial(_linear, layer),), makers=inputs
    )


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
