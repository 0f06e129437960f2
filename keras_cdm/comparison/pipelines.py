"""Records a pipeline's batches and plays them back, so that all runs of a seed get the same.

A pipeline has random state that no seed reaches, in its shuffle buffers, augmentation and workers.
"""

import itertools
import math
import pickle
import random
import threading
from collections.abc import Iterator
from typing import IO, Any

import keras

from keras_cdm.attachment.samples import count_batches


class Pipeline:
    """A tf.data dataset, a `PyDataset` or a `DataLoader`."""

    batch_size, same_order, is_own_dataset = None, False, False  # as `Arrays` has them

    def __init__(
        self, source: Any, steps: int | None, shuffle: bool, file: IO[bytes], room: float
    ) -> None:
        """Records to `file`, unless the first epoch takes over `room` bytes."""
        self.source, self.limit, self.shuffle, self.file = source, steps, shuffle, file
        self.size, self.lock, self.used = count_batches(source), threading.Lock(), False
        if isinstance(source, Iterator):
            raise ValueError(
                "A generator can be read only once, and each seed needs batches of its own. Give "
                "a `keras.utils.PyDataset`, or use `tf.data.Dataset.from_generator`."
            )
        if steps is None and self.size == math.inf:
            raise ValueError(
                "An endless dataset needs `steps_per_epoch` or `validation_steps`, and cannot be "
                "the test data."
            )
        self.rewind(0)
        self.recorded = self._record(room)
        self.steps = None if self.recorded else steps  # what `fit` still has to be told
        if not self.length:
            raise ValueError(f"Expected batches. Received none from {source!r}.")

    def restart(self, seed: int) -> None:
        if self.used or seed:  # seed 0 made the first recording
            self.rewind(seed)
        self.used = True

    def rewind(self, seed: int) -> None:
        keras.utils.set_random_seed(seed)
        self.offsets: list[list[int]] = []  # of each epoch's batches in the file
        self.reader: Iterator[Any] | None = None  # of the pass that is under way
        self.epoch = 0
        self.file.truncate(0)
        if isinstance(self.source, keras.utils.PyDataset):
            self.source.on_epoch_end()  # as `fit` does before its first epoch

    def begin_epoch(self, epoch: int) -> None:
        if self.recorded:
            if epoch == len(self.offsets):
                self._record(math.inf)
            self.epoch, self.length = epoch, len(self.offsets[epoch])

    def arguments(self) -> dict[str, Any]:
        return {"x": self.packed()}

    def packed(self) -> Any:
        if not self.recorded:
            return self.source
        if not hasattr(self.source, "element_spec"):
            return _Playback(self)
        from tensorflow import data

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

    def _record(self, room: float) -> bool:
        """Add an epoch to the recording, and return whether it fitted."""
        offsets, self.rows = [], 0
        for batch in self._read_epoch():
            self.rows += keras.tree.flatten(batch)[0].shape[0]
            with self.lock:
                offsets.append(self.file.seek(0, 2))
                if offsets[-1] <= room:
                    pickle.dump(_portable(batch), self.file, pickle.HIGHEST_PROTOCOL)
        self.offsets.append(offsets)
        self.length = len(offsets)
        return max(offsets, default=0) <= room

    def _read_epoch(self) -> Iterator[Any]:
        """As in `fit`, an epoch of so many steps goes on from the last, and ends with its pass."""
        if has_hooks := isinstance(self.source, keras.utils.PyDataset):
            self.source.on_epoch_begin()
        if self.reader is None:
            self.reader, self.position = self._read_pass(), 0
        start = self.position
        for batch in itertools.islice(self.reader, self.limit):
            self.position += 1
            yield batch
        if self.position - start != self.limit or self.position == self.size:
            self.reader = None
        if has_hooks:
            self.source.on_epoch_end()

    def _read_pass(self) -> Iterator[Any]:
        if not isinstance(self.source, keras.utils.PyDataset):
            return iter(self.source)
        if (size := self.source.num_batches) is None:
            return map(self.source.__getitem__, itertools.count())
        order = random.sample(range(size), size) if self.shuffle else range(size)
        return map(self.source.__getitem__, order)


class _Playback(keras.utils.PyDataset):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self.pipeline = pipeline

    def __len__(self) -> int:
        return self.pipeline.length

    def __getitem__(self, index: int) -> Any:
        return self.pipeline.batch(index)


def _portable(batch: Any) -> Any:
    """A `DataLoader` gives lists of torch's tensors, which the other backends do not take."""
    return keras.tree.map_structure(
        lambda x: x.numpy(force=True) if type(x).__module__ == "torch" else x,
        keras.tree.lists_to_tuples(batch),
    )
