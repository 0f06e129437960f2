"""A model that stands in for another: it shows that one's layers, weights and attributes."""

import warnings
from typing import Any

import keras

from keras_cdm.attachment import graphs

# What `compile` and `fit` leave on a model. A proxy has its own.
_TRAINING_STATE = {"optimizer", "loss", "history", "stop_training", "stop_evaluating"}
_TRAINING_STATE |= {"stop_predicting", "train_function", "test_function", "predict_function"}


class ModelProxy(keras.Model):
    """The user's own methods are not passed on, since one that called `fit` would skip ours."""

    original: keras.Model

    def __init__(self, model: keras.Model, dtype: Any = None) -> None:
        # The policy decides whether `compile` scales the loss.
        super().__init__(name=model.name, dtype=dtype or model.dtype_policy, autocast=False)
        self._model = model  # Keras tracks its variables through this
        object.__setattr__(self, "original", model)

    @property
    def layers(self) -> list[keras.Layer]:
        return self.original.layers

    @property
    def weights(self) -> list[keras.Variable]:
        return self.original.weights

    @property
    def trainable(self) -> bool:
        return self.original.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self.original.trainable = value

    @property
    def input(self) -> Any:
        return graphs.endpoints(self.original)[0]

    @property
    def output(self) -> Any:
        warnings.warn(
            "This is the original model's output. A model built on it trains without the penalty, "
            "unless you attach to it again.",
            stacklevel=2,
        )
        return graphs.endpoints(self.original)[1]

    @property
    def outputs(self) -> list[keras.KerasTensor]:
        return keras.tree.flatten(self.output)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # the outputs already have theirs

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.original.compute_output_shape(input_shape)

    def export(self, *args: Any, **kwargs: Any) -> Any:
        return self.original.export(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if self._passes_on(name):
            return getattr(self.original, name)
        if hasattr(super(), "__getattr__"):  # torch keeps modules outside `__dict__`
            return super().__getattr__(name)
        raise AttributeError(f"'{type(self).__name__}' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._passes_on(name):
            setattr(self.original, name, value)
        else:
            super().__setattr__(name, value)

    def _passes_on(self, name: str) -> bool:
        return (
            "original" in vars(self)
            and not name.startswith("_")
            and name not in {"penalties", *_TRAINING_STATE}
            and name not in vars(self)
            and not hasattr(type(self), name)
            and hasattr(self.original, name)
            and not graphs.has_users_method(self.original, name)
        )

    # A file holds each layer under the attribute through which Keras reached it, and Keras offers
    # no other way to open one. So files of every release depend on the names below. They are the
    # original's names, which also lets weight files pass between the two models.

    def __dir__(self) -> list[str]:
        own = set(super().__dir__()) - {"_model", "original", "outputs", "regularizers"}
        if graphs.has_graph(self.original):
            return list(own)
        return list(own - {"outside_the_graph"} | set(filter(self._passes_on, dir(self.original))))

    @property
    def outside_the_graph(self) -> list[keras.Layer]:
        """Such as a keras-hub task's preprocessor."""
        names = filter(self._passes_on, sorted(dir(self.original)))
        held = keras.tree.flatten([getattr(self.original, name) for name in names])
        return [value for value in held if isinstance(value, keras.Layer)]

    def save_own_variables(self, store: Any) -> None:
        self.original.save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        self.original.load_own_variables(store)
