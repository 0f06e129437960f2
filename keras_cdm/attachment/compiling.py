"""Reads what a model was compiled with, to compile another in the same way."""

import gc
import re
import warnings
from types import FunctionType
from typing import Any

import keras
from keras.optimizers import Optimizer

ADVICE = (
    "A model's compile arguments can be copied only if its custom metrics and learning rates are "
    "decorated with `keras.saving.register_keras_serializable()`, and are not lambdas."
)


def arguments(model: keras.Model) -> dict[str, Any] | None:
    """Arguments for `compile`, with a fresh optimizer. None if they cannot be copied faithfully."""
    if not model.compiled:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # about saving lambdas, which this is not
            config = keras.Model.get_compile_config(model)
        # Keras shows a model's metrics only through their configs.
        config = {key: value for key, value in config.items() if key not in ("optimizer", "loss")}
        options = keras.saving.deserialize_keras_object(config, _users_functions(config))
        optimizer = model.optimizer and _fresh(model.optimizer)
    except TypeError, ValueError, NotImplementedError:
        return None
    # `model.optimizer` already scales the loss, if the model does.
    loss = vars(model).get("loss")
    return {**options, "optimizer": optimizer, "loss": loss, "auto_scale_loss": False}


def _users_functions(config: Any) -> dict[str, Any]:
    """A config holds a function's bare name, which Keras would take for one of its own."""
    leaves = dict(keras.tree.flatten_with_path(config))
    paths = [
        path for path, value in leaves.items() if (path[-1], value) == ("class_name", "function")
    ]
    names = {leaves[(*path[:-1], "config")] for path in paths}
    alive = [x for x in gc.get_objects() if type(x) is FunctionType] if names else []
    found = {}
    for name in names:
        namesakes = [function for function in alive if function.__name__ == name]
        if own := [function for function in namesakes if "keras." not in str(function.__module__)]:
            if len(namesakes) > 1:
                raise ValueError(f"Several functions are called {name!r}.")
            found[name] = own[0]
    return found


def _fresh(optimizer: Optimizer) -> Optimizer:
    fresh = type(optimizer).from_config(optimizer.get_config())
    _carry_settings(optimizer, fresh)
    return fresh


def _carry_settings(source: Optimizer, fresh: Optimizer) -> None:
    """Configs leave out some settings, such as those of `exclude_from_weight_decay`."""
    for name, value in vars(source).items():
        if isinstance(value, int | float | str | set | re.Pattern) and "built" not in name:
            setattr(fresh, name, value)
        pairs = zip(*map(keras.tree.flatten, (value, vars(fresh).get(name))), strict=False)
        for inner, fresh_inner in pairs:
            if isinstance(inner, Optimizer):
                _carry_settings(inner, fresh_inner)
