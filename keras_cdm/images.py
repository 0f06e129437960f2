"""Batches of labelled images for fine-tuning. It needs the `vision` extra."""

import math
import os
import tempfile
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pillow_heif
from PIL import Image, ImageOps

pillow_heif.register_heif_opener()
_SUFFIXES = {
    suffix
    for suffix, form in Image.registered_extensions().items()
    if Image.MIME.get(form, "").startswith("image/")
}
_TRAINING, _VALIDATION = ("train", "training"), ("val", "valid", "validation", "test")

Classes = dict[str, list[Path]]


def load(source: str | os.PathLike, size: int, batch_size: int) -> tuple[Any, Any, list[str]]:
    """Return training and validation batches of `uint8` RGB images with ids, and the class names.

    A folder's images are decoded once, now, into a temporary file of 3·size² bytes each.

    Args:
        source: A tensorflow-datasets name, or a folder of class folders, which may stand under
            `train` and `val` (or `valid`, `validation`, `test`). With no such split, a tenth of
            the images is held out.
        size: The side of the square to which each image is resized.
    """
    if not Path(source).is_dir():
        return _from_tfds(str(source), size, batch_size)
    train, held_out = _splits(Path(source))
    names = sorted(train)
    if len(names) < 2 or not held_out:
        raise ValueError(
            f"Expected two or more class folders of several images in '{source}'. Received: {names}"
        )
    if unknown := sorted(set(held_out) - set(names)):
        raise ValueError(f"These validation classes have no training images: {unknown}")
    paths = [path for part in (train, held_out) for name in names for path in part.get(name, [])]
    pixels, count = _decoded(paths, size), sum(map(len, train.values()))
    training = _Batches(pixels[:count], _ids(train, names), batch_size, shuffle=True)
    return training, _Batches(pixels[count:], _ids(held_out, names), batch_size, False), names


def _ids(classes: Classes, names: list[str]) -> np.ndarray:
    counts = [len(classes.get(name, [])) for name in names]
    return np.repeat(np.arange(len(names), dtype="int32"), counts)


def _splits(root: Path) -> tuple[Classes, Classes]:
    classes = _classes(root)
    folders = {name.lower(): _folder(root, paths) for name, paths in classes.items()}
    # A folder of vehicles may have a class called "train".
    for name in _TRAINING:
        if name in folders and len(inner := _classes(folders[name])) > 1:
            given = (_classes(folders[name]) for name in _VALIDATION if name in folders)
            held_out = next((each for each in given if len(each) > 1), None)
            return (inner, held_out) if held_out else _held_out(inner)
    if len(classes) == 1:  # an archive's own folder
        return _splits(*folders.values())
    return _held_out(classes)


def _classes(root: Path) -> Classes:
    """The images under each folder. Systems keep their own files under names like these."""
    classes: Classes = {}
    for folder, folders, files in os.walk(root, followlinks=True):
        folders[:] = sorted(
            x for x in folders if not x.startswith((".", "__MACOSX", "$", "@eaDir"))
        )
        paths = [Path(folder, name) for name in sorted(files) if not name.startswith(".")]
        paths = [path for path in paths if path.suffix.lower() in _SUFFIXES]
        if paths and (parts := Path(folder).relative_to(root).parts):
            # A Mac spells accents in its own way.
            classes.setdefault(unicodedata.normalize("NFC", parts[0]), []).extend(paths)
    return classes


def _folder(root: Path, paths: list[Path]) -> Path:
    return root / paths[0].relative_to(root).parts[0]


def _held_out(classes: Classes) -> tuple[Classes, Classes]:
    """A tenth of each class, rounded up, but never its only image."""
    train, held_out, random = {}, {}, np.random.default_rng(0)
    for name, paths in classes.items():
        paths = [paths[index] for index in random.permutation(len(paths))]
        kept = max(1, len(paths) * 9 // 10)
        train[name], held_out[name] = paths[:kept], paths[kept:]
    return train, {name: paths for name, paths in held_out.items() if paths}


def _decode(path: Path, size: int) -> bytes | str:
    """The pixels, or what is wrong with the file."""
    try:
        with Image.open(path) as file:
            file.draft("RGB", (size, size))  # a large JPEG decodes at a fraction of its size
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # converting would clip 16 bits to 8
            image = Image.fromarray((np.asarray(image) // 257).astype("uint8"))
        return image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR).tobytes()
    except Exception as error:  # Pillow's decoders raise many kinds
        return f"{path}: {error}"


def _decoded(paths: list[Path], size: int) -> np.ndarray:
    broken = []
    with tempfile.TemporaryFile() as store, ThreadPoolExecutor(os.cpu_count()) as pool:
        for result in pool.map(lambda path: _decode(path, size), paths):
            if isinstance(result, str):
                broken.append(result)
            else:
                store.write(result)
        if broken:
            raise ValueError("Mend or remove these images:\n" + "\n".join(broken))
        store.flush()
        return np.memmap(store, "uint8", "r", shape=(len(paths), size, size, 3))


class _Batches(keras.utils.PyDataset):
    def __init__(self, images: np.ndarray, labels: np.ndarray, size: int, shuffle: bool) -> None:
        super().__init__()
        self.images, self.labels, self.batch_size, self.shuffle = images, labels, size, shuffle
        self.order = np.arange(len(labels))
        self.on_epoch_end()

    def on_epoch_end(self) -> None:
        if self.shuffle:
            self.order = np.random.permutation(len(self.order))

    def __len__(self) -> int:
        return math.ceil(len(self.order) / self.batch_size)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        rows = self.order[index * self.batch_size :][: self.batch_size]
        return np.asarray(self.images[rows]), self.labels[rows]


def _from_tfds(name: str, size: int, batch_size: int) -> tuple[Any, Any, list[str]]:
    if not name[:1].isalpha() or Path(name).parent.is_dir() and Path(name).parent != Path():
        raise FileNotFoundError(f"Expected a folder or a data set's name. Received: {name!r}")
    import tensorflow as tf
    import tensorflow_datasets as tfds

    splits, info = tfds.load(
        name, split=["train[:90%]", "train[90%:]"], as_supervised=True, with_info=True
    )

    def shrink(image: Any, label: Any) -> tuple[Any, Any]:
        image = tf.image.resize(image[..., :3], (size, size), antialias=True)
        return tf.cast(tf.round(tf.broadcast_to(image, (size, size, 3))), "uint8"), label

    train, held_out = (split.map(shrink, tf.data.AUTOTUNE) for split in splits)
    # Shuffled after resizing, so that the buffer's memory does not depend on the photos' size.
    train, held_out = (x.batch(batch_size).prefetch(2) for x in (train.shuffle(4096), held_out))
    return train, held_out, info.features[info.supervised_keys[1]].names
