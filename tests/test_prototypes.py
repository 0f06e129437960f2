"""The recommended layer: its formula, its state, and what `attach` tells it."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_cdm
from keras_cdm import backend
from keras_cdm.batches import prepare
from keras_cdm.prototypes import State, Task, prototype
from tests import reference
from tests.helpers import (
    assert_close,
    eager_backend,
    every_mode,
    only_on,
    sample,
    to_numpy,
    value_and_gradient,
)
from tests.models import LABELS, Subclassed, X, classifier, compiled, fit, weights_of

RANDOM = np.random.default_rng(0)
PROTOTYPES = RANDOM.normal(size=(5, 9)).astype("float32")
KERNEL = PROTOTYPES + RANDOM.normal(size=(5, 9)).astype("float32")
STATE = PROTOTYPES, np.array([0, 30, 100, 500, 7], "float32"), np.array(300, "float32")
ROWS, IDS = sample(14, 9, classes=4)  # the fifth class is absent
ROWS += 2 * PROTOTYPES[IDS]  # so that some rows, but not all, are nearest to their own
WEIGHTS = (RANDOM.random(14) * (np.arange(14) != 3)).astype("float32")
ONE_HOT = np.eye(5, dtype="float32")[IDS]
FORMS = {
    "ids": IDS,
    "unlabelled": np.where(np.arange(14) % 5, IDS, -1),
    "smoothed": 0.9 * ONE_HOT + 0.02,
    "mixed": 0.7 * ONE_HOT + 0.3 * np.roll(ONE_HOT, 1, 0),
    "multi-hot": np.maximum(ONE_HOT, np.roll(ONE_HOT, 1, 0)),
}


def task(batch, head, samples=0, capacity=1, scale=1):
    return Task(backend.constant(np.array(samples), batch.rows), capacity, head, scale)


def outcome(x, labels, weights=None, kernel=KERNEL, **options):
    batch = prepare(x, labels, weights, None, None)
    state = State(*(backend.constant(array, batch.rows) for array in STATE))
    head = None if kernel is None else backend.constant(kernel, batch.rows)
    return prototype(batch, state, task(batch, head, **options))


def assert_unchanged(state):
    for actual, expected in zip(state, STATE, strict=True):
        np.testing.assert_array_equal(to_numpy(actual), expected)


def value(x, labels, weights=None):
    return outcome(x, labels, weights)[0].value


def naive(rows, labels, weights=None):
    return reference.prototype(rows, labels, STATE, KERNEL.T, weights)


@every_mode
@pytest.mark.parametrize("form", FORMS)
def test_value_and_gradient(form, mode):
    actual, gradient = value_and_gradient(value, ROWS, FORMS[form], mode, weights=WEIGHTS)
    arguments = ROWS.astype("float64"), FORMS[form], WEIGHTS.astype("float64")
    assert_close(actual, naive(*arguments)[0])
    assert_close(gradient, reference.gradient(lambda *a: naive(*a)[0], *arguments))


def test_the_pull_waits_for_the_head_or_else_for_a_warm_up():
    def pull(kernel):
        return value_and_gradient(lambda *a: outcome(*a, kernel=kernel)[0].value, ROWS, IDS)

    whole, full = pull(PROTOTYPES)
    assert np.abs(full).max() > 1e-5 and not pull(-PROTOTYPES)[1].any()
    headless, gradient = pull(None)
    assert_close(headless, whole)
    rows = ROWS.astype("float64")
    assert_close(
        gradient, reference.gradient(lambda x: reference.prototype(x, IDS, STATE)[0], rows)
    )
    assert np.abs(gradient).max() < np.abs(full).max() / 2


@pytest.mark.parametrize("samples, capacity, scale", [(100, 1000, 1), (500, 10**6, 0.1)])
def test_it_fades_with_more_data_and_shrinks_with_the_loss(samples, capacity, scale):
    options = {"samples": samples, "capacity": capacity, "scale": scale}
    naive = functools.partial(reference.prototype, labels=IDS, state=STATE, **options)

    def of_kernel(kernel, labels):
        batch = prepare(ops.convert_to_tensor(ROWS), labels, None, None, None)
        state = State(*(backend.constant(array, batch.rows) for array in STATE))
        return prototype(batch, state, task(batch, kernel, **options))[0].value

    rows, kernel = ROWS.astype("float64"), KERNEL.astype("float64")
    actual, gradient = value_and_gradient(lambda *a: outcome(*a, **options)[0].value, ROWS, IDS)
    assert_close(actual, naive(rows, kernel=kernel.T)[0])
    assert_close(gradient, reference.gradient(lambda x: naive(x, kernel=kernel.T)[0], rows))
    expected = reference.gradient(lambda k: naive(rows, kernel=k.T)[0], kernel)
    assert_close(value_and_gradient(of_kernel, KERNEL, IDS)[1], expected)


@eager_backend
@pytest.mark.parametrize(
    "loss, share",
    [
        ("binary_crossentropy", 1 / 3),
        (keras.losses.BinaryFocalCrossentropy(), 1 / 24),
        (keras.losses.categorical_focal_crossentropy, 1 / 8),
        ({"classes": "MeanSquaredError"}, 1 / 3),
        (keras.losses.KLDivergence(), 1),
    ],
)
def test_attach_reads_the_scale_of_the_loss(loss, share):
    def penalty(loss):
        trainer = compiled(keras_cdm.attach(classifier()), loss)
        trainer(X, labels=np.eye(3, dtype="float32")[LABELS], training=True)
        return to_numpy(trainer.losses[0])

    assert_close(penalty(loss), share * penalty("categorical_crossentropy"))


@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_without_a_head_any_scale_gives_a_small_gradient(scale):
    rows = ROWS * np.float32(scale)
    _, gradient = value_and_gradient(lambda *a: outcome(*a, kernel=None)[0].value, rows, IDS)
    assert np.abs(gradient).max() < 1e-6


@pytest.mark.parametrize("form", FORMS)
def test_the_next_prototypes(form):
    expected = naive(ROWS.astype("float64"), FORMS[form], WEIGHTS)[1]
    for actual, part in zip(outcome(ROWS, FORMS[form], WEIGHTS)[1], expected, strict=True):
        assert_close(to_numpy(actual), part)


@pytest.mark.parametrize("seed, scale, shift", [(0, 1e-12, 0), (1, 1e12, 0), (2, 1, 1e3)])
def test_order_scale_and_shift_change_nothing(seed, scale, shift):
    order = np.random.default_rng(seed).permutation(14)
    x = (ROWS[order] * scale + shift).astype("float32")
    actual, gradient = value_and_gradient(value, x, IDS[order])
    assert_close(actual, naive(ROWS.astype("float64"), IDS)[0])
    expected = reference.gradient(lambda *a: naive(*a)[0], x.astype("float64"), IDS[order])
    assert_close(gradient, expected)


@only_on("torch")
@pytest.mark.parametrize("form", ["ids", "smoothed"])
def test_products_that_round_their_inputs_to_tf32(form, monkeypatch):
    import torch

    def rounded(tensor):
        mantissa, exponent = torch.frexp(tensor.detach())
        return tensor + (torch.ldexp((mantissa * 2**11).round(), exponent - 11) - tensor.detach())

    def matmul(left, right):
        result = rounded(left) @ rounded(right)
        if result.requires_grad:
            result.register_hook(rounded)  # the backward pass is a product too
        return result

    monkeypatch.setattr("keras_cdm.prototypes.matmul", matmul)
    actual, gradient = value_and_gradient(value, ROWS, FORMS[form])
    arguments = ROWS.astype("float64"), FORMS[form]
    assert_close(actual, naive(*arguments)[0], 1e-3)
    assert_close(gradient, reference.gradient(lambda *a: naive(*a)[0], *arguments), 1e-3)


@pytest.mark.parametrize("classes, rank", [(12, 9), (150, 9), (150, 2)])
def test_many_classes_in_many_or_few_dimensions(classes, rank):
    random = np.random.default_rng(0)
    prototypes = (random.normal(size=(classes, rank)) @ np.eye(rank, 9)).astype("float32")
    state, kernel = (prototypes, np.ones(classes, "float32"), STATE[2]), prototypes + 0.5

    def function(x, labels):
        batch = prepare(x, labels, None, None, None)
        *parts, head = (backend.constant(array, batch.rows) for array in (*state, kernel))
        return prototype(batch, State(*parts), task(batch, head))[0].value

    ids = ((ROWS - ROWS.mean(axis=0)) @ prototypes.T / np.linalg.norm(prototypes, axis=1)).argmax(1)
    expected = reference.gradient(
        lambda x: reference.prototype(x, ids, state, kernel.T)[0], ROWS.astype("float64")
    )
    assert_close(value_and_gradient(function, ROWS, ids)[1], expected)


@pytest.mark.parametrize("scale", [0, 1e-8, 1e-3])
def test_a_head_near_zero_gets_no_spike(scale):
    def of_kernel(kernel, labels):
        batch = prepare(ops.convert_to_tensor(ROWS), labels, None, None, None)
        state = State(*(backend.constant(array, batch.rows) for array in STATE))
        return prototype(batch, state, task(batch, kernel))[0].value

    unit = KERNEL / np.linalg.norm(KERNEL, axis=1, keepdims=True)
    usual, small = (value_and_gradient(of_kernel, unit * size, IDS)[1] for size in (1, scale))
    assert np.abs(small).max() <= 1.001 * np.abs(usual).max()


def test_a_batch_without_a_pair_is_penalised():
    assert_close(to_numpy(value(ROWS[:5], np.arange(5))), naive(ROWS[:5], np.arange(5))[0])


@pytest.mark.parametrize(
    "x, labels",
    [
        (ROWS, 0 * IDS),
        (ROWS, 0 * IDS - 1),
        (ROWS, IDS + 2),
        (ROWS, IDS + 0.5),
        (ROWS, 3 * ONE_HOT + 1),
        (0 * ROWS + 7, IDS),
        (ROWS[:1], IDS[:1]),
        (ROWS[:0], IDS[:0]),
    ],
)
def test_an_undefined_batch_is_skipped_and_forgotten(x, labels):
    labels = labels.astype("float32")
    actual, gradient = value_and_gradient(value, x, labels)
    penalty, updated = outcome(x, labels)
    assert actual == 0 and not gradient.any() and penalty.skip
    assert_unchanged(updated)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_is_passed_on_but_not_remembered(bad):
    x = np.where(np.arange(14)[:, None] == 3, bad, ROWS).astype("float32")
    penalty, updated = outcome(x, IDS)
    assert np.isnan(to_numpy(penalty.value)) and not penalty.skip
    assert_unchanged(updated)
    actual, gradient = value_and_gradient(value, x, IDS, weights=WEIGHTS)  # its weight is 0
    assert_close(actual, naive(ROWS, IDS, WEIGHTS)[0])
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("outputs", [3, 1])
def test_fit_follows_the_naive_steps(outputs):
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(12, "tanh", use_bias=False), layers.Dense(outputs, use_bias=False)]
    model, labels = keras.Sequential([keras.Input((6,)), *stack]), LABELS % max(outputs, 2)
    model.compile(keras.optimizers.SGD(20.0), lambda y, z: 0 * z[:, 0])
    weights = weights_of(model).astype("float64")
    state = np.zeros((max(outputs, 2), 12)), np.zeros(max(outputs, 2)), 0

    def step(weights):
        kernel = weights[72:].reshape(12, outputs) * (1 if outputs > 1 else np.array([-1, 1]))
        rows, samples = np.tanh(X @ weights[:72].reshape(6, 12)), min(state[1].sum(), 22)
        return reference.prototype(rows, labels, state, kernel, None, samples, len(weights))

    values = []
    for _ in range(3):
        penalty, updated = step(weights)
        weights = weights - 20 * 4 * reference.gradient(lambda w: step(w)[0], weights)
        values, state = [*values, 4 * penalty], updated
    history = fit(keras_cdm.attach(model), y=labels, batch_size=22, epochs=3, validation_split=0)
    assert_close(np.array(history["loss"]), values)
    assert_close(weights_of(model), weights)


def test_only_training_changes_the_prototypes():
    trainer = compiled(keras_cdm.attach(classifier()))
    [layer] = trainer.regularizers.values()
    trainer.evaluate(X, LABELS, verbose=0), trainer.predict(X, verbose=0)
    assert layer.prototypes.shape == (3, 12) and not layer.prototypes.numpy().any()


@pytest.mark.parametrize("kind", [classifier, Subclassed])
def test_a_head_on_frozen_features_is_left_alone(kind):
    def train(wrap):
        keras.utils.set_random_seed(0)
        (model := kind())(X)
        model.get_layer("hidden").trainable = False
        fit(compiled(wrap(model)))
        return weights_of(model)

    with pytest.warns(UserWarning, match="trains nothing"):
        np.testing.assert_allclose(train(keras_cdm.attach), train(lambda m: m), atol=1e-6)


def test_a_convolutional_head_counts_as_the_sum_of_its_taps():
    head, maps = layers.Conv1D(3, 2), RANDOM.normal(size=(22, 4, 5)).astype("float32")
    stack = [layers.Dense(9), layers.Dropout(0.5), head, layers.GlobalAveragePooling1D()]
    trainer = keras_cdm.attach(keras.Sequential([keras.Input((4, 5)), *stack]))
    [layer] = trainer.regularizers.values()
    layer.prototypes.assign(PROTOTYPES[:3])
    trainer(maps, labels=LABELS, training=True)
    rows, kernel = to_numpy(stack[0](maps)).mean(axis=1), head.kernel.numpy().sum(axis=0)
    expected = 4 * reference.prototype(rows, LABELS, (PROTOTYPES[:3], np.zeros(3), 0), kernel)[0]
    assert_close(to_numpy(trainer.losses[0]), expected)


@pytest.mark.parametrize("kind", [classifier, Subclassed])
def test_a_weight_file_resumes_the_prototypes_or_starts_them_afresh(kind, tmp_path):
    def make(*regularizer):
        (model := kind())(X)
        return keras_cdm.attach(model, *regularizer)

    path, first, second = tmp_path / "a.weights.h5", compiled(make()), make()
    fit(first)
    first.save_weights(path)
    second.load_weights(path)
    [saved], [loaded] = first.regularizers.values(), second.regularizers.values()
    assert saved.prototypes.numpy().any()
    np.testing.assert_array_equal(loaded.prototypes.numpy(), saved.prototypes.numpy())
    assert loaded.seen.numpy().tolist() == np.bincount(LABELS).tolist()
    assert loaded.steps.numpy() == first.optimizer.iterations.numpy() > 0
    for _ in range(2):  # as before an epoch, and again after `evaluate`
        second.reset_metrics()
        assert loaded.epochs.numpy().tolist() == [len(X), len(X)]
    (other := make(keras_cdm.CDMRegularization())).load_weights(path)
    other.save_weights(path)
    second.load_weights(path)
    assert not loaded.prototypes.numpy().any() and loaded.steps.numpy() == 0


@pytest.mark.parametrize("rows", [False, True])
def test_by_hand_it_is_the_named_site(rows):
    make = functools.partial(keras_cdm.PrototypeRegularization, name="ours")
    y = np.eye(3, dtype="float32")[LABELS] if rows else LABELS
    loss = "categorical_crossentropy" if rows else "sparse_categorical_crossentropy"
    by_hand = classifier(make(classes=None if rows else 3), y.shape[1:])
    attached = keras_cdm.attach(classifier(), {"hidden": make()})
    expected = fit(compiled(attached, loss), y=y)
    actual = fit(compiled(by_hand, loss), [X, y], y)
    assert actual == {key: pytest.approx(values) for key, values in expected.items()}
    assert keras_cdm.detach(by_hand).count_params() == attached.original.count_params()


def test_the_config_stores_every_argument():
    arguments = {"factor": 3, "classes": 7, "data_format": "channels_first", "synchronized": False}
    config = keras_cdm.PrototypeRegularization(**arguments).get_config()
    copy = keras_cdm.PrototypeRegularization.from_config(config)
    assert arguments.items() <= copy.get_config().items()


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="Pass `classes=`"):
        classifier(keras_cdm.PrototypeRegularization())
    with pytest.raises(ValueError, match=r"layer\(\[activations, labels\]\)"):
        keras_cdm.PrototypeRegularization()(keras.Input((4,)))
    layer = keras_cdm.PrototypeRegularization()
    trainer = keras_cdm.attach(classifier(), {"hidden": layer, "classes": layer})
    with pytest.raises(ValueError, match="built for 12 units and 3 classes. Received: 3 units"):
        trainer(X, labels=LABELS, training=True)


@only_on("torch")
@pytest.mark.parametrize("form", ["ids", "mixed"])
def test_torch_compiles_one_graph(form):
    import torch

    def function(x, labels, state):
        batch = prepare(x, labels, None, None, None)
        known = Task(state[0, 1], 100, state + 1)
        return prototype(batch, State(state, state[:, 0] ** 2, state[0, 0]), known)[0].value

    arguments = list(map(ops.convert_to_tensor, (ROWS, FORMS[form], PROTOTYPES)))
    whole = torch.compile(function, backend="eager", fullgraph=True, dynamic=False)
    assert float(whole(*arguments)) == pytest.approx(float(function(*arguments)))
