"""`attach` on every kind of model and data."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_cdm
from tests import reference
from tests.helpers import (
    BACKEND,
    LAYERS,
    REFERENCES,
    assert_close,
    eager_backend,
    every_penalty,
    to_numpy,
)
from tests.models import (
    LABELS,
    X,
    assert_same_weights,
    attached,
    cdm,
    classifier,
    compiled,
    fit,
    weights_of,
)


@pytest.fixture(scope="module")
def hand_built():
    model = compiled(classifier(cdm()))
    fit(model, [X, LABELS])
    return model


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[8 * index : 8 * index + 8], LABELS[8 * index : 8 * index + 8]


def data_source(kind):
    if kind == "tf.data":
        import tensorflow as tf

        return tf.data.Dataset.from_tensor_slices((X, LABELS)).batch(8)
    if kind == "DataLoader":
        torch = pytest.importorskip("torch")
        return torch.utils.data.DataLoader(list(zip(X, LABELS, strict=True)), batch_size=8)
    return Batches()


def first_penalty(trainer, x, y, name="cdm", **kwargs):
    return trainer.train_on_batch(x, y, return_dict=True, **kwargs)[f"{name}_penalty"]


def output_of(layer, x):
    return to_numpy(layer(x))


def test_trains_like_the_hand_built_model(hand_built):
    model = classifier()
    config = model.get_config()
    fit(compiled(keras_cdm.attach(model, {"hidden": cdm()})))
    assert_same_weights(model, hand_built)
    assert model.get_config() == config

    plain = compiled(classifier())
    fit(plain)
    assert np.abs(weights_of(plain) - weights_of(model)).max() > 1e-2


@pytest.mark.parametrize("kind", ["tf.data", "PyDataset", "DataLoader"])
@eager_backend
def test_data_sources(kind, hand_built):
    trainer = compiled(attached())
    trainer.fit(data_source(kind), shuffle=False, verbose=0)
    assert_same_weights(trainer, hand_built)


@pytest.mark.skipif(BACKEND == "torch", reason="Keras has no steps_per_execution on torch")
def test_steps_per_execution_and_xla(hand_built):
    trainer = compiled(attached(), steps_per_execution=2, jit_compile=True)
    fit(trainer)
    assert_same_weights(trainer, hand_built)


def test_validation_evaluate_and_predict_match_the_original():
    model = compiled(classifier(), metrics=["accuracy"])
    trainer = keras_cdm.attach(model, {"hidden": cdm()})  # inherits the compiled state
    history = fit(trainer, validation_split=0.25)
    expected = model.evaluate(X[16:], LABELS[16:], verbose=0)
    assert [history["val_loss"][0], history["val_accuracy"][0]] == pytest.approx(expected, rel=1e-5)
    assert trainer.evaluate(X[16:], LABELS[16:], 4, verbose=0) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_array_equal(trainer.predict(X, verbose=0), model.predict(X, verbose=0))
    assert trainer.get_layer("hidden") is model.get_layer("hidden")


def test_class_and_sample_weights_weigh_the_covariances():
    class_weight = {0: 0.5, 1: 2.0, 2: 1.0}
    weights = np.array([class_weight[label] for label in LABELS], "float32")
    expected = compiled(classifier(cdm(), weighted=True))
    fit(expected, [X, LABELS, weights], sample_weight=weights)
    for option in ({"class_weight": class_weight}, {"sample_weight": weights}):
        trainer = compiled(attached())
        fit(trainer, **option)
        assert_same_weights(trainer, expected)


@every_penalty
@eager_backend
def test_every_regularizer_with_soft_labels(name):
    labels = (0.85 * np.eye(3)[LABELS] + 0.05).astype("float32")
    trainer = compiled(attached(LAYERS[name](name=name)), "categorical_crossentropy")
    expected = REFERENCES[name](output_of(trainer.get_layer("hidden"), X), labels)
    assert_close(first_penalty(trainer, X, labels, name), expected)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.filterwarnings("ignore:.*trains nothing")
def test_several_sites_in_nested_backbones(frozen):
    stem = keras.Sequential([keras.Input((6,)), layers.Dense(7, name="dense")], name="stem")
    inputs = keras.Input((6,))
    deep, shared = layers.Dense(5, "tanh", name="dense"), cdm(name="shared")
    backbone = keras.Model(inputs, layers.Dense(4, name="top")(deep(stem(inputs))), name="backbone")
    backbone.trainable = not frozen
    head = layers.Dense(3, "softmax", name="head")
    inputs = keras.Input((6,))
    model = keras.Model(inputs, head(backbone(inputs, training=False)))
    with pytest.raises(ValueError, match="ambiguous.*/backbone/stem/dense"):
        keras_cdm.attach(model, {"dense": cdm()})

    sites = {"stem/dense": cdm(), "backbone/dense": shared, "backbone": shared}
    trainer = compiled(keras_cdm.attach(model, sites))
    first, second, third = (
        reference.cdm(to_numpy(x), LABELS) for x in (stem(X), deep(stem(X)), backbone(X))
    )
    task_loss = -np.log(to_numpy(model(X))[np.arange(len(X)), LABELS]).mean()
    before = stem.get_weights()[0]
    logs = trainer.train_on_batch(X, LABELS, return_dict=True)
    assert_close(logs["cdm_penalty"], first)
    assert_close(logs["shared_penalty"], (second + third) / 2)
    assert_close(logs["loss"], task_loss + 0.5 * (first + second + third))
    assert (stem.get_weights()[0] == before).all() == frozen


@eager_backend
def test_sequential_with_resizing_needs_no_labels_to_predict():
    model = keras.Sequential(
        [
            keras.Input((6, 6, 1)),
            layers.Resizing(4, 4),
            layers.Conv2D(5, 3, name="conv"),
            layers.BatchNormalization(),
            layers.Dropout(0.5),
            layers.Flatten(),
            layers.Dense(3, "softmax"),
        ]
    )
    images = np.random.default_rng(0).normal(size=(22, 6, 6, 1)).astype("float32")
    trainer = compiled(keras_cdm.attach(model, {"conv": cdm()}))
    assert fit(trainer, images)["cdm_skipped"] == [0]
    assert model.layers[2].moving_mean.numpy().any()
    np.testing.assert_allclose(trainer.predict(images, verbose=0), model.predict(images, verbose=0))
    assert trainer(images).shape == (22, 3) and not trainer.losses


def test_masks_reach_the_regularizer():
    embedding = layers.Embedding(9, 5, mask_zero=True, name="embedding")
    encoder = keras.Sequential([keras.Input((3,), dtype="int32"), embedding])
    model = keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            encoder,
            layers.GlobalAveragePooling1D(),
            layers.Dense(3, "softmax"),
        ]
    )
    tokens = np.random.default_rng(0).integers(1, 9, (22, 3), "int32")
    tokens[::2, 1:] = 0
    table = embedding.get_weights()[0].astype("float64")
    rows = np.array([table[row[row > 0]].mean(axis=0) for row in tokens])
    trainer = compiled(keras_cdm.attach(model, {"embedding": cdm()}))
    assert_close(first_penalty(trainer, tokens, LABELS), reference.cdm(rows, LABELS))


@pytest.mark.parametrize("structure", ["dict", "list", "list fed by name"])
def test_several_inputs_and_outputs(structure):
    def pack(names, values, as_dict):
        return dict(zip(names, values, strict=True)) if as_dict else values

    inputs = [keras.Input((2,), name="left"), keras.Input((4,), name="right")]
    hidden = layers.Dense(7, name="hidden")
    x = hidden(layers.Concatenate()(inputs))
    outputs = [layers.Dense(1, name="size")(x), layers.Dense(3, "softmax", name="kind")(x)]
    ins, outs = ["left", "right"], ["size", "kind"]
    model = keras.Model(
        pack(ins, inputs, structure == "dict"), pack(outs, outputs, structure == "dict")
    )
    with pytest.raises(ValueError, match="`target` must say.*kind"):
        keras_cdm.attach(model, {"hidden": cdm()})

    by_name = structure != "list"
    trainer = keras_cdm.attach(model, {"hidden": cdm()}, target="kind" if by_name else 1)
    compiled(trainer, pack(outs, ["mse", "sparse_categorical_crossentropy"], by_name))
    expected = reference.cdm(output_of(hidden, X), LABELS)
    x, y = pack(ins, [X[:, :2], X[:, 2:]], by_name), pack(outs, [X[:, 0], LABELS], by_name)
    assert_close(fit(trainer, x, y, batch_size=22)["cdm_penalty"][0], expected)


def test_unnamed_nested_models_called_twice_reload(tmp_path):
    def block(name):
        inputs = keras.Input((6,))
        return keras.Model(inputs, layers.Dense(6, name=name)(inputs))

    first, *others = map(block, "abcd")
    inputs = keras.Input((6,))
    x = first(first(inputs))
    for other in others:
        x = other(x)
    keras_cdm.attach(keras.Model(inputs, x), {"a": cdm()}).save(tmp_path / "model.keras")
    keras.backend.clear_session()  # automatic names start again, as in a new process
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded(X, labels=LABELS, training=True)
    expected = [0.5 * reference.cdm(to_numpy(x), LABELS) for x in (first(X), first(first(X)))]
    assert_close(np.array([to_numpy(loss) for loss in loaded.losses]), expected)


def test_the_layout_comes_from_the_model():
    pooling = layers.MaxPooling1D(1, data_format="channels_first")
    model = keras.Sequential(
        [keras.Input((3, 2)), pooling, layers.Identity(name="site"), layers.Flatten()]
    )
    for given, expected in [(None, "channels_first"), ("channels_last", "channels_last")]:
        trainer = keras_cdm.attach(model, {"site": cdm(data_format=given)})
        assert trainer.regularizers["site"].get_config()["data_format"] == expected


@pytest.mark.filterwarnings("ignore:.*trains nothing")
def test_weights_per_step_become_weights_per_sample():
    model = keras.Sequential([keras.Input((2, 3)), layers.Identity(name="site"), layers.Dense(1)])
    trainer = keras_cdm.attach(model, {"site": LAYERS["decov"](name="decov")})
    x, weights = X.reshape(-1, 2, 3), np.arange(44.0).reshape(-1, 2)
    actual = first_penalty(compiled(trainer, "mse"), x, x[..., :1], "decov", sample_weight=weights)
    assert_close(actual, reference.decov(x.mean(axis=1), None, weights.mean(axis=1)))


def test_unfreezing_the_trainer_unfreezes_the_original():
    model = classifier()
    model.trainable = False
    trainer = keras_cdm.attach(model, {"hidden": cdm()})
    assert not trainer.trainable_weights
    trainer.trainable = True
    assert len(model.trainable_weights) == len(trainer.trainable_weights) == 4


def test_custom_loops_pass_labels_by_keyword():
    trainer = attached()
    trainer(X, labels=LABELS, training=True)
    expected = reference.cdm(output_of(trainer.get_layer("hidden"), X), LABELS)
    assert_close(to_numpy(trainer.losses[0]), 0.5 * expected)
    with pytest.raises(ValueError, match="needs labels to train"):
        trainer(X, training=True)


@pytest.mark.filterwarnings("error:.*skipped")
def test_single_steps_neither_warn_nor_leak_into_evaluation():
    trainer = compiled(attached())
    assert trainer.train_on_batch(X[:3], np.arange(3), return_dict=True)["cdm_skipped"] == 1
    assert list(trainer.test_on_batch(X, LABELS, return_dict=True)) == ["loss"]


def test_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    trainer = compiled(attached())
    before = weights_of(trainer)
    assert np.isfinite(fit(trainer, epochs=4)["loss"]).all()
    assert 0 < np.abs(weights_of(trainer) - before).max() < 10


def test_errors():
    model = classifier()
    tagger = keras.Sequential([keras.Input((5, 6)), layers.Dense(3, name="tags")])
    for arguments, message in [
        ((model, {"hiden": cdm()}), r"nearest names are \['/hidden'"),
        (("model.keras",), "Expected a Keras model"),
        ((model, {}), "or a dict"),
        ((model, {"hidden": keras_cdm.CDMRegularization}), "or a dict"),
        ((model, {"hidden": cdm(), "classes": cdm()}), "distinct names"),
        ((classifier(cdm()), cdm()), "distinct names"),
        ((model, {"hidden": cdm(), "/hidden": cdm(name="other")}), "one entry per layer"),
        ((attached(), {"classes": cdm()}), "already attached"),
        ((tagger, {"tags": cdm()}), "one class per sample"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            keras_cdm.attach(*arguments)
