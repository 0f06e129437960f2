"""Feeds a trainer as a keras-hub task feeds itself, through the task's preprocessor."""

import inspect
import weakref
from typing import Any

import keras
from keras.utils import pack_x_y_sample_weight, unpack_x_y_sample_weight

from keras_cdm.attachment import graphs, samples
from keras_cdm.attachment.proxy import ModelProxy

# `fit` hands its validation data to `evaluate`, which must not preprocess it again.
_preprocessed: weakref.WeakSet[Any] = weakref.WeakSet()


def is_task(model: keras.Model) -> bool:
    return hasattr(model, "preprocess_samples")


def preprocessed(task: keras.Model, data: tuple[Any, ...], batch_size: int | None) -> Any:
    """The dataset that a task, or its trainer, runs on when given `(x, y, sample_weight)`."""
    import tensorflow as tf

    task, x = getattr(task, "original", task), data[0]
    if not samples.is_dataset(*data):
        arrays = samples.as_arrays(pack_x_y_sample_weight(*data))
        x = tf.data.Dataset.from_tensor_slices(arrays).batch(batch_size or 32)
    if getattr(task, "preprocessor", True) is None or x in _preprocessed:
        return x
    if not isinstance(x, tf.data.Dataset):
        raise TypeError(
            "Expected arrays or a tf.data dataset, for the task's preprocessor. Received: "
            f"{x!r}. Preprocess it yourself, and set `trainer.preprocessor = None`."
        )
    x = x.map(task.preprocess_samples, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    _preprocessed.add(x)
    return x


def by_name(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of one of `keras.Model`'s methods, all as keywords."""
    names = list(inspect.signature(method).parameters)[1:]
    return dict(**dict(zip(names, args, strict=False)), **kwargs)


class TaskProxy(ModelProxy):
    """For any other model, these methods are Keras's."""

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        if not is_task(self.original):
            return super().fit(*args, **kwargs)
        options = by_name(keras.Model.fit, args, kwargs)
        data = _pop(options, "x", "y", "sample_weight")
        validation, share = _pop(options, "validation_data", "validation_split")
        size, validation_size = _pop(options, "batch_size", "validation_batch_size")
        if share and validation is None:
            data, validation = samples.split(samples.as_arrays(data), share)
        if validation is not None:
            held_out = unpack_x_y_sample_weight(validation)
            options["validation_data"] = preprocessed(self, held_out, validation_size or size)
        return super().fit(preprocessed(self, data, size), **options)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if not is_task(self.original):
            return super().evaluate(*args, **kwargs)
        options = by_name(keras.Model.evaluate, args, kwargs)
        data = _pop(options, "x", "y", "sample_weight")
        size = options.pop("batch_size", None)
        return super().evaluate(preprocessed(self, data, size), **options)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        if graphs.overrides(self.original, "predict"):
            return self.original.predict(*args, **kwargs)
        return super().predict(*args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        if graphs.overrides(self.original, "predict_on_batch"):
            return self.original.predict_on_batch(x)
        return super().predict_on_batch(x)

    def train_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return super().train_on_batch(*self._batch(x, y, sample_weight), *args, **kwargs)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return super().test_on_batch(*self._batch(x, y, sample_weight), *args, **kwargs)

    def _batch(self, *data: Any) -> tuple[Any, ...]:
        if not is_task(self.original):
            return data
        batch = unpack_x_y_sample_weight(self.original.preprocess_samples(*data))
        return samples.map_arrays(keras.ops.convert_to_tensor, batch)


def _pop(options: dict[str, Any], *names: str) -> tuple[Any, ...]:
    return tuple(options.pop(name, None) for name in names)
