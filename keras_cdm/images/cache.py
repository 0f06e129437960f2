"""Keeps the decoded images in a temporary file, and serves batches from it."""

import errno
import itertools
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import tensorflow as tf
from PIL import UnidentifiedImageError

from keras_cdm.images import decoding

_IMAGES_PER_TASK = 16
_NEARLY_BLACK = 16  # of 255. Pillow reads 12 bits of colour, stored in 16, as less


def build(paths: list[str], size: int) -> np.ndarray:
    """The images' pixels, mapped from a temporary file. Raises with the broken files' names."""
    shape, workers = (len(paths), size, size, 3), os.process_cpu_count() or 1
    tasks = itertools.batched(paths, _IMAGES_PER_TASK, strict=False)
    problems = []
    with (
        _temporary_file(math.prod(shape)) as file,
        decoding.large_photos(),
        ThreadPoolExecutor(workers) as pool,
    ):
        results = pool.map(_decode_task, tasks, itertools.repeat(size), buffersize=2 * workers)
        for task_pixels, task_problems in results:
            file.write(task_pixels.data)
            problems += task_problems
        if problems:
            listed = "\n".join(problems[:100])
            raise ValueError(f"Mend or remove {len(problems):,} of the images:\n{listed}")
        file.flush()
        pixels = np.memmap(file, "uint8", "r", shape=shape)
    if all(image.max() < _NEARLY_BLACK for image in pixels):
        raise ValueError(
            f"Every image is nearly black, as '{paths[0]}' is. If they store 12 bits of colour "
            "in 16, or only 0 and 1, save them with the full range of 8 bits."
        )
    return pixels


def _decode_task(paths: tuple[str, ...], size: int) -> tuple[np.ndarray, list[str]]:
    """The pixels, and what is wrong with each broken file."""
    pixels, problems = np.empty((len(paths), size, size, 3), "uint8"), []
    for row, path in enumerate(paths):
        try:
            pixels[row] = decoding.decode(path, size)
        except UnidentifiedImageError:
            problems.append(f"{path}: not an image, or of a kind that Pillow cannot read")
        except Exception as error:  # Pillow's decoders raise many kinds
            problems.append(f"{path}: {error}")
    return pixels, problems


@contextmanager
def _temporary_file(needed_bytes: int) -> Iterator[IO[bytes]]:
    """A temporary file, or an error that says how much room it needs."""
    folder = tempfile.gettempdir()
    try:
        if shutil.disk_usage(folder).free < needed_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise OSError(
            error.errno,
            f"{error.strerror}. The decoded images need {math.ceil(needed_bytes / 1e6):,} MB in "
            f"'{folder}'. Make room, set TMPDIR to another folder, or use a smaller size.",
        ) from error


def batches(pixels: np.ndarray, ids: np.ndarray, batch_size: int, shuffle: bool) -> Any:
    def read(rows: Any, labels: Any) -> tuple[Any, Any]:
        batch = tf.numpy_function(lambda rows: np.asarray(pixels[rows]), [rows], "uint8")
        return tf.ensure_shape(batch, (None, *pixels.shape[1:])), labels

    samples = tf.data.Dataset.from_tensor_slices((np.arange(len(ids)), ids))
    if shuffle:
        samples = samples.shuffle(len(ids))
    return samples.batch(batch_size).map(read).prefetch(2)
