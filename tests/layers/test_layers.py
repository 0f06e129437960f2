"""The layers inside hand-built models."""

import functools
import gc
import re
import weakref

import keras
import numpy as np
import pytest
from keras import ops

import keras_cdm
from keras_cdm.layers.task_loss import TaskLoss
from tests import reference
from tests.helpers import (
    LAYERS,
    REFERENCES,
    ROOT,
    A,
    P,
    Y,
    added_loss,
    assert_close,
    call,
    eager_backend,
    every_layer,
    every_penalty,
    layers_with_labels,
    only_on,
    sample,
    to_numpy,
    value_and_gradient,
)
from tests.layers.helpers import JIT, bare_model
from tests.models import LABELS, X, classifier, compiled, fit


@every_penalty
@eager_backend
def test_adds_factor_times_penalty(name):
    x, labels = sample(10, 24)
    layer = LAYERS[name](factor=0.25)
    np.testing.assert_array_equal(to_numpy(call(layer, x, labels)), x)
    assert_close(to_numpy(layer.losses[0]), 0.25 * REFERENCES[name](x.astype("float64"), labels))


@pytest.mark.parametrize(
    "layer, name, factor",
    [(keras_cdm.DeCovRegularization, "decov", 0.001), (keras_cdm.EDMRegularization, "edm", 0.003)],
)
@pytest.mark.parametrize("units", [3, 512])
@eager_backend
def test_without_a_factor_the_unsupervised_penalties_are_damped(layer, name, factor, units):
    x, labels = sample(10, units)
    options = {"groups": 10} if name == "edm" else {}
    penalty = REFERENCES[name](100 * x.astype("float64"), **options)
    for made, expected in [(layer(), factor * np.log1p(penalty)), (layer(0.1), 0.1 * penalty)]:
        for each in (made, layer.from_config(made.get_config())):
            assert_close(value_and_gradient(added_loss(each), 100 * x, labels)[0], expected)


@pytest.mark.parametrize("scale, weight", [(1e-6, 1), (1, 0.01), (1e12, 5)])
def test_logdet_holds_its_gradient_back_on_small_activations_or_weights(scale, weight):
    x, labels = sample(10, 6)
    x, weights = x * np.float32(scale), np.full(10, weight, "float32")
    loss = added_loss(LAYERS["logdet"](1))
    value, gradient = value_and_gradient(loss, x, labels, sample_weight=weights)
    naive = functools.partial(reference.logdet, labels=labels, weights=weights, layer=True)
    assert_close(value, reference.logdet(x.astype("float64"), labels))
    assert_close(gradient, reference.gradient(naive, x.astype("float64")))


@pytest.mark.parametrize(
    "form, scale, share",
    [("ids", 0.5, 0.5), ("one-hot", 0.5, 0.5), ("tags", 0.5, 1 / 4), ("tags", 0.1, 0.1)],
)
@eager_backend
def test_logdet_follows_the_scale_of_the_loss_times_the_weights(form, scale, share):
    x, ids = sample(10, 6)
    rows = np.eye(4, dtype="float32")[ids]
    labels = {"ids": ids, "one-hot": rows, "tags": np.maximum(rows, rows[::-1])}[form]
    options = {"sample_weight": np.full(10, 0.3, "float32"), "loss": TaskLoss(scale)}
    loss = functools.partial(added_loss(LAYERS["logdet"](1)), **options)
    whole = value_and_gradient(keras_cdm.logdet_cdm_penalty, x, labels)[1]
    kept = reference.trimmed(x, labels, np.ones(10), 1.5)
    variance = np.trace(reference.covariance(x, kept))
    assert_close(value_and_gradient(loss, x, labels)[1], whole * 0.3 * share / (1 + 20 / variance))


@eager_backend
def test_logdet_pulls_less_on_rows_with_several_tags():
    x, ids = sample(10, 6)
    tags = np.maximum(np.eye(4)[ids], np.eye(4)[ids[::-1]]).astype("float32")
    gradient = value_and_gradient(added_loss(LAYERS["logdet"](1)), x, tags)[1]
    naive = functools.partial(reference.logdet, labels=tags, layer=True)
    assert_close(gradient, reference.gradient(naive, x.astype("float64")))


def test_the_default_factors_are_the_manuals():
    manual = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    factors = dict(re.findall(r"`(\w+Regularization)\(factor=([\d.]+)", manual))
    assert len(factors) == 4
    for name, factor in factors.items():
        assert getattr(keras_cdm, name)().factor == float(factor)


def test_a_new_layer_does_not_take_the_name_of_a_loaded_one():
    configs = [keras_cdm.DeCovRegularization().get_config() for _ in range(3)]
    keras.backend.clear_session()
    loaded = [keras_cdm.DeCovRegularization.from_config(config) for config in configs[::2]]
    new = [keras_cdm.DeCovRegularization() for _ in range(3)]
    assert len({layer.log.name for layer in loaded + new}) == 5


def test_cdm_pulls_less_with_small_weights_but_no_more_with_large_ones():
    def gradient(weight):
        weights = np.full(4, weight, "float32")
        return value_and_gradient(added_loss(LAYERS["cdm"](1)), A, Y, sample_weight=weights)[1]

    assert_close(gradient(0.01), 0.01 * gradient(1))
    assert_close(gradient(100), gradient(1))


