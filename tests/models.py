"""Small models and data that several test files share."""

import keras
import numpy as np
from keras import layers

import keras_cdm
from tests.helpers import LAYERS, call, sample

X, LABELS = sample(22, 6)


def classifier(regularizer=None, label_shape=(), weighted=False):
    """The same initial weights every time; with a regularizer, the hand-built two-input form."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input((6,), name="features")
    x = layers.Dense(12, "tanh", name="hidden")(inputs)
    if regularizer is not None:
        inputs = [inputs, keras.Input(label_shape, name="labels")]
        kwargs = {}
        if weighted:
            inputs.append(keras.Input((), name="weights"))
            kwargs["sample_weight"] = inputs[2]
        x = call(regularizer, x, inputs[1], **kwargs)
    return keras.Model(inputs, layers.Dense(3, "softmax", name="classes")(x))


def convolutional(outputs=3, activation="softmax"):
    """It takes `X` too. The default's sites are the second block, the third and the pooling."""
    keras.utils.set_random_seed(0)
    blocks = [layers.Conv1D(32, 1, activation="tanh", name=f"block{i}") for i in range(1, 5)]
    end = [layers.GlobalAveragePooling1D(name="pool"), layers.Dense(outputs, activation)]
    return keras.Sequential([keras.Input((6,)), layers.Reshape((2, 3)), *blocks, *end])


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    """One Dropout serves twice, and a branch depends on `training`."""

    def __init__(self, rate=0.0, **kwargs):
        super().__init__(**kwargs)
        self.hidden = layers.Dense(12, "tanh", name="hidden")
        self.dropout = layers.Dropout(rate)
        self.top = layers.Dense(3, "softmax", name="top")

    def call(self, x, training=False):
        x = self.hidden(self.dropout(x, training=False))
        return self.top(self.dropout(2 * x) if training else 2 * x)


def cdm(**kwargs):
    return LAYERS["cdm"](**{"factor": 0.5, "name": "cdm", **kwargs})


def attached(regularizer=None):
    return keras_cdm.attach(classifier(), {"hidden": regularizer or cdm()})


def compiled(model, loss="sparse_categorical_crossentropy", **kwargs):
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), loss, **kwargs)
    return model


def fit(model, x=X, y=LABELS, **kwargs):
    return model.fit(x, y, **{"batch_size": 8, "shuffle": False, "verbose": 0, **kwargs}).history


def weights_of(model):
    return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])


def assert_same_weights(first, second, tolerance=1e-5):
    np.testing.assert_allclose(weights_of(first), weights_of(second), atol=tolerance)
