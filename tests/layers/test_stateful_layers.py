"""The two recommended layers, placed by hand, against their equations."""

import functools

import keras
import numpy as np
import pytest
from keras import ops

import keras_cdm
from tests import reference
from tests.helpers import (
    MODES,
    assert_close,
    eager_backend,
    every_mode,
    only_on,
    sample,
    to_numpy,
    value_and_gradient,
)
from tests.models import LABELS, X, cdm, classifier, compiled, fit

KINDS = {
    "prototypes": functools.partial(keras_cdm.PrototypeRegularization, classes=5),
    "logits": keras_cdm.LogitVarianceRegularization,
}
both = pytest.mark.parametrize("kind", KINDS)

ROWS, IDS = sample(14, 5, classes=4)  # the fifth class is absent
WEIGHTS = (3 * np.random.default_rng(0).random(14) * (np.arange(14) != 3)).astype("float32")
ONE_HOT = np.eye(5, dtype="float32")[IDS]
FORMS = {
    "ids": IDS,
    "unlabelled": np.where(np.arange(14) % 5, IDS, -1),
    "smoothed": 0.9 * ONE_HOT + 0.02,
    "mixed": 0.7 * ONE_HOT + 0.3 * np.roll(ONE_HOT, 1, 0),
    "tags": np.maximum(ONE_HOT, np.roll(ONE_HOT, 1, 0)) * (np.arange(14) != 6)[:, None],
}


def history_of(labels, rows=ROWS):
    """Earlier batches in which the classes are uneven, and one passes the 8 rows of its mean."""
    random = np.random.default_rng(1)
    picks = random.choice(np.flatnonzero(IDS != 3), (3, 14))
    picks[:, :4] = picks[0, 0]
    noise = random.normal(size=(3, *rows.shape)).astype("float32")
    return [(rows[p] + n, labels[p], WEIGHTS) for p, n in zip(picks, noise, strict=True)]


def trained(kind, history, **options):
    layer = KINDS[kind](**options)
    for x, labels, weights in history:
        layer([x, labels], sample_weight=weights, training=True)
    return layer


def frozen_loss(layer):
    """The layer's loss, with its state left as it is."""
    state = [ops.convert_to_tensor(x.numpy()) for x in layer.non_trainable_variables]

    def loss(x, labels, **kwargs):
        options = {"training": True, "return_losses": True, **kwargs}
        return layer.stateless_call([], state, [x, labels], **options)[-1][0]

    return loss


def naive(kind, history, sigmoid=False):
    """The loss that the manual gives for the default factor."""
    if kind == "logits":
        return lambda x, y, w=None: 0.4 * reference.logit_variance(x, y, history, w, sigmoid)
    prototypes = np.zeros((5, 5))
    for x, y, w in history:
        prototypes = reference.prototype(x.astype("float64"), y, prototypes, w, sigmoid)[1]
    return lambda x, y, w=None: 0.75 * reference.prototype(x, y, prototypes, w, sigmoid)[0]


def assert_matches(layer, expected, x, labels, *mode):
    value, gradient = value_and_gradient(
        frozen_loss(layer), x, labels, *mode, sample_weight=WEIGHTS
    )
    assert_close(value, expected(x.astype("float64"), labels, WEIGHTS))
    assert_close(gradient, reference.gradient(expected, x.astype("float64"), labels, WEIGHTS))


@both
@pytest.mark.parametrize("form", FORMS)
@eager_backend
def test_value_and_gradient(kind, form):
    history = history_of(FORMS[form])
    expected = naive(kind, history, sigmoid=form == "tags")
    assert_matches(trained(kind, history), expected, ROWS, FORMS[form])


@both
@every_mode
@pytest.mark.parametrize("sigmoid", [False, True])
def test_told_the_kind_of_head_and_compiled(kind, mode, sigmoid):
    history = history_of(ONE_HOT)
    layer = trained(kind, history, sigmoid=sigmoid)
    assert_matches(layer, naive(kind, history, sigmoid), ROWS, ONE_HOT, mode)


@both
def test_a_batch_of_single_tags_does_not_undo_the_sigmoids(kind):
    history = history_of(FORMS["tags"])
    assert_matches(trained(kind, history), naive(kind, history, True), ROWS, ONE_HOT)


@pytest.mark.parametrize("soft", [False, True])
@eager_backend
def test_one_logit_stands_for_two(soft):
    labels = (0.8 * (IDS % 2) + 0.1 if soft else IDS % 2).astype("float32")
    history = history_of(labels, ROWS[:, :1])
    layer = trained("logits", history, sigmoid=soft or None)
    assert_matches(layer, naive("logits", history), ROWS[:, :1], labels)


@eager_backend
def test_values_worked_out_by_hand():
    x, labels = np.array([[1, -1], [-1, 1]], "float32"), np.array([0, 1])
    layer = trained("logits", [(x, labels, None)])
    assert_close(to_numpy(frozen_loss(layer)(3 * x, labels)), 0.4 * np.log(5))
    layer = trained("prototypes", [(x, labels, None)], classes=2)  # the logits are ±1.5 ln 10
    assert_close(to_numpy(frozen_loss(layer)(3 * x, labels)), 0.75 * np.log(1.001), 1e-3)


