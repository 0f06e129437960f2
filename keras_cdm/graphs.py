"""Finds, exposes and removes layers in Functional and Sequential models, nested ones included.

Every model built here shares its layers, and so its weights, with the one that it came from.
"""

import difflib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras.layers import Layer

from keras_cdm.tensors import Tensor


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(model, method).__module__.partition(".")[0] != "keras"


def has_graph(layer: Any) -> bool:
    """Whether this is a model whose graph is all that it computes."""
    return (
        isinstance(layer, keras.Sequential | keras.Function)
        and hasattr(layer, "layers")
        and hasattr(layer, "inputs")
        and not overrides(layer, "call")
    )


def require_graph(model: Any) -> None:
    if isinstance(model, keras.Sequential) and not hasattr(model, "inputs"):
        raise ValueError(
            f"Expected a built model. Received: the Sequential model '{model.name}', whose input "
            "shape is unknown. Start it with `keras.Input(shape)`."
        )
    if not has_graph(model):
        names = [layer.name for layer in getattr(model, "layers", [])]
        raise ValueError(
            f"Expected a Functional or Sequential model. Received: a {type(model).__name__} with "
            f"the layers {names}. A subclassed model has no graph to edit: rebuild it with "
            "`keras.Model(inputs, outputs)`, or call the regularizer inside its `call`."
        )


def endpoints(model: keras.Model) -> tuple[Any, Any]:
    """The model's symbolic inputs and outputs, in the structures that it takes and returns."""
    if isinstance(model, keras.Sequential):
        return model.inputs[0], keras.tree.pack_sequence_as(model.layers[-1].output, model.outputs)
    return model.input, model.output


def walk(model: keras.Model, prefix: str = "/") -> Iterator[tuple[str, Layer]]:
    """Yield each layer of the graph with its path, such as `/backbone/conv1`."""
    for layer in model.layers:
        yield prefix + layer.name, layer
        if has_graph(layer):
            yield from walk(layer, f"{prefix}{layer.name}/")


def find_layer(model: keras.Model, name: str) -> Layer:
    """Look a layer up by its path, or by any ending of the path that is unique."""
    if not isinstance(name, str):
        raise TypeError(f"Expected a layer's name, such as `layer.name`. Received: {name!r}")
    layers = {
        path: layer for path, layer in walk(model) if not isinstance(layer, keras.layers.InputLayer)
    }
    matches = [path for path in layers if path == name or path.endswith(f"/{name}")]
    if len({id(layers[path]) for path in matches}) == 1:
        return layers[matches[0]]
    if matches:
        raise ValueError(f"The layer name {name!r} is ambiguous. Use one of these paths: {matches}")

    def likeness(path: str) -> float:
        candidates = (path, layers[path].name)
        return max(difflib.SequenceMatcher(None, name, text).ratio() for text in candidates)

    raise ValueError(
        f"Model '{model.name}' has no layer named {name!r} in its graph. "
        f"The nearest names are {sorted(layers, key=likeness, reverse=True)[:5]}."
    )


def data_format(model: keras.Model, site: Layer) -> str | None:
    """The layout of the site's output, from the last layer of that rank that declares one."""

    def rank(layer: Layer) -> int:
        return len(keras.tree.flatten(getattr(layer, "outputs", None) or layer.output)[0].shape)

    layers = [layer for _, layer in walk(model)]
    inside = [layer for _, layer in walk(site)] if has_graph(site) else []
    for layer in reversed(layers[: layers.index(site) + 1] + inside):
        if hasattr(layer, "data_format") and rank(layer) == rank(site):
            return layer.data_format
    return None


def replay(model: keras.Model, call: Callable[..., Any]) -> tuple[Any, Any]:
    """Run the graph again with `call(layer, *args, **kwargs)`; return its inputs and outputs."""
    inputs, outputs = endpoints(model)
    clone = keras.models.clone_model(
        keras.Model(inputs, outputs),  # without any subclass's constructor or compiled state
        input_tensors=inputs,  # new ones would lose `optional=True`
        clone_function=lambda layer: layer,
        call_function=call,
    )
    return clone.input, clone.output


