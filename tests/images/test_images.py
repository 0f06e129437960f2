"""Folders as they really come give the same batches as a clean one, or an error that says why."""

import errno
import io
import os
import runpy
import shutil
import sys
import tempfile
import unicodedata

import keras
import numpy as np
import pytest
from PIL import Image

import keras_cdm
from keras_cdm import images
from tests.helpers import once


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


@once
def test_a_tenth_of_each_class_is_held_out_and_epochs_differ(tmp_path):
    root = write(tmp_path, count=20)
    (x, y, held_x, held_y), names = contents(root)
    assert names == ["café", "train"] and x.shape == (36, 16, 16, 3) and x.dtype == "uint8"
    assert held_y.tolist() == [0, 0, 1, 1] and (x[:, 0, 0, 2] == 200 * y).all()
    assert len({image.tobytes() for image in (*x, *held_x)}) == 40
    train = images.load(root, 16, 36)[0]
    [(_, first)], [(_, second)] = train.as_numpy_iterator(), train.as_numpy_iterator()
    assert len(train) == 1 and (first != second).any()


@once
@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("Train", "Valid"),
        ("train", "validation"),
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/train", "val"),
        ("data/TrainingData", "data/valset"),
        ("train2017", "val2017/images"),
    ],
)
def test_a_given_split_is_used(train, val, tmp_path):
    write(tmp_path / train, "abc", 4), write(tmp_path / val, "bc", 3)
    (_, y, _, held_y), names = contents(tmp_path)
    assert names == list("abc") and len(y) == 12 and held_y.tolist() == [1, 1, 1, 2, 2, 2]


@once
def test_validation_is_preferred_to_test_however_they_are_spelled(tmp_path):
    for count, name in enumerate(["valid_set", "test", "train"], 1):
        write(tmp_path / name, "ab", count)
    (*_, held_y), _ = contents(tmp_path)
    assert len(held_y) == 2


@once
def test_a_training_split_among_other_folders(tmp_path):
    write(tmp_path / "photos" / "train"), write(tmp_path / "photos", ["docs", "logos", "plots"], 1)
    assert_same(tmp_path / "photos", tmp_path)


@once
def test_other_splits_are_passed_over_aloud(tmp_path, capsys):
    for count, name in enumerate(["val", "test", "extra", "train_old", "train"], 1):
        write(tmp_path / name, "ab", count)
    (_, y, _, held_y), _ = contents(tmp_path)
    assert (len(y), len(held_y)) == (10, 2)
    assert "passed over: train_old/ (8), extra/ (6), test/ (4)" in capsys.readouterr().out


@once
@pytest.mark.parametrize("beside", [[], ["seg_pred/seg_pred"], ["test/test"]])
def test_a_training_split_with_no_labelled_one_beside_it(beside, tmp_path):
    write(tmp_path / "photos" / "train" / "train"), write(tmp_path / "photos", beside)
    assert_same(tmp_path / "photos", tmp_path)


@once
@pytest.mark.parametrize(
    "folders",
    [
        "learn/a learn/b check/a check/b",
        "one/one/a one/one/b one/one/c two/a two/b loose",
        "train_1/a train_1/b train_2/a train_2/b",
        "a/train a/test b/train b/test",
        "train test1",
        "training_set/a test_set/a",
        "data/train/a data/train/b data/test/a data/test/b figures",
        "a b c val/a val/b val/c",
        "flowers/a flowers/b flowers/flowers/a flowers/flowers/b",
    ],
)
def test_splits_never_become_classes(folders, tmp_path):
    with pytest.raises(ValueError, match="splits"):
        contents(write(tmp_path, folders.split(), 2))


@once
@pytest.mark.parametrize(
    "folders",
    [
        "$1 $5",
        "a/images b/images",
        "bullet_train car test_tube van",
        "a/x a/misc b/y b/misc",
        "bus car van train/steam train/diesel",
        "golf/1 golf/2 polo/3 polo/4 weight_training/5 weight_training/6 yoga/7",
        "cat/cat cat/dog_and_cat dog",
    ],
)
def test_classes_that_look_like_something_else(folders, tmp_path):
    names = contents(write(tmp_path, folders.split(), 2))[1]
    assert names == sorted({folder.split("/")[0] for folder in folders.split()})


