"""`compare`: pairing, scoring, resuming and early errors."""

import json

import keras
import numpy as np
import pytest
from keras import layers

import keras_cdm
from keras_cdm.comparison import feeds, methods, reuse, runs
from tests.helpers import eager_backend, sample, to_numpy
from tests.models import Subclassed, cdm

X, Y = sample(48, 6)
HELD_OUT = (X[32:], Y[32:])
SAME = {"same": lambda model: model}
LOSS = "sparse_categorical_crossentropy"


def build(rate=0.01, loss=LOSS, metrics=("accuracy",), **dense):
    hidden = [layers.Dense(12, "tanh", name="hidden", **dense), layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((6,)), *hidden, layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(rate), loss, metrics=list(metrics))
    return model


def compare(build=build, x=X[:32], y=Y[:32], **options):
    defaults = {"methods": SAME, "seeds": 2, "validation_data": HELD_OUT, "monitor": "loss"}
    batches = {"batch_size": 16} if y is not None else {}
    return keras_cdm.compare(build, x, y, **{**defaults, **batches, "verbose": 0, **options})


def scores(result, method="baseline", key="score"):
    return [record[key] for record in result.records if record["method"] == method]


@pytest.fixture
def trainings(monkeypatch):
    """The method and seed of each run that is made."""
    made, run = [], runs.Runner.run
    monkeypatch.setattr(
        runs.Runner, "run", lambda r, m, s: made.append((m.name, s)) or run(r, m, s)
    )
    return made


class Noisy(keras.utils.PyDataset):
    def __init__(self):
        super().__init__(workers=2)
        self.random = np.random.default_rng()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[index:32:2] + self.random.normal(size=(16, 6)).astype("float32"), Y[index:32:2]


def stream(kind):
    """Each has random state that no seed reaches."""
    if kind == "PyDataset":
        return {"x": Noisy(), "validation_data": Noisy()}
    if kind == "DataLoader":
        torch = pytest.importorskip("torch")
        rows = list(zip(X[:32], Y[:32], strict=True))
        return {"x": torch.utils.data.DataLoader(rows, 16, True, generator=torch.Generator())}
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices((X[:32], Y[:32])).shuffle(32)
    data = data.map(lambda x, y: (x + tf.random.normal((6,)), y), 2).batch(16)
    if kind == "endless":
        return {"x": data.repeat(), "steps_per_epoch": 3}
    return {"x": data, "validation_data": data}


@pytest.mark.parametrize("kind", ["arrays", "tf.data", "endless", "PyDataset", "DataLoader"])
def test_a_method_that_changes_nothing_gains_exactly_nothing(kind):
    data = {} if kind == "arrays" else {"y": None, **stream(kind)}
    idle = {"idle": cdm(factor=0)} if kind == "arrays" else {}
    result = compare(**data, epochs=2, methods=SAME | idle)
    assert result.gains["same"] == (0, 0, 0) and result.best is None
    assert len(set(scores(result))) == 2
    assert not idle or np.abs(result.differences("idle")).max() < 1e-6


@eager_backend
def test_batches_too_large_to_record_are_reported(monkeypatch):
    monkeypatch.setattr(feeds, "DISK_BYTES", 10)
    assert "too large to record" in str(compare(y=None, monitor=None, **stream("PyDataset")))


@pytest.mark.slow
def test_a_model_that_is_not_built_yet():
    def build():
        model = Subclassed(rate=0.3)
        model.compile("sgd", LOSS)
        return model

    result = compare(build, methods={"ours": keras_cdm.attach, "idle": cdm(factor=0)})
    assert result.differences("ours").all()
    assert np.abs(result.differences("idle")).max() < 1e-6


def test_weights_from_the_backends_own_generator_are_paired_too():
    def drawn():
        model = build()
        model.get_layer("hidden").bias.assign(keras.random.normal((12,)))
        return model

    result = compare(drawn, seeds=3, batch_size=12, class_weight={0: 1.0, 1: 2.0, 2: 1.0})
    assert result.gains["same"] == (0, 0, 0)
    assert scores(result)[1:] == scores(
        compare(drawn, seeds=range(1, 3), batch_size=12, class_weight={0: 1.0, 1: 2.0, 2: 1.0})
    )


@pytest.mark.slow
def test_reusing_compiled_models_changes_no_score(monkeypatch):
    def run():
        slower = keras.callbacks.ReduceLROnPlateau(patience=0, min_delta=9)
        return compare(methods=None, epochs=2, callbacks=[slower])

    monkeypatch.setattr(methods, "FACTORS", (1, 4))
    monkeypatch.setattr(methods, "SMOOTHINGS", (0.1,))
    given, like = [], reuse.Pool.like
    monkeypatch.setattr(reuse.Pool, "like", lambda *args: given.append(like(*args)) or given[-1])
    reused = run()
    assert len(set(map(id, given))) == 3
    monkeypatch.setattr(reuse, "LARGEST", 0)
    assert [r["score"] for r in reused.records] == [r["score"] for r in run().records]
    assert len({record["score"] for record in reused.records}) == 12


