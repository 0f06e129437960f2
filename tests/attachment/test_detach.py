"""`detach`, and serving without labels."""

import json

import keras
import numpy as np
import pytest
from keras import layers

import keras_cdm
from tests.helpers import BACKEND, once, run_python, to_numpy
from tests.models import LABELS, X, attached, cdm, classifier, compiled, fit


def assert_plain(plain, x, expected):
    assert "keras_cdm" not in json.dumps(plain.get_config())
    np.testing.assert_array_equal(to_numpy(plain(x)), to_numpy(expected))


def test_hand_built_model_loses_its_label_and_weight_inputs():
    model = classifier(cdm(), weighted=True)
    plain = keras_cdm.detach(model)
    assert plain.input.name == "features"
    assert plain.get_layer("hidden") is model.get_layer("hidden")
    assert_plain(plain, X, model([X, LABELS, LABELS]))


def test_labels_that_pass_through_other_layers_and_nested_models():
    inputs = {"x": keras.Input((6,), name="x"), "y": keras.Input((), dtype="int32", name="y")}
    block = keras.Sequential([layers.Dense(4), keras_cdm.DeCovRegularization()])
    one_hot = keras.ops.one_hot(inputs["y"], 3)
    model = keras.Model(inputs, block(classifier(cdm(), label_shape=(3,))([inputs["x"], one_hot])))
    plain = keras_cdm.detach(model)
    assert list(plain.input) == ["x"]
    assert_plain(plain, {"x": X}, model({"x": X, "y": LABELS}))


def test_labels_that_the_prediction_uses_are_kept():
    x, labels = keras.Input((6,)), keras.Input(())
    model = keras.Model([x, labels], cdm()([x, labels]) + labels[:, None])
    assert_plain(keras_cdm.detach(model), [X, LABELS], model([X, LABELS]))


def test_a_regularizer_inside_a_custom_layer_is_an_error():
    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = keras_cdm.DeCovRegularization(name="inner")

        def call(self, x):
            return self.inner(x)

    with pytest.raises(ValueError, match=r"Cannot remove \['inner'\]"):
        keras_cdm.detach(keras.Sequential([keras.Input((6,)), Block()]))


@once
def test_loads_without_the_library(tmp_path):
    trainer = compiled(attached())
    fit(trainer)
    hand_built = classifier(cdm())
    keras_cdm.detach(trainer).save(tmp_path / "attached.keras")
    keras_cdm.detach(hand_built).save(tmp_path / "hand_built.keras")
    np.save(tmp_path / "x.npy", X)
    code = """
import sys
sys.modules["keras_cdm"] = None
import keras, numpy as np
for name in ("attached", "hand_built"):
    np.save(name, keras.saving.load_model(name + ".keras").predict(np.load("x.npy"), verbose=0))
"""
    run_python("-c", code, cwd=tmp_path)
    for name, expected in [("attached", trainer(X)), ("hand_built", hand_built([X, LABELS]))]:
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), to_numpy(expected), atol=1e-6)


@pytest.mark.skipif(BACKEND == "torch", reason="Keras needs torch_xla to export from torch")
@pytest.mark.parametrize("kind", ["attached", "hand-built", "still attached"])
def test_exported_model_takes_no_labels(kind, tmp_path):
    import tensorflow as tf

    model = compiled(classifier(cdm()) if kind == "hand-built" else attached())
    fit(model, [X, LABELS] if kind == "hand-built" else X)
    plain = keras_cdm.detach(model)
    (model if kind == "still attached" else plain).export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "served"))
    assert list(served.signatures["serving_default"].structured_input_signature[1]) == ["features"]
    np.testing.assert_allclose(served.serve(X), plain.predict(X, verbose=0), atol=1e-6)
