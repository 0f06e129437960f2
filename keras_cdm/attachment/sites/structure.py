"""Which call of which layer feeds which: from a model's graph, or from a trace of its `call`."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
from keras.layers import PReLU
from keras.tree import flatten

from keras_cdm import _checks
from keras_cdm.attachment import graphs
from keras_cdm.attachment.taps import Record, mask_among, tapped
from keras_cdm.layers import Regularization

type Shape = tuple[int | None, ...]


@dataclass(eq=False)
class Call:
    """One call of a layer: a node of the model's graph."""

    layer: Any  # a layer or an operation; an input's name; or None for the model's own code
    shape: Shape  # of its first output
    parents: list[Call] = field(default_factory=list, repr=False)
    number: int = 0  # how often the layer was called before
    gives_mask: bool = False  # whether its first output is boolean
    one_output: bool = False
    one_input: bool = False  # whether its first argument is one tensor, from the first parent
    mask_shape: Shape = ()  # of the mask that it was given, if any
    members: list[Call] = field(default_factory=list, repr=False)  # of a list of blocks in it
    guessed: list[Call] = field(default_factory=list, repr=False)  # parents of the model's own code
    order: int = field(default_factory=itertools.count().__next__)  # later than its parents'

    @property
    def is_input(self) -> bool:
        return isinstance(self.layer, str)

    @property
    def sources(self) -> list[Call]:
        return self.parents or self.guessed

    @property
    def has_weights(self) -> bool:
        return bool(getattr(self.layer, "weights", None))

    @property
    def has_kernel(self) -> bool:
        """Whether its own weights combine units, as those of a normalization do not."""
        matrices = any(len(weight.shape) > 1 for weight in getattr(self.layer, "weights", ()))
        return matrices and not (self.members or isinstance(self.layer, PReLU | Regularization))

    def upstream(
        self, stop: Callable[[Call], bool] | None = None, guessing: bool = False
    ) -> Iterator[Call]:
        """This call and all that lead to it, but not beyond those for which `stop` holds."""
        seen, pending = {self}, [self]
        while pending:
            yield (call := pending.pop())
            if not (stop and stop(call)):
                parents = call.sources if guessing else call.parents
                pending += [parent for parent in dict.fromkeys(parents) if parent not in seen]
                seen.update(parents)


@dataclass
class Structure:
    """All the calls that make up one run of a model."""

    inputs: dict[str, Any]  # the model's, by name
    traced: bool = False  # if so, the operations between the layers are missing
    outputs: Any = None  # the model's, as symbolic tensors
    makers: list[Call | None] = field(default_factory=list)  # of the flattened outputs, if known
    calls: list[Call] = field(default_factory=list)  # in the order in which they end
    counts: Counter[int] = field(default_factory=Counter)  # of calls, by the layer's id

    def output_shape(self, position: int) -> Shape:
        return _shape(flatten(self.outputs)[position])

    def width(self, position: int) -> int:
        return (1, *self.output_shape(position)[1:])[-1] or 0

    def add(self, record: Record, parents: list[Call]) -> Call:
        layer, inputs, outputs, mask = record
        first = flatten([outputs, None])[0]
        call = Call(layer, _shape(first), parents, self.counts[id(layer)])
        call.gives_mask = "bool" in str(getattr(first, "dtype", ""))
        call.one_output, call.one_input = hasattr(outputs, "shape"), hasattr(inputs, "shape")
        call.mask_shape = _shape(mask)
        self.counts[id(layer)] += 1
        members = graphs.stacked_blocks(layer) if parents and len(parents[0].shape) > 2 else {}
        # A member's output has the shape for which the next one was built.
        for member, shape in zip(members, [*members.values(), call.shape][1:], strict=True):
            before = call.members[-1:] or parents
            call.members.append(Call(member, (None, *shape[1:]), before, one_input=True))
            self.counts[id(member)] += 1
        self.calls.append(call)
        return call


