"""Feeds arrays to `fit`, in an order that depends on the seed alone."""

from typing import Any

import keras
import numpy as np

from keras_cdm import _backend

LARGEST = 1e8  # bytes, beyond which arrays are not copied


class Arrays:
    length = None  # of an epoch, which `fit` works out

    def __init__(
        self, data: Any, batch_size: int | None, steps: int | None, shuffle: Any, direct: bool
    ) -> None:
        """`direct` allows batching the arrays here, as Keras would do nothing more to them."""
        self.data = self.ordered = keras.utils.unpack_x_y_sample_weight(data)
        self.batch_size, self.steps, self.rows = batch_size, steps, count(self.data)
        arrays = [x for x in keras.tree.flatten(self.data) if x is not None]
        plain = all(isinstance(x, np.ndarray) and x.dtype.kind in "iuf" for x in arrays)
        small = plain and sum(x.nbytes for x in arrays) < LARGEST and shuffle != "batch"
        self.shuffle = small and shuffle
        self.batched = small and direct and not steps and _backend.BACKEND == "tensorflow"
        self.dataset = self._as_dataset() if self.batched else None

    def restart(self, seed: int) -> None:
        """Keras 3.16 shuffles alike whatever the seed, so give it another order to start from."""
        if self.shuffle and not self.batched:
            order = np.random.default_rng(seed).permutation(self.rows)
            self.ordered = map_arrays(lambda array: array[order], self.data)

    def begin_epoch(self, epoch: int) -> None:
        if self.shuffle and self.batched:
            self.order.assign(np.random.permutation(self.rows))

    def arguments(self) -> dict[str, Any]:
        """For `fit` or `evaluate`."""
        names = ("x", "y", "sample_weight", "batch_size")
        values = [self.dataset] if self.batched else [*self.ordered, self.batch_size]
        return {name: x for name, x in zip(names, values, strict=False) if x is not None}

    def packed(self) -> Any:
        return self.dataset if self.batched else keras.utils.pack_x_y_sample_weight(*self.data)

    def _as_dataset(self) -> Any:
        """On TensorFlow, a small network trains in less time than `fit` takes to make a dataset."""
        import tensorflow as tf

        size, options = self.batch_size or 32, tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        with tf.device("CPU"):
            self.order = tf.Variable(np.arange(self.rows))
            arrays = map_arrays(
                lambda x: tf.constant(x, keras.config.floatx() if x.dtype.kind == "f" else None),
                keras.utils.pack_x_y_sample_weight(*self.data),
            )

        def batch(start: Any) -> Any:
            rows = self.order[start : start + size]
            rows.set_shape([None if self.rows % size else size])
            return keras.tree.lists_to_tuples(map_arrays(lambda x: tf.gather(x, rows), arrays))

        return tf.data.Dataset.range(0, self.rows, size).map(batch).with_options(options)


def map_arrays(function: Any, data: Any) -> Any:
    return keras.tree.map_structure(function, data, none_is_leaf=False)


def count(data: Any) -> int:
    sizes = {x.shape[0] for x in keras.tree.flatten(data) if hasattr(x, "shape")}
    if len(sizes) != 1:
        raise ValueError(f"Expected arrays of one length. Received lengths: {sorted(sizes)}")
    return sizes.pop()
