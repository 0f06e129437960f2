"""`compare`: its methods, starts, scores and early errors."""

import signal
import threading

import keras
import numpy as np
import pytest
from keras import layers

import keras_cdm
from keras_cdm.comparison import feeds, methods, reuse, runs, starts, study
from tests.helpers import BACKEND, eager_backend, only_on, run_python, sample, to_numpy
from tests.models import Subclassed, cdm, compiled

X, Y = sample(48, 6)
HELD_OUT = (X[32:], Y[32:])
SAME = {"same": lambda model: model}
LOSS = "sparse_categorical_crossentropy"


def build(rate=0.01, loss=LOSS, metrics=("accuracy",), seed=None):
    hidden = [layers.Dense(12, "tanh", name="hidden"), layers.Dropout(0.3, seed=seed)]
    model = keras.Sequential([keras.Input((6,)), *hidden, layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(rate), loss, metrics=list(metrics))
    return model


def compare(build=build, x=X[:32], y=Y[:32], **options):
    defaults = {"methods": SAME, "seeds": 2, "validation_data": HELD_OUT, "monitor": "loss"}
    batches = {"batch_size": 16} if y is not None else {}
    return keras_cdm.compare(build, x, y, **{**defaults, **batches, "verbose": 0, **options})


def scores(result, method="baseline", key="score"):
    return [record[key] for record in result.records if record["method"] == method]


def note_trainings(monkeypatch):
    """The method and seed of each run that is made."""
    made, run = [], runs.Runner.run
    monkeypatch.setattr(
        runs.Runner, "run", lambda r, m, s, *a: made.append((m.name, s)) or run(r, m, s, *a)
    )
    return made


@pytest.fixture
def trainings(monkeypatch):
    return note_trainings(monkeypatch)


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
    return {"x": data, "validation_data": data}


def test_a_random_pipeline_gives_every_method_the_same_batches():
    kind = {"tensorflow": "tf.data", "jax": "PyDataset", "torch": "DataLoader"}[BACKEND]
    result = compare(y=None, **stream(kind), epochs=2, monitor=None)
    assert (
        result.gains["same"] == (0, 0, 0) and len({str(r["history"]) for r in result.records}) == 2
    )


@only_on("tensorflow")
def test_one_dataset_gives_every_sample_once_an_epoch_in_the_seeds_order():
    def epochs(seed):
        feed.restart(seed)
        batches = list(feed.packed().take(2 * feed.steps).as_numpy_iterator())
        assert [len(y) for _, y, _ in batches] == [4, 4, 2] * 2
        assert all((x["a"] == y).all() and (y == weights).all() for x, y, weights in batches)
        return np.concatenate([y for _, y, _ in batches]).reshape(2, 10).tolist()

    rows = np.arange(10)
    feed = feeds.Arrays(({"a": rows}, rows, rows * 1.0), 4, None, shuffle=True, plain=True)
    first, second = epochs(0)
    assert sorted(first) == sorted(second) == rows.tolist() and first != second
    assert epochs(1)[0] not in (first, second) and epochs(0) == [first, second]


@eager_backend
def test_a_callback_can_steer_the_pipeline():
    class Growing(Noisy):
        size = 1

        def __getitem__(self, index):
            sizes.add(self.size)
            return X[: self.size], Y[: self.size]

    class Grow(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.data.size = epoch + 1

    sizes, grow = set(), Grow()
    grow.data = Growing()
    compare(x=grow.data, y=None, epochs=3, callbacks=[grow])
    assert sizes == {1, 2, 3}


@only_on("jax")
@pytest.mark.slow
def test_a_terminated_process_leaves_no_batches(tmp_path):
    program = """if True:
        import os, signal, sys, keras
        from tests.comparison.test_compare import Noisy, compare
        end = keras.callbacks.LambdaCallback(lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        compare(x=Noisy(), y=None, callbacks=[end], directory=sys.argv[1])
    """
    run_python("-c", program, tmp_path, expect=-signal.SIGTERM)
    assert {path.name for path in tmp_path.rglob("*")} == {"runs.jsonl", "settings.json"}


@eager_backend
def test_batches_too_large_to_record_are_reported(monkeypatch):
    monkeypatch.setattr(feeds, "DISK_BYTES", 10)
    assert "too large to record" in str(compare(y=None, monitor=None, **stream("PyDataset")))


@eager_backend
@pytest.mark.parametrize("source", ["Keras's generator", "a generator of its own"])
def test_weights_that_build_draws_are_paired(source):
    random = np.random.default_rng(0)

    def drawn():
        model = build()
        draw = keras.random.normal if "Keras" in source else lambda size: random.normal(size=size)
        model.get_layer("hidden").bias.assign(draw((12,)))
        return model

    assert compare(drawn).gains["same"] == (0, 0, 0)


@eager_backend
def test_a_loaded_optimizer_keeps_its_state_for_every_method(tmp_path):
    def plain():
        model = keras.Sequential([keras.Input((6,)), layers.Dense(12), layers.Dense(3, "softmax")])
        model.compile(keras.optimizers.Adam(0.01), LOSS)
        return model

    model = plain()
    model.fit(X[:32], Y[:32], 16, verbose=0)
    model.save(tmp_path / "model.keras")
    result = compare(
        lambda: keras.saving.load_model(tmp_path / "model.keras"), methods={"idle": cdm(factor=0)}
    )
    assert result.gains["idle"] == (0, 0, 0) and "has trained before" in " ".join(result.notes)
    assert len(set(scores(result))) == 2  # the seeds differ in the order of the samples alone


@eager_backend
def test_what_would_pass_from_one_run_to_the_next_is_refused(trainings):
    def on_backbone():
        backbone = keras.Sequential([keras.Input((6,)), layers.Dense(6), layers.Dropout(0.1)])
        backbone.trainable = False

        def maker():
            top = [layers.Dense(12), layers.Dense(3, "softmax")]
            model = keras.Sequential([keras.Input((6,)), backbone, *top])
            model.compile("sgd", LOSS)
            return model

        return maker

    def unfreeze(model):
        model.layers[0].trainable = True
        return model

    def drop_more(model):
        model.layers[0].layers[1].rate = 0.5
        return model

    layer, optimizer = cdm(), keras.optimizers.SGD()
    for method, cause in [
        (unfreeze, "trains the Variable 'kernel' of an earlier one"),
        (drop_more, "changed a layer that all runs share"),
        (lambda model: keras_cdm.attach(model, layer), "CDMRegularization 'cdm' of an earlier"),
        (lambda model: model.compile(optimizer, LOSS) or model, "the SGD '.*' of an earlier"),
    ]:
        with pytest.raises(ValueError, match=cause):
            compare(on_backbone(), methods={"leaky": method} | SAME)
    unbuilt = layers.Dense(3, "softmax")
    with pytest.raises(ValueError, match="make that layer inside `build`"):
        compare(lambda: compiled(keras.Sequential([unbuilt])))
    assert not trainings


@eager_backend
def test_reusing_compiled_models_changes_no_score(monkeypatch):
    def run():
        slower = keras.callbacks.ReduceLROnPlateau(patience=0, min_delta=9)
        return compare(methods=None, epochs=2, batch_size=32, callbacks=[slower]).records

    monkeypatch.setattr(methods, "FACTORS", (2.0,))
    monkeypatch.setattr(methods, "SMOOTHINGS", ())
    monkeypatch.setattr(study, "RATES", {"faster": 3.0})
    given, like = [], reuse.Pool.like
    monkeypatch.setattr(reuse.Pool, "like", lambda *args: given.append(like(*args)) or given[-1])
    reused = [record["score"] for record in run()]
    assert len(set(map(id, given))) == 3 and len(set(reused)) == 12
    monkeypatch.setattr(reuse, "LARGEST", 0)
    assert reused == [record["score"] for record in run()]


@eager_backend
def test_a_model_is_not_reused_with_what_another_seed_adapted_to(monkeypatch):
    def maker():
        scaler = layers.Normalization()
        scaler.adapt(X[np.random.permutation(32)[:8]])
        return compiled(keras.Sequential([keras.Input((6,)), scaler, layers.Dense(3, "softmax")]))

    reused = scores(compare(maker))
    monkeypatch.setattr(reuse, "LARGEST", 0)
    assert reused == scores(compare(maker))


@eager_backend
def test_each_seed_gets_its_own_order_of_the_samples_or_a_note(tmp_path):
    def seeded():
        keras.utils.set_random_seed(7)
        return compiled(keras.Sequential([keras.Input((6,)), layers.Dense(3, "softmax")]))

    for x in (keras.ops.convert_to_tensor(X[:32]), pytest.importorskip("pandas").DataFrame(X[:32])):
        assert len(set(scores(compare(seeded, x)))) == 2
    np.save(tmp_path / "x.npy", X[:32])
    result = compare(seeded, np.load(tmp_path / "x.npy", "r"))
    assert "same way for every seed" in " ".join(result.notes)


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
def test_callbacks_start_afresh_and_restored_weights_are_scored():
    stop = keras.callbacks.EarlyStopping(patience=2, min_delta=9, restore_best_weights=True)
    result = compare(epochs=9, callbacks=[stop], test_data=(X[:8], Y[:8]))
    for record in result.records:
        assert len(record["history"]["loss"]) == 3
        assert record["score"] == pytest.approx(record["history"]["val_loss"][0], rel=1e-5)
        assert record["test_score"] != record["score"] and record["seconds_per_step"] > 0
    assert stop.best is None and "Test" in str(result)


@eager_backend
def test_callbacks_that_have_been_through_a_fit(tmp_path):
    used = [keras.callbacks.CSVLogger(tmp_path / "log.csv"), keras.callbacks.EarlyStopping("loss")]
    used[1].lock = threading.Lock()
    model = Subclassed()
    model.lock = threading.Lock()  # so it cannot be copied
    model.compile("sgd", LOSS)
    model.fit(X, Y, callbacks=used, verbose=0)
    result = compare(callbacks=used, epochs=2)
    assert result.gains["same"] == (0, 0, 0) and used[1].model is model
    assert "val_accuracy" in (tmp_path / "log.csv").read_text()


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
def test_a_models_own_fit_decides_whether_to_shuffle():
    class Unshuffled(Subclassed):
        def fit(self, x, y, **kwargs):
            given.append(y)
            return super().fit(x, y, shuffle=False, **kwargs)

    given = []
    compare(lambda: compiled(Unshuffled()))
    assert len(given) == 4 and all((y == Y[:32]).all() for y in given)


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
