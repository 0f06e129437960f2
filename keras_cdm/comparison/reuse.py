"""Spares small networks their tracing and compiling, by giving a compiled model a new start."""

import json
import re
from typing import Any, NamedTuple

import keras

from keras_cdm import graphs
from keras_cdm.callbacks import regularizers_of

# Beyond this many weights, training outweighs compiling, and a model is not worth its memory.
LARGEST = 5_000_000


def describe(model: keras.Model) -> str:
    """The model's config and compile arguments, without what differs between equal models."""
    try:
        config = keras.saving.serialize_keras_object(model)
    except (TypeError, NotImplementedError):
        config = {"module": type(model).__module__, "layers": [p for p, _ in graphs.walk(model)]}
    text = json.dumps(config, default=lambda value: type(value).__name__)
    return re.sub(r'_\d+(?=")|"shared_object_id": \d+', "", text)


class _Kept(NamedTuple):
    model: keras.Model
    description: str
    optimizer_state: list[Any]
    frozen: list[bool]


class Pool:
    """Keeps one trained model for each family of methods."""

    def __init__(self) -> None:
        self.kept: dict[str, _Kept] = {}

    def like(self, fresh: keras.Model, family: str) -> keras.Model:
        """Return `fresh`, or an earlier model of the same config that now has its state."""
        if (
            not graphs.has_graph(getattr(fresh, "original", fresh))
            or fresh.count_params() > LARGEST
        ):
            return fresh
        description = describe(fresh)
        modules = re.findall(r'"module": "?(\w+)', description)
        # A user's own class or function may hold state that neither config nor variables show.
        if "__lambda__" in description or not all(name.startswith("keras") for name in modules):
            return fresh
        # These two numbers are variables, so that compiled code does not depend on them.
        description = re.sub(
            r'"learning_rate": [\d.e-]+|"factor": [\d.e-]+(?=, "data_f)', "", description
        )
        for layer in regularizers_of(fresh):
            layer.changed_factor.assign(layer.factor)

        kept = self.kept.get(family)
        if kept is None or (kept.description, kept.frozen) != (description, _frozen(kept.model)):
            if not fresh.optimizer.built:
                fresh.optimizer.build(fresh.trainable_variables)
            state = [variable.numpy() for variable in fresh.optimizer.variables]
            self.kept[family] = _Kept(fresh, description, state, _frozen(fresh))
            return fresh
        for old, new in zip(kept.model.variables, fresh.variables, strict=True):
            old.assign(new.numpy())
        for old, value in zip(kept.model.optimizer.variables, kept.optimizer_state, strict=True):
            old.assign(value)
        if isinstance(rate := fresh.optimizer.learning_rate, keras.Variable):
            kept.model.optimizer.learning_rate = rate.numpy()
        return kept.model


def _frozen(model: keras.Model) -> list[bool]:
    """A callback may have frozen layers since."""
    return [variable.trainable for variable in model.variables]
