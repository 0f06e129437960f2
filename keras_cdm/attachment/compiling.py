"""Reads what a model was compiled with, to compile another in the same way."""

import re
import warnings
from typing import Any

import keras
from keras.optimizers import Optimizer

ADVICE = (
    "A model's compile arguments can be copied only if its metrics are names or Keras's own, "
    "and its learning rate is a number or one of Keras's schedules. Decorate your own "
    "with `keras.saving.register_keras_serializable()`."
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
        if _has_unregistered_function(config):
            return None
        options = keras.saving.deserialize_keras_object(config)
        optimizer = model.optimizer and _fresh(model.optimizer)
    except TypeError, ValueError, NotImplementedError:
        return None
    # `model.optimizer` already scales the loss, if the model does.
    loss = vars(model).get("loss")
    return {**options, "optimizer": optimizer, "loss": loss, "auto_scale_loss": False}


def _has_unregistered_function(config: Any) -> bool:
    """A config holds such a function's bare name, which Keras could take for one of its own."""
    if isinstance(config, dict) and config.get("class_name") == "function":
        stock = str(config.get("module")).startswith("keras.")
        return not stock and keras.saving.get_registered_object(config["config"]) is None
    parts = config.values() if isinstance(config, dict) else config
    return keras.tree.is_nested(config) and any(map(_has_unregistered_function, parts))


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