def test_floor():
    def result(floor, labels=Y):
        return value_and_gradient(
            added_loss(keras_cdm.CDMRegularization(2, floor=floor)), A, labels
        )

    value, gradient = result(floor=4)
    assert value == 8 and not gradient.any()
    value, gradient = result(floor=3)
    assert value == pytest.approx(2 * P) and gradient.any()
    assert result(floor=4, labels=np.arange(4))[0] == 0


def test_default_floor_stops_a_negative_penalty():
    x = np.array([[2, 0], [0, -2], [0, 2], [-2, 0.1]], "float32")
    assert value_and_gradient(added_loss(LAYERS["cdm"]()), x, Y)[0] < 0
    assert value_and_gradient(added_loss(keras_cdm.CDMRegularization()), x, Y)[0] == 0


@layers_with_labels
def test_when_it_applies(name):
    model = bare_model(LAYERS[name]())
    for labels, training, losses in [(Y, True, 1), (Y, None, 1), (Y, False, 0), (None, None, 0)]:
        model([ops.array(A), None if labels is None else ops.array(labels)], training=training)
        assert len(model.losses) == losses
    with pytest.raises(ValueError, match="needs labels to train"):
        model([ops.array(A), None], training=True)


@every_layer
@pytest.mark.parametrize(
    "policy, dtype",
    [("float32", "float16"), ("float16", "float32"), ("mixed_bfloat16", "float16")],
)
def test_output_keeps_values_and_dtype(name, policy, dtype):
    x, labels = sample(10, 8)
    x = (200 * x).astype(dtype)
    layer = LAYERS[name](dtype=policy)
    assert call(layer, keras.Input((8,), dtype=dtype), keras.Input(())).dtype == dtype
    output = ops.convert_to_numpy(call(layer, x, labels))
    assert output.dtype == dtype and (output == x).all()
    assert keras.backend.standardize_dtype(layer.losses[0].dtype) == "float32"


@pytest.mark.parametrize("policy, first", [("mixed_bfloat16", 256), ("mixed_float16", 2048)])
def test_float_labels_survive_mixed_precision_and_reloading(policy, first, tmp_path):
    keras.config.set_dtype_policy(policy)
    model = bare_model(keras_cdm.CDMRegularization(1.0), jit_compile=JIT[-1])
    labels = (first + Y).astype("float32")
    assert_close(model.train_on_batch([A, labels], Y, return_dict=True)["loss"], P)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    loaded([A, labels], training=True)
    assert_close(to_numpy(loaded.losses[0]), P)


def test_evaluate_gives_the_tasks_loss_alone():
    x, labels = sample(24, 2)
    model = bare_model(keras_cdm.CDMRegularization(1.0))
    model.compile("sgd", "mse")
    model.fit([x, labels], labels, verbose=0)
    expected = np.mean((model.predict([x, labels], verbose=0)[:, 0] - labels) ** 2)
    for batch_size in (5, 24):
        loss = model.evaluate([x, labels], labels, batch_size, verbose=0)
        assert loss == pytest.approx(expected, rel=1e-5)


def test_a_tiny_factor_survives_mixed_precision():
    layer = keras_cdm.DeCovRegularization(0.1, dtype="mixed_float16")
    layer.build(A.shape)
    layer.factor = 1e-8
    layer(A)
    assert_close(to_numpy(layer.losses[0]), 25e-8)


@layers_with_labels
@pytest.mark.parametrize("label_shape", [(), (3,)])
def test_keras_can_infer_the_shape_of_a_custom_layer_around_it(name, label_shape):
    class Block(keras.layers.Layer):
        def build(self, input_shape):
            self.inner = LAYERS[name]()
            self.inner.build(input_shape)

        def call(self, inputs):
            return self.inner(inputs)

    assert Block()([keras.Input((3,)), keras.Input(label_shape)]).shape == (None, 3)


def test_copied_weights_leave_the_factor_alone():
    layer = keras_cdm.CDMRegularization(0.5)
    bare_model(layer).set_weights(bare_model(keras_cdm.CDMRegularization(0.1)).get_weights())
    assert layer.factor == 0.5


def test_with_labels_feeds_a_two_input_model():
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices((A, Y, np.ones(4, "float32"))).batch(4)
    model = bare_model(keras_cdm.CDMRegularization(1.0))
    history = model.fit(dataset.map(keras_cdm.with_labels), shuffle=False, verbose=0).history
    assert_close(history["loss"][0], P)


@only_on("jax")
def test_a_loss_outlives_its_trace(monkeypatch):
    """Keras remembers its `id`, and drops the next trace's loss that gets the same one."""
    added, add_loss = [], keras.Layer.add_loss

    def watched(layer, loss):
        added.append(weakref.ref(loss))
        add_loss(layer, loss)

    monkeypatch.setattr(keras.Layer, "add_loss", watched)
    model = compiled(classifier(keras_cdm.DeCovRegularization()))
    fit(model, [X, LABELS], batch_size=22)
    gc.collect()
    assert added[-1]() is not None
