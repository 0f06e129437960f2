"""`fit_head`, against scikit-learn's discriminant, on every kind of model and data."""

import tracemalloc

import keras
import numpy as np
import pandas
import pytest
from keras import layers
from scipy import sparse, special
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge

import keras_cdm
from keras_cdm.attachment import discriminant
from tests import reference
from tests.attachment.test_attach import data_source
from tests.helpers import assert_close, eager_backend, sample, to_numpy
from tests.models import LABELS, Subclassed, X, classifier, compiled, fit


def stack(*parts, shape=(6,)):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape), *parts])


def fitted(model, *data, **options):
    keras_cdm.fit_head(model, *(data or (X, LABELS)), **options)
    return np.vstack([np.squeeze(array) for array in model.get_weights()[-2:]])


def linear(x=X, y=LABELS, outputs=3, **options):
    """The kernel, and under it the bias, of a head that takes `x` itself."""
    return fitted(stack(layers.Dense(outputs), shape=x.shape[1:]), x, y, **options)


@pytest.mark.parametrize("size, units", [(30, 6), (12, 40), (1500, 6)])
@eager_backend
def test_two_classes_get_the_shrunk_discriminant_with_logits_of_deviation_1(size, units):
    x, y = sample(size, units, classes=2)
    x += 9 * np.eye(2, units, dtype="float32")[y]
    shrinkage = 1 / (1 + np.sqrt(size / units))
    lda = LinearDiscriminantAnalysis("lsqr", shrinkage=shrinkage).fit(x, y)
    expected, weights = np.outer(lda.decision_function(x), [-1, 1]), linear(x, y, 2, batch_size=500)
    assert_close(x @ weights[:-1] + weights[-1], expected / expected.std())


@eager_backend
def test_small_logits_are_not_scaled_up():
    y = (np.arange(200) % 3 == 0).astype("int32")
    x = np.random.default_rng(0).normal(0.2 * y[:, None], size=(200, 6))
    lda = LinearDiscriminantAnalysis("lsqr", shrinkage=1 / (1 + np.sqrt(200 / 6))).fit(x, y)
    weights = linear(x, y, 2, batch_size=200)
    assert_close(np.diff(x @ weights[:-1] + weights[-1])[:, 0], lda.decision_function(x))


