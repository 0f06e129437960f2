"""What `attach(model)` chooses, and how it trains."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

import keras_cdm
from tests import reference
from tests.helpers import assert_close, eager_backend, to_numpy
from tests.models import (
    LABELS,
    Subclassed,
    X,
    assert_same_weights,
    classifier,
    compiled,
    convolutional,
    fit,
    weights_of,
)

ONE_HOT = np.eye(3, dtype="float32")[LABELS]


def stack(*parts, shape=(6,)):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape), *parts])


def sites(model):
    """The default's sites, with P for prototypes and L for the logit variance."""
    chosen = keras_cdm.attach(model).regularizers
    return " ".join(f"{type(layer).__name__[0]}:{site}" for site, layer in chosen.items())


def second_loss(trainer, x=X, labels=LABELS):
    """The first call only fills the layers' state."""
    for _ in range(2):
        trainer(x, labels=labels, training=True)
    return sum(map(to_numpy, trainer.losses))


def logit_loss(logits, labels=LABELS, sigmoid=False):
    z = to_numpy(logits)
    return 0.4 * reference.logit_variance(z, labels, [(z, labels, None)], sigmoid=sigmoid)


def prototype_loss(rows):
    prototypes = reference.prototype(rows, LABELS, np.zeros((3, rows.shape[1])))[1]
    return 0.75 * reference.prototype(rows, LABELS, prototypes)[0]


def test_blocks_get_prototypes_at_three_depths():
    model = convolutional()
    assert sites(model) == "P:block2 P:block3 P:pool"
    outputs = [model.get_layer(f"block{number}").output for number in (2, 3, 4)]
    pooled = [to_numpy(x).mean(axis=1) for x in keras.Model(model.inputs[0], outputs)(X)]
    trainer, lines = keras_cdm.attach(model, factor=8.0), []
    assert_close(second_loss(trainer), 2 * sum(map(prototype_loss, pooled)))
    trainer.summary(print_fn=lambda text, **_: lines.append(text))
    assert [line.split()[-1] for line in lines[-3:]] == ["block2", "block3", "pool"]


def test_depth_counts_the_trainable_blocks_or_else_all():
    blocks = [layers.Conv1D(32, 1, name=f"b{number}") for number in range(1, 9)]
    model = stack(*blocks, layers.Flatten(name="flat"), layers.Dense(3), shape=(2, 3))
    for frozen, expected in [(4, "P:b6 P:b7 P:flat"), (7, "P:flat"), (8, "P:b4 P:b6 P:flat")]:
        for block in blocks[:frozen]:
            block.trainable = False
        assert sites(model) == expected
    assert sorted(keras_cdm.attach(model).frozen_sites) == ["b4", "b6", "flat"]


def test_a_block_ends_after_its_shortcut_norm_and_activation_but_before_dropout():
    x = inputs = keras.Input((4, 32))
    x = layers.Conv1D(32, 1)(x)
    for number in range(2, 5):
        x = x + layers.Conv1D(32, 1)(layers.Conv1D(32, 1)(x))
        x = layers.ReLU(name=f"end{number}")(layers.BatchNormalization()(x))
        x = layers.Dropout(0.1)(x)
    model = keras.Model(inputs, layers.Dense(3)(layers.Flatten(name="flat")(x)))
    assert sites(model) == "P:end2 P:end3 P:flat"


@pytest.mark.parametrize(
    "widths, classes, expected",
    [
        ((8, 8, 32, 32), 3, "P:b2 P:pool"),
        ((32, 32, 32, 8), 3, "P:b1 P:b2"),
        ((32, 32), 3, "P:pool"),
        ((8, 8), 3, "L:head"),
        ((), 1025, "P:pool"),
    ],
)
def test_narrow_sites_are_passed_over(widths, classes, expected):
    blocks = [layers.Conv1D(width, 1, name=f"b{index}") for index, width in enumerate(widths)]
    end = [layers.GlobalAveragePooling1D(name="pool"), layers.Dense(classes, name="head")]
    assert sites(stack(*blocks, *end, shape=(2, 3))) == expected