def of_graph(model: keras.Model) -> Structure:
    """Nested graphs are opened up. A nested model also gets a call of its own, to be found by."""
    inputs, outputs = graphs.endpoints(model)
    found = Structure(graphs.inputs_by_name(model, inputs), outputs=outputs)

    def expand(model: keras.Model, feeds: list[Call | None]) -> list[Call | None]:
        makers = dict(zip(map(id, model.inputs), feeds, strict=False))

        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            outputs = layer(*args, **kwargs)
            record = Record(layer, args[0] if args else None, outputs, mask_among(kwargs))
            given = [makers.get(id(tensor)) for tensor in flatten([args, kwargs])]
            if graphs.has_graph(layer):
                made = expand(layer, given)
                found.add(record, list(filter(None, made)))
            else:
                made = [found.add(record, list(filter(None, given)))]
                made *= len(flatten(outputs))
            makers.update(zip(map(id, flatten(outputs)), made, strict=True))
            return outputs

        return [makers.get(id(tensor)) for tensor in flatten(graphs.replay(model, call)[1])]

    found.makers = expand(model, [Call(name, x.shape) for name, x in found.inputs.items()])
    return found


def of_built(model: keras.Model) -> Structure | None:
    """A trace of a training call on the shapes that the model was built for, if those suffice."""
    if not model.built:
        return None
    try:
        training = graphs.takes_training(model) or None
        return _trace(model, graphs.placeholders(model), training=training)
    except Exception:  # Keras notes the inputs' shapes, but not their dtypes
        return None


def of_call(model: keras.Model, inputs: Any, /, **kwargs: Any) -> Structure:
    """A trace of a call on inputs like these. It builds the model, and changes no weight."""
    symbolic = keras.tree.map_structure(_symbolic, inputs)
    if not model.built:  # building may call a layer once more, which must not be recorded
        model(symbolic, **kwargs)
    try:
        return _trace(model, symbolic, **kwargs)
    except Exception:  # its `call` needs values. Any other error is raised again here
        with keras.StatelessScope():
            return _record(model, inputs, **kwargs)


def _trace(model: keras.Model, symbolic: Any, /, **kwargs: Any) -> Structure:
    found = []

    def call(flat: list[Any]) -> list[Any]:
        found.append(_record(model, keras.tree.pack_sequence_as(symbolic, flat), **kwargs))
        return flat

    _Tracer(call).compute_output_spec(flatten(symbolic))  # JAX takes no subclass of dict or list
    return found[-1]


class _Tracer(keras.Layer):
    """Keras finds a layer's output shape by calling it on the backend's placeholders."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__(autocast=False, name="tracer")
        self.function = function

    def call(self, inputs: Any) -> Any:
        return self.function(inputs)


def _record(model: keras.Model, inputs: Any, /, **kwargs: Any) -> Structure:
    """Only the layers' calls are seen, so a tensor that the model's own code made has no parents.

    Its guessed ones are the outputs that no layer has taken, and the last such tensor if that has
    its shape, as in `x = x + block(x)`.
    """
    with tapped(layer for _, layer in graphs.walk(model)) as records:
        outputs = model(inputs, **kwargs)
    by_name = keras.tree.map_structure(_symbolic, dict(graphs.inputs_by_name(model, inputs)))
    found = Structure(by_name, traced=True, outputs=keras.tree.map_structure(_symbolic, outputs))
    makers: dict[int, Call] = {}
    untaken, own_code = list[Call](), Call(None, ())
    for record in records:
        if isinstance(record.layer, keras.Model):
            made = [makers.get(id(tensor)) for tensor in flatten(record.outputs)]
            found.add(record, list(filter(None, made)))
            continue
        tensors = [tensor for tensor in flatten(record.inputs) if hasattr(tensor, "shape")]
        for tensor in tensors:
            if id(tensor) not in makers:
                guessed = untaken + [own_code] * (own_code.shape == _shape(tensor))
                makers[id(tensor)] = own_code = Call(None, _shape(tensor), guessed=guessed)
                untaken = []
        parents = [makers[id(tensor)] for tensor in tensors]
        call = found.add(record, parents)
        untaken = [other for other in untaken if other not in parents] + [call]
        makers.update(dict.fromkeys(map(id, flatten(record.outputs)), call))
    found.makers = [makers.get(id(tensor)) for tensor in flatten(outputs)]
    return found


def _symbolic(tensor: Any) -> Any:
    if not hasattr(tensor, "shape"):
        return tensor
    return keras.KerasTensor(_shape(tensor), _checks.dtype_of(tensor))


def _shape(tensor: Any) -> Shape:
    """With None for the sizes that tracing left open."""
    return tuple(size if isinstance(size, int) else None for size in getattr(tensor, "shape", ()))