@eager_backend
def test_the_prototypes_update_and_balance_worked_out_by_hand():
    x, labels = np.array([[5], [5], [5], [1]], "float32"), np.array([0, 0, 0, 1])
    layer = trained("prototypes", [(x, labels, None)], classes=3)
    # The standardized rows are (1, 1, 1, −3) / √3. With no prototypes yet, every p is 1 / 3.
    first = np.array([3, -3, 0]) / (4 * np.sqrt(3))
    assert_close(layer.prototypes.numpy()[:, 0], first)
    balance = 2 - 0.75 * np.log2(3)  # the entropy of a quarter, in bits
    assert_close(to_numpy(layer.losses[0]), 0.75 * balance**2 * np.log(3))

    # Now p is all but right, so there is nothing to learn. Only the batch's classes fade.
    layer.prototypes.assign([[2], [-2], [0]])
    layer([np.array([[1], [-1]], "float32"), np.array([0, 1])], training=True)
    np.testing.assert_allclose(layer.prototypes.numpy()[:, 0], [1.8, -1.8, 0], atol=0.02)


@eager_backend
def test_the_logit_variances_memory_and_evenness_worked_out_by_hand():
    def batch(first, second, logit):
        labels = np.repeat([0, 1], [first, second])
        return np.tile([logit, -logit], (len(labels), 1)).astype("float32"), labels, None

    layer = trained("logits", [batch(14, 2, 0), batch(2, 0, 5)])
    assert_close(layer.means.numpy()[0], [1, -1])  # 8 remembered rows at 0, and 2 new ones at 5
    evenness = 2 / (1 / 24 + 1 / 10) / 17  # the counts are 16 and 2, each plus 8
    loss = frozen_loss(layer)(*batch(1, 0, 3)[:2])
    assert_close(to_numpy(loss), 0.4 * evenness**2 * np.log(1 + 2**2))


@eager_backend
def test_sigmoids_worked_out_by_hand():
    """Two outputs, each yes in one row and no in the other, and a row that is unlabelled."""
    x = np.array([[4, -2], [-4, 2], [9, 9]], "float32")
    labels = np.array([[1, 0], [0, 1], [-1, -1]], "float32")
    layer = trained("logits", [(x, labels, None)], sigmoid=True)
    assert_close(layer.sigmoid_means.numpy()[:, 0], np.array([[2, 1], [-2, -1]]))
    expected = 0.4 * (np.log(1 + 4**2) + np.log(1 + 2**2)) / 2
    assert_close(to_numpy(frozen_loss(layer)(3 * x, labels)), expected)
    # A soft label counts for the nearer class, and a count above 1 as a yes.
    layer = trained("logits", [(x, np.array([[0.8, 0.1], [3, 0], [0, 0]]), None)], sigmoid=True)
    assert layer.counts.numpy()[:, 0].tolist() == [[2, 0], [1, 3]]


@eager_backend
def test_a_negative_label_for_one_sigmoid_is_unlabelled():
    layer = trained("logits", [(ROWS[:3, :1], np.array([0, 1, -1]), None)], sigmoid=True)
    assert layer.counts.numpy()[0, 0].tolist() == [1, 1]


@eager_backend
def test_the_prototypes_are_sharper_among_more_than_ten_classes():
    x, labels = np.array([[1], [-1]], "float32"), np.array([0, 1])
    layer = trained("prototypes", [(x, labels, None)], classes=100)
    layer.prototypes.assign(np.eye(100, 1) - np.eye(100, 1, -1))
    expected = 0.75 * np.log(1 + (98 + 100**-1.5) / 100**1.5)  # the other 98 logits are 0
    assert_close(to_numpy(frozen_loss(layer)(x, labels)), expected)


@pytest.mark.parametrize("seed, scale, shift", [(0, 1e-10, 0), (1, 1e12, 0), (2, 1, 1e2)])
@eager_backend
def test_order_scale_and_shift_do_not_change_the_prototypes_penalty(seed, scale, shift):
    loss = frozen_loss(trained("prototypes", history_of(IDS)))
    order = np.random.default_rng(seed).permutation(14)
    value, gradient = value_and_gradient(loss, ROWS, IDS)
    actual = value_and_gradient(loss, (ROWS[order] * scale + shift).astype("float32"), IDS[order])
    assert_close(actual[0], value)
    assert_close(actual[1] * scale, gradient[order])


@both
def test_masks_and_half_precision(kind):
    loss = frozen_loss(trained(kind, history_of(IDS)))
    rows = ROWS.astype("float16")
    steps = np.stack([rows, np.full_like(rows, np.nan), rows], axis=1)
    mask = np.tile([True, False, True], (14, 1))
    value, gradient = value_and_gradient(loss, steps, IDS, mask=mask)
    expected = value_and_gradient(loss, rows.astype("float32"), IDS)
    assert_close(value, expected[0])
    assert_close(gradient.sum(axis=1), expected[1], 2e-3)


