"""Looks into Keras models: their inputs, outputs and layers, nested ones included."""

import difflib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.layers import Layer


def overrides(model: Any, method: str) -> bool:
    """Whether the method is not Keras's own."""
    return getattr(model, method).__module__.partition(".")[0] != "keras"


def has_users_method(model: keras.Model, name: str) -> bool:
    """Whether the model's class has such a method, from outside Keras and keras-hub."""
    method = getattr(type(model), name, None)
    return inspect.isfunction(method) and method.__module__.split(".")[0] not in (
        "keras",
        "keras_hub",
    )


def takes_training(model: keras.Model) -> bool:
    return "training" in inspect.signature(model.call).parameters


def has_graph(layer: Any) -> bool:
    """Whether this is a model whose graph is all that it computes."""
    return (
        isinstance(layer, keras.Sequential | keras.Function)
        and hasattr(layer, "layers")
        and hasattr(layer, "inputs")
        and not overrides(layer, "call")
    )


def endpoints(model: keras.Model) -> tuple[Any, Any]:
    """The model's symbolic inputs and outputs, in the structures that it takes and returns."""
    if isinstance(model, keras.Sequential):
        return model.inputs[0], keras.tree.pack_sequence_as(model.layers[-1].output, model.outputs)
    return model.input, model.output


def keys(structure: Any) -> list[str]:
    """A name for each leaf."""
    return ["/".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(structure)]


def inputs_by_name(model: keras.Model, inputs: Any) -> dict[str, Any]:
    """Inputs in a list get their names from the model's graph, if it has one."""
    if isinstance(inputs, dict):
        return dict(zip(keys(inputs), keras.tree.flatten(inputs), strict=True))
    if not has_graph(model):
        return {}
    own = endpoints(model)[0]
    names = keys(own) if isinstance(own, dict) else [tensor.name for tensor in model.inputs]
    return dict(zip(names, keras.tree.flatten(inputs), strict=False))


def output_names(model: keras.Model) -> list[str]:
    inputs, outputs = endpoints(model)
    if isinstance(outputs, dict):
        return keys(outputs)
    return list(getattr(model, "output_names", None) or keras.Model(inputs, outputs).output_names)


def walk(model: keras.Model, prefix: str = "/") -> Iterator[tuple[str, Layer]]:
    """Yield each layer with its path, such as `/backbone/conv1`."""
    for layer in model.layers:
        yield prefix + layer.name, layer
        if isinstance(layer, keras.Model):
            yield from walk(layer, f"{prefix}{layer.name}/")


def stacked_blocks(layer: Any) -> dict[Layer, tuple[int | None, ...]]:
    """The blocks that a custom layer, such as ViT's encoder, keeps in a list.

    Each comes with the shape of its input.
    """
    if isinstance(layer, keras.Model) or not _is_composite(layer):
        return {}
    for members in vars(layer).values():
        if isinstance(members, list | tuple) and len(set(map(type, members))) == 1:
            shapes = {x: _built_shapes(x) or () for x in members if _is_composite(x) and x.weights}
            if len(shapes) == len(members) > 1 and min(map(len, shapes.values())) > 2:
                return {} if keras.tree.is_nested(_built_shapes(members[0])[0]) else shapes
    return {}


def _is_composite(layer: Any) -> bool:
    return isinstance(layer, keras.Model) or isinstance(layer, Layer) and overrides(layer, "call")


def _built_shapes(layer: Layer) -> Any:
    """Those of the first argument that the layer was built for, if Keras noted them."""
    config = layer.get_build_config() or {}
    return next(iter(config.get("shapes_dict", config).values()), None)


def placeholders(model: keras.Model) -> Any:
    """Symbolic inputs for a built model."""
    if has_graph(model):
        return endpoints(model)[0]
    return keras.tree.map_shape_structure(keras.KerasTensor, _built_shapes(model))


def walk_all(model: keras.Model) -> list[tuple[str, Layer]]:
    """As `walk`, and then the members of stacks. Saved files count on that order."""
    layers = list(walk(model))
    return layers + [
        (f"{path}/{x.name}", x) for path, stack in layers for x in stacked_blocks(stack)
    ]


def inner_layers(layer: Layer) -> set[Layer]:
    """All at any depth, those that custom layers keep in their attributes included."""
    held = (
        layer.layers
        if isinstance(layer, keras.Model)
        else keras.tree.flatten([*vars(layer).values()])
    )
    held = [x for x in held if isinstance(x, Layer)]
    return set(held).union(*map(inner_layers, held))


def name_of(model: keras.Model, layer: Any) -> str | None:
    """The layer's name or, if that is ambiguous, its path."""
    layers = walk_all(model)
    for name in [name for path, x in layers if x is layer for name in (x.name, path)]:
        if all(x is layer for path, x in layers if path == name or path.endswith(f"/{name}")):
            return name
    return None


def find_layer(model: keras.Model, name: str) -> Layer:
    """Look a layer up by its path, or by any ending of the path that is unique."""
    for listed in (walk, walk_all):
        layers = {
            path: x for path, x in listed(model) if not isinstance(x, keras.layers.InputLayer)
        }
        if matches := [path for path in layers if path == name or path.endswith(f"/{name}")]:
            break
    if len({id(layers[path]) for path in matches}) == 1:
        return layers[matches[0]]
    if matches:
        raise ValueError(f"The layer name {name!r} is ambiguous. Use one of these paths: {matches}")

    def likeness(path: str) -> float:
        candidates = (path, layers[path].name)
        return max(difflib.SequenceMatcher(None, name, text).ratio() for text in candidates)

    raise ValueError(
        f"Model '{model.name}' has no layer named {name!r}. "
        f"The nearest names are {sorted(layers, key=likeness, reverse=True)[:5]}."
    )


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
