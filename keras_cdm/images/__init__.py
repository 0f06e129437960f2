"""Batches of labelled images for fine-tuning. It needs the `vision` extra."""

import os
from typing import Any

import numpy as np

try:
    import PIL  # noqa: F401
    import pillow_heif  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"keras_cdm.images needs {error.name}: pip install 'keras-cdm[vision]'", name=error.name
    ) from error

from keras_cdm.images import cache, catalog, files, report, splits

__all__ = ["load"]


def load(source: str | os.PathLike, size: int, batch_size: int) -> tuple[Any, Any, list[str]]:
    """Return training and validation batches of `uint8` RGB images with ids, and the class names.

    The batches are `tf.data` datasets, which every backend and keras-hub's tasks take. A folder's
    images are decoded once, now, into a temporary file of 3·size² bytes each. Prints what it read.

    Args:
        source: A tensorflow-datasets name, or a folder of class folders, which may stand under
            splits with names like `train` and `val`. With no such split, a tenth of the images
            is held out.
        size: The side of the square to which each image is resized.
        batch_size: The number of images in a batch.
    """
    if min(size, batch_size) < 1:
        raise ValueError(f"Expected positive sizes. Received: {size=}, {batch_size=}")
    root = os.path.expanduser(source)
    if os.path.isfile(root):
        raise NotADirectoryError(f"'{root}' is a file, not a folder. If an archive, unpack it.")
    if not os.path.isdir(root):
        return catalog.load(root, size, batch_size)

    tree = dict(files.walk(os.path.realpath(root)))
    train, validation = splits.find(tree, root)
    names = sorted(train)
    train_paths, train_ids = _labelled(train, names)
    validation_paths, validation_ids = _labelled(validation, names)
    pixels = cache.build(train_paths + validation_paths, size)
    report.show_folder(tree, train, validation)
    return (
        cache.batches(pixels[: len(train_ids)], train_ids, batch_size, shuffle=True),
        cache.batches(pixels[len(train_ids) :], validation_ids, batch_size, shuffle=False),
        names,
    )


def _labelled(classes: files.Classes, names: list[str]) -> tuple[list[str], np.ndarray]:
    """The paths of all the classes, and the class id of each."""
    paths = [classes.get(name, []) for name in names]
    ids = np.repeat(np.arange(len(names), dtype="int32"), [len(each) for each in paths])
    return [path for each in paths for path in each], ids
