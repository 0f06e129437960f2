"""Gives every run of one seed the same batches.

Arrays need only a seed. A pipeline has random state that no seed reaches, in its shuffle buffers,
its augmentation and its workers. So its batches are written to disk once, and played back.
"""

import itertools
import pickle
import random
import shutil
import sys
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np

# A recording may take this share of the free disk, up to this many bytes.
DISK_SHARE, DISK_BYTES = 0.25, 2e10


def is_stream(data: Any) -> bool:
    return isinstance(data, keras.utils.PyDataset) or not (
        keras.tree.is_nested(data) or hasattr(data, "shape")
    )


def map_arrays(function: Any, data: Any) -> Any:
    """A list of numbers or strings is one array."""
    if isinstance(data, dict):
        return {key: map_arrays(function, value) for key, value in data.items()}
    if isinstance(data, tuple) or isinstance(data, list) and hasattr(data[0], "shape"):
        return type(data)(map_arrays(function, value) for value in data)
    return None if data is None else function(data)


def count(data: Any) -> int:
    """The number of samples in a structure of arrays."""
    sizes: list[int] = []
    map_arrays(lambda x: sizes.append(x.shape[0] if hasattr(x, "shape") else len(x)), data)
    return sizes[0]


class Arrays:
    paired = repeatable = True
    name = None  # of a recording

    def __init__(self, data: Any, batch_size: int | None = None, shuffle: bool = False) -> None:
        """With a `batch_size`, it may batch the arrays itself."""
        self.data, self.shuffle = keras.utils.unpack_x_y_sample_weight(data), shuffle
        arrays = [x for x in keras.tree.flatten(self.data) if x is not None]
        plain = all(isinstance(x, np.ndarray) and x.dtype.kind in "iuf" for x in arrays)
        small = plain and sum(x.nbytes for x in arrays) < 1e8 and len(set(map(len, arrays))) == 1
        own = small and keras.backend.backend() == "tensorflow"
        self.dataset = self._as_dataset(batch_size) if batch_size and own else None

    def restart(self, seed: int) -> None:
        pass

    def begin_epoch(self, epoch: int) -> None:
        pass

    def arguments(self) -> dict[str, Any]:
        """For `fit` or `evaluate`."""
        if self.dataset is not None:
            return {"x": self.dataset, "batch_size": None}
        return dict(zip(("x", "y", "sample_weight"), self.data, strict=True))

    def reshuffle(self) -> None:
        if self.dataset is not None and self.shuffle:
            self.order.assign(np.random.permutation(count(self.data)))

    def _as_dataset(self, batch_size: int) -> Any:
        """On TensorFlow, a small network trains in less time than `fit` takes to make a dataset."""
        import tensorflow as tf

        size, options = count(self.data), tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        with tf.device("CPU"):
            self.order = tf.Variable(np.arange(size))
            arrays = map_arrays(tf.constant, keras.utils.pack_x_y_sample_weight(*self.data))

        def batch(start: Any) -> Any:
            rows = self.order[start : start + batch_size]
            rows.set_shape([None if size % batch_size else batch_size])
            return keras.tree.lists_to_tuples(map_arrays(lambda x: tf.gather(x, rows), arrays))

        return tf.data.Dataset.range(0, size, batch_size).map(batch).with_options(options)

    def as_validation(self) -> Any:
        return keras.utils.pack_x_y_sample_weight(*self.data)

    def batches(self) -> Iterator[Any]:
        yield self.data


