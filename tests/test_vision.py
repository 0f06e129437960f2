"""Real backbones, fed by a real tensorflow-datasets pipeline. Nothing is downloaded."""

import itertools
import json
import re

import keras
import numpy as np
import pytest
from PIL import Image

import keras_cdm
from tests.helpers import BACKEND, ROOT, run_program
from tests.models import weights_of

if BACKEND != "tensorflow":
    pytest.skip("the vision stack is tested on TensorFlow", allow_module_level=True)
tfds = pytest.importorskip("tensorflow_datasets")
keras_cv = pytest.importorskip("keras_cv")
keras_hub = pytest.importorskip("keras_hub")

# keras-hub turns arrays into a dataset, which Keras then declines to shuffle.
pytestmark = [pytest.mark.vision, pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")]

IMAGES = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype="uint8")


class Speckles(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=["a", "b"]),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
        )

    def _split_generators(self, manager):
        return {"train": self._generate_examples(), "test": self._generate_examples()}

    def _generate_examples(self):
        for index, image in enumerate(IMAGES):
            yield index, {"image": image, "label": index % 2}


@pytest.fixture(scope="module", autouse=True)
def offline_tfds(tmp_path_factory):
    from tensorflow_datasets.core import visibility

    with (
        pytest.MonkeyPatch.context() as patch,
        visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]),
    ):
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        patch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
        yield


@pytest.fixture
def class_folders(tmp_path):
    for split in ("train", "test"):
        for index, image in enumerate(IMAGES):
            path = tmp_path / "speckles" / split / "ab"[index % 2] / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    return tmp_path


def make_backbone(library):
    if library == "keras_cv":
        return keras_cv.models.ResNetBackbone(
            stackwise_filters=[64, 32],
            stackwise_blocks=[1, 1],
            stackwise_strides=[1, 2],
            include_rescaling=True,
            block_type="basic_block",
        )
    return keras_hub.models.ResNetBackbone([64], [3], [64, 32], [1, 1], [1, 2], "basic_block")


@pytest.mark.parametrize("library", ["keras_cv", "keras_hub"])
def test_a_site_inside_a_backbone_trains_saves_and_reloads(library, tmp_path):
    backbone = make_backbone(library)
    site = [layer for layer in backbone.layers if isinstance(layer, keras.layers.Conv2D)][1]
    images = keras.Input((32, 32, 3))
    features = keras.layers.GlobalAveragePooling2D()(backbone(images, training=False))
    model = keras.Model(images, keras.layers.Dense(2)(features))
    trainer = keras_cdm.attach(
        model, {site.name: keras_cdm.CDMRegularization(1, floor=None, name="cdm")}
    )
    trainer.compile("sgd", "sparse_categorical_crossentropy", loss_weights=[0])  # the penalty alone

    before = weights_of(site)
    data = tfds.load("speckles", split="train", as_supervised=True).batch(10)
    history = trainer.fit(data, shuffle=False, verbose=0).history
    assert history["cdm_skipped"] == [0] and np.abs(weights_of(site) - before).max() > 1e-5

    trainer.save(tmp_path / "trainer.keras")
    loaded = keras_cdm.detach(keras.saving.load_model(tmp_path / "trainer.keras"))
    np.testing.assert_allclose(loaded(IMAGES), model(IMAGES), atol=1e-5)


def image_task(kind):
    converter = keras_hub.layers.ResNetImageConverter(image_size=(16, 16), scale=1 / 255)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    if kind == "keras_cv":
        return keras_cv.models.ImageClassifier(make_backbone("keras_cv"), 2)
    backbone = keras_hub.models.ViTBackbone((16, 16, 3), 8, 3, 2, 32, 8)
    return keras_hub.models.ViTImageClassifier(backbone, 2, preprocessor, dropout=0.5)


def text_task(length=8):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
    tokenizer = keras_hub.models.DistilBertTokenizer(vocabulary)
    preprocessor = keras_hub.models.DistilBertTextClassifierPreprocessor(tokenizer, length)
    backbone = keras_hub.models.DistilBertBackbone(12, 2, 2, 32, 8, 0.0, max_sequence_length=16)
    return keras_hub.models.DistilBertTextClassifier(backbone, 2, preprocessor)


TEXTS = [" ".join("abcdefg"[index % 7 :][: 1 + index % 3]) for index in range(20)]
CLASSES = np.arange(20) % 2


