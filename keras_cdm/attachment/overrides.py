"""Runs what a model's class overrides, such as keras-hub's preprocessing `fit`, on a trainer."""

import functools
from collections.abc import Callable
from typing import Any

import keras

METHODS = ["compile", "fit", "evaluate", "predict", "compute_loss", "compute_metrics"]
METHODS += ["train_on_batch", "test_on_batch", "predict_on_batch"]


def view(model: keras.Model, trainer: keras.Model) -> Any:
    """The model, with its own attributes and methods, except that `super()` leads to the trainer.

    Its list `asked` names what has been asked of the trainer.
    """
    model_class: type = type(model)
    result: Any = object.__new__(_view_class(model_class))
    for name, value in {"__dict__": vars(model), "trainer": trainer, "asked": []}.items():
        object.__setattr__(result, name, value)
    return result


@functools.cache
def _view_class(model_class: type) -> type:
    def method(name: str) -> Callable[..., Any]:
        def stock(view: Any, *args: Any, **kwargs: Any) -> Any:
            view.asked.append(name)
            return getattr(keras.Model, name)(view.trainer, *args, **kwargs)

        return stock

    def attribute(name: str) -> property:
        def read(view: Any) -> Any:
            view.asked.append(name)
            return getattr(view.trainer, name)

        return property(read)

    def make_train_function(view: Any, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"{model_class.__name__}.fit must call `super().fit` to be regularized.")

    members: dict[str, Any] = {name: method(name) for name in METHODS}
    members |= {name: attribute(name) for name in ("losses", "loss", "optimizer", "metrics")}
    members["make_train_function"] = make_train_function
    # As a subclass of keras.Model, this comes after the model's classes and before Keras's.
    stock = type("Stock", (keras.Model,), members)
    own = {"__slots__": ("trainer", "asked"), "__class__": property(lambda _: model_class)}
    return type(model_class.__name__, (model_class, stock), own)