@once
def test_it_shows_classes_merged_folders_and_other_files(tmp_path, capsys):
    write(tmp_path, ["fruit/apple", "fruit/pear", "vegetable/leek"])
    (tmp_path / "scans").mkdir(), (tmp_path / "scans" / "1.dcm").touch()
    contents(tmp_path)
    assert capsys.readouterr().out.splitlines() == [
        f"Read 13 training images from '{tmp_path.resolve()}', and 2 to validate.",
        "2 classes: fruit (9), vegetable (4)",
        "Several folders were merged into each of these classes: fruit",
        "Files passed over: *.dcm (1)",
    ]


@once
def test_names_that_the_output_cannot_encode(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert contents(write(tmp_path, "犬猫"))[1] == ["犬", "猫"]
    output.seek(0)
    assert r"\u732b (4)" in output.read()


@once
def test_a_hundred_classes_are_shown_by_their_largest_and_smallest(tmp_path, capsys):
    write(tmp_path, [f"c{index}" for index in range(98)], 1), write(tmp_path, ["big", "mid"], 4)
    contents(tmp_path)
    [_, line] = capsys.readouterr().out.splitlines()
    assert line.startswith("100 classes: big (3), mid (3), ") and line.endswith("c97 (1)")
    assert "90 more" in line and len(line) < 130


@once
@pytest.mark.parametrize(
    "links",
    [
        {"café/loop": "."},
        {"café/up": "..", "train/higher": "../.."},
        {"café/there": "../train", "train/back": "../café"},
        {"alias": "train", "café/00.png": "../train/0.png", "café/self": "self"},
    ],
)
def test_a_linked_file_counts_once_and_in_its_own_class(links, tmp_path):
    root = write(tmp_path / "photos")
    write(tmp_path / "elsewhere", "z")
    for link, target in links.items():
        (root / link).symlink_to(target)
    assert_same(root, tmp_path)


@once
def test_links_may_make_the_splits_but_not_share_images(tmp_path):
    write(tmp_path / "all", "ab")
    (tmp_path / "train").mkdir(), write(tmp_path / "val", "ab", 1)
    for name in "ab":
        (tmp_path / "train" / name).symlink_to(f"../all/{name}")
        (tmp_path / "val" / name / "copy.png").symlink_to(f"../../all/{name}/1.png")
    (_, y, _, held_y), _ = contents(tmp_path)
    assert (len(y), len(held_y)) == (10, 2)


@once
def test_an_archive_with_its_litter(tmp_path):
    root = tmp_path / "download"
    inner = write(root / "photos" / "train", (unicodedata.normalize("NFD", "café"), "train"))
    write(root / "photos", ["test"])  # without labels
    for name in [
        "Thumbs.db",
        "._0.png",
        "notes.txt",
        "a.pdf",
        ".ipynb_checkpoints/0.png",
        "$RECYCLE.BIN/0.png",
    ]:
        for folder in (inner, inner / "train", root / "__MACOSX" / "photos"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(b"litter")
    assert_same(root, tmp_path)


@once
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


@once
@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_every_mode_becomes_rgb(mode, tmp_path):
    grey = Image.new(mode, (9, 9), 102 * 257) if mode == "I;16" else Image.new("L", (9, 9), 102)
    for path in write(tmp_path).glob("train/*"):
        grey.convert(mode).save(path, "TIFF")
    (x, y, *_), _ = contents(tmp_path)
    assert (x[y == 1] == 102).all()


@once
@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_ink_on_a_transparent_ground_shows(mode, ink, ground, tmp_path):
    drawn = np.eye(16, dtype="uint8")
    if mode == "P":
        image = Image.fromarray(drawn)
        image.putpalette([ink] * 6)
        image.info["transparency"] = 0
    else:
        image = Image.new(mode[:-1], (16, 16), (ink,) * (len(mode) - 1))
        image.putalpha(Image.fromarray(255 * drawn))
    for path in write(tmp_path).glob("train/*"):
        image.save(path)
    (x, y, *_), _ = contents(tmp_path)
    assert (x[y == 1] == np.where(drawn, ink, ground)[..., None]).all()


RAMP = np.arange(256).reshape(16, 16) / 255


def write_tiffs(root, *arrays):
    for label, values in enumerate(arrays):
        (root / str(label)).mkdir()
        for index in range(2):
            Image.fromarray(values).save(root / str(label) / f"{index}.tif")
    return root


@once
@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_16_bits_keep_their_relative_brightness(dtype, tmp_path):
    write_tiffs(tmp_path, *((RAMP * 65535 * share).astype(dtype) for share in (1, 0.25, 0)))
    (_, _, x, _), _ = contents(tmp_path)
    np.testing.assert_allclose(x[..., 0], [255 * RAMP, 255 * RAMP / 4, 0 * RAMP], atol=1.5)


@once
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (RAMP.astype("f4"), "1/0.tif: its values run from 0 to 1,.*8 bits"),
        ((RAMP * 70000).astype("i4"), "1/0.tif: its values run from 0 to 70000"),
        ((RAMP * 4095).astype("u2"), "1/0.tif: its values run from 0 to 4095"),
        # Pillow keeps the high byte of 16-bit colour, so this is what 12 bits leave.
        (np.full((4, 4, 3), 15, "u1"), "Every image is nearly black"),
    ],
)
def test_images_that_would_be_black_are_refused(values, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        contents(write_tiffs(tmp_path, values, values))


@once
@pytest.mark.parametrize("side", [19, 31, 63])
def test_the_finest_stripes_alias_little_more_than_in_pillow(side, tmp_path):
    stripes = np.tile(np.arange(side, dtype="uint8") % 2 * 250, (9, 1))
    (_, _, x, _), _ = contents(write_tiffs(tmp_path, stripes, stripes.T))
    pillow = np.asarray(Image.fromarray(stripes).resize((16, 16), Image.Resampling.BILINEAR))
    remaining = max(x[0, :, 1:-1].std(), x[1, 1:-1].std())
    assert remaining < pillow[:, 1:-1].std() + stripes.std() / 10


@once
def test_fine_detail_does_not_alias(tmp_path):
    stripes = np.tile(np.array([0, 0, 0, 0, 250], "uint8"), (80, 16))
    (x, *_), _ = contents(write_tiffs(tmp_path, stripes, stripes.T))
    assert (x == 50).all()


@once
@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
def test_200_megapixels_are_read_and_the_limit_is_stated(tmp_path):
    root, limit = write(tmp_path, count=1), Image.MAX_IMAGE_PIXELS
    Image.new("L", (16320, 12240), 102).save(path := root / "train" / "large.jpg")
    (x, _, held_x, _), _ = contents(root)
    assert sum((image == 102).all() for image in (*x, *held_x)) == 1
    sides = (12240).to_bytes(2) + (16320).to_bytes(2)
    path.write_bytes(path.read_bytes().replace(sides, (40000).to_bytes(2) * 2, 1))
    with pytest.raises(ValueError, match="large.jpg.*limit of 1000000000 pixels"):
        contents(root)
    assert limit == Image.MAX_IMAGE_PIXELS < 2e8


@once
def test_broken_images_are_named(tmp_path):
    root = write(tmp_path, count=20)
    (root / "train" / "empty.jpg").touch()
    (root / "café" / "cut.png").write_bytes((root / "café" / "0.png").read_bytes()[:-40])
    picture(0, 0).save(photo := io.BytesIO(), "JPEG")
    (root / "café" / "cut.jpg").write_bytes(photo.getvalue()[:-40])
    (root / "café" / "gone.png").symlink_to("nowhere.png")
    with pytest.raises(ValueError) as error:
        contents(root)
    assert all(x in str(error.value) for x in ["empty.jpg", "cut.png", "cut.jpg", "gone.png"])


@once
def test_folders_that_cannot_work_say_why(tmp_path):
    write(tmp_path / "train", "ab"), write(tmp_path / "val", "bc")
    with pytest.raises(ValueError, match=r"no training images: \['c'\]"):
        contents(tmp_path)
    shutil.rmtree(tmp_path / "train" / "b")
    with pytest.raises(ValueError, match="two or more class folders"):
        contents(tmp_path / "train")
    with pytest.raises(NotADirectoryError, match="is a file"):
        contents(tmp_path / "train" / "a" / "0.png")
    with pytest.raises(ValueError, match="size=0"):
        images.load(tmp_path, 0, 4)


@once
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_full_disk_says_how_much_room_and_where(when, tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if when == "before":
        usage = shutil.disk_usage(tmp_path)._replace(free=2_000_000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    else:
        monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    with pytest.raises(OSError, match=f"3 MB in '{tempfile.gettempdir()}'.*TMPDIR"):
        images.load(write(tmp_path), 300, 4)


@once
@pytest.mark.parametrize("module", ["pillow_heif", "PIL"])
def test_a_missing_library_names_the_extra(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf"{module}.*keras-cdm\[vision\]"):
        runpy.run_path(images.__file__)


@once
@pytest.mark.parametrize("path", ["/no/such", "./phots", "data/phots", "my photos", "phots"])
def test_a_mistyped_path_without_tfds(path, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    monkeypatch.chdir(write(tmp_path, ["data"], 0))
    with pytest.raises(FileNotFoundError, match=f"No such folder: '{path}'") as error:
        contents(path)
    assert ("keras-cdm[vision]" in str(error.value)) == (path == "phots")


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    from tensorflow_datasets.core import visibility

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]):
        yield tfds


@once
@pytest.mark.vision
def test_only_names_that_tfds_knows_reach_it(tfds, tmp_path, monkeypatch):
    def load(name, **options):
        raise LookupError(name)

    monkeypatch.setattr(tfds, "load", load)
    (tmp_path / "prepared").mkdir()
    for name in ["cifar10", "cifar10:3.*.*", "imagenette/160px", "prepared", "huggingface:beans"]:
        with pytest.raises(LookupError):
            contents(name)
    for name in ["phots", "data/phots", "cifar10/train"]:
        with pytest.raises(FileNotFoundError, match="No such folder"):
            contents(name)


@once
@pytest.mark.vision
def test_it_shows_the_classes_of_a_tfds_name(tfds, capsys):
    class Gradients(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(names=["a", "b", "none"])
            features = tfds.features.FeaturesDict({"x": tfds.features.Image(), "y": label})
            return tfds.core.DatasetInfo(
                builder=self, features=features, supervised_keys=("x", "y")
            )

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for index in range(10):
                yield index, {"x": np.asarray(picture(0, index)), "y": int(index < 3)}

    (_, y, _, held_y), _ = contents("gradients")
    assert (len(y), sum(y) + sum(held_y)) == (9, 3)
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "Read 9 training images from 'gradients', and 1 to validate.",
        "3 classes: a, b, none",
    ]


def test_batches_train_a_plain_model(tmp_path):
    train, validation, _ = images.load(write(tmp_path), 4, 4)
    layers = [keras.layers.Rescaling(1 / 255, -0.5), keras.layers.Flatten(), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((4, 4, 3)), *layers])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.5), loss)
    run = model.fit(train, validation_data=validation, epochs=3, shuffle=False, verbose=0)
    assert run.history["val_loss"][-1] < 0.1


@pytest.mark.vision
def test_batches_train_a_keras_hub_task(tmp_path):
    keras_hub = pytest.importorskip("keras_hub")
    converter = keras_hub.layers.ResNetImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    task = keras_hub.models.ResNetImageClassifier(backbone, 2, preprocessor)
    train, validation, _ = images.load(write(tmp_path), 16, 8)
    trainer = keras_cdm.attach(task)
    trainer.compile(keras.optimizers.Adam(1e-3))
    run = trainer.fit(train, validation_data=validation, epochs=4, shuffle=False, verbose=0)
    assert run.history["loss"][-1] < run.history["loss"][0]
    assert np.isfinite(run.history["val_loss"]).all()
