"""How the default follows the loss that the model is compiled with."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

import keras_cdm
from tests.attachment.helpers import logit_loss, second_loss, stack
from tests.helpers import assert_close, eager_backend
from tests.models import (
    LABELS,
    X,
    classifier,
    compiled,
    convolutional,
    fit,
    weights_of,
)

ONE_HOT = np.eye(3, dtype="float32")[LABELS]


def binary_crossentropy(y, logits):
    return losses.binary_crossentropy(y, logits, from_logits=True)


@pytest.mark.parametrize(
    "activation, loss, labels, sigmoid",
    [
        ("sigmoid", binary_crossentropy, ONE_HOT, True),
        (None, losses.BinaryCrossentropy(from_logits=True), ONE_HOT, True),
        (None, binary_crossentropy, np.maximum(ONE_HOT, ONE_HOT[::-1]), True),
        (None, binary_crossentropy, ONE_HOT, False),  # a name tells nothing
    ],
)
def test_the_head_the_loss_or_the_labels_tell_of_sigmoids(activation, loss, labels, sigmoid):
    model = stack(layers.Dense(3, activation))
    expected = logit_loss(X @ model.get_weights()[0], labels, sigmoid)
    assert_close(second_loss(compiled(keras_cdm.attach(model), loss), X, labels), expected)


@eager_backend
def test_only_log_det_shrinks_with_keras_small_losses_and_a_name_changes_nothing():
    def mean_ce(y, p):
        return losses.categorical_crossentropy(y, p)

    def pull(loss, *regularizer):
        trainer = compiled(keras_cdm.attach(classifier(), *regularizer), loss, loss_weights=[0])
        before = weights_of(trainer)
        fit(trainer, y=ONE_HOT, batch_size=22, epochs=1 if regularizer else 2)
        return 1e3 * (weights_of(trainer) - before)

    assert_close(pull(mean_ce), pull("crossentropy"))
    whole = pull(mean_ce, keras_cdm.LogDetCDMRegularization(99))
    for loss, share in [("bce", 1 / 3), (losses.CategoricalFocalCrossentropy(), 1 / 8)]:
        assert_close(pull(loss, keras_cdm.LogDetCDMRegularization(99)), share * whole, 1e-3)


@eager_backend
@pytest.mark.parametrize("reduction, share", [("mean", 0.01), ("mean_with_sample_weight", 1)])
def test_it_follows_the_weights_as_the_loss_does(reduction, share):
    def logs(weights):
        loss = losses.SparseCategoricalCrossentropy(reduction=reduction)
        trainer = compiled(keras_cdm.attach(convolutional()), loss)
        return fit(trainer, batch_size=22, sample_weight=weights)["late_prototypes_penalty"][0]

    assert logs(np.full(22, 0.01)) == pytest.approx(share * logs(None), rel=1e-4)


def logged_variance(trainer, loss, labels, **options):
    trainer.compile(keras.optimizers.SGD(0.0), loss, **options)
    logs = trainer.fit(X, labels, epochs=2, shuffle=False, verbose=0).history
    return logs["logit_variance_regularization_penalty"][-1]


def squared_error(y, p):
    return ops.mean(ops.square(y - p), axis=-1)


def only_whole_batches(y, p):
    return ops.reshape(squared_error(y, p), (len(X),))


@pytest.mark.parametrize(
    "loss, labels, usual, share",
    [
        # At an even guess among three classes, the slopes of squared error sum to 8/27.
        ("mse", ONE_HOT, "binary_crossentropy", 16 / 27),
        (squared_error, ONE_HOT, "categorical_crossentropy", 16 / 27),
        (lambda y, p: squared_error(y, p) + 1, ONE_HOT, "categorical_crossentropy", 16 / 27),
        # Those of a cross-entropy sum to 4/3.
        (
            lambda y, p: losses.sparse_categorical_crossentropy(y, p) / 100,
            LABELS,
            "sparse_categorical_crossentropy",
            8 / 300,
        ),
    ],
)
def test_the_logit_variance_shrinks_beside_a_weak_loss(loss, labels, usual, share):
    whole = logged_variance(keras_cdm.attach(classifier()), usual, labels)
    trainer = keras_cdm.attach(classifier())
    assert 0 < logged_variance(trainer, loss, labels) == pytest.approx(share * whole, rel=0.01)


@pytest.mark.parametrize(
    "ending, loss, share",
    [
        (ops.softmax, squared_error, 16 / 27),
        (ops.sigmoid, lambda y, p: losses.binary_crossentropy(y, p) / 2, 1),
        (ops.log_softmax, lambda y, p: -ops.sum(y * p, axis=-1), 1),
    ],
)
def test_the_outputs_show_how_the_users_own_code_ends_the_model(ending, loss, share):
    def trainer():
        return keras_cdm.attach(stack(layers.Dense(3), layers.Lambda(lambda z: ending(z))))

    whole = logged_variance(trainer(), lambda y, p: ops.sum(-y * p, axis=-1) * 99, ONE_HOT)
    assert 0 < logged_variance(trainer(), loss, ONE_HOT) == pytest.approx(share * whole, rel=0.01)


@eager_backend
def test_a_softmax_need_not_be_the_last_step():
    whole = logged_variance(keras_cdm.attach(classifier()), "categorical_crossentropy", ONE_HOT)
    trainer = keras_cdm.attach(stack(classifier(), layers.Lambda(lambda p: ops.log(p))))
    logged = logged_variance(trainer, lambda y, z: -ops.sum(y * z, axis=-1), ONE_HOT)
    assert 0 < logged == pytest.approx(whole)


@eager_backend
@pytest.mark.parametrize("weight, share", [([0.01], 0.01), (0.5, 0.5), ([5], 1)])
def test_the_logit_variance_shrinks_with_the_weight_of_the_loss(weight, share):
    loss, first, second = "kld", keras_cdm.attach(classifier()), keras_cdm.attach(classifier())
    logged = logged_variance(first, loss, ONE_HOT, loss_weights=weight)
    assert 0 < logged == pytest.approx(share * logged_variance(second, loss, ONE_HOT))


@pytest.mark.parametrize("compiled_loss, share", [(None, 16 / 27), ("kld", 1)])
def test_a_models_own_compute_loss_is_tried(compiled_loss, share, recwarn):
    class Own(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, *args, **kwargs):
            usual = super().compute_loss(x, y, y_pred, *args, **kwargs) if compiled_loss else 0
            return usual + ops.mean(squared_error(y, y_pred))

    whole = logged_variance(keras_cdm.attach(classifier()), "kld", ONE_HOT)
    trainer = keras_cdm.attach(Own([keras.Input((6,)), classifier()]))
    logged = logged_variance(trainer, compiled_loss, ONE_HOT)
    assert 0 < logged == pytest.approx(share * whole, rel=0.01)
    assert not any("Could not try" in str(warning.message) for warning in recwarn)


@eager_backend
def test_a_custom_step_tells_of_its_loss_by_compiling_the_trainer():
    plain, told = keras_cdm.attach(classifier()), keras_cdm.attach(classifier())
    told.compile(loss=squared_error)
    assert_close(second_loss(told, X, ONE_HOT), 16 / 27 * second_loss(plain, X, ONE_HOT), 0.01)


@eager_backend
def test_a_loss_that_cannot_be_tried_keeps_the_penalty_and_says_so():
    whole = logged_variance(keras_cdm.attach(classifier()), "categorical_crossentropy", ONE_HOT)
    with pytest.warns(UserWarning, match="Could not try your loss"):
        logged = logged_variance(keras_cdm.attach(classifier()), only_whole_batches, ONE_HOT)
    assert 0 < logged == pytest.approx(whole)


@eager_backend
def test_trying_a_loss_leaves_its_state_alone():
    rows = keras.Variable(0.0, trainable=False)

    def counting(y, p):
        rows.assign_add(len(y))
        return squared_error(y, p)

    logged_variance(keras_cdm.attach(classifier()), counting, ONE_HOT)
    trained = float(rows.numpy())
    rows.assign(0)
    compiled(classifier(), counting).fit(X, ONE_HOT, epochs=2, verbose=0)
    assert trained == float(rows.numpy()) > 0


@eager_backend
def test_compiling_again_measures_the_new_loss():
    trainers = [keras_cdm.attach(classifier()) for _ in range(2)]
    for trainer, loss in zip(trainers, [squared_error, "categorical_crossentropy"], strict=True):
        logged_variance(trainer, loss, ONE_HOT)
    first, second = (logged_variance(x, "categorical_crossentropy", ONE_HOT) for x in trainers)
    assert 0 < first == pytest.approx(second)


@pytest.mark.parametrize("loss", ["mse", losses.MeanAbsolutePercentageError()])
def test_regression_is_refused_by_layers_that_use_labels(loss):
    model = compiled(stack(layers.Dense(8), layers.Dense(1)), loss)
    for attempt in (
        lambda: keras_cdm.attach(model),
        lambda: keras_cdm.attach(model, keras_cdm.CDMRegularization()),
        lambda: keras_cdm.attach(stack(layers.Dense(1))).compile("sgd", loss),
        lambda: fit(compiled(keras_cdm.attach(keras.Sequential([layers.Dense(1)])), loss)),
    ):
        with pytest.raises(ValueError, match="regression loss"):
            attempt()
    assert keras_cdm.attach(model, keras_cdm.DeCovRegularization()).compiled