@pytest.mark.parametrize("kind", ["keras_cv", "vit", "lora"])
@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")  # with LoRA
def test_a_task_trains_on_raw_input_and_reloads(kind, tmp_path):
    task, x = (text_task(), TEXTS) if kind == "lora" else (image_task(kind), IMAGES)
    if kind == "lora":
        task.backbone.enable_lora(2)
    if kind == "keras_cv":
        task.compile("adam", "sparse_categorical_crossentropy")
    keras_cdm.fit_head(task, x, CLASSES)
    inputs = task.preprocess_samples(x) if kind != "keras_cv" else x
    outputs = task(inputs, training=kind == "keras_cv")  # whose batch norms are new
    assert np.mean(np.argmax(outputs, axis=1) == CLASSES) > 0.5
    trainer = keras_cdm.attach(task)
    assert len(trainer.regularizers) > (kind != "keras_cv") and not trainer.frozen_sites
    before = weights_of(trainer.backbone)
    history = trainer.fit(
        x, CLASSES, batch_size=10, validation_data=(x, CLASSES), verbose=0
    ).history
    assert history[f"{trainer.penalties.regularizers[0].name}_penalty"][0] > 0
    assert (weights_of(task.backbone) != before).any()

    trainer.save(tmp_path / "trainer.keras")
    loaded = keras.saving.load_model(tmp_path / "trainer.keras")
    assert list(loaded.regularizers) == list(trainer.regularizers)
    plain = keras_cdm.detach(loaded)
    assert type(plain) is type(task)
    np.testing.assert_allclose(
        plain.predict(x, verbose=0), trainer.predict(x, verbose=0), atol=1e-5
    )
    if kind != "lora":  # Keras merges LoRA's weights when it saves, for any model
        assert loaded.optimizer.iterations.numpy() == 2


def test_a_trainer_takes_raw_text_in_every_way_that_its_task_does():
    def logs(wrap):
        keras.utils.set_random_seed(0)
        model = wrap(text_task())
        model.compile(keras.optimizers.SGD(0.1), run_eagerly=True)  # with the task's own loss
        texts, weights = np.array(TEXTS), {0: 1.0, 1: 3.0}
        options = {"validation_split": 0.25, "class_weight": weights, "shuffle": False}
        history = model.fit(texts, CLASSES, 8, verbose=0, **options).history
        return [
            history["loss"][0],
            history["val_loss"][0],
            model.train_on_batch(TEXTS, CLASSES)[0],
            *model.test_on_batch(TEXTS, CLASSES),
            *model.evaluate(TEXTS, CLASSES, verbose=0),
            *model.predict_on_batch(TEXTS)[0],
        ]

    idle = keras_cdm.CDMRegularization(0)
    np.testing.assert_allclose(logs(lambda x: keras_cdm.attach(x, idle)), logs(lambda x: x), 1e-4)
    with pytest.raises(TypeError, match="arrays or a tf.data dataset"):
        keras_cdm.attach(text_task()).fit(iter([(TEXTS, CLASSES)]))


def test_the_middle_blocks_of_transformers():
    vit = keras_hub.models.ViTBackbone((16, 16, 3), 8, 12, 2, 32, 8)
    dino = keras_hub.models.DINOV2Backbone(8, 12, 32, 2, 8, image_shape=(32, 32, 3))
    bert = keras_hub.models.BertBackbone(12, 6, 2, 32, 8)
    bert.enable_lora(2)
    for backbone, features, expected in [
        (vit, vit.output[:, 0], ["transformer_block_7:input", "transformer_block_10:input"]),
        (dino, dino.output[:, 0], ["layers_6:input", "layers_9:input"]),
        (bert, bert.output["pooled_output"], ["transformer_layer_2", "transformer_layer_4"]),
    ]:
        model = keras.Model(backbone.input, keras.layers.Dense(2)(features))
        assert list(keras_cdm.attach(model).regularizers)[:-1] == expected


def test_padding_inside_a_transformer_does_not_count():
    task = text_task()
    values = []
    for length in (8, 16):
        task.preprocessor.sequence_length = length
        trainer = keras_cdm.attach(task)
        for _ in range(2):  # the first call only makes the prototypes
            trainer(task.preprocessor(TEXTS), labels=CLASSES, training=True)
        values.append(float(trainer.regularizers["transformer_layer_0"].losses[0]))
    assert values[0] == pytest.approx(values[1], rel=1e-3) and values[0] != 0


def test_a_head_on_a_backbone_with_named_inputs():
    backbone = keras_hub.models.DINOV2Backbone(8, 1, 8, 2, 8, image_shape=(32, 32, 3))
    model = keras.Model(
        backbone.input, keras.layers.Dense(2, name="head")(backbone(backbone.input)[:, 0])
    )
    trainer = keras_cdm.attach(model, keras_cdm.CDMRegularization(1, floor=None))
    x = {name: IMAGES / 255 for name in backbone.input}
    trainer(x, labels=CLASSES, training=True)
    expected = keras_cdm.cdm_penalty(backbone(x)[:, 0], CLASSES)
    assert float(trainer.losses[0]) == pytest.approx(float(expected), rel=1e-3)


def test_compare_and_the_monitor_take_raw_text():
    result = keras_cdm.compare(
        text_task,
        TEXTS,
        CLASSES,
        methods={"ours": keras_cdm.LogDetCDMRegularization(name="ours")},
        seeds=2,
        monitor="loss",
        validation_split=0.5,
        callbacks=[keras_cdm.CovarianceMonitor("pooled_dense", TEXTS, CLASSES)],
        verbose=0,
    )
    assert {"pooled_dense_gap", "ours_penalty"} <= set(result.records[-1]["history"])


