"""A small comparison that several test files share."""

import keras
import numpy as np
from keras import layers

import keras_cdm
from tests.helpers import sample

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


class Noisy(keras.utils.PyDataset):
    def __init__(self):
        super().__init__(workers=2)
        self.random = np.random.default_rng()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[index:32:2] + self.random.normal(size=(16, 6)).astype("float32"), Y[index:32:2]
