"""Folders as they really come give the same batches as a clean one, or an error that says why."""

import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from keras_cdm import images
from tests.helpers import once

pytestmark = once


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
    np.random.seed(0)
    *parts, names = images.load(root, 16, 4)
    return [np.concatenate(column) for part in parts for column in zip(*part, strict=True)], names


def assert_same(root, tmp_path, tolerance=0):
    (actual, names), (expected, clean_names) = contents(root), contents(write(tmp_path / "clean"))
    assert names == clean_names
    for first, second in zip(actual, expected, strict=True):
        assert np.abs(first.astype(int) - second).max() <= tolerance * (first.ndim > 1)


def test_a_tenth_of_each_class_is_held_out_and_epochs_differ(tmp_path):
    root = write(tmp_path, count=20)
    (x, y, held_x, held_y), names = contents(root)
    assert names == ["café", "train"] and x.shape == (36, 16, 16, 3) and x.dtype == "uint8"
    assert held_y.tolist() == [0, 0, 1, 1] and (x[:, 0, 0, 2] == 200 * y).all()
    assert len({image.tobytes() for image in (*x, *held_x)}) == 40
    train = images.load(root, 16, 36)[0]
    before = train[0][1]
    train.on_epoch_end()
    assert (train[0][1] != before).any()


@pytest.mark.parametrize("name", ["val", "Valid", "validation", "test"])
def test_a_given_split_is_used(name, tmp_path):
    write(tmp_path / "Train", "abc", 4), write(tmp_path / name, "bc", 3)
    (_, y, _, held_y), names = contents(tmp_path)
    assert names == list("abc") and len(y) == 12 and held_y.tolist() == [1, 1, 1, 2, 2, 2]


def test_an_archive_with_its_litter(tmp_path):
    root = tmp_path / "download"
    inner = write(root / "photos" / "train", (unicodedata.normalize("NFD", "café"), "train"))
    write(root / "photos", ["test"])  # without labels
    for name in ["Thumbs.db", "._0.png", "notes.txt", "a.pdf", ".ipynb_checkpoints/0.png"]:
        for folder in (inner, inner / "train", root / "__MACOSX" / "photos"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(b"litter")
    assert_same(root, tmp_path)


@pytest.mark.parametrize("suffix", [".JPG", ".webp", ".tiff", ".bmp", ".HEIC"])
def test_other_formats_and_photos_taken_sideways(suffix, tmp_path):
    root = write(tmp_path / "photos")
    for path in (root / "train").iterdir():
        image, exif = Image.open(path), Image.Exif()
        if suffix != ".bmp":
            image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
        image.save(path.with_suffix(suffix), quality=100, exif=exif.tobytes())
        path.unlink()
    assert_same(root, tmp_path, tolerance=8)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_every_mode_becomes_rgb(mode, tmp_path):
    grey = Image.new(mode, (9, 9), 102 * 257) if mode == "I;16" else Image.new("L", (9, 9), 102)
    for path in write(tmp_path).glob("train/*"):
        grey.convert(mode).save(path, "TIFF")
    (x, y, *_), _ = contents(tmp_path)
    assert (x[y == 1] == 102).all()


def test_broken_images_are_named(tmp_path):
    root = write(tmp_path, count=20)
    (root / "train" / "empty.jpg").touch()
    (root / "café" / "cut.png").write_bytes((root / "café" / "0.png").read_bytes()[:-40])
    with pytest.raises(ValueError) as error:
        contents(root)
    assert "empty.jpg" in str(error.value) and "cut.png" in str(error.value)


def test_folders_that_cannot_work_say_why(tmp_path):
    write(tmp_path / "train", "ab"), write(tmp_path / "val", "bc")
    with pytest.raises(ValueError, match=r"no training images: \['c'\]"):
        contents(tmp_path)
    shutil.rmtree(tmp_path / "train" / "b")
    with pytest.raises(ValueError, match="two or more class folders"):
        contents(tmp_path / "train")
    with pytest.raises(FileNotFoundError, match="misspelt"):
        contents(tmp_path / "misspelt")