@pytest.mark.parametrize("scheduled", [False, True])
@eager_backend
def test_the_usual_methods_run_at_the_best_rate(scheduled, monkeypatch):
    def slow(scale=1):
        rate = 0.002 * scale
        return build(keras.optimizers.schedules.CosineDecay(rate, 8) if scheduled else rate)

    monkeypatch.setattr(methods, "FACTORS", (0,))
    monkeypatch.setattr(methods, "SMOOTHINGS", ())
    result = compare(slow, methods=None, epochs=2)
    tripled = scores(compare(lambda: slow(3), epochs=2))
    for name in ("learning rate × 3", "prototypes, factor 0"):
        assert scores(result, name) == pytest.approx(tripled, rel=1e-5)
    assert (
        result.gains["learning rate × 3"].mean
        > 0.001
        > abs(result.gains["prototypes, factor 0"].mean)
    )
    assert "rates was learning rate × 3" in str(result)


def test_methods_are_not_scored_by_their_own_loss():
    def decayed(model):
        model.get_layer("hidden").kernel.regularizer = keras.regularizers.L2(9)
        return model

    changed = {"smoothed": lambda model: methods.smooth(model, 0.5), "decayed": decayed}
    result = compare(lambda: build(rate=0.0), methods=changed)
    assert set(result.gains.values()) == {(0, 0, 0)}
    keras.utils.set_random_seed(0)
    assert scores(result)[0] == pytest.approx(build().evaluate(*HELD_OUT, verbose=0)[0])


def test_label_smoothing_for_each_cross_entropy():
    odds = np.exp(X[:8, :3])
    predictions, rows = odds / odds.sum(axis=1, keepdims=True), np.eye(3, dtype="float32")[Y[:8]]
    categorical = -((0.7 * rows + 0.1) * np.log(predictions)).sum(axis=1)
    soft = 0.7 * rows + 0.15
    binary = -(soft * np.log(predictions) + (1 - soft) * np.log1p(-predictions))
    ignoring = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=2)
    for loss, y, outputs, expected in [
        (LOSS, Y[:8, None], predictions, categorical),
        (ignoring, Y[:8], X[:8, :3], categorical[Y[:8] != 2]),
        ("categorical_crossentropy", rows, predictions, categorical),
        (keras.losses.BinaryCrossentropy(), rows, predictions, binary),
    ]:
        smoothed = methods.smooth(build(loss=loss), 0.3).loss
        assert to_numpy(smoothed(y, outputs)) == pytest.approx(expected.mean(), rel=1e-5)
    assert "smoothing was left out" in methods.usual(build(loss="hinge"))[1][0]


@pytest.mark.parametrize("monitor", [None, "val_loss", "sparse_categorical_crossentropy"])
@eager_backend
def test_it_knows_which_way_is_better(monitor):
    def stopped(model):
        model.optimizer.learning_rate = 0.0
        return model

    result = compare(
        lambda: build(0.05, metrics=["accuracy", LOSS]),
        methods={"stopped": stopped},
        monitor=(monitor, "min") if monitor == LOSS else monitor,
        epochs=10,
        validation_data=(X[:32], Y[:32]),
    )
    assert result.gains["stopped"].mean < -0.1
    assert result.monitor == (monitor or "accuracy").removeprefix("val_")


def test_callbacks_start_afresh_and_restored_weights_are_scored():
    stop = keras.callbacks.EarlyStopping(patience=2, min_delta=9, restore_best_weights=True)
    result = compare(epochs=9, callbacks=[stop], test_data=(X[:8], Y[:8]))
    for record in result.records:
        assert len(record["history"]["loss"]) == 3
        assert record["score"] == pytest.approx(record["history"]["val_loss"][0], rel=1e-5)
        assert record["test_score"] != record["score"] and record["seconds_per_step"] > 0
    assert stop.best is None and "Test" in str(result)


def test_a_split_is_the_last_share_of_the_samples():
    split = compare(x=X, y=Y, validation_data=None, validation_split=1 / 3)
    assert scores(split) == scores(compare())


def test_a_run_that_diverges_is_reported():
    def broken(model):
        model.set_weights([np.nan * weight for weight in model.get_weights()])
        return model

    result = compare(methods={"broken": broken})
    assert result.verdicts["broken"] == "harms" and "2 of 2 diverged" in str(result)


