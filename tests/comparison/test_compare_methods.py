"""The methods that `compare` tries."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_cdm
from keras_cdm.comparison import methods, starts, study
from tests.comparison.helpers import LOSS, X, Y, build, compare
from tests.helpers import eager_backend, to_numpy
from tests.models import Subclassed, cdm, compiled


@eager_backend
def test_the_usual_methods_run_at_the_best_rate_and_their_code_repeats_them(monkeypatch):
    def slow():
        return build(keras.optimizers.schedules.CosineDecay(0.002, 8), seed=1)

    heads, fit_head, codes = [], keras_cdm.fit_head, {}
    monkeypatch.setattr(
        starts, "fit_head", lambda m, *a, **k: heads.append(a) or fit_head(m, *a, **k)
    )
    monkeypatch.setattr(
        study, "Comparison", lambda *a: codes.update(a[-1]) or keras_cdm.Comparison(*a)
    )
    split = {"x": X, "y": Y, "validation_data": None, "validation_split": 1 / 3}
    result = compare(slow, **split, methods=None, shuffle=False, test_data=(X, Y))
    assert list(result.gains) == [
        "learning rate × 3",
        "learning rate ÷ 3",
        *(f"attach, factor {factor}" for factor in (2, 4, 8)),
        "fit_head and attach",
        "CDMRegularization",
        "label smoothing 0.1",
        "label smoothing 0.3",
    ]
    assert "rates was learning rate × 3" in result.notes[0]
    assert heads and all(np.array_equal(x, X[:32]) for x, _ in heads)
    for name, code in codes.items():
        record = next(record for record in result.records if record["method"] == name)
        keras.utils.set_random_seed(record["seed"])
        scope = {"build": slow, "keras_cdm": keras_cdm, "x_train": X[:32], "y_train": Y[:32]}
        exec(code, scope)
        history = scope["model"].fit(X[:32], Y[:32], 16, shuffle=False, verbose=0).history
        assert history["loss"] == pytest.approx(record["history"]["loss"], rel=1e-4), code
        if name == "CDMRegularization":
            assert "cdm_regularization_penalty" in record["history"]


class Unregistered(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.01

    def get_config(self):
        return {}


@eager_backend
@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
@pytest.mark.parametrize("kind", ["function", "schedule", "MultiOptimizer"])
def test_a_rate_that_cannot_be_scaled_is_kept(kind, monkeypatch):
    def maker():
        model = build({"function": lambda: 0.01, "schedule": Unregistered()}.get(kind, 0.01))
        if kind == "MultiOptimizer":
            if not hasattr(keras.optimizers, kind):
                pytest.skip("needs a newer Keras")
            parts = keras.optimizers.OptimizerMap(
                model.optimizer, {".*bias": keras.optimizers.SGD()}
            )
            model.compile(keras.optimizers.MultiOptimizer(parts), LOSS)
        return model

    monkeypatch.setattr(methods, "FACTORS", (0.0,))
    monkeypatch.setattr(methods, "SMOOTHINGS", (0.1,))
    result = compare(maker, methods=None, batch_size=32)
    assert "All methods ran at your learning rate" in result.notes[0]
    assert {record["rate"] for record in result.records} == {1}
    assert result.gains["attach, factor 0"] == (0, 0, 0)
    assert result.differences("label smoothing 0.1").all()


@eager_backend
def test_usual_methods_that_do_not_suit_are_left_out(monkeypatch):
    def refuse(*args, **kwargs):
        raise ValueError("Its head is not linear.")

    monkeypatch.setattr(methods, "FACTORS", (4.0,))
    monkeypatch.setattr(starts, "fit_head", refuse)
    fixed = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.01)
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=9)
    result = compare(
        lambda: keras.utils.set_random_seed(7) or build(loss=loss), methods=None, callbacks=[fixed]
    )
    assert list(result.gains)[2:] == ["attach, factor 4", "CDMRegularization"]
    rate, head, smoothing, start = result.notes
    assert head == "Left out: fit_head and attach. Its head is not linear."
    assert "changed nothing" in rate and "cross-entropy" in smoothing and "same initial" in start


@eager_backend
def test_the_default_is_steered_on_a_model_that_is_not_built_yet():
    steer, ours = keras_cdm.FactorScheduler(lambda *_: 3.0), {"ours": keras_cdm.attach}
    result = compare(lambda: compiled(Subclassed()), methods=ours, callbacks=[steer])
    assert result.records[-1]["history"]["logit_variance_regularization_factor"] == [3]
    assert result.differences("ours").all()


@eager_backend
@pytest.mark.filterwarnings("ignore:Layer 'a' trains nothing")
def test_a_method_is_refused_only_if_all_its_sites_are_frozen():
    def maker():
        hidden = [layers.Dense(8, name="a", trainable=False), layers.Dense(8, name="b")]
        model = keras.Sequential([keras.Input((6,)), *hidden, layers.Dense(3, "softmax")])
        model.compile("sgd", LOSS)
        return model

    def at(sites):
        return {"ours": lambda model: keras_cdm.attach(model, {s: cdm(name=s) for s in sites})}

    assert compare(maker, methods=at("ab")).differences("ours").all()
    with pytest.raises(ValueError, match="trains nothing.*Unfreeze"):
        compare(maker, methods=at("a"))


def test_label_smoothing_for_each_cross_entropy():
    odds = np.exp(X[:8, :3])
    predictions, rows = odds / odds.sum(axis=1, keepdims=True), np.eye(3, dtype="float32")[Y[:8]]
    categorical = -((0.7 * rows + 0.1) * np.log(predictions)).sum(axis=1)
    soft = 0.7 * rows + 0.15
    binary = -(soft * np.log(predictions) + (1 - soft) * np.log1p(-predictions))
    logits = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for loss, y, outputs, expected in [
        (LOSS, Y[:8, None], predictions, categorical),
        (logits, Y[:8], X[:8, :3], categorical),
        ("categorical_crossentropy", rows, predictions, categorical),
        (keras.losses.BinaryCrossentropy(), rows, predictions, binary),
    ]:
        smoothed = methods.smooth(build(loss=loss), 0.3).loss
        assert to_numpy(smoothed(y, outputs)) == pytest.approx(expected.mean(), rel=1e-5)
    with pytest.raises(ValueError, match="one plain cross-entropy"):
        methods.smooth(build(loss="hinge"), 0.1)
