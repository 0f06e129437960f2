"""How the default trains, logs and resumes."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers

import keras_cdm
from tests import reference
from tests.attachment.helpers import second_loss, stack
from tests.helpers import assert_close
from tests.models import (
    LABELS,
    X,
    assert_same_weights,
    classifier,
    compiled,
    convolutional,
    fit,
    weights_of,
)


@pytest.mark.parametrize("outputs", [3, 1])
def test_fit_differentiates_what_it_logs(outputs):
    """Two classes are no exception."""
    model, labels = stack(layers.Dense(outputs, use_bias=False)), LABELS % max(outputs, 2)
    model.compile(keras.optimizers.SGD(1.0), lambda y, z: 0 * z[:, 0])
    kernel, history, values = model.get_weights()[0].astype("float64"), [], []
    for _ in range(3):

        def loss(kernel):
            return 0.4 * reference.logit_variance(X @ kernel, labels, history)

        values.append(loss(kernel))
        kernel, before = kernel - reference.gradient(loss, kernel), kernel
        history.append((X @ before, labels, None))
    logs = fit(keras_cdm.attach(model), y=labels, batch_size=22, epochs=3)
    assert_close(np.array(logs["loss"]), values)
    assert_close(4 * np.array(logs["logit_variance_regularization_penalty"]), values)
    assert_close(model.get_weights()[0], kernel)


@pytest.mark.parametrize("kind", [classifier, convolutional])
def test_the_same_batches_give_the_same_weights_however_they_are_fed(kind):
    plain, epochs, long, steps, single = [kind()] + [keras_cdm.attach(kind()) for _ in range(4)]
    x, y = np.tile(X, (3, 1)), np.tile(LABELS, 3)
    for model in (plain, epochs):
        fit(compiled(model), batch_size=11, epochs=3)
    fit(compiled(long), x, y, batch_size=11)
    batches = list(zip(np.split(x, 6), np.split(y, 6), strict=True))
    endless = (batch for batch in itertools.cycle(batches))
    compiled(steps).fit(endless, steps_per_epoch=3, epochs=2, shuffle=False, verbose=0)
    compiled(single)
    for batch in batches:
        single.train_on_batch(*batch)
    for trainer in (long, steps, single):
        assert_same_weights(trainer, epochs)
    assert np.abs(weights_of(plain) - weights_of(epochs)).max() > 1e-3


def test_log_keys_depend_on_the_trainer_alone():
    for _ in range(2):
        chosen = {name: keras_cdm.CDMRegularization() for name in ("block1", "block2")}
        trainers = [keras_cdm.attach(convolutional(), each) for each in (None, chosen)]
        assert [layer.log.name for x in trainers for layer in x.regularizers.values()] == [
            *("middle_prototypes", "late_prototypes", "prototype_regularization"),
            *("cdm_regularization", "cdm_regularization_1"),
        ]


@pytest.mark.parametrize("kind", [classifier, convolutional])
def test_a_weight_file_resumes_the_state_or_starts_it_afresh(kind, tmp_path):
    def state(trainer):
        return [x.numpy() for layer in trainer.regularizers.values() for x in layer.weights[1:]]

    path, first, second = (
        tmp_path / "a.weights.h5",
        keras_cdm.attach(kind()),
        keras_cdm.attach(kind()),
    )
    second_loss(first)
    first.save_weights(path)
    second.load_weights(path)
    np.testing.assert_equal(state(second), state(first))
    assert state(second)[0].any()
    kind().save_weights(path)
    second.load_weights(path)
    assert not any(array.any() for array in state(second))


@pytest.mark.parametrize("kind", [classifier, convolutional])
def test_mixed_precision(kind):
    expected = second_loss(keras_cdm.attach(kind()))
    keras.config.set_dtype_policy("mixed_float16")
    assert_close(second_loss(keras_cdm.attach(kind())), expected, 1e-2)
