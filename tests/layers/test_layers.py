"""The layers inside hand-built models."""

import functools
import gc
import re
import warnings
import weakref

import keras
import numpy as np
import pytest
from keras import ops

import keras_cdm
from keras_cdm.layers.task_loss import TaskLoss
from tests import reference
from tests.helpers import (
    BACKEND,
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
from tests.models import LABELS, X, cdm, classifier, compiled, fit

JIT = [False, True] if BACKEND == "tensorflow" else ["auto"]


def bare_model(layer, units=2, dtype="float32", **compile_options):
    """A model whose layer sees the input unchanged, and whose task loss is 0."""
    x, labels = keras.Input((units,), dtype=dtype), keras.Input((), optional=True)
    same = keras.layers.Dense(units, kernel_initializer="identity", dtype=dtype)(x)
    model = keras.Model([x, labels], keras.layers.Dense(1)(layer([same, labels])))
    model.compile(keras.optimizers.SGD(0.0), "mse", loss_weights=[0], **compile_options)
    return model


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


@pytest.mark.parametrize("jit_compile", JIT)
def test_logs(jit_compile):
    model = bare_model(keras_cdm.CDMRegularization(0.5, name="cdm"), jit_compile=jit_compile)
    x, labels = np.tile(A, (3, 1)), np.concatenate([Y, np.arange(4), Y])
    steps = []
    spy = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: steps.append(logs))
    data = ([x, labels], labels)
    history = model.fit(
        *data,
        batch_size=4,
        epochs=2,
        shuffle=False,
        validation_data=data,
        callbacks=[spy],
        verbose=0,
    ).history
    assert set(history) == {"loss", "val_loss", "cdm_penalty", "cdm_skipped"}
    np.testing.assert_allclose(history["cdm_penalty"], [P, P], rtol=1e-5)
    np.testing.assert_allclose(history["cdm_skipped"], [1 / 3, 1 / 3], rtol=1e-5)
    np.testing.assert_allclose(history["loss"], [P / 3, P / 3], rtol=1e-5)
    assert history["val_loss"] == [0, 0]
    np.testing.assert_allclose(
        [step["cdm_skipped"] for step in steps], [0, 1 / 2, 1 / 3] * 2, rtol=1e-5
    )


def logs_after(layer, x, labels, **kwargs):
    """The penalty and the share skipped, after one batch."""
    call(layer, x, labels, training=True, **kwargs)
    with pytest.warns(UserWarning, match="trains nothing"):  # there are no weights here
        return [float(to_numpy(value)) for value in layer.log.result().values()]


@every_layer
@eager_backend
def test_a_batch_without_weight_is_logged_as_skipped_with_no_penalty(name):
    layer, weights = LAYERS[name](), np.zeros(4, "float32")
    assert logs_after(layer, A, Y, sample_weight=weights) == [0, 1]

    def loss(x, labels):
        call(layer, x, labels, sample_weight=weights)
        return layer.losses[0]

    assert not value_and_gradient(loss, A, Y)[1].any()


@eager_backend
def test_other_batches_that_are_logged_as_skipped():
    assert logs_after(LAYERS["decov"](), A[:1], None) == [0, 1]
    assert logs_after(LAYERS["decov"](), A[:, :1], None) == [0, 1]
    assert logs_after(LAYERS["logdet"](), 0 * A, Y) == [0, 1]
    assert logs_after(LAYERS["cdm"](), A * [1, 0], Y) == [0, 1]
    assert logs_after(LAYERS["prototypes"](), A, 0 * Y) == [0, 1]
    assert logs_after(LAYERS["logits"](), A, 0 * Y) == [0, 1]
    near_duplicates = np.array([[3, 3], [2.99, 2.99], [-1, -1], [-3, -3]], "float32")
    labels, weights = np.array([0, 0, 1, 2]), np.full(4, 9.0)
    assert logs_after(LAYERS["cdm"](), near_duplicates, labels, sample_weight=weights) == [0, 1]


def test_evaluate_gives_the_tasks_loss_alone():
    x, labels = sample(24, 2)
    model = bare_model(keras_cdm.CDMRegularization(1.0))
    model.compile("sgd", "mse")
    model.fit([x, labels], labels, verbose=0)
    expected = np.mean((model.predict([x, labels], verbose=0)[:, 0] - labels) ** 2)
    for batch_size in (5, 24):
        loss = model.evaluate([x, labels], labels, batch_size, verbose=0)
        assert loss == pytest.approx(expected, rel=1e-5)


@eager_backend
@layers_with_labels
@pytest.mark.parametrize("decimals", [6, 0.5])
def test_regression_targets_are_not_silent(name, decimals):
    x, _ = sample(24, 2)
    targets = np.abs(x[:, 0]) + 0.01 * np.arange(24) if decimals == 6 else np.arange(24) % 4 / 2
    with pytest.warns(UserWarning, match="skipped 100%.*not regression targets"):
        bare_model(LAYERS[name]()).fit([x, targets], targets, verbose=0)


@eager_backend
def test_regression_targets_with_several_columns_are_not_memberships():
    x, _ = sample(60, 8)
    for targets in (x[:, :2], 10 + x[:, :2]):
        assert to_numpy(keras_cdm.cdm_penalty(x, targets)) == 0


def test_a_tiny_factor_survives_mixed_precision():
    layer = keras_cdm.DeCovRegularization(0.1, dtype="mixed_float16")
    layer.build(A.shape)
    layer.factor = 1e-8
    layer(A)
    assert_close(to_numpy(layer.losses[0]), 25e-8)


@eager_backend
def test_the_warning_names_a_batch_size_that_works():
    random = np.random.default_rng(0)
    x, labels = random.normal(size=(1600, 2)), random.integers(200, size=1600)
    model = bare_model(keras_cdm.LogDetCDMRegularization())
    with pytest.warns(UserWarning, match="a batch size of") as caught:
        model.fit([x, labels], labels, 8, verbose=0)
    size = int(re.findall(r"batch size of (\d+)", " ".join(str(w.message) for w in caught))[0])
    no_pair = np.prod(1 - np.arange(size) / 200)
    assert 0.005 < no_pair < 0.2


@pytest.mark.parametrize("frozen", [False, True])
def test_a_penalty_that_trains_nothing_says_so_once(frozen, recwarn):
    model = classifier(cdm())
    model.get_layer("hidden").trainable = not frozen
    fit(compiled(model), [X, LABELS], epochs=2)
    assert sum("trains nothing" in str(warning.message) for warning in recwarn) == frozen


def test_a_model_that_hides_whether_it_trains_is_told():
    class Silent(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.penalty = keras.layers.Dense(3), cdm()

        def call(self, inputs):
            return self.penalty([self.dense(inputs[0]), inputs[1]])

    with pytest.warns(UserWarning, match="enters `val_loss`.*`training` argument"):
        fit(compiled(Silent()), [X, LABELS])


@eager_backend
def test_one_skipped_batch_causes_no_warning():
    labels = np.concatenate([np.arange(4), Y, Y])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*skipped")
        model = bare_model(keras_cdm.CDMRegularization(name="cdm"))
        history = model.fit([np.tile(A, (3, 1)), labels], labels, 4, shuffle=False, verbose=0)
    assert history.history["cdm_skipped"] == [pytest.approx(1 / 3)]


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
