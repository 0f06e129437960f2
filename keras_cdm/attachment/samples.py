"""One pass over the data that `fit` takes, as batches of (x, y, sample_weight)."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

type Batch = tuple[Any, Any, Any]


def batches(x: Any, y: Any, sample_weight: Any, size: int) -> tuple[Iterator[Batch], int | None]:
    """The batches, and their number if it is known."""
    if keras.tree.is_nested(x) or hasattr(x, "shape"):
        return _of_arrays(as_arrays((x, y, sample_weight)), size)
    if y is not None or sample_weight is not None:
        raise ValueError("A dataset brings its own targets and weights. Give it without `y`.")
    if isinstance(x, keras.utils.PyDataset):
        count, source = x.num_batches, _of_py_dataset(x)
        endless = count is None
    elif hasattr(x, "element_spec"):  # in tf.data, −1 means endless and −2 unknown
        count, source = int(x.cardinality()), x
        endless, count = count == -1, count if count >= 0 else None
    elif hasattr(x, "__iter__") and not isinstance(x, str):
        count, source = len(x) if hasattr(getattr(x, "dataset", x), "__len__") else None, x
        endless = isinstance(x, Iterator)
    else:
        raise TypeError(f"Expected arrays or a dataset, as for `fit`. Received: x={x!r}")
    if endless:
        raise ValueError(
            "Expected data that ends. Received an endless dataset, or a generator, which may be "
            "one. Give one epoch of it, as in `dataset.take(steps)`."
        )
    return map(keras.utils.unpack_x_y_sample_weight, source), count


def _of_py_dataset(dataset: keras.utils.PyDataset) -> Iterator[Any]:
    dataset.on_epoch_begin()
    yield from map(dataset.__getitem__, range(dataset.num_batches))
    dataset.on_epoch_end()


def _of_arrays(data: Batch, size: int) -> tuple[Iterator[Batch], int]:
    """Shuffled, as a batch norm would erase the class from batches that are sorted by it."""
    sizes = {array.shape[0] for array in keras.tree.flatten(data) if array is not None}
    if len(sizes) != 1:
        raise ValueError(f"Expected arrays of one length. Received the lengths {sorted(sizes)}.")
    order = np.random.default_rng(0).permutation(sizes.pop())

    def batch(start: int) -> Batch:
        rows = order[start : start + size]
        return map_arrays(lambda x: _take(x, rows), data)

    return map(batch, range(0, len(order), size)), math.ceil(len(order) / size)


def as_arrays(data: Any) -> Any:
    return keras.tree.traverse(_as_array, data)


def _as_array(data: Any) -> Any:
    """A list of numbers or strings is one array. None leaves other lists to be looked into."""
    if isinstance(data, list) and data and np.isscalar(first := keras.tree.flatten(data[0])[0]):
        return np.array(data, object if isinstance(first, str) else None)
    if hasattr(type(data), "tocsr"):
        return data.tocsr()
    return to_numpy(data) if hasattr(data, "__array__") else None


def map_arrays(function: Callable[[Any], Any], data: Any) -> Any:
    return keras.tree.map_structure(lambda x: None if x is None else function(x), data)


def _take(array: Any, rows: np.ndarray) -> np.ndarray:
    return array[rows].toarray() if hasattr(array, "toarray") else array[rows]


def to_numpy(array: Any) -> np.ndarray:
    array = keras.ops.convert_to_numpy(array) if keras.ops.is_tensor(array) else np.asarray(array)
    # A table whose columns differ in type arrives as objects.
    mixed = array.dtype == object and not isinstance(array.flat[0], str | bytes)
    return array.astype(keras.config.floatx()) if mixed else array