@eager_backend
def test_a_directory_resumes_and_takes_more_seeds(tmp_path, trainings):
    first = compare(directory=tmp_path)
    log = tmp_path / "runs.jsonl"
    log.write_text(log.read_text()[:-20])  # as if killed while writing the last result
    trainings.clear()
    second = compare(directory=tmp_path, seeds=3)
    assert trainings == [("same", 1), ("baseline", 2), ("same", 2)]
    assert scores(second)[:2] == scores(first) and second.gains["same"] == (0, 0, 0)
    assert json.loads(json.dumps(second.records)) == second.records

    for options, cause in [
        ({"epochs": 2}, "arguments of `fit`"),
        ({"x": X[:32] + 1}, "training data"),
        ({"monitor": "accuracy"}, "monitor"),
        ({"build": lambda: build(0.02)}, "baseline"),
        ({"methods": {"same": cdm()}}, "same"),
    ]:
        with pytest.raises(ValueError, match=f"other settings.*{cause}"):
            compare(directory=tmp_path, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["runs.jsonl", "settings.json"]


@eager_backend
def test_an_unfinished_seed_of_a_stream_starts_again(tmp_path, trainings):
    compare(x=Noisy(), y=None, directory=tmp_path)
    log = tmp_path / "runs.jsonl"
    log.write_text(log.read_text()[:-20])
    trainings.clear()
    result = compare(x=Noisy(), y=None, directory=tmp_path)
    assert trainings == [("baseline", 1), ("same", 1)] and result.gains["same"] == (0, 0, 0)
    assert "Earlier runs were reused" in str(result)
    compare(x=Noisy(), y=None, directory=tmp_path, methods={"other": SAME["same"]})
    assert compare(x=Noisy(), y=None, directory=tmp_path).gains["same"] == (0, 0, 0)


def test_errors_come_before_any_training(trainings):
    model = build()
    for options, message in [
        ({"validation_data": None}, "Give `validation_data`"),
        ({"seeds": 1}, "`seeds` must be an integer of at least 2"),
        ({"build": lambda: model}, "a new model each time"),
        ({"build": model}, "must be a function"),
        ({"build": lambda: keras.Sequential([layers.Dense(3)])}, "call `model.compile"),
        ({"build": lambda: build(trainable=False), "methods": None}, "trains nothing.*Unfreeze"),
        ({"methods": {"lost": lambda model: None}}, "'lost' must return a compiled model"),
        ({"methods": {"class": keras_cdm.CDMRegularization}}, "Expected a regularizer"),
        ({"methods": [keras_cdm.attach]}, "must be a dict"),
        ({"monitor": "recall"}, r"one of \['accuracy', 'loss'\]"),
        ({"x": iter([HELD_OUT]), "y": None}, "Give `steps_per_epoch`"),
        ({"callbacks": [keras.callbacks.BackupAndRestore("backup")]}, "Use `directory`"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            compare(**options)
    assert not trainings


@pytest.mark.slow
def test_nothing_passes_from_one_run_to_the_next():
    def schedule_free():  # its state starts as a copy of the weights
        model = build()
        model.compile(keras.optimizers.ScheduleFreeAdamW(0.01), LOSS)
        return model

    class Meddling(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            self.model.optimizer.weight_decay = 9.0

    for maker, callback in [(schedule_free, []), (build, Meddling())]:
        later = compare(maker, seeds=range(1, 3), callbacks=callback)
        assert later.gains["same"] == (0, 0, 0)
        assert scores(later)[0] == scores(compare(maker, callbacks=callback))[1]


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
    smoothed = {"smoothed": lambda model: recompiled(model, methods.SmoothedSparse(0.5))}
    result = compare(two_heads, **data, methods=smoothed)
    assert result.monitor == (monitor or "a_accuracy") and result.gains["smoothed"] == (0, 0, 0)


@eager_backend
def test_the_notes_say_what_was_not_varied(monkeypatch):
    monkeypatch.setattr(methods, "FACTORS", ())
    monkeypatch.setattr(methods, "SMOOTHINGS", (0.1,))
    fixed = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.01)
    result = compare(
        lambda: keras.utils.set_random_seed(7) or build(), methods=None, callbacks=[fixed]
    )
    assert "changed nothing" in result.notes[0] and "same initial weights" in result.notes[-1]


@eager_backend
def test_a_directory_resumes_with_a_site_that_keras_numbered(tmp_path, trainings):
    def before_head(model):
        return keras_cdm.attach(model, {f"{model.layers[-1].name}:input": cdm()})

    compare(methods={"ours": before_head}, directory=tmp_path)
    trainings.clear()
    compare(methods={"ours": before_head}, directory=tmp_path)
    assert not trainings


@eager_backend
def test_a_directory_notices_settings_that_no_config_shows(tmp_path):
    settings = {"rate": 0.1}
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch, rate: settings["rate"])

    def subclassed(rate):
        model = Subclassed()
        model.dropout.rate = rate
        model.compile("sgd", LOSS)
        return model

    compare(lambda: subclassed(0.1), callbacks=[schedule], directory=tmp_path)
    with pytest.raises(ValueError, match="other settings.*baseline"):
        compare(lambda: subclassed(0.2), callbacks=[schedule], directory=tmp_path)
    settings["rate"] = 0.2
    with pytest.raises(ValueError, match="other settings: arguments"):
        compare(lambda: subclassed(0.1), callbacks=[schedule], directory=tmp_path)


def test_a_model_cut_out_of_another_is_described_the_same_each_time():
    def top():
        model = build()
        return keras.Model(model.get_layer("hidden").output, model.outputs[0])

    assert reuse.describe(top()) == reuse.describe(top())