@eager_backend
def test_class_means_are_levelled_by_the_dimensions_that_they_span():
    means = np.array([[2, 0], [-2, 0], [0, 1], [0, -1]])
    x = (means[:, None] + 0.1 * np.sign(means)).reshape(16, 2)  # C_class is a multiple of I
    weights = linear(x, np.arange(16) // 4, outputs=5)
    dimensions = (8 + 2) ** 2 / (8**2 + 2**2)  # from the means' sum of squares along each axis
    assert_close(weights[0, 0] / weights[1, 2], 2 ** (1 - (1 - 1 / dimensions) ** 2))
    assert weights[:, 4].tolist() == [0, 0, -1]  # the class with no sample


@eager_backend
def test_logits_are_centred_and_scaled_however_the_classes_lie():
    y = np.arange(300) % 3
    x = np.random.default_rng(0).normal(np.array([[0, 0], [9, 30], [90, 0]])[y], 3)
    weights = linear(x, y, batch_size=300)
    logits = x @ weights[:-1] + weights[-1]
    np.testing.assert_allclose(logits.sum(axis=1), 0, atol=1e-4)
    assert_close(np.sqrt(np.mean(logits**2)), 1)


@pytest.mark.parametrize("rows", [3, 22])
@eager_backend
def test_the_features_scale_does_not_change_the_kernels_direction(rows):
    x, y = X[:rows], np.arange(rows) % 3
    kernels = [linear(scale * x, y)[:-1] for scale in (1e-9, 1e9)]
    assert_close(*(kernel / np.linalg.norm(kernel) for kernel in kernels))


@pytest.mark.parametrize("layout", ["along a line", "of uneven lengths"])
@eager_backend
def test_many_classes_are_told_apart_as_well_as_by_logistic_regression(layout):
    random, y = np.random.default_rng(0), np.arange(3000) % 10
    if layout == "along a line":
        x = random.normal(3 * np.outer(y, np.eye(12)[0]))
    else:  # a sample's length varies, as in a network's features
        x = np.eye(10, 12)[y] * np.linspace(2, 6, 10)[y, None] * random.exponential(size=(3000, 1))
        x += random.normal(0, 0.5, x.shape)
    weights = linear(x[:1000], y[:1000], 10, batch_size=500)
    accuracy = np.mean((x[1000:] @ weights[:-1] + weights[-1]).argmax(axis=1) == y[1000:])
    assert (
        accuracy
        > LogisticRegression(solver="newton-cholesky")
        .fit(x[:1000], y[:1000])
        .score(x[1000:], y[1000:])
        - 0.02
    )


@pytest.mark.parametrize("outputs", [1, 2])
@eager_backend
def test_a_rare_class_gets_a_fitting_bias(outputs):
    y = (np.arange(4000) % 50 == 0).astype("int32")
    x = np.random.default_rng(0).normal(0.5 * y[:, None], size=(4000, 6))
    model = stack(layers.Dense(outputs, "sigmoid" if outputs == 1 else "softmax"))
    keras_cdm.fit_head(model, x, y, batch_size=1000)
    p = to_numpy(model(x))[:, -1]
    assert p.mean() == pytest.approx(0.02, rel=0.25) and p[y == 1].mean() > 2 * p[y == 0].mean()


@eager_backend
def test_one_sample_a_class_and_a_class_with_none():
    weights = linear(X[:3], np.array([0, 1, 3]), outputs=4)
    p = special.softmax(X[:3] @ weights[:-1] + weights[-1], axis=1)
    assert p.argmax(axis=1).tolist() == [0, 1, 3] and 1e-3 < p[:, 2].min() < p[:, 2].max() < 0.2


@pytest.mark.parametrize("kind", ["tf.data", "PyDataset", "DataLoader"])
def test_datasets(kind):
    assert_close(fitted(classifier(), data_source(kind)), fitted(classifier()))


@eager_backend
def test_other_forms_of_arrays_labels_and_weights():
    expected, rows = linear(), np.eye(3)[LABELS]
    table = pandas.DataFrame(X).astype({0: object}).set_axis(range(22, 0, -1))
    for x, y in [(table, pandas.Series(LABELS)), (sparse.coo_matrix(X), rows), (X, [*LABELS])]:
        assert_close(linear(x, y), expected)
    x, y = np.vstack([X, np.nan * X[:2]]), np.append(LABELS, [-1, 9])
    assert_close(linear(x, y, sample_weight=np.append(np.full(23, 1e-3), 0)), expected)
    model = compiled(
        stack(layers.Dense(3)), keras.losses.SparseCategoricalCrossentropy(ignore_class=9)
    )
    assert_close(fitted(model, x, y), expected)
    x, y = sample(3000, 6)  # so many that the shrinkage, which counts samples, hardly differs
    twice = np.r_[np.arange(3000), np.flatnonzero(y == 0)]
    weighted = linear(x, y, sample_weight=1.0 + (y == 0), batch_size=999)
    assert_close(weighted, linear(x[twice], y[twice], batch_size=999), 0.02)


@pytest.mark.parametrize("kind", ["trainer", "subclassed", "dropout", "convolution", "two outputs"])
def test_models_get_the_head_of_their_features_and_keep_all_else(kind):
    body, options, y = layers.Dense(12, "tanh", name="hidden"), {}, LABELS
    if kind == "subclassed":
        model = Subclassed(rate=0.5)
        body = model.hidden
    elif kind == "convolution":
        model = stack(body, layers.Reshape((2, 6)), layers.Conv1D(3, 1), layers.GlobalAvgPool1D())
    elif kind == "two outputs":
        hidden = body(inputs := keras.Input((6,)))
        model = keras.Model(inputs, [layers.Dense(units)(hidden) for units in (1, 3)])
        options, y = {"target": 1}, [X[:, 0], LABELS]
    else:
        model = stack(body, layers.Dropout(0.5), layers.Dense(3, "softmax"))
        model = keras_cdm.attach(model) if kind == "trainer" else model
    before = model.get_weights()[:-2]
    actual = fitted(model, X, y, batch_size=8, **options)
    rows = to_numpy(body(X)) * (2 if kind == "subclassed" else 1)
    assert_close(actual, linear(rows.reshape(22, 2, 6).mean(1) if kind == "convolution" else rows))
    np.testing.assert_equal(model.get_weights()[: len(before)], before)


def test_logits_are_twice_as_large_after_blocks():
    x = X + 99 * np.eye(3, 6, dtype="float32")[LABELS]
    model = stack(layers.Reshape((1, 6)), layers.Conv1D(32, 1), layers.Flatten(), layers.Dense(3))
    keras_cdm.fit_head(model, x, LABELS)
    assert to_numpy(model(x)).std() == pytest.approx(2, rel=1e-2)


@eager_backend
@pytest.mark.parametrize("size", [40, 400])
def test_one_huge_unit_does_not_drown_the_others(size):
    random, y = np.random.default_rng(0), np.arange(2000) % 5
    x = random.normal(np.eye(5, 60)[y] * 4) * np.append(np.ones(59), 1e4)
    weights = linear(x[:size], y[:size], 5, batch_size=400)
    assert np.mean((x @ weights[:-1] + weights[-1]).argmax(axis=1) == y) > 0.9


@pytest.mark.parametrize("units, classes", [(200, 10), (40, 40)])
@eager_backend
def test_small_features_get_a_kernel_no_larger_than_a_new_layers(units, classes):
    x, y = sample(300, units, classes)
    model = stack(layers.Dense(classes), shape=(units,))
    new = np.linalg.norm(model.get_weights()[0])
    small, large = fitted(model, x / 1000, y), linear(x, y, classes)
    assert np.linalg.norm(small[:-1]) == pytest.approx(new, rel=0.03)
    chosen = [(a @ w[:-1] + w[-1]).argmax(axis=1) for a, w in [(x / 1000, small), (x, large)]]
    assert np.array_equal(*chosen)


@eager_backend
def test_a_head_with_no_bias_still_tells_the_classes_apart():
    x, model = 30 + X + 9 * np.eye(3, 6)[LABELS], stack(layers.Dense(3, use_bias=False))
    keras_cdm.fit_head(model, x, LABELS)
    assert (to_numpy(model(x)).argmax(axis=1) == LABELS).all()


@eager_backend
def test_a_missing_bias_goes_where_a_ridge_regression_finds_a_constant():
    x = 0.5 + X
    model = stack(layers.Dense(3, use_bias=False))
    keras_cdm.fit_head(model, x, LABELS)
    ridge = np.sqrt(6 / 22) * np.trace(reference.covariances(x, LABELS)[1]) / 6
    one = Ridge(22 * ridge, fit_intercept=False).fit(x, np.ones(22)).coef_
    weights = linear(x)
    assert_close(model.get_weights()[0] - weights[:-1], np.outer(one, weights[-1]))


@pytest.mark.parametrize("state", ["new", "trained", "frozen"])
def test_only_a_new_batch_norm_is_read_as_training_will_see_it(state):
    x = X * np.geomspace(0.1, 10, 6).astype("float32") + 5
    model = stack(norm := layers.BatchNormalization(trainable=state != "frozen"), layers.Dense(3))
    if state == "trained":
        norm(x, training=True)
    before = norm.get_weights()
    actual = fitted(model, x, LABELS)
    np.testing.assert_equal(norm.get_weights(), before)
    assert_close(actual, linear(to_numpy(norm(x, training=state == "new"))), 1e-3)


@eager_backend
def test_memory_does_not_grow_with_the_samples():
    def peak(batches):
        moments, rows = discriminant.Moments(64, 3), np.ones((100, 64))
        tracemalloc.start()
        for _ in range(batches):
            moments.add(rows, np.ones((100, 3)))
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(400)[0] < 1.2 * peak(40)[0]


@eager_backend
def test_errors_name_the_cause_and_change_nothing(monkeypatch):
    import tensorflow as tf

    def head(*arguments, **options):
        return stack(layers.BatchNormalization(), layers.Dense(*arguments, **options))

    wide = stack(layers.Reshape((3, 2)), layers.Conv1D(3, 3), layers.Flatten())
    by_step = layers.Reshape((3, 2)), layers.Dense(3)
    normalized = stack(layers.Dense(3), layers.BatchNormalization())
    normalized(X, training=True)
    inputs = keras.Input((6,))
    with_skip = keras.Model(inputs, layers.Dense(3)(inputs) + inputs[:, :3])
    order = np.argsort(LABELS)
    by_class = tf.data.Dataset.from_tensor_slices((X[order], LABELS[order])).batch(4)
    endless = tf.data.Dataset.from_tensors((X, LABELS)).repeat()
    for model, data, message in [
        (compiled(head(1), "mse"), (X, LABELS % 2), "regression loss"),
        (head(1), (X, LABELS / 3), "not regression targets"),
        (head(2), (X, LABELS), "ids from 0 to 1"),
        (head(3), (X, X[:, :3]), "several tags, or quantities"),
        (head(3, "sigmoid"), (X, np.eye(3)[LABELS]), "3 sigmoids"),
        (head(3, "relu"), (X, LABELS), "activation other than"),
        (head(3, lora_rank=1), (X, LABELS), "LoRA"),
        (wide, (X, LABELS), "1 × 1 convolution"),
        (stack(layers.Dense(5), layers.Lambda(lambda z: z[:, :3])), (X, LABELS), "3 outputs"),
        (stack(*by_step, layers.GlobalMaxPool1D()), (X, LABELS), "does not average"),
        (stack(*by_step, layers.Cropping1D((0, 2)), layers.Flatten()), (X, LABELS), "not average"),
        (with_skip, (X, LABELS), "adds another tensor"),
        (normalized, (X, LABELS), "statistics of the old head"),
        (head(3), (by_class,), "Shuffle the samples"),
        (head(3), (endless,), "data that ends"),
        (head(3), (iter([(X, LABELS)]),), "data that ends"),
        (head(3), (X,), "labels=None"),
        (head(3), (X, LABELS[1:]), r"lengths \[21, 22\]"),
        (head(3), (X, 0 * LABELS), "two classes"),
        (head(3), (X, LABELS.astype(str)), "must be numbers"),
        (head(3), (0 * X, LABELS), "same features"),
        (head(3), (np.where(X > 3, np.nan, X), LABELS), "not finite"),
    ]:
        before = model.get_weights()
        with pytest.raises(ValueError, match=message):
            keras_cdm.fit_head(model, *data)
        np.testing.assert_equal(model.get_weights(), before)
    with pytest.raises(ValueError, match="one weight for each sample"):
        linear(sample_weight=X)
    with pytest.raises(TypeError, match="an entry for each sample"):
        linear(sample_weight={0: 1.0, 1: 2.0, 2: 1.0})
    monkeypatch.setattr(discriminant, "LARGEST", 30)
    with pytest.raises(ValueError, match="6 features, too many.*over 5 samples"):
        linear()
    linear(X[:5], np.arange(5) % 3)  # the limit is on the smaller side
    linear(X[:, :5])


@eager_backend
def test_a_new_norm_or_a_mean_may_follow_the_head():
    normalized = stack(head := layers.Dense(3), layers.BatchNormalization(), layers.Softmax())
    keras_cdm.fit_head(normalized, X, LABELS)
    assert_close(np.vstack(head.get_weights()), linear())
    steps = keras.Input((2, 6))
    for mean in (keras.ops.mean, lambda z, axis: layers.Lambda(lambda z: z.mean(axis))(z)):
        model = keras.Model(steps, mean(layers.Dense(3)(steps), 1))
        assert_close(fitted(model, np.stack([X + 1, X - 1], 1), LABELS), linear())


def test_a_model_that_must_run_eagerly_does_so_here_and_in_the_monitor():
    class OnTheHost(layers.Layer):
        def call(self, x):
            return keras.ops.convert_to_tensor(np.tanh(keras.ops.convert_to_numpy(x)))

        def compute_output_shape(self, shape):
            return shape

    model = compiled(stack(OnTheHost(name="host"), layers.Dense(3)), run_eagerly=True)
    assert_close(fitted(model), linear(np.tanh(X)))
    monitor = keras_cdm.CovarianceMonitor("host", X, LABELS)
    monitor.set_model(model)
    monitor.on_train_begin()
    assert_close(monitor.activations, np.tanh(X))


def test_training_goes_on_from_it():
    trainer = compiled(keras_cdm.attach(classifier()), metrics=["accuracy"])
    fit(trainer)
    keras_cdm.fit_head(trainer, X, LABELS)
    expected = np.mean(to_numpy(trainer(X)).argmax(axis=1) == LABELS)
    assert fit(trainer, batch_size=22)["accuracy"] == [pytest.approx(expected)] and expected > 0.7
