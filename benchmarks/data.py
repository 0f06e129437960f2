"""Loads data sets as arrays, and prepares them for training."""

import functools
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np


class Samples(NamedTuple):
    x: np.ndarray
    y: np.ndarray

    def take(self, index: np.ndarray | slice) -> "Samples":
        return Samples(self.x[index], self.y[index])


@functools.lru_cache(maxsize=2)
def load(name: str, folder: Path | None, image_size: int | None = None) -> tuple[Samples, Samples]:
    """Return the training and test samples, each in a fixed random order.

    They come from `folder/name.npz`, from the class folders under `folder/name/train` and
    `folder/name/test` or, with no folder, from tensorflow-datasets.
    """
    splits = [_read(name, folder, split, image_size) for split in ("train", "test")]
    train, test = (
        Samples(x[..., None] if x.ndim == 3 else x, y.ravel().astype("int32")).take(
            np.random.default_rng(0).permutation(len(x))
        )
        for x, y in splits
    )
    return train, test


def _read(name: str, folder: Path | None, split: str, size: int | None) -> tuple[np.ndarray, ...]:
    if folder is None:
        import tensorflow_datasets as tfds

        return tfds.as_numpy(tfds.load(name, split=split, batch_size=-1, as_supervised=True))
    if (folder / f"{name}.npz").exists():
        arrays = np.load(folder / f"{name}.npz")
        return arrays[f"x_{split}"], arrays[f"y_{split}"]
    if not (folder / name / split).is_dir():
        raise SystemExit(
            f"Expected {folder / name}.npz or class folders in {folder / name / split}."
        )
    images = keras.utils.image_dataset_from_directory(
        folder / name / split,
        class_names=sorted(path.name for path in (folder / name / "train").glob("[!.]*/")),
        color_mode="grayscale" if "mnist" in name else "rgb",
        image_size=(size, size),
        batch_size=1024,
        shuffle=False,
    )
    batches = [(x.round().astype("uint8"), y) for x, y in images.as_numpy_iterator()]
    return tuple(map(np.concatenate, zip(*batches, strict=True)))


def scale(x: np.ndarray) -> np.ndarray:
    """Pixels go to [−1, 1]; features that are not images stay as they are."""
    return x.astype("float32") / 127.5 - 1 if x.ndim == 4 else x.astype("float32")


def add_noise(x: np.ndarray, deviation: float) -> np.ndarray:
    return x + deviation * np.random.default_rng(0).standard_normal(x.shape, "float32")


def mislabel(samples: Samples, share: float, classes: int) -> Samples:
    """Give a share of the samples a label drawn from the other classes."""
    random = np.random.default_rng(0)
    wrong = random.permutation(len(samples.y)) < share * len(samples.y)
    shifts = wrong * random.integers(1, classes, len(wrong), "int32")
    return Samples(samples.x, (samples.y + shifts) % classes)


class Augmented(keras.utils.PyDataset):
    """Full batches of shuffled, shifted and flipped images."""

    def __init__(self, samples: Samples, batch_size: int) -> None:
        super().__init__()
        self.samples, self.batch_size = samples, min(batch_size, len(samples.y))

    def on_epoch_begin(self) -> None:
        self.order = np.random.permutation(len(self.samples.y))

    def __len__(self) -> int:
        return len(self.samples.y) // self.batch_size

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = self.samples.take(self.order[index * self.batch_size :][: self.batch_size])
        return scale(_shift_and_flip(x)), y


def _shift_and_flip(images: np.ndarray, most: int = 3) -> np.ndarray:
    _, height, width, _ = images.shape
    padded = np.pad(images, [(0, 0), (most, most), (most, most), (0, 0)], constant_values=128)
    moves = np.random.randint([2 * most + 1, 2 * most + 1, 2], size=(len(images), 3))
    return np.stack(
        [
            image[top : top + height, left : left + width][:, :: 1 - 2 * flip]
            for image, (top, left, flip) in zip(padded, moves, strict=True)
        ]
    )
