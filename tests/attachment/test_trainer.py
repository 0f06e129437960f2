"""All that worked on a model works on its trainer, and nothing drops the penalty."""

import copy

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_cdm
from tests import reference
from tests.helpers import BACKEND, assert_close, eager_backend, to_numpy
from tests.models import (
    LABELS,
    Subclassed,
    X,
    assert_same_weights,
    attached,
    cdm,
    classifier,
    compiled,
    fit,
)


def built(kind):
    model = classifier() if kind == "graph" else Subclassed()
    model(X)
    return model


@pytest.mark.parametrize("kind", ["graph", "subclassed"])
def test_weights_pass_both_ways_as_lists_and_as_files(kind, tmp_path):
    trainer, model = compiled(keras_cdm.attach(built(kind))), built(kind)
    for source, sink in [(trainer, model), (model, trainer)]:
        fit(compiled(source))
        sink.set_weights(source.get_weights())
        assert_same_weights(sink, source, 0)
        fit(source)
        source.save_weights(tmp_path / "model.weights.h5")
        sink.load_weights(tmp_path / "model.weights.h5")
        assert_same_weights(sink, source, 0)


@pytest.mark.parametrize("duplicate", [keras.models.clone_model, copy.deepcopy])
@eager_backend
def test_copies_keep_the_penalty(duplicate):
    trainer = compiled(attached())
    trainer.optimizer.build(trainer.trainable_variables)  # or Keras warns as it copies
    twin = duplicate(trainer)
    twin.set_weights(trainer.get_weights())
    assert fit(twin) == fit(trainer)
    assert twin.get_layer("hidden") is not trainer.get_layer("hidden")


@eager_backend
def test_scikit_learn_keeps_the_penalty():
    from sklearn.model_selection import cross_validate

    trainer = compiled(attached(), "categorical_crossentropy")
    estimator = keras.wrappers.SKLearnClassifier(trainer)
    folds = cross_validate(estimator, X, LABELS, cv=2, return_estimator=True, error_score="raise")
    assert all(fold.history_.history["cdm_skipped"] == [0] for fold in folds["estimator"])


def test_wrapping_and_rebuilding_are_not_silent():
    trainer = attached()
    with pytest.warns(UserWarning, match="trains without the penalty"):  # Keras reads its output
        wrapped = compiled(keras.Sequential([keras.Input((6,)), layers.Identity(), trainer]))
    assert wrapped.predict(X, verbose=0).shape == (22, 3)
    with pytest.raises(ValueError, match="do that first, and attach to the result"):
        fit(wrapped)
    with pytest.warns(UserWarning, match="trains without the penalty"):
        keras.Model(trainer.input, trainer.output)


@pytest.mark.parametrize("form", ["attached", "hand-built"])
def test_the_legacy_format_loads_or_is_refused_before_training(form, tmp_path):
    path = str(tmp_path / "model.h5")
    if form == "hand-built":
        model = classifier(cdm())
        model.save(path)
        assert_same_weights(keras.saving.load_model(path), model, 0)
        return
    trainer = compiled(attached())
    for attempt in (
        lambda: trainer.save(path),
        lambda: fit(trainer, callbacks=[keras.callbacks.ModelCheckpoint(path)]),
    ):
        with pytest.raises(ValueError, match=r"\.keras.*detach"):
            attempt()
    assert trainer.optimizer.iterations.numpy() == 0


@eager_backend
def test_the_compiled_optimizer_arrives_fresh_with_all_its_settings():
    def train(wrap):
        optimizer = keras.optimizers.AdamW(0.01, weight_decay=5.0, clipnorm=1.0)
        optimizer.exclude_from_weight_decay(var_names=["kernel"])
        model = classifier()
        model.compile(
            optimizer, lambda y, p: 3 * keras.losses.sparse_categorical_crossentropy(y, p)
        )
        fit(trained := wrap(model))
        assert (trained.optimizer is optimizer) == (trained is model)
        return model

    assert_same_weights(train(lambda m: m), train(lambda m: keras_cdm.attach(m, cdm(factor=0))))


@eager_backend
def test_a_custom_function_is_never_swapped_for_its_namesake():
    def sparse_categorical_accuracy(y, predictions):
        return 7 + 0 * predictions[:, 0]

    def mean_squared_error(y, predictions):
        return 5 + 0 * predictions[:, 0]

    assert fit(keras_cdm.attach(compiled(classifier(), mean_squared_error), cdm(factor=0)))[
        "loss"
    ] == [5]
    wrapped = keras.metrics.MeanMetricWrapper(sparse_categorical_accuracy)
    for metric in (sparse_categorical_accuracy, wrapped):
        with pytest.raises(ValueError, match="Call `compile`"):
            fit(keras_cdm.attach(compiled(classifier(), metrics=[metric])))

    @keras.saving.register_keras_serializable("tests")
    def always_nine(y, predictions):
        return 9 + 0 * predictions[:, 0]

    assert fit(keras_cdm.attach(compiled(classifier(), metrics=[always_nine])))["always_nine"] == [
        9
    ]


