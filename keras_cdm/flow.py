"""Which call of which layer feeds which: from a model's graph, or from one run of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
from keras.tree import flatten

from keras_cdm import graphs
from keras_cdm.taps import Record


@dataclass(eq=False)
class Call:
    layer: Any  # a layer or an operation; for one of the model's inputs, its name
    shape: tuple[int | None, ...]  # of its first output
    parents: list[Call] = field(default_factory=list, repr=False)
    number: int = 0  # how often the layer was called before

    @property
    def weighted(self) -> bool:
        return bool(getattr(self.layer, "weights", None))

    def upstream(self, past_weights: bool = True) -> Iterator[Call]:
        """This call and all that lead to it."""
        seen, pending = {self}, [self]
        while pending:
            yield (call := pending.pop())
            if past_weights or not call.weighted:
                pending += [parent for parent in dict.fromkeys(call.parents) if parent not in seen]
                seen.update(call.parents)


@dataclass
class Flow:
    calls: list[Call] = field(default_factory=list)  # in the order in which they end
    outputs: list[Call | None] = field(default_factory=list)  # None where the maker is unknown
    shapes: list[Any] = field(default_factory=list)  # of the outputs of a run
    counts: Counter[int] = field(default_factory=Counter)

    def add(self, layer: Any, outputs: Any, parents: list[Call]) -> Call:
        shape = tuple(getattr(flatten([outputs, None])[0], "shape", ()))
        self.calls.append(Call(layer, shape, parents, self.counts[id(layer)]))
        self.counts[id(layer)] += 1
        return self.calls[-1]


def of_graph(model: keras.Model) -> Flow:
    """Nested graphs are opened up. A nested model also gets a call of its own, to be found by."""
    flow = Flow()

    def expand(model: keras.Model, feeds: list[Call | None]) -> list[Call | None]:
        makers = dict(zip(map(id, model.inputs), feeds, strict=False))

        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            outputs = layer(*args, **kwargs)
            given = [makers.get(id(tensor)) for tensor in flatten([args, kwargs])]
            if graphs.has_graph(layer):
                made = expand(layer, given)
                flow.add(layer, outputs, list(filter(None, made)))
            else:
                made = [flow.add(layer, outputs, list(filter(None, given)))] * len(flatten(outputs))
            makers.update(zip(map(id, flatten(outputs)), made, strict=True))
            return outputs

        return [makers.get(id(tensor)) for tensor in flatten(graphs.replay(model, call)[1])]

    names = graphs.input_names(model)
    flow.outputs = expand(
        model, [Call(n, x.shape) for n, x in zip(names, model.inputs, strict=True)]
    )
    return flow


def of_run(records: list[Record], outputs: Any) -> Flow:
    """What happens between the layers is unseen, so a tensor made there has no maker."""
    flow, makers = Flow(), dict[int, Call]()
    for layer, inputs, results in records:
        parents = [makers[id(tensor)] for tensor in flatten(inputs) if id(tensor) in makers]
        makers.update(dict.fromkeys(map(id, flatten(results)), flow.add(layer, results, parents)))
    flow.outputs = [makers.get(id(tensor)) for tensor in flatten(outputs)]
    flow.shapes = [tuple(tensor.shape) for tensor in flatten(outputs)]
    return flow
