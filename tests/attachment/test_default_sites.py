"""Which layers `attach(model)` chooses, and where it puts them."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_cdm
from tests import reference
from tests.attachment.helpers import logit_loss, second_loss, stack
from tests.helpers import assert_close, to_numpy
from tests.models import LABELS, Subclassed, X, compiled, convolutional, fit, weights_of


def sites(model):
    """The default's sites, with P for prototypes and L for the logit variance."""
    chosen = keras_cdm.attach(model).regularizers
    return " ".join(f"{type(layer).__name__[0]}:{site}" for site, layer in chosen.items())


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
    for loss in ("sparse_categorical_crossentropy", lambda y, p: 0 * p[:, 0]):
        trainer = compiled(keras_cdm.attach(model), loss)
        assert_close(second_loss(trainer), logit_loss(ops.log(model(X))))


def test_hidden_logits_are_read_as_they_are():
    model = stack(layers.Dense(3, lambda z: 2 * z))
    assert_close(second_loss(keras_cdm.attach(model)), logit_loss(model(X)))


def test_a_hidden_softmax_that_underflows_still_trains():
    keras.config.set_dtype_policy("mixed_float16")
    model = stack(OwnHead())
    trainer, before = compiled(keras_cdm.attach(model), auto_scale_loss=False), weights_of(model)
    x = X * np.resize([99, 0.1], (len(X), 1))
    assert to_numpy(model(x)).min() == 0
    fit(trainer, x, batch_size=11)
    assert np.isfinite(weights_of(model)).all() and (weights_of(model) != before).any()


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