def state_of(layer):
    return np.concatenate([variable.numpy().ravel() for variable in layer.weights])


@both
@pytest.mark.parametrize("labels", [IDS + 0.5, IDS + 3, -1 - IDS, ROWS], ids=range(4))
@eager_backend
def test_targets_that_are_not_classes_are_skipped_and_not_remembered(kind, labels):
    layer = trained(kind, history_of(IDS))
    before = state_of(layer)
    value, gradient = value_and_gradient(frozen_loss(layer), ROWS, labels)
    layer.log.reset_state()
    layer([ROWS, labels], training=True)
    assert value == 0 and not gradient.any() and (state_of(layer) == before).all()
    with pytest.warns(UserWarning, match="trains nothing"):  # there are no weights here
        assert to_numpy(layer.log.result()[f"{layer.name}_skipped"]) == 1


@pytest.mark.parametrize("x, labels", [(ROWS, 0 * IDS), (0 * ROWS + 0.3, IDS), (ROWS[:0], IDS[:0])])
def test_prototypes_skip_one_class_or_equal_rows(x, labels):
    layer = trained("prototypes", history_of(IDS))
    value, gradient = value_and_gradient(frozen_loss(layer), x, labels)
    assert value == 0 and not gradient.any()
    before = state_of(layer)
    layer([x, labels], training=True)
    assert (state_of(layer) == before).all()


@both
@eager_backend
def test_the_label_of_a_row_without_weight_is_not_read(kind):
    loss = functools.partial(frozen_loss(trained(kind, history_of(IDS))), sample_weight=WEIGHTS)
    assert to_numpy(loss(ROWS, np.where(WEIGHTS > 0, IDS, 255))) == to_numpy(loss(ROWS, IDS)) != 0


@both
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_is_passed_on_but_not_remembered(kind, bad):
    history = history_of(IDS)
    layer, x = trained(kind, history), np.where(np.arange(14)[:, None] == 3, bad, ROWS)
    before, x = state_of(layer), x.astype("float32")
    for labels in (IDS, IDS + 0.5):  # even in a batch that would be skipped
        layer([x, labels], training=True)
        assert np.isnan(to_numpy(layer.losses[0])) and (state_of(layer) == before).all()
    value, gradient = value_and_gradient(frozen_loss(layer), x, IDS, sample_weight=WEIGHTS)
    assert_close(value, naive(kind, history)(ROWS, IDS, WEIGHTS))  # that row's weight is 0
    assert np.isfinite(gradient).all() and gradient.any()


@both
def test_by_hand_it_logs_what_it_adds_and_resumes_from_a_file(kind, tmp_path):
    inputs, labels = [keras.Input((6,)), keras.Input((5,))], np.eye(5, dtype="float32")[LABELS]
    layer = KINDS[kind](3.0, name="ours")
    model = keras.Model(inputs, layer([keras.layers.Dense(5)(inputs[0]), inputs[1]]))
    compiled(model, "mse", loss_weights=[0], jit_compile=MODES[-1] == "xla")
    history = fit(model, [X, labels], labels, batch_size=11, epochs=2)
    assert history["loss"][1] == pytest.approx(3 * history["ours_penalty"][1]) != 0
    before = state_of(layer)
    assert model.evaluate([X, labels], labels, verbose=0) == 0 and (state_of(layer) == before).all()
    model.save(tmp_path / "model.keras")
    assert (state_of(keras.saving.load_model(tmp_path / "model.keras").layers[-1]) == before).all()


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="Pass `classes=`"):
        classifier(keras_cdm.PrototypeRegularization())
    for kind in KINDS.values():
        with pytest.raises(ValueError, match=r"layer\(\[activations, labels\]\)"):
            kind()(keras.Input((4,)))
    with pytest.raises(ValueError, match="one output for each class"):
        KINDS["logits"]()([X, ONE_HOT[LABELS]])
    layer = keras_cdm.PrototypeRegularization()
    trainer = keras_cdm.attach(classifier(), {"hidden": layer, "classes": layer})
    with pytest.raises(ValueError, match="built for 12 units and 3 classes. Received: 3 units"):
        trainer(X, labels=LABELS, training=True)
    with pytest.raises(ValueError, match="`factor` is for the default"):
        keras_cdm.attach(classifier(), cdm(), factor=2)


@only_on("torch")
@both
@pytest.mark.parametrize("form", ["ids", "tags"])
def test_torch_never_waits_for_a_value(kind, form):
    import torch

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert function.__name__ not in ("item", "__bool__", "__float__", "nonzero", "tensor")
            assert function is not torch.as_tensor or torch.is_tensor(args[0])
            return function(*args, **(kwargs or {}))

    layer = trained(kind, history_of(FORMS[form]))
    x, labels = map(ops.convert_to_tensor, (ROWS, FORMS[form]))
    with Watch():
        layer([x.requires_grad_(), labels], training=True)
    layer.losses[0].backward()
    assert x.grad.any()
