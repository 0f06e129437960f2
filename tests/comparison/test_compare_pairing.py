"""`compare` gives every method the same start and the same batches."""

import signal
import threading

import keras
import numpy as np
import pytest
from keras import layers

import keras_cdm
from keras_cdm.comparison import feeds, methods, reuse, study
from tests.comparison.helpers import (
    LOSS,
    SAME,
    Noisy,
    X,
    Y,
    build,
    compare,
    scores,
)
from tests.helpers import BACKEND, eager_backend, only_on, run_python
from tests.models import Subclassed, cdm, compiled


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
        from tests.comparison.helpers import Noisy, compare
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
def test_a_models_own_fit_decides_whether_to_shuffle():
    class Unshuffled(Subclassed):
        def fit(self, x, y, **kwargs):
            given.append(y)
            return super().fit(x, y, shuffle=False, **kwargs)

    given = []
    compare(lambda: compiled(Unshuffled()))
    assert len(given) == 4 and all((y == Y[:32]).all() for y in given)
