"""Keras's standard callbacks, and FactorScheduler."""

import csv

import keras
import numpy as np
import pytest
from keras import callbacks

import keras_cdm
from tests.helpers import BACKEND, eager_backend, run_python
from tests.models import (
    LABELS,
    X,
    assert_same_weights,
    attached,
    cdm,
    classifier,
    compiled,
    fit,
    weights_of,
)

both_forms = pytest.mark.parametrize("form", ["attached", "hand-built"])


def make(form):
    if form == "attached":
        return compiled(attached()), X
    return compiled(classifier(cdm())), [X, LABELS]


def halve():
    return keras_cdm.FactorScheduler(lambda epoch, factor: factor / 2)


@both_forms
def test_checkpoint_reloads_and_resumes(form, tmp_path):
    model, x = make(form)
    checkpoint = callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    fit(model, x, epochs=2, callbacks=[halve(), checkpoint])
    loaded = keras.saving.load_model(tmp_path / "1.keras")
    assert fit(loaded, x, epochs=2, initial_epoch=1, callbacks=[halve()])["cdm_factor"] == [0.125]
    assert_same_weights(loaded, model, 1e-7)


@pytest.mark.slow
@eager_backend
def test_backup_and_restore_after_a_killed_process(tmp_path):
    code = f"""
import os, keras
from tests.test_callbacks import fit, halve, make
def die(epoch, logs):
    if epoch == 2:
        os._exit(9)
backup = keras.callbacks.BackupAndRestore({str(tmp_path / "backup")!r})
killer = keras.callbacks.LambdaCallback(on_epoch_begin=die)
fit(*make("attached"), epochs=4, callbacks=[backup, halve(), killer])
"""
    run_python("-c", code, expect=9)
    resumed, unbroken = make("attached")[0], make("attached")[0]
    backup = callbacks.BackupAndRestore(str(tmp_path / "backup"))
    assert len(fit(resumed, epochs=4, callbacks=[backup, halve()])["loss"]) == 2
    fit(unbroken, epochs=4, callbacks=[halve()])
    assert_same_weights(resumed, unbroken, 1e-7)


@both_forms
@eager_backend
def test_stopping_plateau_and_loggers(form, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model, x = make(form)
    seen = []
    history = fit(
        model,
        x,
        epochs=9,
        validation_data=(x, LABELS),
        callbacks=[
            callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(weights_of(model))),
            callbacks.ReduceLROnPlateau(patience=1, min_delta=9, factor=0.5),
            callbacks.EarlyStopping(patience=2, min_delta=9, restore_best_weights=True),
            callbacks.CSVLogger(tmp_path / "log.csv"),
            callbacks.TensorBoard(tmp_path, write_graph=False),
        ],
    )
    assert history["learning_rate"] == pytest.approx([0.1, 0.1, 0.05])
    np.testing.assert_array_equal(weights_of(model), seen[0])
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [float(row["cdm_penalty"]) for row in rows] == pytest.approx(history["cdm_penalty"])
    events = EventAccumulator(str(tmp_path / "train")).Reload().Tags()
    assert {"epoch_cdm_penalty", "epoch_cdm_skipped"} <= {*events["tensors"], *events["scalars"]}


@pytest.mark.filterwarnings("ignore:.*trains nothing")
def test_terminate_on_nan_sees_a_nan_that_only_the_penalty_has():
    x, labels = keras.Input((6,)), keras.Input(())
    model = compiled(keras.Model([x, labels], keras.layers.Dense(3)(cdm()([x, labels])[:, 1:])))
    poisoned = np.where(np.arange(6) == 0, np.nan, X)
    history = fit(model, [poisoned, LABELS], epochs=3, callbacks=[callbacks.TerminateOnNaN()])
    assert len(history["loss"]) == 1 and np.isnan(history["loss"][0])


def test_scheduler_acts_on_compiled_training_without_retracing():
    traces = []

    class Counted(keras_cdm.CDMRegularization):
        def penalty(self, batch):
            traces.append(1)
            return super().penalty(batch)

    trainer = compiled(
        attached(Counted(0.5, floor=None, name="cdm")), jit_compile=BACKEND != "torch"
    )
    trainer.optimizer.learning_rate = 0.0
    counts = []
    schedule = keras_cdm.FactorScheduler(lambda epoch, _: [0, 1, 3][epoch], layers=["cdm"])
    spy = callbacks.LambdaCallback(on_epoch_end=lambda *_: counts.append(len(traces)))
    history = fit(trainer, batch_size=22, epochs=3, callbacks=[schedule, spy])
    added = np.subtract(history["loss"], history["loss"][0])
    np.testing.assert_allclose(added, np.multiply([0, 1, 3], history["cdm_penalty"]), rtol=1e-4)
    assert BACKEND == "torch" or counts[0] == counts[-1]


def test_scheduler_errors():
    for model, scheduler, message in [
        (classifier(), halve(), "expected regularizers"),
        (attached(), keras_cdm.FactorScheduler(max, layers=["typo"]), r"\['cdm'\].*typo"),
        (attached(), keras_cdm.FactorScheduler(lambda *_: -1), "`factor` must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(compiled(model), callbacks=[scheduler])