@pytest.mark.parametrize("given", ["by Keras", "as an input", "by the model"])
def test_padding_is_no_path_and_is_left_out(given):
    tokens = keras.Input((None,), dtype="int32")
    inputs, mask = [tokens], tokens != 0 if given == "by the model" else None
    if given == "as an input":
        inputs.append(mask := keras.Input((None,), dtype="bool"))
    x = layers.Embedding(9, 32, mask_zero=mask is None)(tokens)
    for number in range(3):
        attended = {} if mask is None else {"attention_mask": mask[:, None]}
        x = layers.MultiHeadAttention(1, 8, name=f"a{number}")(x, x, **attended)
    pooled = layers.GlobalAvgPool1D(name="pool")(x, **({} if mask is None else {"mask": mask}))
    model = keras.Model(inputs if len(inputs) > 1 else tokens, layers.Dense(3)(pooled))
    assert sites(model) == "P:a1 P:pool"
    values = []
    for extra in (0, 2):
        x = np.pad(np.abs(X[:, :2]).astype("int32") % 8 + 1, [(0, 0), (0, extra)])
        values.append(second_loss(keras_cdm.attach(model), [x, x > 0] if len(inputs) > 1 else x))
    assert_close(*values)


@pytest.mark.parametrize("kind", ["views in the batch", "padding of another length"])
def test_blocks_whose_rows_cannot_be_read_are_passed_over(kind):
    if kind == "views in the batch":
        inputs = keras.Input((2, 1, 3))
        x = ops.reshape(inputs, (-1, 1, 3))
    else:
        inputs = [keras.Input((None, 3)), keras.Input((None,), name="padding_mask")]
        x = layers.MaxPooling1D()(inputs[0] * inputs[1][..., None])
    for _ in range(4):
        x = layers.Conv1D(32, 1)(x)
    x = ops.reshape(x, (-1, 2, 32)) if kind == "views in the batch" else x
    assert sites(keras.Model(inputs, layers.Dense(3)(layers.GlobalMaxPool1D(name="p")(x)))) == "P:p"


@keras.saving.register_keras_serializable("tests")
class Residual(layers.Layer):
    def build(self, shape):
        self.inner = layers.Conv1D(32, 1, activation="tanh")
        self.inner.build(shape)

    def call(self, x):
        return x + self.inner(x)


