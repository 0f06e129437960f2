"""`detach`: takes the regularizers out of a model again."""

from typing import Any

import keras

from keras_cdm.attachment import graphs
from keras_cdm.attachment.trainer import AttachedModel
from keras_cdm.layers import Regularization
from keras_cdm.layers.log import PenaltyLog


def detach(model: keras.Model) -> keras.Model:
    """Return a stock Keras model with the same weights, no regularizers and no label inputs.

    Args:
        model: The result of `attach`, or a Functional or Sequential model built with the layers.
    """
    if isinstance(model, AttachedModel):
        model = model.original
    plain = _without_regularizers(model)[0] if graphs.has_graph(model) else model
    if hidden := {log.name for log in plain.metrics if isinstance(log, PenaltyLog)}:
        raise ValueError(
            f"Cannot remove {sorted(hidden)}, which a custom layer or model calls in its own code. "
            "Call regularizers in the functional graph, or add them with `attach`."
        )
    return plain


def _without_regularizers(model: keras.Model) -> tuple[keras.Model, list[bool]]:
    """Also drops the inputs that only they needed, and says which flattened inputs are left."""
    if not any(isinstance(layer, Regularization) for _, layer in graphs.walk(model)):
        return model, [True] * len(model.inputs)
    nested = {
        id(layer): _without_regularizers(layer) for layer in model.layers if graphs.has_graph(layer)
    }
    # The positions of the model's inputs that each tensor depends on, once the layers are gone.
    origins = {id(tensor): {position} for position, tensor in enumerate(model.inputs)}

    def origins_of(structure: Any) -> set[int]:
        return set().union(*(origins.get(id(x), set()) for x in keras.tree.flatten(structure)))

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not args:  # the first argument came by keyword
            args = (kwargs.pop("inputs"),) if "inputs" in kwargs else ()
        if isinstance(layer, Regularization):
            return keras.tree.flatten(args[0])[0]
        if id(layer) in nested:
            layer, kept = nested[id(layer)]
            if not all(kept):
                args, kwargs["mask"] = (_keep(args[0], kept), *args[1:]), None
        outputs = layer(*args, **kwargs)
        for tensor in keras.tree.flatten(outputs):
            origins[id(tensor)] = origins_of([args, kwargs])
        return outputs

    inputs, outputs = graphs.replay(model, call)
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