def finetune(example, data, preset, tmp_path, capsys, *options):
    """Run a copy of the example, and return the model that it saved."""
    copy, output = tmp_path / "copy.py", tmp_path / "out" / "model.keras"
    copy.write_text((ROOT / "examples" / f"{example}.py").read_text("utf-8"), "utf-8")
    options = ["--preset", preset, "--output", output, "--batch-size=9", "--epochs=1", *options]
    variables = run_program(copy, data, *options)
    printed = capsys.readouterr().out
    expected = {"--penalty=none": [], "--penalty=cdm": ["cdm"]}.get(options[-1], ["prototype"])
    assert sorted(set(re.findall(r"([a-z]+)_regularization_penalty: ", printed))) == expected
    scores = re.findall(r"val_accuracy: (\S+)", printed)
    assert (
        float(re.search(r"accuracy was (\S+)%", printed)[1]) >= 100 * max(map(float, scores)) - 0.1
    )
    assert json.loads(output.with_suffix(".classes.json").read_text()) == ["a", "b"]
    saved = keras.saving.load_model(output)
    assert "keras_cdm" not in str(saved.get_config()).replace(str(preset), "")
    assert "float16" not in str(saved.get_config())
    trained = variables["model"]
    last = np.concatenate([array.ravel() for array in trained.get_weights()])
    if "best" in variables:
        trained.set_weights(variables["best"]["weights"])
    np.testing.assert_array_equal(weights_of(saved.layers[-1]), weights_of(trained.layers[-1]))
    return saved, trained, last


SMALL = ["--image-size=32", "--frozen-epochs=1"]


def test_each_penalty_changes_the_keras_cv_example_on_tfds(tmp_path, capsys):
    from keras_cv.src.utils.preset_utils import save_to_preset

    assert "kaggle_handle" in keras_cv.models.ImageClassifier.backbone_presets["resnet50_imagenet"]
    save_to_preset(make_backbone("keras_cv"), preset := tmp_path / "preset")
    weights = []
    for index, penalty in enumerate(["none", "none", "cdm", "default"]):
        keras.utils.set_random_seed(0)
        (folder := tmp_path / str(index)).mkdir()
        options = [*SMALL, "--frozen-epochs=0", f"--penalty={penalty}"]
        weights.append(
            finetune("finetune_keras_cv", "speckles", preset, folder, capsys, *options)[2]
        )
    np.testing.assert_array_equal(weights[0], weights[1])  # so the rest differ by the penalty alone
    for first, second in itertools.combinations(weights[1:], 2):
        assert np.abs(first - second).max() > 1e-5


@pytest.mark.parametrize("kind", ["resnet", "vit", "dinov2"])
def test_keras_hub_example_on_class_folders(kind, class_folders, tmp_path, capsys):
    backbone = {
        "resnet": lambda: make_backbone("keras_hub"),
        "vit": lambda: keras_hub.models.ViTBackbone((16, 16, 3), 8, 1, 2, 32, 8),
        "dinov2": lambda: keras_hub.models.DINOV2Backbone(8, 2, 32, 2, 8, image_shape=(32, 32, 3)),
    }[kind]()
    backbone.save_to_preset(preset := str(tmp_path / "preset"))
    keras_hub.layers.ResNetImageConverter(scale=[0.01] * 3, offset=[-1] * 3).save_to_preset(preset)
    options = SMALL + ["--mixed-precision"] * (kind == "resnet")
    data = class_folders / "speckles"
    saved, trained, _ = finetune("finetune_keras_hub", data, preset, tmp_path, capsys, *options)
    [backbone] = (layer for layer in trained.layers if isinstance(layer, keras.Model))
    assert (backbone.layers[-1].compute_dtype == "float16") == (kind == "resnet")
    np.testing.assert_allclose(saved(IMAGES), trained(IMAGES), atol=0.05)


def test_text_example_with_lora(tmp_path, capsys):
    task = text_task()
    task.backbone.save_to_preset(preset := str(tmp_path / "preset"))
    task.preprocessor.tokenizer.save_to_preset(preset)
    rows = [f"{text};{'ab'[label]} " for text, label in zip(TEXTS, CLASSES, strict=True)]
    (data := tmp_path / "texts.csv").write_text(
        "\r\n".join(["Text;Label", *rows, ";"]), "utf-8-sig"
    )
    options = ["--lora=2", "--length=8"]
    saved, trained, _ = finetune("finetune_text", data, preset, tmp_path, capsys, *options)
    np.testing.assert_allclose(saved.predict(TEXTS), trained.predict(TEXTS), atol=1e-5)


def test_the_reproduction_reads_tfds_and_class_folders_alike(class_folders, tmp_path):
    data = run_program(ROOT / "benchmarks" / "data.py")

    def contents(samples):
        return sorted((x.tobytes(), y) for x, y in zip(*samples, strict=True))

    expected = contents((IMAGES, np.arange(20) % 2))
    assert contents(data["load"]("speckles", None)[0]) == expected
    assert contents(data["load"]("speckles", class_folders, 32)[1]) == expected
