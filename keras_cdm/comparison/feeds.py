"""Turns the data arguments of `fit` into training, validation and test feeds."""

import math
import shutil
import tempfile
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from keras_cdm import _backend
from keras_cdm.attachment import graphs, samples
from keras_cdm.attachment.samples import map_arrays, to_numpy
from keras_cdm.comparison.pipelines import Pipeline

type Feed = Arrays | Pipeline
DISK_SHARE, DISK_BYTES = 0.25, 2e10  # the most that a recording may take of the free disk
DATASET_BYTES = 1e8  # with larger arrays, the time to make a dataset does not matter


class Arrays:
    """Feeds arrays to `fit`. Keras 3.16 shuffles alike whatever the seed, so this varies the order.

    On TensorFlow, a small network trains in less time than `fit` takes to make a dataset of its
    arrays. So where `fit` would only batch them (`plain`), one dataset serves all the runs.
    """

    def __init__(
        self, data: Any, batch_size: int | None, steps: int | None, shuffle: bool, plain: bool
    ) -> None:
        self.data = self.ordered = keras.utils.unpack_x_y_sample_weight(data)
        self.batch_size, self.steps, self.rows = batch_size, steps, samples.count_samples(self.data)
        arrays = [x for x in keras.tree.flatten(self.data) if x is not None]
        self.shuffle = shuffle and all(map(_is_in_memory, arrays))
        self.same_order = shuffle and not self.shuffle  # whether all seeds may get one order
        numeric = all(type(x) is np.ndarray and x.dtype.kind in "iuf" for x in arrays)
        small = numeric and sum(x.nbytes for x in arrays) < DATASET_BYTES
        self.is_own_dataset = small and plain and not steps and _backend.BACKEND == "tensorflow"
        if self.is_own_dataset:
            self.steps = math.ceil(self.rows / (batch_size or 32))
            self.dataset = self._endless_dataset(batch_size or 32)

    def restart(self, seed: int) -> None:
        if self.is_own_dataset:
            self.seed.assign(seed)
        elif self.shuffle:
            order = np.random.default_rng(seed).permutation(self.rows)
            self.ordered = map_arrays(lambda array: _take(array, order), self.data)

    def arguments(self) -> dict[str, Any]:
        """For `fit` or `evaluate`."""
        names = ("x", "y", "sample_weight", "batch_size")
        values = [self.dataset] if self.is_own_dataset else [*self.ordered, self.batch_size]
        return {name: x for name, x in zip(names, values, strict=False) if x is not None}

    def packed(self) -> Any:
        return (
            self.dataset if self.is_own_dataset else keras.utils.pack_x_y_sample_weight(*self.data)
        )

    def _endless_dataset(self, size: int) -> Any:
        import tensorflow as tf

        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        with tf.device("CPU"):
            self.seed = tf.Variable(0, dtype="int64")
            arrays = map_arrays(
                lambda x: tf.constant(x, keras.config.floatx() if x.dtype.kind == "f" else None),
                keras.tree.lists_to_tuples(keras.utils.pack_x_y_sample_weight(*self.data)),
            )

        def epoch(number: Any) -> Any:
            rows = tf.range(self.rows)
            if self.shuffle:
                rows = tf.random.experimental.stateless_shuffle(rows, tf.stack([self.seed, number]))
            ordered = map_arrays(lambda x: tf.gather(x, rows), arrays)
            dataset = tf.data.Dataset.from_tensor_slices(ordered)
            return dataset.batch(size, drop_remainder=self.rows % size == 0)

        return tf.data.Dataset.counter().flat_map(epoch).with_options(options)


def open_feeds(
    model: keras.Model, data: Any, arguments: dict[str, Any], directory: Any, files: ExitStack
) -> tuple[Feed, Feed, Feed | None]:
    """`data` is `x`, `y` and the test data. Takes what the feeds handle out of `arguments`."""
    # A model's own `fit`, such as a keras-hub task's, decides for itself how to batch and shuffle.
    stock = not graphs.overrides(getattr(model, "original", model), "fit")
    group, shuffle = model.steps_per_execution, arguments.get("shuffle", True)
    plain = stock and group == 1 and shuffle != "batch" and not arguments.get("class_weight")

    def feed(data: Any, size: Any, steps: Any, shuffle: Any = False, epochs: int = 1) -> Feed:
        if not samples.is_dataset(data):
            return Arrays(data, size, steps, stock and shuffle and shuffle != "batch", plain)
        free = shutil.disk_usage(directory or tempfile.gettempdir()).free
        room = min(DISK_BYTES, DISK_SHARE * free) / max(epochs, 1)
        # The file has no name, so it goes with the process, however that ends.
        file = files.enter_context(tempfile.TemporaryFile(dir=directory))  # noqa: SIM115
        steps = math.ceil(steps / group) * group if steps else None  # `fit` finishes each group
        return Pipeline(data, steps, shuffle, file, room)

    data = (*data, arguments.pop("sample_weight", None), arguments.pop("validation_data", None))
    x, y, test, weights, validation = keras.tree.traverse(samples.list_to_array, data)
    train, share = (x, y, weights), arguments.pop("validation_split", 0)
    if validation is None:
        train, validation = samples.split(train, share)
        _refuse_sorted(y, samples.count_samples(train))
    elif samples.is_dataset(*train):
        train = x
    size, steps = arguments.pop("batch_size", None), arguments.pop("steps_per_epoch", None)
    training = feed(train, size, steps, shuffle, arguments.get("epochs", 1))
    size = arguments.pop("validation_batch_size", None) or size
    held_out = feed(validation, size, arguments.pop("validation_steps", None))
    return training, held_out, None if test is None else feed(test, size, None)


def _refuse_sorted(labels: Any, size: int) -> None:
    """`size` is the number of samples that are left for training."""
    targets = [y for y in keras.tree.flatten(labels) if hasattr(y, "__array__")]
    if any(len(y.shape) < 3 and _is_sorted(to_numpy(y).reshape(len(y), -1), size) for y in targets):
        raise ValueError(
            "The samples are sorted by class, and `validation_split` holds out the last ones, so "
            "training and validation would see different classes. Shuffle the arrays first."
        )


def _is_sorted(y: np.ndarray, size: int) -> bool:
    """A rare class can miss one side by chance, so the labels must also come in long runs."""
    labels = y[:, 0] if y.shape[1] == 1 else y.argmax(axis=1)
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    changes, if_shuffled = np.sum(labels[1:] != labels[:-1]), len(labels) * (1 - shares @ shares)
    return changes <= if_shuffled / 2 and len(np.setxor1d(labels[:size], labels[size:])) > 0


def _is_in_memory(x: Any) -> bool:
    """True of dense arrays and tensors, pandas's tables and SciPy's sparse matrices."""
    known = any(hasattr(type(x), name) for name in ("__dlpack__", "iloc", "tocsr"))
    return known and not isinstance(x, np.memmap)


def _take(x: Any, rows: np.ndarray) -> Any:
    if hasattr(type(x), "iloc"):
        return x.iloc[rows]
    return x.tocsr()[rows] if hasattr(x, "tocsr") else to_numpy(x)[rows]
