"""What the layers log, and when they warn."""

import re
import warnings

import keras
import numpy as np
import pytest

import keras_cdm
from tests.helpers import (
    LAYERS,
    A,
    P,
    Y,
    call,
    eager_backend,
    every_layer,
    layers_with_labels,
    sample,
    to_numpy,
    value_and_gradient,
)
from tests.layers.helpers import JIT, bare_model
from tests.models import LABELS, X, cdm, classifier, compiled, fit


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
