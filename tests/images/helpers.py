"""Writes folders of small pictures, and reads them back."""

import keras
import numpy as np
from PIL import Image

from keras_cdm import images


def picture(label, index):
    """Smooth, so that lossy formats keep it, and different when turned."""
    y, x = np.mgrid[:32, :48]
    return Image.fromarray(np.dstack([4 * x, 5 * y + index, 0 * x + 200 * label]).astype("uint8"))


def write(root, names=("café", "train"), count=5):
    for label, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for index in range(count):
            picture(label, index).save(root / name / f"{index}.png")
    return root


def contents(root):
    keras.utils.set_random_seed(0)
    *parts, names = images.load(root, 16, 16)
    return [np.concatenate(column) for part in parts for column in zip(*part, strict=True)], names


def assert_same(root, tmp_path, tolerance=0):
    (actual, names), (expected, clean_names) = contents(root), contents(write(tmp_path / "clean"))
    assert names == clean_names
    for first, second in zip(actual, expected, strict=True):
        assert np.abs(first.astype(int) - second).max() <= tolerance * (first.ndim > 1)
