"""Spares small networks their tracing and compiling, by giving a compiled model a new start."""

import json
import re
import warnings

import keras

from keras_cdm.attachment import graphs
from keras_cdm.callbacks import regularizers_of

# Beyond this many weights, training outweighs compiling, and a model is not worth its memory.
LARGEST = 5_000_000


def describe(model: keras.Layer) -> str:
    """The model's config and compile arguments, without what differs between equal models."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about saving lambdas, which this is not
            config = keras.saving.serialize_keras_object(model)
    except TypeError, NotImplementedError:
        config = {"module": "unknown", "class_name": type(model).__name__}
    text = json.dumps(config, default=lambda value: type(value).__name__)
    # Keras writes a lambda as its bytecode, which changes with its place in a file.
    text = json.dumps(
        json.loads(
            text, object_hook=lambda x: "__lambda__" if x.get("class_name") == "__lambda__" else x
        )
    )
    return re.sub(r'_\d+(?=(CLONE)?["/:])|, "shared_object_id": \d+', "", text)


class Pool:
    """Keeps one trained model for each family of methods."""

    def __init__(self) -> None:
        self.kept: dict[str, keras.Model] = {}

    def like(self, fresh: keras.Model, family: str) -> keras.Model:
        """Return `fresh`, or an earlier model of the same config that now has its state."""
        if (
            not graphs.has_graph(getattr(fresh, "original", fresh))
            or fresh.count_params() > LARGEST
        ):
            return fresh
        description = _without_variables(describe(fresh))
        modules = re.findall(r'"module": "?(\w+)', description)
        # A user's own class or function may hold state that neither config nor variables show.
        if "__lambda__" in description or not all(name.startswith("keras") for name in modules):
            return fresh
        # Building this optimizer ahead of `fit` would give it another start on TensorFlow.
        if "ScheduleFree" in description:
            return fresh
        for layer in regularizers_of(fresh):
            layer.changed_factor.assign(layer.factor)
        if not fresh.optimizer.built:
            fresh.optimizer.build(fresh.trainable_variables)

        kept = self.kept.get(family)
        # It is described anew, as a callback may have changed it.
        if kept is None or _without_variables(describe(kept)) != description:
            self.kept[family] = fresh
            return fresh
        states = (model.variables + model.optimizer.variables for model in (kept, fresh))
        for old, new in zip(*states, strict=True):
            old.assign(new.numpy())
        return kept


def _without_variables(description: str) -> str:
    """Compiled code reads a plain learning rate and a regularizer's factor from variables."""
    return re.sub(
        r'"learning_rate": [\d.e-]+|"factor": [\d.e-]+(?=, "(data_f|past_n))', "", description
    )
