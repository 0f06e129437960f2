"""Which call of which layer feeds which: from a model's graph, or from one run of it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
from keras.layers import PReLU
from keras.tree import flatten

from keras_cdm.attachment import graphs
from keras_cdm.attachment.taps import Record, mask_among
from keras_cdm.layers import Regularization


@dataclass(eq=False)
class Call:
    layer: Any  # a layer or an operation; for one of the model's inputs, its name
    shape: tuple[int | None, ...]  # of its first output
    parents: list[Call] = field(default_factory=list, repr=False)
    number: int = 0  # how often the layer was called before
    boolean: bool = False  # whether that output is
    gives_one: bool = False  # whether it is the only output
    takes_one: bool = False  # whether the first argument is one tensor, from the first parent
    mask_shape: tuple[int | None, ...] = ()  # of the mask that it was given, if any
    members: list[Call] = field(default_factory=list, repr=False)  # if the layer is a stack
    guessed: list[Call] = field(default_factory=list, repr=False)  # parents, through unseen code
    order: int = field(default_factory=itertools.count().__next__)  # later than its parents'

    @property
    def sources(self) -> list[Call]:
        return self.parents or self.guessed

    @property
    def weighted(self) -> bool:
        return bool(getattr(self.layer, "weights", None))

    @property
    def mixes(self) -> bool:
        """Whether its own weights combine units, as those of a normalization or a stack do not."""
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
class Flow:
    calls: list[Call] = field(default_factory=list)  # in the order in which they end
    outputs: list[Call | None] = field(default_factory=list)  # None where the maker is unknown
    shapes: list[Any] = field(default_factory=list)  # of the outputs of a run
    counts: Counter[int] = field(default_factory=Counter)  # of calls, by the layer's id
    inputs: dict[str, Any] = field(default_factory=dict)  # the model's, by name

    def add(self, record: Record, parents: list[Call]) -> Call:
        layer, inputs, outputs, mask = record
        first = flatten([outputs, None])[0]
        call = Call(layer, _shape(first), parents, self.counts[id(layer)])
        call.boolean = "bool" in str(getattr(first, "dtype", ""))
        call.gives_one, call.takes_one = (hasattr(x, "shape") for x in (outputs, inputs))
        call.mask_shape = _shape(mask)
        self.counts[id(layer)] += 1
        members = graphs.stacked_blocks(layer) if parents and len(parents[0].shape) > 2 else {}
        # A member's output is known by the shape for which the next one was built.
        for member, shape in zip(members, [*members.values(), call.shape][1:], strict=True):
            before = call.members[-1:] or parents
            call.members.append(Call(member, (None, *shape[1:]), before, takes_one=True))
            self.counts[id(member)] += 1
        self.calls.append(call)
        return call


def of_graph(model: keras.Model) -> Flow:
    """Nested graphs are opened up. A nested model also gets a call of its own, to be found by."""
    flow = Flow(inputs=dict(zip(graphs.input_names(model), model.inputs, strict=True)))

    def expand(model: keras.Model, feeds: list[Call | None]) -> list[Call | None]:
        makers = dict(zip(map(id, model.inputs), feeds, strict=False))

        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            outputs = layer(*args, **kwargs)
            record = Record(layer, args[0] if args else None, outputs, mask_among(kwargs))
            given = [makers.get(id(tensor)) for tensor in flatten([args, kwargs])]
            if graphs.has_graph(layer):
                made = expand(layer, given)
                flow.add(record, list(filter(None, made)))
            else:
                made = [flow.add(record, list(filter(None, given)))]
                made *= len(flatten(outputs))
            makers.update(zip(map(id, flatten(outputs)), made, strict=True))
            return outputs

        return [makers.get(id(tensor)) for tensor in flatten(graphs.replay(model, call)[1])]

    flow.outputs = expand(model, [Call(name, x.shape) for name, x in flow.inputs.items()])
    return flow


def of_run(model: keras.Model, records: list[Record], inputs: dict[str, Any], outputs: Any) -> Flow:
    """What happens between the layers is unseen, so a tensor made there has no parents.

    Its guessed ones are the outputs that no layer has taken, and the last such tensor if that has
    its shape, as in `x = x + block(x)`.
    """
    flow, makers = Flow(inputs=inputs), dict[int, Call]()
    untaken, unseen = list[Call](), Call(None, ())
    leaves = {layer for _, layer in graphs.walk(model) if not isinstance(layer, keras.Model)}
    for record in records:
        if record.layer not in leaves:
            continue
        tensors = [tensor for tensor in flatten(record.inputs) if hasattr(tensor, "shape")]
        for tensor in tensors:
            if id(tensor) not in makers:
                guessed = untaken + [unseen] * (unseen.shape == _shape(tensor))
                makers[id(tensor)] = unseen = Call(None, _shape(tensor), guessed=guessed)
                untaken = []
        parents = [makers[id(tensor)] for tensor in tensors]
        call = flow.add(record, parents)
        untaken = [other for other in untaken if other not in parents] + [call]
        makers.update(dict.fromkeys(map(id, flatten(record.outputs)), call))
    flow.outputs = [makers.get(id(tensor)) for tensor in flatten(outputs)]
    flow.shapes = [tuple(tensor.shape) for tensor in flatten(outputs)]
    return flow


def _shape(tensor: Any) -> tuple[int | None, ...]:
    """With None for the sizes that tracing left open."""
    return tuple(size if isinstance(size, int) else None for size in getattr(tensor, "shape", ()))
