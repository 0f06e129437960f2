"""Records a pipeline's batches and plays them back, so that all runs of a seed get the same.

A pipeline has random state that no seed reaches, in its shuffle buffers, augmentation and workers.
"""

import itertools
import math
import pickle
import random
import sys
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import keras

from keras_cdm.comparison.arrays import count, map_arrays


class Pipeline:
    """A tf.data dataset, a `PyDataset`, a `DataLoader` or a generator."""

    batch_size = None

    def __init__(
        self, source: Any, steps: int | None, shuffle: bool, file: IO[bytes], room: float
    ) -> None:
        """Records to `file`, unless the first epoch takes over `room` bytes."""
        self.source, self.limit, self.shuffle, self.file = source, steps, shuffle, file
        self.size, self.once = _size(source), isinstance(source, Iterator)
        if steps is None and (self.size == math.inf or self.once):
            raise ValueError(
                "Expected data that ends and can be read again. Received an endless dataset or a "
                "generator. Give `steps_per_epoch`, or `validation_steps`; test data must end."
            )
        # Keras keeps a generator's first two batches, and starts each new pass with them.
        self.head = list(itertools.islice(source, 2)) if self.once else []
        self.lock, self.played = threading.Lock(), False
        self._rewind()
        self.batched = self._record(room)
        self.steps = None if self.batched else steps  # what `fit` still has to be told
        if not self.length:
            raise ValueError(f"Expected batches. Received none from {source!r}.")
        if self.once and not self.batched:
            raise ValueError("The generator's batches are too large to record. Give a `PyDataset`.")

    def restart(self, seed: int) -> None:
        """Give a new seed new batches, unless they come from a generator, which could run out."""
        if (self.played or seed) and not self.once:  # seed 0 made the first recording
            keras.utils.set_random_seed(seed)
            self._rewind()
        self.played = True

    def begin_epoch(self, epoch: int) -> None:
        if self.batched:
            if epoch == len(self.offsets):
                self._record(math.inf)
            self.epoch, self.length = epoch, len(self.offsets[epoch])

    def arguments(self) -> dict[str, Any]:
        return {"x": self.packed()}

    def packed(self) -> Any:
        if not self.batched:
            return self.source
        if not _is_tf_data(self.source):
            return _Playback(self)
        data = sys.modules["tensorflow"].data
        dataset = data.Dataset.from_generator(
            lambda: map(self.batch, range(self.length)), output_signature=self.source.element_spec
        )
        if self.size == math.inf or self.size and self.size % self.length == 0:  # equal epochs
            dataset = dataset.apply(data.experimental.assert_cardinality(self.length))
        return dataset.prefetch(2)

    def batch(self, index: int) -> Any:
        with self.lock:  # TensorFlow reads ahead in other threads
            self.file.seek(self.offsets[self.epoch][index])
            return pickle.load(self.file)

    def _rewind(self) -> None:
        self.offsets: list[list[int]] = []
        self.live: Iterator[Any] | None = None
        self.epoch, self.recording = 0, uuid.uuid4().hex[:8]
        self.file.truncate(0)
        if isinstance(self.source, keras.utils.PyDataset):
            self.source.on_epoch_end()  # as `fit` does before its first epoch

    def _record(self, room: float) -> bool:
        """Add an epoch to the recording, and return whether it fitted."""
        offsets, self.rows = [], 0
        for batch in self._read_epoch():
            self.rows += count(keras.tree.flatten(batch)[0])
            with self.lock:
                offsets.append(self.file.seek(0, 2))
                if offsets[-1] <= room:
                    pickle.dump(batch, self.file, pickle.HIGHEST_PROTOCOL)
        self.offsets.append(offsets)
        self.length = len(offsets)
        return max(offsets, default=0) <= room

    def _read_epoch(self) -> Iterator[Any]:
        """As in `fit`, an epoch of so many steps goes on from the last, and ends with its pass."""
        if hooks := isinstance(self.source, keras.utils.PyDataset):
            self.source.on_epoch_begin()
        if self.live is None:
            self.live, self.position = self._read_pass(), 0
        start = self.position
        for batch in itertools.islice(self.live, self.limit):
            self.position += 1
            yield batch
        if self.position - start != self.limit or self.position == self.size:
            self.live = None
        if hooks:
            self.source.on_epoch_end()

    def _read_pass(self) -> Iterator[Any]:
        source = self.source
        if not isinstance(source, keras.utils.PyDataset):
            yield from map(_portable, itertools.chain(self.head, source))
            return
        size = source.num_batches
        order: Any = itertools.count() if size is None else range(size)
        order = random.sample(order, size) if size and self.shuffle else order
        if source.workers < 2 or source.use_multiprocessing:  # it may not be safe in threads
            yield from (_portable(source[index]) for index in order)
            return
        with ThreadPoolExecutor(source.workers) as pool:
            yield from map(
                _portable, pool.map(source.__getitem__, order, buffersize=source.workers)
            )


class _Playback(keras.utils.PyDataset):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self.pipeline = pipeline

    def __len__(self) -> int:
        return self.pipeline.length

    def __getitem__(self, index: int) -> Any:
        return self.pipeline.batch(index)


def _is_tf_data(source: Any) -> bool:
    return hasattr(source, "element_spec") and hasattr(source, "cardinality")


def _size(source: Any) -> float | None:
    """The number of batches in one pass, if it is known."""
    if _is_tf_data(source):
        return {-1: math.inf, -2: None}.get(size := int(source.cardinality()), size)
    if isinstance(source, keras.utils.PyDataset):
        return math.inf if source.num_batches is None else source.num_batches
    return len(source) if hasattr(getattr(source, "dataset", None), "__len__") else None


def _portable(batch: Any) -> Any:
    """A `DataLoader` gives lists of torch's tensors, which the other backends do not take."""
    batch = map_arrays(lambda x: x.numpy(force=True) if type(x).__module__ == "torch" else x, batch)
    return keras.tree.lists_to_tuples(batch)