@pytest.mark.parametrize("scaled", [False, True])
def test_the_loss_is_scaled_as_the_originals_is(scaled):
    keras.config.set_dtype_policy("mixed_float16")
    model = compiled(classifier(), auto_scale_loss=scaled)
    keras.config.set_dtype_policy("float32")
    trainer = keras_cdm.attach(model)
    assert isinstance(trainer.optimizer, keras.optimizers.LossScaleOptimizer) == scaled
    assert isinstance(compiled(trainer).optimizer, keras.optimizers.LossScaleOptimizer)


def test_rows_that_the_loss_ignores_are_unlabelled():
    labels = np.where(np.arange(22) % 4, LABELS, 255).astype("uint8")
    trainer = compiled(attached(), keras.losses.SparseCategoricalCrossentropy(ignore_class=255))
    rows = to_numpy(trainer.get_layer("hidden")(X))
    expected = reference.cdm(rows[labels != 255], labels[labels != 255])
    assert_close(fit(trainer, y=labels, batch_size=22)["cdm_penalty"][0], expected)


@pytest.mark.parametrize("style", ["super", "losses", "neither"])
def test_an_overridden_compute_loss_gets_the_penalty_once(style):
    class Own(keras.Model):
        def __init__(self, *args):
            super().__init__(*args)
            self.scale, self.tracker = 3.0, keras.metrics.Mean(name="own")

        def compute_loss(self, x, y, y_pred, sample_weight=None):
            assert x.shape[1] == 6
            if style == "super":
                return super().compute_loss(x, y, y_pred, sample_weight) + self.scale
            own = ops.mean(keras.losses.sparse_categorical_crossentropy(y, y_pred)) + self.scale
            self.tracker.update_state(own)
            return own + (sum(self.losses) if style == "losses" else 0)

    model, plain = classifier(), compiled(attached())
    if style != "neither":  # the model's other losses must stay too
        for each in (model, plain):
            each.get_layer("hidden").activity_regularizer = keras.regularizers.L2(0.01)
            each.get_layer("classes").kernel.regularizer = keras.regularizers.L2(0.01)
    trainer = compiled(keras_cdm.attach(Own(model.input, model.output), cdm()))
    actual, expected = (fit(each, validation_data=(X, LABELS)) for each in (trainer, plain))
    assert_same_weights(trainer, plain)
    for key in ("loss", "val_loss"):
        assert actual[key][0] == pytest.approx(expected[key][0] + 3, rel=1e-5)
    assert style == "super" or actual["val_own"][0] > 3


def test_attributes_reach_the_original_but_its_methods_cannot_skip_the_penalty():
    class Own(keras.Model):
        def predict(self, x, **kwargs):
            return self.scale * super().predict(x, **kwargs)

        def learn(self):
            return fit(self)

    model = classifier()
    own = Own(model.input, model.output)
    own.scale = 1.0
    trainer = keras_cdm.attach(own, cdm())
    trainer.scale = 0.5
    assert own.scale == trainer.scale and trainer.input_shape == (None, 6)
    assert_close(trainer.predict(X, verbose=0), to_numpy(model(X)) / 2)
    assert not hasattr(trainer, "learn")


@pytest.mark.parametrize("method", ["train_step", "fit", "compute_metrics"])
def test_a_model_that_trains_in_its_own_way_is_refused(method):
    model = classifier()
    own = type("Own", (keras.Model,), {method: lambda self: None})(model.input, model.output)
    with pytest.raises(ValueError, match=f"overrides.*{method}.*labels=y"):
        keras_cdm.attach(own)


@pytest.mark.skipif(BACKEND != "jax", reason="Keras cannot fit such layers elsewhere")
def test_layers_that_are_rematerialised():
    with keras.RematScope():
        stack = classifier().layers[1:]
    model = keras.Sequential([keras.Input((6,)), *stack])
    fit(trainer := compiled(keras_cdm.attach(model, cdm())))
    fit(plain := compiled(attached()))
    assert_same_weights(trainer, plain)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_penalty_that_trains_nothing_says_so_once(frozen, recwarn):
    trainer = attached()
    trainer.get_layer("hidden").trainable = not frozen
    fit(compiled(trainer), epochs=2)
    assert sum("trains nothing" in str(warning.message) for warning in recwarn) == frozen
    assert trainer.frozen_sites == ["hidden"] * frozen


@eager_backend
def test_compiling_the_original_again_is_not_silent(recwarn):
    model = compiled(classifier())
    trainer = keras_cdm.attach(model)
    fit(trainer)
    compiled(model)  # as the usual recipe does after it unfreezes a backbone
    fit(compiled(trainer))
    assert not [each for each in recwarn if "compiled after" in str(each.message)]
    compiled(model)
    with pytest.warns(UserWarning, match="compiled after its trainer"):
        fit(trainer)


@eager_backend
def test_one_of_keras_functions_is_copied_as_a_metric():
    model = compiled(classifier(), metrics=[keras.metrics.sparse_categorical_accuracy])
    logs = keras_cdm.attach(model).evaluate(X, LABELS, verbose=0, return_dict=True)
    right = model.predict(X, verbose=0).argmax(1) == LABELS
    assert logs["sparse_categorical_accuracy"] == pytest.approx(right.mean())
