"""`compare`: its scores, splits and early errors."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_cdm
from keras_cdm.comparison import methods, reuse, study
from tests.comparison.helpers import HELD_OUT, LOSS, Noisy, X, Y, build, compare, scores
from tests.helpers import eager_backend
from tests.models import cdm


def test_the_loss_follows_the_models_mask():
    def tagger():
        steps = [layers.Embedding(4, 3, mask_zero=True), layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input((5,), dtype="int32"), *steps])
        model.compile(keras.optimizers.SGD(0.0), LOSS)
        return model

    x = np.tril(np.random.default_rng(0).integers(1, 4, (7, 5)))
    data = x, np.where(x, x % 3, 2), np.linspace(1, 2, 35).reshape(7, 5)
    result = compare(tagger, *data[:2], validation_data=data, batch_size=7)
    keras.utils.set_random_seed(0)
    expected = tagger().evaluate(*data[:2], sample_weight=data[2], verbose=0)
    assert scores(result)[0] == pytest.approx(expected, rel=1e-6)


@eager_backend
def test_methods_are_not_scored_by_their_own_loss():
    def decayed(model):
        model.get_layer("hidden").kernel.regularizer = keras.regularizers.L2(9)
        return model

    changed = {"smoothed": lambda model: methods.smooth(model, 0.5), "decayed": decayed}
    result = compare(lambda: build(rate=0.0), methods=changed)
    assert set(result.gains.values()) == {(0, 0, 0)}
    keras.utils.set_random_seed(0)
    assert scores(result)[0] == pytest.approx(build().evaluate(*HELD_OUT, verbose=0)[0])


@pytest.mark.parametrize("monitor", [None, "val_loss", "sparse_categorical_crossentropy"])
@eager_backend
def test_it_knows_which_way_is_better(monitor):
    def stopped(model):
        model.optimizer.learning_rate = 0.0
        return model

    result = compare(
        lambda: build(0.1, metrics=["accuracy", LOSS]),
        methods={"stopped": stopped},
        monitor=(monitor, "min") if monitor == LOSS else monitor,
        epochs=6,
        batch_size=32,
        validation_data=(X[:32], Y[:32]),
    )
    assert result.gains["stopped"].mean < -0.1
    assert result.monitor == (monitor or "accuracy").removeprefix("val_")


@eager_backend
@pytest.mark.parametrize("form", ["DataFrame", "sparse", "dict"])
def test_a_split_is_the_last_share_of_the_samples(form):
    def maker():
        inputs = keras.Input((6,), name="a")
        model = keras.Model(
            {"a": inputs} if form == "dict" else inputs, layers.Dense(3, "softmax")(inputs)
        )
        model.compile("sgd", LOSS)
        return model

    def convert(x):
        if form == "DataFrame":
            return pytest.importorskip("pandas").DataFrame(x, columns=["cpu", "numpy", *"abcd"])
        return {"a": x} if form == "dict" else pytest.importorskip("scipy.sparse").coo_matrix(x)

    split = compare(maker, convert(X), Y, validation_data=None, validation_split=1 / 3)
    whole = compare(maker, convert(X[:32]), validation_data=(convert(X[32:]), Y[32:]))
    assert scores(split) == scores(whole)


@eager_backend
def test_a_split_of_sorted_samples_is_refused(trainings):
    ordered = np.sort(Y)
    for y, share in [(ordered, 0.5), (ordered[::-1], 0.1), (np.eye(3)[ordered], 0.2)]:
        with pytest.raises(ValueError, match="sorted by class.*Shuffle"):
            compare(x=X, y=y, validation_data=None, validation_split=share)
    assert not trainings
    rare, blocks = np.append(Y[:-1] % 2, 2), np.tile(np.arange(3).repeat(8), 2)
    for y in (rare, blocks):
        compare(x=X, y=y, validation_data=None, validation_split=0.5)
    assert len(trainings) == 8


@eager_backend
@pytest.mark.parametrize("monitor", ["loss", "accuracy"])
def test_a_run_that_diverges_is_ranked_worst(monitor):
    def broken(model):
        model.set_weights([np.nan * weight for weight in model.get_weights()])
        return model

    # NaN predicts class 0, which is right for all of these.
    result = compare(methods={"broken": broken}, monitor=monitor, validation_data=(X, 0 * Y))
    assert result.gains["broken"].mean == -np.inf
    assert result.verdicts["broken"] == "harms" and "2 of 2 diverged" in str(result)


@eager_backend
def test_progress_is_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(methods, "FACTORS", ())
    monkeypatch.setattr(methods, "SMOOTHINGS", ())
    monkeypatch.setattr(study, "RATES", {})
    result = compare(methods=None, verbose=1)
    assert "fit_head and attach" in result.gains
    lines = [f"Seed {r['seed']}, {r['method']}: {r['score']:.4f}\n" for r in result.records]
    assert sorted(capsys.readouterr().out.splitlines(keepends=True)) == sorted(lines)


@eager_backend
def test_errors_come_before_any_training(trainings):
    model = build()
    for options, message in [
        ({"validation_data": None}, "Give `validation_data`"),
        ({"seeds": 1}, "`seeds` must be an integer of at least 2"),
        ({"build": lambda: model}, "a new model each time"),
        ({"build": model}, "must be a function"),
        ({"build": lambda: keras.Sequential([layers.Dense(3)])}, "call `model.compile"),
        ({"seeds": range(-1, 2)}, "Seeds must lie between"),
        ({"y": Y[:31]}, "arrays of one length"),
        ({"x": "data.csv", "y": None}, "Expected arrays"),
        ({"x": Noisy()}, "without `y`"),
        ({"callbacks": keras.callbacks.CallbackList()}, "a list of callbacks"),
        ({"methods": {"lost": lambda model: None}}, "'lost' must return a compiled model"),
        ({"methods": {"class": keras_cdm.CDMRegularization}}, "Expected a regularizer"),
        ({"methods": [keras_cdm.attach]}, "must be a dict"),
        ({"monitor": "recall"}, r"one of \['accuracy', 'loss'\]"),
        ({"x": iter([HELD_OUT]), "y": None}, "generator can be read only once"),
        ({"callbacks": [keras.callbacks.BackupAndRestore("backup")]}, "Use `directory`"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            compare(**options)
    assert not trainings


@eager_backend
def test_metrics_keep_their_names_from_build_to_build():
    def binary():
        model = keras.Sequential([keras.Input((6,)), layers.Dense(8), layers.Dense(1, "sigmoid")])
        model.compile("sgd", "bce", metrics=[keras.metrics.AUC(curve="PR"), keras.metrics.AUC()])
        return model

    steer = keras_cdm.FactorScheduler(lambda *_: 3.0)
    data = {"y": Y[:32] % 2, "validation_data": (X, Y % 2)}
    result = compare(binary, **data, methods={"ours": cdm()}, monitor="auc_1", callbacks=[steer])
    assert all("auc_1" in record["history"] for record in result.records)
    assert result.records[-1]["history"]["val_auc_1"] == [
        pytest.approx(result.records[-1]["score"])
    ]
    assert result.records[-1]["history"]["cdm_factor"] == [3]


@pytest.mark.parametrize("monitor", [None, "a_loss"])
@eager_backend
def test_several_outputs(monitor):
    def two_heads(loss=LOSS):
        inputs = keras.Input((6,))
        model = keras.Model(
            inputs, [layers.Dense(3, "softmax", name=name)(inputs) for name in "ab"]
        )
        return recompiled(model, loss)

    def recompiled(model, loss):
        model.compile(keras.optimizers.SGD(0.0), [loss, LOSS], metrics=["accuracy", None])
        return model

    data = {"y": [Y[:32], Y[:32]], "validation_data": (X, [Y, Y]), "monitor": monitor}
    smoothed = {
        "smoothed": lambda model: recompiled(model, methods.SmoothedSparse(label_smoothing=0.5))
    }
    result = compare(two_heads, **data, methods=smoothed)
    assert result.monitor == (monitor or "a_accuracy") and result.gains["smoothed"] == (0, 0, 0)


@eager_backend
def test_a_model_cut_out_of_another_is_described_the_same_each_time():
    def top():
        model = build()
        return keras.Model(model.get_layer("hidden").output, model.outputs[0])

    assert reuse.describe(top()) == reuse.describe(top())
