"""CovarianceMonitor and the plots."""

import keras
import numpy as np
import pytest
from matplotlib.figure import Figure

import keras_cdm
from tests import reference
from tests.helpers import assert_close, to_numpy
from tests.models import LABELS, X, assert_same_weights, attached, cdm, classifier, compiled, fit


@pytest.mark.parametrize("form", ["plain", "attached", "hand-built"])
def test_measures_the_current_weights(form, tmp_path):
    model = compiled(
        {"plain": classifier, "attached": attached}.get(form, lambda: classifier(cdm()))()
    )
    monitor = keras_cdm.CovarianceMonitor("hidden", X, LABELS, every=2, batch_size=5)
    logger = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    x = [X, LABELS] if form == "hand-built" else X
    history = fit(model, x, epochs=2, callbacks=[monitor, logger])

    rows = to_numpy(model.get_layer("hidden")(X))
    s_mix, s_class = map(reference.total_correlation, reference.covariances(rows, LABELS))
    assert_close(history["hidden_s_mix"][-1], s_mix)
    assert_close(history["hidden_s_class"][-1], s_class)
    assert_close(history["hidden_gap"][-1], np.log(s_mix / s_class))
    assert monitor.history["step"] == [0, 2, 3, 4, 6]
    assert len(set(monitor.history["gap"])) == 5
    assert "hidden_dead" in (tmp_path / "log.csv").read_text()


def test_leaves_training_alone():
    watched, unwatched = compiled(attached()), compiled(attached())
    history = fit(watched, callbacks=[keras_cdm.CovarianceMonitor("hidden", X, LABELS, every=1)])
    assert history["cdm_penalty"] == fit(unwatched)["cdm_penalty"]
    assert_same_weights(watched, unwatched, 0)


def test_dead_channels_of_a_feature_map_reach_tensorboard(tmp_path):
    bias = keras.initializers.Constant([-99, 9, 9, 9])
    conv = keras.layers.Conv1D(4, 2, activation="relu", bias_initializer=bias, name="conv")
    model = keras.Sequential(
        [keras.Input((3, 2)), conv, keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
    )
    x = X.reshape(-1, 3, 2) / 10
    model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    board = keras.callbacks.TensorBoard(tmp_path, write_graph=False)
    history = fit(model, x, callbacks=[keras_cdm.CovarianceMonitor("conv", x, LABELS), board])
    assert history["conv_dead"] == [0.25]
    assert b"epoch_conv_gap" in next((tmp_path / "train").iterdir()).read_bytes()


def test_errors_come_before_training():
    for arguments, message in [
        (("hiden", X, LABELS), "nearest"),
        (("hidden", X, X[:, 0]), "not classes"),
        (("hidden", X, LABELS[1:]), "batch size"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(compiled(classifier()), callbacks=[keras_cdm.CovarianceMonitor(*arguments)])


def test_curves():
    monitor = keras_cdm.CovarianceMonitor(r"$\bad$", X, LABELS)
    with pytest.raises(ValueError, match="nothing yet"):
        keras_cdm.plots.curves(monitor)
    monitor.history = {"step": [0, 5], "s_mix": [np.e, 1], "s_class": [1, 0], "gap": [1, np.nan]}
    ax = Figure().subplots()
    assert keras_cdm.plots.curves(monitor, label=r"_$\bad$", ax=ax) is ax
    ax.figure.draw_without_rendering()  # would fail if the names were read as TeX
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[0, 1], [5, 0]])
    assert ax.get_legend().get_texts()[2].get_text() == r"_$\bad$: gap"


def test_correlations():
    ax = keras_cdm.plots.correlations(np.pad(X, [(0, 0), (0, 1)]), LABELS)
    image = ax.images[0].get_array()
    drawn = image[:6, :6], image[:6, -7:-1]
    for actual, matrix in zip(
        drawn, reference.covariances(X.astype("float64"), LABELS), strict=True
    ):
        assert_close(actual, matrix / np.sqrt(np.outer(np.diag(matrix), np.diag(matrix))))
    assert not image[6].any()
