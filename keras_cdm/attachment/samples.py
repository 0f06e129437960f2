"""Counts, splits and batches the data that `fit` takes, which is arrays or a dataset."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

type Batch = tuple[Any, Any, Any]


def is_dataset(x: Any, y: Any = None, sample_weight: Any = None) -> bool:
    """Whether `x` comes in batches, as tf.data's, a `PyDataset`'s and a `DataLoader`'s do."""
    if keras.tree.is_nested(x) or hasattr(x, "shape"):
        return False
    if isinstance(x, str) or not hasattr(x, "__iter__"):
        raise TypeError(f"Expected arrays or a dataset, as for `fit`. Received: {x!r}")
    if y is not None or sample_weight is not None:
        raise ValueError(
            "A dataset brings its own targets and weights. Give it without `y` or `sample_weight`."
        )
    return True


def count_batches(dataset: Any) -> Any:
    """Their number in one pass: infinity for an endless dataset, and None if it is not known."""
    if hasattr(dataset, "cardinality"):  # in tf.data, −1 means endless and −2 unknown
        return {-1: math.inf, -2: None}.get(count := int(dataset.cardinality()), count)
    if isinstance(dataset, keras.utils.PyDataset):
        return math.inf if dataset.num_batches is None else dataset.num_batches
    return len(dataset) if hasattr(getattr(dataset, "dataset", None), "__len__") else None


def count_samples(arrays: Any) -> int:
    leaves = [x for x in keras.tree.flatten(arrays) if x is not None]
    if others := [x for x in leaves if not hasattr(x, "shape")]:
        raise TypeError(f"Expected arrays, with an entry for each sample. Received: {others[0]!r}")
    lengths = {x.shape[0] for x in leaves}
    if len(lengths) != 1:
        raise ValueError(f"Expected arrays of one length. Received the lengths {sorted(lengths)}.")
    return lengths.pop()


def split(data: Batch, share: float) -> tuple[Batch, Batch]:
    """Hold out the last samples, as `validation_split` does in `fit`."""
    if is_dataset(*data):
        raise ValueError("A dataset cannot be split. Give `validation_data` instead.")
    count = count_samples(data)
    if not 0 < (end := math.floor(count * (1 - share))) < count:
        raise ValueError(f"`validation_split` must leave samples on both sides. Received: {share}")
    data = map_arrays(lambda x: x.tocsr() if hasattr(type(x), "tocsr") else x, data)
    return map_arrays(lambda x: x[:end], data), map_arrays(lambda x: x[end:], data)


def batches(x: Any, y: Any, sample_weight: Any, size: int) -> tuple[Iterator[Batch], int | None]:
    """One pass over the data, and its number of batches if that is known."""
    if not is_dataset(x, y, sample_weight):
        return _of_arrays(as_arrays((x, y, sample_weight)), size)
    if (count := count_batches(x)) == math.inf or isinstance(x, Iterator):
        raise ValueError(
            "Expected data that ends. Received an endless dataset, or a generator, which may be "
            "one. Give one epoch of it, as in `dataset.take(steps)`."
        )
    source = _of_py_dataset(x) if isinstance(x, keras.utils.PyDataset) else x
    return map(keras.utils.unpack_x_y_sample_weight, source), count


def _of_py_dataset(dataset: keras.utils.PyDataset) -> Iterator[Any]:
    dataset.on_epoch_begin()
    yield from map(dataset.__getitem__, range(dataset.num_batches))
    dataset.on_epoch_end()


def _of_arrays(data: Batch, size: int) -> tuple[Iterator[Batch], int]:
    """Shuffled, as a batch norm would erase the class from batches that are sorted by it."""
    order = np.random.default_rng(0).permutation(count_samples(data))

    def batch(start: int) -> Batch:
        rows = order[start : start + size]
        return map_arrays(lambda x: _take(x, rows), data)

    return map(batch, range(0, len(order), size)), math.ceil(len(order) / size)


def as_arrays(data: Any) -> Any:
    """Turn lists, tables and tensors into NumPy's arrays, and keep sparse matrices sparse."""
    return keras.tree.traverse(_as_array, data)


def list_to_array(data: Any) -> np.ndarray | None:
    """A list of numbers or strings is one array. None tells `traverse` to look into other lists."""
    if isinstance(data, list) and data and np.isscalar(first := keras.tree.flatten(data[0])[0]):
        return np.array(data, object if isinstance(first, str) else None)
    return None


def _as_array(data: Any) -> Any:
    if hasattr(type(data), "tocsr"):
        return data.tocsr()
    return to_numpy(data) if hasattr(data, "__array__") else list_to_array(data)


def map_arrays(function: Callable[[Any], Any], data: Any) -> Any:
    return keras.tree.map_structure(lambda x: None if x is None else function(x), data)


def _take(array: Any, rows: np.ndarray) -> np.ndarray:
    return array[rows].toarray() if hasattr(array, "toarray") else array[rows]


def to_numpy(array: Any) -> np.ndarray:
    array = keras.ops.convert_to_numpy(array) if keras.ops.is_tensor(array) else np.asarray(array)
    # A table whose columns differ in type arrives as objects.
    mixed = array.dtype == object and not isinstance(array.flat[0], str | bytes)
    return array.astype(keras.config.floatx()) if mixed else array
