"""What `images.load` needs, and what takes its batches."""

import errno
import io
import os
import runpy
import shutil
import sys
import tempfile

import keras
import numpy as np
import pytest

import keras_cdm
from keras_cdm import images
from tests.helpers import once
from tests.images.helpers import contents, picture, write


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