def tap(model: keras.Model, layers: Sequence[Layer]) -> tuple[keras.Model, list[Layer]]:
    """Build a model that returns `[outputs, *activations]`, and list each activation's layer.

    A layer that the graph calls twice gives two activations.
    """
    sources: list[Layer] = []
    activations: list[Tensor] = []
    probes: dict[int, tuple[keras.Model, list[Layer]]] = {}

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if has_graph(layer) and any(inner in layers for _, inner in walk(layer)):
            if id(layer) not in probes:
                probes[id(layer)] = tap(layer, layers)
            probe, inner_sources = probes[id(layer)]
            outputs, *inner_activations = probe(*args, **kwargs)
            sources.extend(inner_sources)
            activations.extend(inner_activations)
        else:
            outputs = layer(*args, **kwargs)
        if layer in layers:
            if len(keras.tree.flatten(outputs)) != 1:
                raise ValueError(
                    f"Expected layer '{layer.name}' to have one output. Received: {outputs}. "
                    "Name a layer before or after it."
                )
            sources.append(layer)
            activations.extend(keras.tree.flatten(outputs))
        return outputs

    inputs, outputs = replay(model, call)
    # An automatic name could clash with that of a loaded model beside this one.
    return keras.Model(inputs, [outputs, *activations], name=model.name), sources


def without(model: keras.Model, kind: type[Layer]) -> keras.Model:
    """Bypass each pass-through layer of a kind, and drop the inputs that only they needed."""
    return _without(model, kind)[0]


def _without(model: keras.Model, kind: type[Layer]) -> tuple[keras.Model, list[bool]]:
    """Also says which of the model's flattened inputs are left."""
    if not any(isinstance(layer, kind) for _, layer in walk(model)):
        return model, [True] * len(model.inputs)
    nested = {id(layer): _without(layer, kind) for layer in model.layers if has_graph(layer)}
    # The positions of the model's inputs that each tensor depends on, once the layers are gone.
    origins = {id(tensor): {position} for position, tensor in enumerate(model.inputs)}

    def origins_of(structure: Any) -> set[int]:
        return set().union(*(origins.get(id(x), set()) for x in keras.tree.flatten(structure)))

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not args:  # the first argument came by keyword
            args = (kwargs.pop("inputs"),) if "inputs" in kwargs else ()
        if isinstance(layer, kind):
            return keras.tree.flatten(args[0])[0]
        if id(layer) in nested:
            layer, kept = nested[id(layer)]
            if not all(kept):
                args, kwargs["mask"] = (_keep(args[0], kept), *args[1:]), None
        outputs = layer(*args, **kwargs)
        for tensor in keras.tree.flatten(outputs):
            origins[id(tensor)] = origins_of([args, kwargs])
        return outputs

    inputs, outputs = replay(model, call)
    needed = origins_of(outputs)
    kept = [position in needed for position in range(len(model.inputs))]
    return keras.Model(inputs if all(kept) else _keep(inputs, kept), outputs, name=model.name), kept


def _keep(structure: Any, kept: list[bool]) -> Any:
    """Drop leaves from a structure of inputs. A list left with one item becomes that item."""
    flags = keras.tree.pack_sequence_as(structure, kept)

    def prune(node: Any, flag: Any) -> Any:
        if not keras.tree.is_nested(node):
            return node
        keys = node.keys() if isinstance(node, dict) else range(len(node))
        items = {k: prune(node[k], flag[k]) for k in keys if any(keras.tree.flatten(flag[k]))}
        if isinstance(node, dict):
            return items
        values = list(items.values())
        return values[0] if len(values) == 1 else values

    return prune(structure, flags)
