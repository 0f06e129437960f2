"""Reads what goes into and out of layers while a model runs, whatever kind of model it is."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras


class Record(NamedTuple):
    layer: keras.Layer
    inputs: Any  # its first argument
    outputs: Any
    mask: Any  # of padding, if it was given one


def mask_among(arguments: dict[str, Any]) -> Any:
    """The mask for each sample among a call's keyword arguments. One for all is a causal mask."""
    masks: Iterator[Any] = map(arguments.get, ("padding_mask", "attention_mask", "mask"))
    return next((x for x in masks if len(getattr(x, "shape", ())) > 1 and x.shape[0] != 1), None)


# For each tapped layer's id, who is listening. Replicas run the same layers in their own threads.
_listeners: dict[int, list[tuple[int, list[Record], bool]]] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def tapped(layers: Iterable[keras.Layer], training: bool = False) -> Iterator[list[Record]]:
    """Yield a list that gets a record for each call of these layers in this thread.

    Keras has no hooks. So until the block ends, each layer belongs to a subclass of its own class.
    With `training`, the layers run in training mode whatever they are told.
    """
    records: list[Record] = []
    listener = threading.get_ident(), records, training
    unique = {id(layer): layer for layer in layers}
    with _lock:
        for key, layer in unique.items():
            if key not in _listeners:
                base: type = type(layer)
                object.__setattr__(layer, "__class__", _recording(base))
            _listeners.setdefault(key, []).append(listener)
    try:
        yield records
    finally:
        with _lock:
            for key, layer in unique.items():
                _listeners[key] = [other for other in _listeners[key] if other is not listener]
                if not _listeners[key]:
                    del _listeners[key]
                    object.__setattr__(layer, "__class__", type(layer).__base__)


@functools.cache
def _recording(base: Any) -> type:
    """A subclass of the layer's class, whose calls are recorded for those who listen."""

    def __call__(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        here = [each for each in _listeners.get(id(layer), ()) if each[0] == threading.get_ident()]
        if any(training for *_, training in here):
            args, kwargs = args[:1], {**kwargs, "training": True}
        outputs = base.__call__(layer, *args, **kwargs)
        if not isinstance(keras.tree.flatten([outputs, None])[0], keras.KerasTensor):
            inputs = (*args, *kwargs.values(), None)[0]
            for _, records, _ in here:
                records.append(Record(layer, inputs, outputs, mask_among(kwargs)))
        return outputs

    return type(base.__name__, (base,), {"__call__": __call__, "__module__": base.__module__})