@keras.saving.register_keras_serializable("tests")
class Encoder(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [Residual(name=f"r{number}") for number in range(1, 4)]

    def build(self, shape):
        for block in self.blocks:
            block.build(shape)

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@keras.saving.register_keras_serializable("tests")
class Convolutional(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [layers.Conv1D(32, 1, name=f"c{number}") for number in range(4)]
        self.head = layers.Dense(3, "softmax", name="head")

    def call(self, x):
        x = self.blocks[0](ops.reshape(x, (-1, 2, 3)))
        for block in self.blocks[1:]:
            x = x + ops.tanh(block(x))
        return self.head(ops.mean(x, axis=1))


@pytest.mark.parametrize("kind", ["stacked", "built", "not built", "nested"])
def test_blocks_that_no_graph_shows_train_on_a_schedule_and_reload(kind, tmp_path):
    model, expected = Convolutional(), ["c2:input", "c3:input", "head:input"]
    if kind == "stacked":
        parts = [layers.Reshape((2, 3)), layers.Conv1D(32, 1), Encoder(), layers.Flatten(name="f")]
        model, expected = stack(*parts, layers.Dense(3, "softmax")), ["r2:input", "r3:input", "f"]
    elif kind != "not built":
        model(X)
    trainer = compiled(keras_cdm.attach(stack(model) if kind == "nested" else model))
    assert list(trainer.regularizers) == ([] if kind == "not built" else expected)
    halve = keras_cdm.FactorScheduler(lambda epoch, factor: factor / 2)
    history = fit(trainer, batch_size=11, epochs=2, callbacks=[halve])
    assert list(trainer.regularizers) == expected and history["late_prototypes_factor"] == [2, 1]
    trainer.save(tmp_path / "trainer.keras")
    loaded = keras.saving.load_model(tmp_path / "trainer.keras")
    assert_close(second_loss(loaded), second_loss(trainer))


ENDINGS = {
    "softmax": lambda head: [head("softmax")],
    "logits": lambda head: [head(None)],
    "layer": lambda head: [head(None), layers.Activation("softmax")],
    "normalized": lambda head: [head(None), layers.LayerNormalization(), layers.Softmax()],
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_dense_network_gets_the_variance_of_its_logits_however_large(ending):
    def head(activation):
        return layers.Dense(
            3, activation, kernel_initializer=keras.initializers.RandomNormal(0, 99)
        )

    model = stack(layers.Dense(40, name="hidden"), *ENDINGS[ending](head))
    kernel, bias = model.layers[1].get_weights()
    logits = to_numpy(model.layers[0](X)) @ kernel + bias
    logits = model.layers[2](logits) if ending == "normalized" else logits
    assert_close(second_loss(keras_cdm.attach(model)), logit_loss(logits))
    assert list(keras_cdm.attach(model, keras_cdm.CDMRegularization()).regularizers) == ["hidden"]


class OwnHead(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3, "softmax")

    def call(self, x):
        return self.dense(x)


@pytest.mark.parametrize(
    "ending",
    [
        lambda: [OwnHead()],
        lambda: [layers.Dense(3), layers.Lambda(lambda z: ops.softmax(z))],
        lambda: [layers.Dense(3, lambda z: ops.softmax(z))],
        lambda: [layers.EinsumDense("ab,bc->ac", 3, "softmax")],
        lambda: [layers.Dense(5), layers.Lambda(lambda z: z[:, :3]), layers.Softmax()],
    ],
    ids=["custom", "Lambda", "activation", "einsum", "narrowed"],
)
def test_no_ending_has_its_probabilities_taken_for_logits(ending):
    model = stack(*ending())
    assert_close(second_loss(compiled(keras_cdm.attach(model))), logit_loss(ops.log(model(X))))


def test_a_built_subclassed_model_is_settled_or_refused_by_attach(tmp_path):
    class Keyed(Subclassed):
        def call(self, x):
            return self.top(self.hidden(x["x"]))

    class TwoHeads(Subclassed):
        def call(self, x):
            return self.top(x) + self.hidden(x)[:, :3] * self.extra(x)

    (model := Keyed())({"x": X})
    first, second = keras_cdm.attach(model), keras_cdm.attach(model)
    assert list(first.regularizers) == ["top:logits"] and first.predict({"x": X}, verbose=0).any()
    second_loss(first, {"x": X})
    first.save_weights(tmp_path / "a.weights.h5")
    second.load_weights(tmp_path / "a.weights.h5")
    assert second.regularizers["top:logits"].counts.numpy().any()
    (model := TwoHeads()).extra = layers.Dense(3)
    model(X)
    with pytest.raises(ValueError, match="candidates"):
        keras_cdm.attach(model)


def test_the_logits_of_a_subclassed_model_and_of_a_convolution():
    model = Subclassed()
    loss = second_loss(keras_cdm.attach(model))
    assert_close(loss, logit_loss(ops.log(model(X))))
    head = layers.Conv1D(3, 1, activation="softmax")
    model = stack(layers.Reshape((1, 6)), head, layers.Flatten())
    assert_close(second_loss(keras_cdm.attach(model)), logit_loss(ops.log(model(X))))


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


@eager_backend
@pytest.mark.parametrize("reduction, share", [("mean", 0.01), ("mean_with_sample_weight", 1)])
def test_it_follows_the_weights_as_the_loss_does(reduction, share):
    def logs(weights):
        loss = losses.SparseCategoricalCrossentropy(reduction=reduction)
        trainer = compiled(keras_cdm.attach(convolutional()), loss)
        return fit(trainer, batch_size=22, sample_weight=weights)["late_prototypes_penalty"][0]

    assert logs(np.full(22, 0.01)) == pytest.approx(share * logs(None), rel=1e-4)


def logged_variance(trainer, loss, labels):
    trainer.compile(keras.optimizers.SGD(0.0), loss)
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
