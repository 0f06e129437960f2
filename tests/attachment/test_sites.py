"""Where `attach` puts a penalty, and what the penalty sees there."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_cdm
from tests import reference
from tests.helpers import BACKEND, assert_close, eager_backend, to_numpy
from tests.models import LABELS, Subclassed, X, cdm, compiled, fit, weights_of

MAPS = np.random.default_rng(0).normal(size=(22, 4, 5)).astype("float32")


def seen_by(trainer, x, labels=LABELS):
    trainer(x, labels=labels, training=True)
    return sum(to_numpy(loss) for loss in trainer.penalties.losses) / 0.5


def assert_penalises(trainer, x, rows):
    assert_close(seen_by(trainer, x), reference.cdm(to_numpy(rows), LABELS))


@pytest.mark.parametrize(
    "between, clean",
    [
        ([layers.Flatten, layers.Dropout], layers.Flatten),
        (
            [layers.Dropout, layers.Flatten, layers.LeakyReLU],
            lambda: lambda x: ops.leaky_relu(layers.Flatten()(x), 0.3),
        ),
        ([layers.Dropout, layers.Flatten], layers.Flatten),
        (
            [layers.SpatialDropout1D, layers.GlobalMaxPooling1D, layers.Dropout],
            layers.GlobalMaxPooling1D,
        ),
    ],
)
def test_the_site_is_free_of_dropout(between, clean):
    body = layers.Dense(6)
    made = [kind(0.5) if issubclass(kind, layers.Dropout) else kind() for kind in between]
    head = keras.Sequential([*made[1:], layers.Dense(3), layers.Softmax()])
    model = keras.Sequential([keras.Input((4, 5)), body, made[0], head])
    assert_penalises(keras_cdm.attach(model, cdm()), MAPS, clean()(body(MAPS)))


def test_a_class_token():
    inputs, body = keras.Input((4, 5)), layers.Dense(6)
    model = keras.Model(inputs, layers.Dense(3, name="head")(body(inputs)[:, 0]))
    trainer = keras_cdm.attach(model, cdm())
    assert list(trainer.regularizers) == ["head:input"]
    assert_penalises(trainer, MAPS, body(MAPS)[:, 0])
    assert_penalises(keras_cdm.attach(model, {"head:input": cdm()}), MAPS, body(MAPS)[:, 0])


def test_a_convolution_as_the_head():
    body = layers.Conv1D(6, 2)
    model = keras.Sequential(
        [keras.Input((4, 5)), body, layers.Conv1D(3, 1), layers.GlobalAveragePooling1D()]
    )
    assert_penalises(keras_cdm.attach(model, cdm()), MAPS, ops.mean(body(MAPS), axis=1))


def test_the_target_chooses_the_head_and_two_heads_for_it_are_listed():
    inputs, bodies = keras.Input((6,)), [layers.Dense(5), layers.Dense(7)]
    heads = [
        layers.Dense(3, name=name)(body(inputs)) for name, body in zip("ab", bodies, strict=True)
    ]
    trainer = keras_cdm.attach(keras.Model(inputs, heads), cdm(), target="a")
    assert_penalises(trainer, X, bodies[0](X))
    with pytest.raises(ValueError, match=r"candidates \['a:input', 'b:input'\]"):
        keras_cdm.attach(keras.Model(inputs, layers.Average()(heads)))


@pytest.mark.parametrize("nested", [False, True])
def test_a_subclassed_model(nested):
    inner = Subclassed(rate=0.5)
    model = keras.Sequential([keras.Input((6,)), inner]) if nested else inner
    trainer = compiled(keras_cdm.attach(model, cdm()))
    assert trainer.predict(X, verbose=0).shape == (22, 3)
    expected, before = reference.cdm(to_numpy(inner.hidden(X)), LABELS), weights_of(inner)
    history = fit(trainer, batch_size=22, validation_data=(X, LABELS))
    assert_close(history["cdm_penalty"][0], expected)
    assert set(history) == {"loss", "val_loss", "cdm_penalty", "cdm_skipped"}
    assert list(trainer.regularizers) == [inner.dropout.name + ":input"]
    assert (weights_of(inner) != before).any() and type(inner.hidden) is layers.Dense
    assert_penalises(keras_cdm.attach(model, {"hidden": cdm()}), X, inner.hidden(X))


def test_a_subclassed_model_without_a_training_argument_trains_as_it_did():
    class Plain(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [layers.Dense(8), layers.Dropout(0.9), layers.Dense(3, "softmax")]

        def call(self, x):
            return self.parts[2](self.parts[1](self.parts[0](x)))

    def train(wrap):
        keras.utils.set_random_seed(0)
        return fit(compiled(wrap(Plain())), validation_data=(X, LABELS))

    plain, idle = train(lambda model: model), train(lambda m: keras_cdm.attach(m, cdm(factor=0)))
    assert [idle["loss"], idle["val_loss"]] == [
        pytest.approx(plain[k]) for k in ("loss", "val_loss")
    ]


def test_a_subclassed_model_is_built_for_the_shape_of_its_inputs():
    class Late(keras.Model):
        def build(self, input_shape):
            self.hidden, self.top = layers.Dense(input_shape[1]), layers.Dense(3, "softmax")

        def call(self, x):
            return self.top(self.hidden(x))

    assert fit(compiled(keras_cdm.attach(Late(), cdm())))["cdm_skipped"] == [0]


def test_a_model_whose_call_needs_values():
    class Eager(Subclassed):
        def call(self, x):
            return self.top(self.hidden(x / float(np.abs(to_numpy(x)).max())))

    model = Eager()
    model.hidden.build(X.shape), model.top.build((None, 12))
    model(X)
    assert_penalises(keras_cdm.attach(model, cdm()), X, model.hidden(X / np.abs(X).max()))


def test_a_named_site_inside_a_subclassed_model_inside_a_graph():
    inner = Subclassed()
    model = keras.Sequential([keras.Input((6,)), inner, layers.Dense(3)])
    trainer = keras_cdm.attach(model, {"hidden": keras_cdm.PrototypeRegularization()})
    assert trainer.regularizers["hidden"].prototypes.shape == (3, 12)


def test_a_sequential_model_that_is_not_built_yet():
    model = keras.Sequential([layers.Dense(8, name="hidden"), layers.Dense(3, "softmax")])
    trainer = compiled(keras_cdm.attach(model, cdm()))
    assert fit(trainer)["cdm_skipped"] == [0] and list(trainer.regularizers) == ["hidden"]


def test_a_layer_shared_by_two_nested_models():
    shared = layers.Dense(5, name="shared")
    towers = [keras.Sequential([keras.Input((6,)), shared]) for _ in range(2)]
    inputs = keras.Input((6,))
    model = keras.Model(inputs, layers.Dense(3)(towers[0](inputs) + towers[1](inputs**2)))
    expected = sum(reference.cdm(to_numpy(shared(x)), LABELS) for x in (X, X**2))
    assert_close(seen_by(keras_cdm.attach(model, {"shared": cdm()}), X), expected)


@pytest.mark.parametrize("site", ["pool", "permute", "dense"])
def test_each_site_has_its_own_layout(site):
    pool = layers.MaxPooling1D(1, data_format="channels_first", name="pool")
    stack = [pool, layers.Permute((2, 1), name="permute"), layers.Dense(6, name="dense")]
    model = keras.Sequential([keras.Input((4, 5)), *stack, layers.Flatten()])
    rows = MAPS.mean(axis=2)
    rows = stack[2](rows[:, None])[:, 0] if site == "dense" else rows
    assert_penalises(keras_cdm.attach(model, {site: cdm()}), MAPS, rows)


def test_padding_that_comes_as_an_input_is_left_out():
    inputs = {
        "x": keras.Input((None, 5), name="x"),
        "padding_mask": keras.Input((None,), name="padding_mask"),
    }
    steps = layers.Dense(6, name="steps")
    pooled = layers.GlobalAveragePooling1D()(steps(inputs["x"]), mask=inputs["padding_mask"])
    trainer = keras_cdm.attach(keras.Model(inputs, layers.Dense(3)(pooled)), {"steps": cdm()})
    for extra in (0, 3):
        x = np.pad(MAPS, [(0, 0), (0, extra), (0, 0)], constant_values=9)
        x = {"x": x, "padding_mask": (x[..., 0] != 9).astype("float32")}
        assert_penalises(trainer, x, ops.mean(steps(MAPS), axis=1))


def test_padding_that_does_not_match_the_site_is_refused():
    inputs = [keras.Input((4, 5)), keras.Input((4,), name="padding_mask")]
    halved = layers.MaxPooling1D(name="halved")(inputs[0] * inputs[1][..., None])
    model = keras.Model(inputs, layers.Dense(3)(layers.Flatten()(halved)))
    with pytest.raises(ValueError, match="which steps at 'halved' are padding"):
        keras_cdm.attach(model, {"halved": cdm()})


@pytest.mark.parametrize("jit_compile", [False, True] if BACKEND == "tensorflow" else ["auto"])
def test_two_views_on_the_batch_axis_give_both_counts_and_lose_no_weights(jit_compile):
    inputs = keras.Input((6,))
    views = layers.Dense(5, name="views")(ops.concatenate([inputs, -inputs]))
    model = keras.Model(inputs, layers.Dense(3, "softmax")(sum(ops.split(views, 2))))
    trainer = compiled(keras_cdm.attach(model, {"views": cdm()}), jit_compile=jit_compile)
    before = weights_of(model)
    with pytest.raises(Exception, match="same.batch.size") as error:
        fit(trainer, batch_size=7)
    assert all(count in str(error.value) for count in ("14", "7"))
    # TensorFlow's graph may finish the task's update of the head's bias before it stops.
    np.testing.assert_array_equal(weights_of(model)[:-3], before[:-3])


@pytest.mark.parametrize("family", ["MobileNet", "MobileNetV3Small", "EfficientNetB0"])
@eager_backend
def test_keras_applications(family):
    options = {} if family.startswith("Efficient") else {"alpha": 0.25}
    model = getattr(keras.applications, family)(
        input_shape=(32, 32, 3), weights=None, classes=3, **options
    )
    *middle, site = keras_cdm.attach(model).regularizers
    depths = [model.layers.index(model.get_layer(name)) / len(model.layers) for name in middle]
    assert 0.35 < depths[0] < depths[1] < 0.9
    index = model.layers.index(model.get_layer(site))
    assert isinstance(model.layers[index + 1], layers.Dropout)
    assert sum(bool(layer.weights) for layer in model.layers[index + 1 :]) == 1


def test_a_side_branch_of_a_subclassed_model_is_not_its_head():
    class Branching(keras.Model):
        def __init__(self, classes):
            super().__init__()
            self.parts = [layers.Dense(units) for units in (8, classes, 5, 6)]

        def call(self, x):
            hidden = self.parts[0](x)
            logits = self.parts[1](hidden)
            self.add_loss(ops.mean(self.parts[3](self.parts[2](hidden)) ** 2))
            return ops.softmax(logits[:, :3])

    model = Branching(3)
    assert_penalises(keras_cdm.attach(model, cdm()), X, model.parts[0](X))
    with pytest.raises(ValueError, match="candidates"):
        seen_by(keras_cdm.attach(Branching(4), cdm()), X)


def test_a_named_site_survives_the_new_names_of_a_loaded_model(tmp_path):
    model = Subclassed()
    model(X)
    site = model.dropout.name + ":input"
    keras_cdm.attach(model, {site: cdm()}).save(tmp_path / "trainer.keras")
    loaded = keras.saving.load_model(tmp_path / "trainer.keras")
    assert loaded.dropout.name != model.dropout.name
    assert_close(seen_by(loaded, X), seen_by(keras_cdm.attach(model, {site: cdm()}), X))
