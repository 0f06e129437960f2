"""Spares small networks their tracing and compiling, by giving a compiled model a new start."""

import json
import pickle
import re
import warnings
from typing import Any

import keras

from keras_cdm.attachment import graphs
from keras_cdm.callbacks import regularizers_of

# Beyond this many weights, training outweighs compiling, and a model is not worth its memory.
LARGEST = 5_000_000


def describe(model: keras.Layer, numbers: bool = True) -> str:
    """The model's config and compile arguments, without what differs between equal models.

    `numbers` keeps a plain learning rate and a penalty's factor, which compiled code does not hold.
    """

    def trim(config: dict[str, Any]) -> Any:
        if not numbers and isinstance(config.get("learning_rate"), float):
            del config["learning_rate"]
        if not numbers and str(config.get("module")).startswith("keras_cdm"):
            config["config"].pop("factor", None)
        config.pop("shared_object_id", None)
        # Keras writes a lambda as its bytecode, which changes with its place in a file.
        return {"module": "lambda"} if config.get("class_name") == "__lambda__" else config

    try:
        with warnings.catch_warnings(action="ignore"):  # about saving lambdas, which this is not
            config = keras.saving.serialize_keras_object(model)
    except TypeError, NotImplementedError:
        config = {"module": "unknown", "class_name": type(model).__name__}
    text = json.dumps(config, default=lambda value: type(value).__name__)
    text = json.dumps(json.loads(text, object_hook=trim))
    return re.sub(r'_\d+(?=(CLONE)?["/:])', "", text)  # the numbers in automatic names


class Pool(dict[str, keras.Model]):
    """Keeps one compiled model for each family of methods."""

    def like(self, fresh: keras.Model, family: str) -> keras.Model:
        """Return `fresh`, or an earlier model with the same code that now has its state."""
        if (key := _key(fresh)) is None:
            return fresh
        for layer in regularizers_of(fresh):
            layer.changed_factor.assign(layer.factor)
        if not fresh.optimizer.built:
            fresh.optimizer.build(fresh.trainable_variables)
        if family in self and _key(self[family]) == key:  # a callback may have changed it
            copy_values(fresh.variables, self[family].variables)
            copy_values(fresh.optimizer.variables, self[family].optimizer.variables)
        else:
            self[family] = fresh
        return self[family]

    def without_penalty(self, model: keras.Model, family: str) -> keras.Model:
        """Return the family's model with the weights of an attached one, if it predicts alike."""
        original = getattr(model, "original", None)
        if original is None or family not in self or _key(original) != _key(self[family]):
            return model
        copy_values(original.variables, self[family].variables)
        return self[family]


def copy_values(sources: list[Any], variables: list[keras.Variable]) -> None:
    for source, variable in zip(sources, variables, strict=True):
        variable.assign(keras.ops.convert_to_numpy(source))


def _key(model: keras.Model) -> tuple[str, bytes] | None:
    """All that the model's compiled code depends on, or None if it should not be reused."""
    if not graphs.has_graph(getattr(model, "original", model)) or model.count_params() > LARGEST:
        return None
    text = describe(model, numbers=False)
    # A user's own class or function may hold state that neither config nor variables show. A
    # schedule-free optimizer, built ahead of `fit`, would get another start on TensorFlow.
    if re.search(r'"module": (?!"keras)|ScheduleFree', text):
        return None
    layers = [layer for _, layer in graphs.walk(model) if hasattr(layer, "adapt")]
    return text, pickle.dumps([getattr(x, "get_vocabulary", x.get_weights)() for x in layers])
