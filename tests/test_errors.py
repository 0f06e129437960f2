"""Bad input gets an early error that says what was expected, what came and what to do."""

import keras
import numpy as np
import pytest

import keras_cdm
from tests.helpers import (
    FUNCTIONS,
    LAYERS,
    A,
    Y,
    call,
    every_layer,
    every_mode,
    layers_with_labels,
    once,
    run_python,
)

BAD_BATCHES = {
    "swapped": (Y, A, r"\(batch, \.\.\., units\).*shape \(4,\).*swap"),
    "swapped one-hot": (np.eye(2, dtype="int32")[Y], A, "swap"),
    "sizes": (A, Y[:3], "same batch size. Received: 4 and 3"),
    "rank 1": (A[:, 0], Y, r"Received: shape \(4,\)"),
    "per pixel": (np.ones((4, 3, 3, 2), "float32"), np.ones((4, 3, 3), "int32"), "not per pixel"),
    "per step": (np.ones((4, 3, 2), "float32"), np.ones((4, 3), "int32"), "one id per step"),
}


def function(name):
    """The layers with a state have no function, so they stand in for it."""
    return FUNCTIONS.get(name) or (
        lambda x, y, **kwargs: LAYERS[name]()([x, y], training=True, **kwargs)
    )


def symbolic(array):
    return keras.Input(batch_shape=array.shape, dtype=array.dtype.name)


@layers_with_labels
@pytest.mark.parametrize("case", BAD_BATCHES)
def test_bad_batches(name, case):
    x, labels, message = BAD_BATCHES[case]
    for attempt in (
        lambda: function(name)(x, labels),
        lambda: LAYERS[name]()([x, labels]),
        lambda: LAYERS[name]()([symbolic(x), symbolic(labels)]),
    ):
        with pytest.raises(ValueError, match=message):
            attempt()


@layers_with_labels
def test_string_labels(name):
    words = ["cat", "cat", "dog", "dog"]
    for attempt in (
        lambda: function(name)(A, words if name in FUNCTIONS else np.array(words)),
        lambda: LAYERS[name]()([A, np.array(words)]),
        lambda: LAYERS[name]()([symbolic(A), keras.Input((), dtype="string")]),
    ):
        with pytest.raises(ValueError, match="must be numbers.*StringLookup"):
            attempt()


@layers_with_labels
def test_missing_labels(name):
    for x in (A, symbolic(A)):
        with pytest.raises(ValueError, match=r"layer\(\[activations, labels\]\).*attach"):
            LAYERS[name]()(x)
    with pytest.raises(ValueError, match="labels=None"):
        function(name)(A, None)


@pytest.mark.parametrize("name", ["decov", "edm"])
def test_needless_labels(name):
    with pytest.raises(ValueError, match="without labels"):
        LAYERS[name]()([keras.Input((8,)), keras.Input(())])


@every_layer
def test_bad_weights_and_masks(name):
    x = np.ones((4, 3, 8), "float32")
    with pytest.raises(ValueError, match="one weight per sample"):
        call(LAYERS[name](), x, Y, sample_weight=np.ones((4, 3)))
    with pytest.raises(ValueError, match="Received: 4 and 5"):
        function(name)(x, Y, sample_weight=np.ones(5))
    with pytest.raises(ValueError, match="mask must cover"):
        function(name)(x, Y, mask=np.ones((4, 8), bool))


@every_layer
@pytest.mark.parametrize("factor", [-1, float("nan"), float("inf"), "0.1", True])
def test_bad_factor(name, factor):
    with pytest.raises((TypeError, ValueError), match="`factor` must be.*Received: factor="):
        LAYERS[name](factor=factor)


def test_other_bad_arguments():
    with pytest.raises(ValueError, match="`floor` must be finite"):
        keras_cdm.CDMRegularization(floor=float("nan"))
    with pytest.raises(ValueError, match="channels_last"):
        keras_cdm.CDMRegularization(data_format="NHWC")
    for groups in (1, 2.5):
        with pytest.raises(ValueError, match="integer of at least 2"):
            keras_cdm.EDMRegularization(groups=groups)


@once
def test_import_needs_no_extras():
    blocked = ["keras_cv", "keras_hub", "tensorflow_datasets", "matplotlib"]
    code = f"""
import sys
sys.modules.update(dict.fromkeys({blocked}))
import keras_cdm
print(round(float(keras_cdm.cdm_penalty({A.tolist()}, {Y.tolist()})), 3))
"""
    assert run_python("-c", code).strip() == "3.219"


@every_mode
def test_use_as_a_weights_regularizer(mode):
    dense = keras.layers.Dense(2, kernel_regularizer=keras_cdm.DeCovRegularization())
    model = keras.Sequential([keras.Input((2,)), dense])
    model.compile("sgd", "mse", run_eagerly=mode == "eager", jit_compile=mode == "xla")
    with pytest.raises((TypeError, RuntimeError), match="is a layer.*attach"):
        model.fit(A, A, verbose=0)


def test_objects_in_the_wrong_place():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    with pytest.raises(TypeError, match="layer's name"):
        keras_cdm.attach(model, {model.layers[0]: keras_cdm.CDMRegularization()})
    with pytest.raises(TypeError, match="Expected the CovarianceMonitor"):
        keras_cdm.plots.curves(keras.callbacks.History())
    with pytest.raises(ValueError, match="labels=None"):
        keras_cdm.CovarianceMonitor("dense", A, None)
