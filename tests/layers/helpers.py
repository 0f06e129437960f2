"""A model that the tests of the layers share."""

import keras

from tests.helpers import BACKEND

JIT = [False, True] if BACKEND == "tensorflow" else ["auto"]


def bare_model(layer, units=2, dtype="float32", **compile_options):
    """A model whose layer sees the input unchanged, and whose task loss is 0."""
    x, labels = keras.Input((units,), dtype=dtype), keras.Input((), optional=True)
    same = keras.layers.Dense(units, kernel_initializer="identity", dtype=dtype)(x)
    model = keras.Model([x, labels], keras.layers.Dense(1)(layer([same, labels])))
    model.compile(keras.optimizers.SGD(0.0), "mse", loss_weights=[0], **compile_options)
    return model