class Stream:
    """A tf.data dataset, a `PyDataset`, a `DataLoader` or a generator."""

    repeatable = False  # a second recording holds other batches
    dataset = None

    def __init__(
        self, source: Any, steps: int | None, epochs: int, shuffle: bool, folder: Path
    ) -> None:
        self.source, self.steps, self.shuffle, self.folder = source, steps, shuffle, folder
        self.live: Iterator[Any] = iter(())
        self.epoch, self.offsets = 0, dict[int, list[int]]()
        if steps is None and _endless(source):
            raise ValueError(
                "Expected data that ends and can be read again. Received an endless dataset or a "
                "generator. Give `steps_per_epoch`, or `validation_steps`; test data must end."
            )
        folder.mkdir()
        limit = min(DISK_BYTES, DISK_SHARE * shutil.disk_usage(folder).free) / max(epochs, 1)
        self.paired = self._record(0, limit)
        self.played, self.name = False, ""

    def restart(self, seed: int) -> None:
        """Forget the recording, unless nothing has used it, so that a new seed has new batches."""
        keras.utils.set_random_seed(seed)
        if self.played:
            self.offsets.clear()
        self.name = uuid.uuid4().hex[:8]
        self.begin_epoch(0)

    def begin_epoch(self, epoch: int) -> None:
        self.epoch, self.played = epoch, True
        if self.paired and epoch not in self.offsets:
            self._record(epoch, np.inf)

    def reshuffle(self) -> None:
        pass

    def arguments(self) -> dict[str, Any]:
        return {"x": self.as_validation()}

    def as_validation(self) -> Any:
        if not self.paired:
            return self.source
        if not _is_tf_data(self.source):
            return _Playback(self)
        tf = sys.modules["tensorflow"]
        dataset = tf.data.Dataset.from_generator(
            self.batches, output_signature=self.source.element_spec
        )
        if self.steps or self.source.cardinality() >= 0:
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(len(self.offsets[0])))
        return dataset.prefetch(2)

    def batches(self) -> Iterator[Any]:
        if not self.paired:
            return self._read_epoch()
        return map(self.batch, range(len(self.offsets[self.epoch])))

    def batch(self, index: int) -> Any:
        offsets = self.offsets[self.epoch]
        with (self.folder / str(self.epoch)).open("rb") as file:
            file.seek(offsets[index % len(offsets)])
            return pickle.load(file)

    def _record(self, epoch: int, limit: float) -> bool:
        offsets, path = [], self.folder / str(epoch)
        with path.open("wb") as file:
            for batch in self._read_epoch():
                offsets.append(file.tell())
                pickle.dump(batch, file, pickle.HIGHEST_PROTOCOL)
                if file.tell() > limit:
                    file.truncate(0)
                    return False
        if not offsets:
            raise ValueError(f"Expected batches. Received none from {self.source!r}.")
        self.offsets[epoch] = offsets
        return True

    def _read_epoch(self) -> Iterator[Any]:
        if self.steps is None:
            yield from self._read_all()
            return
        for _ in range(self.steps):  # as in `fit`, an epoch goes on where the last one ended
            if (batch := next(self.live, None)) is None:
                self.live = self._read_all()
                batch = next(self.live, None)
            if batch is None:
                raise ValueError("The generator ran out of batches. Make it endless.")
            yield batch

    def _read_all(self) -> Iterator[Any]:
        source = self.source
        if _is_tf_data(source):
            yield from source
        elif not isinstance(source, keras.utils.PyDataset):
            yield from map(to_numpy, source)
        elif source.num_batches is None:
            yield from (to_numpy(source[index]) for index in itertools.count())
        else:
            source.on_epoch_begin()
            order = list(range(source.num_batches))
            order = random.sample(order, len(order)) if self.shuffle else order
            workers = max(source.workers, 1)
            with ThreadPoolExecutor(workers) as pool:
                for start in range(0, len(order), workers):
                    yield from map(to_numpy, pool.map(source.__getitem__, order[start:][:workers]))
            source.on_epoch_end()


Feed = Arrays | Stream


class _Playback(keras.utils.PyDataset):
    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.stream = stream

    def __len__(self) -> int:
        return len(self.stream.offsets[0])

    def __getitem__(self, index: int) -> Any:
        return self.stream.batch(index)


def _is_tf_data(source: Any) -> bool:
    return hasattr(source, "element_spec")


def _endless(source: Any) -> bool:
    if _is_tf_data(source):
        return bool(source.cardinality() == sys.modules["tensorflow"].data.INFINITE_CARDINALITY)
    return isinstance(source, Iterator) or getattr(source, "num_batches", 0) is None


def to_numpy(batch: Any) -> Any:
    def convert(x: Any) -> Any:
        x = x.cpu() if hasattr(x, "cpu") else x
        return x.numpy() if hasattr(x, "numpy") else x

    batch = keras.tree.map_structure(convert, batch)
    return tuple(batch) if isinstance(batch, list) else batch
