"""Turns the data arguments of `fit` into training, validation and test feeds."""

import math
import shutil
import tempfile
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from keras_cdm.attachment import graphs
from keras_cdm.attachment.samples import to_numpy
from keras_cdm.comparison.arrays import Arrays, count, map_arrays
from keras_cdm.comparison.pipelines import Pipeline

type Feed = Arrays | Pipeline
# A recording may take this share of the free disk, up to this many bytes.
DISK_SHARE, DISK_BYTES = 0.25, 2e10


def open_feeds(
    model: keras.Model, data: Any, arguments: dict[str, Any], directory: Any, files: ExitStack
) -> tuple[Feed, Feed, Feed | None]:
    """`data` is `x`, `y` and the test data. Takes what the feeds handle out of `arguments`."""
    # A model's own `fit`, such as a keras-hub task's, decides for itself how to batch and shuffle.
    stock = not graphs.overrides(getattr(model, "original", model), "fit")
    direct = stock and not arguments.get("class_weight")

    def feed(data: Any, size: Any, steps: Any, shuffle: Any = False, epochs: int = 1) -> Feed:
        if not _is_pipeline(data):
            return Arrays(data, size, steps, stock and shuffle, direct)
        group = model.steps_per_execution  # Keras finishes each group of steps
        free = shutil.disk_usage(directory or tempfile.gettempdir()).free
        room = min(DISK_BYTES, DISK_SHARE * free) / max(epochs, 1)
        # The file has no name, so it goes with the process, however that ends.
        file = files.enter_context(tempfile.TemporaryFile(dir=directory))  # noqa: SIM115
        return Pipeline(
            data, math.ceil(steps / group) * group if steps else None, shuffle, file, room
        )

    data = (*data, arguments.pop("sample_weight", None), arguments.pop("validation_data", None))
    x, y, test, weights, validation = keras.tree.traverse(_list_to_array, data)
    train, share = (x, y, weights), arguments.pop("validation_split", 0)
    if _is_pipeline(x):
        if validation is None or y is not None or weights is not None:
            raise ValueError(
                "A dataset brings its own targets and weights, and cannot be split. Give it "
                "without `y` or `sample_weight`, and with `validation_data`."
            )
        train = x
    elif validation is None:
        train, validation = _split(train, share)
    keras.utils.set_random_seed(0)
    size, steps = arguments.pop("batch_size", None), arguments.pop("steps_per_epoch", None)
    training = feed(train, size, steps, arguments.get("shuffle", True), arguments.get("epochs", 1))
    size = arguments.pop("validation_batch_size", None) or size
    held_out = feed(validation, size, arguments.pop("validation_steps", None))
    return training, held_out, None if test is None else feed(test, size, None)


def _is_pipeline(data: Any) -> bool:
    if isinstance(data, str) or not hasattr(data, "__iter__") and not hasattr(data, "shape"):
        raise TypeError(f"Expected arrays or a dataset, as for `fit`. Received: {data!r}")
    return not (keras.tree.is_nested(data) or hasattr(data, "shape"))


def _list_to_array(data: Any) -> Any:
    """A list of numbers or strings is one array, as keras-hub takes it."""
    if isinstance(data, list) and data and np.isscalar(keras.tree.flatten(data[0])[0]):
        return np.array(data, object if isinstance(data[0], str) else None)
    return None


def _split(data: Any, share: float) -> tuple[Any, Any]:
    """As in `fit`, the last samples are held out."""
    size = math.floor(count(data) * (1 - share))
    if not 0 < size < count(data):
        raise ValueError(f"`validation_split` must leave samples on both sides. Received: {share}")
    data = map_arrays(lambda x: x.tocsr() if hasattr(type(x), "tocsr") else x, data)
    labels = [
        y for y in keras.tree.flatten(data[1]) if hasattr(y, "__array__") and len(y.shape) < 3
    ]
    if any(_is_sorted(to_numpy(y).reshape(len(y), -1), size) for y in labels):
        raise ValueError(
            "The samples are sorted by class, and `validation_split` holds out the last ones, so "
            "training and validation would see different classes. Shuffle the arrays first."
        )
    return map_arrays(lambda x: x[:size], data), map_arrays(lambda x: x[size:], data)


def _is_sorted(y: np.ndarray, size: int) -> bool:
    """A rare class can miss one side by chance, so the labels must also come in long runs."""
    labels = y[:, 0] if y.shape[1] == 1 else y.argmax(axis=1)
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    changes, if_shuffled = np.sum(labels[1:] != labels[:-1]), len(labels) * (1 - shares @ shares)
    return changes <= if_shuffled / 2 and len(np.setxor1d(labels[:size], labels[size:])) > 0
