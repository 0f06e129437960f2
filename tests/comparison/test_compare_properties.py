"""`compare` trains as `fit` does, and a method that changes nothing gains exactly nothing.

Each test draws its cases from a seeded mix, which differs between the backends.
"""

import random

import keras
import numpy as np
import pytest
from keras import callbacks, layers, optimizers

import keras_cdm
from tests.helpers import BACKEND, sample
from tests.models import Subclassed, cdm

ROWS, SIZE = 22, 4
X, Y = sample(ROWS, 6)
WEIGHTS = np.linspace(0.5, 2, ROWS, dtype="float32")
LOSS = "sparse_categorical_crossentropy"

# `fit` gives these warnings for the same arguments.
pytestmark = pytest.mark.filterwarnings("ignore:Your input ran out", "ignore:`shuffle=True` was")


class Batches(keras.utils.PyDataset):
    """The plain form moves its samples along at the end of each epoch."""

    def __init__(self, arrays, endless=False, **kwargs):
        super().__init__(**kwargs)
        self.arrays, self.endless = arrays, endless
        self.moves = not (endless or kwargs)

    @property
    def num_batches(self):
        return None if self.endless else 6

    def __getitem__(self, index):
        return tuple(array[index % 6 * SIZE :][:SIZE] for array in self.arrays)

    def on_epoch_end(self):
        if self.moves:
            self.arrays = [np.roll(array, 1, axis=0) for array in self.arrays]


def tf_data(arrays):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(arrays).batch(SIZE)


def loader(arrays):
    torch = pytest.importorskip("torch")
    return torch.utils.data.DataLoader(list(zip(*arrays, strict=True)), SIZE)


def frame(x):
    return pytest.importorskip("pandas").DataFrame(x).rename(columns={0: "cpu", 1: "numpy"})


ARRAYS = {
    "NumPy": lambda x: x,
    "float64": lambda x: x.astype("float64"),
    "tensor": keras.ops.convert_to_tensor,
    "DataFrame": frame,
}
PIPELINES = {
    "tf.data": tf_data,
    "tf.data of unknown length": lambda arrays: tf_data(arrays).filter(lambda *_: True),
    "endless tf.data": lambda arrays: tf_data(arrays).repeat(),
    "PyDataset": Batches,
    "PyDataset with workers": lambda arrays: Batches(arrays, workers=2),
    "endless PyDataset": lambda arrays: Batches(arrays, endless=True),
    "DataLoader": loader,
}
FORMS = [*ARRAYS, *PIPELINES]


def draw_arguments(choose, form, x, shuffles):
    """A function that gives equal arguments for `fit` each time, with a new pipeline."""
    options = {"epochs": 3, "initial_epoch": choose([0, 0, 1]), "validation_data": (x[:5], Y[:5])}
    options["steps_per_epoch"] = choose([2, 4, 9] + [None] * 3 * ("endless" not in form))
    if form == "PyDataset":  # what it reads ahead across a hook is left to chance in `fit`
        options["steps_per_epoch"] = None
    # Which samples a part of a shuffled epoch holds is left to chance.
    options["shuffle"] = False if options["steps_per_epoch"] else choose(shuffles)
    weighting = choose([None, "samples", "classes"])
    if weighting == "classes" and form != "DataLoader":
        options["class_weight"] = {0: 3.0, 1: 0.5, 2: 1.0}
    if form in PIPELINES:
        arrays = (x, Y, WEIGHTS) if weighting == "samples" else (x, Y)
        return lambda: {"x": PIPELINES[form](arrays), **options}
    options |= {"batch_size": choose([None, SIZE, 11]), "validation_steps": choose([None, 1])}
    options |= choose([{}, {"validation_data": None, "validation_split": 0.3}])
    options["sample_weight"] = WEIGHTS if weighting == "samples" else None
    return lambda: {"x": ARRAYS[form](x), "y": Y, **options}


def for_fit(arguments):
    """Keras's workers repeat and skip batches, by their timing, when an epoch ends early."""
    if isinstance(arguments["x"], Batches):
        arguments["x"].workers = 1
    return arguments


def endings(found):
    """A callback that notes how each run ends. Its copies share `found`."""

    class Ending(callbacks.Callback):
        def on_train_end(self, logs=None):
            found.append((int(self.model.optimizer.iterations), self.model.get_weights()))

    return Ending()


# The backends share the forms out, to save time. TensorFlow is the slowest.
SHARE = {
    "tensorflow": ["NumPy", "tf.data", "endless tf.data"],
    "jax": ["float64", "DataFrame", "tf.data of unknown length", "PyDataset", "endless PyDataset"],
    "torch": ["tensor", "PyDataset with workers", "DataLoader"],
}[BACKEND]


@pytest.mark.parametrize("form", SHARE)
def test_the_baseline_gets_the_updates_samples_and_weights_of_fit(form, seed=0):
    choose = random.Random(f"{BACKEND} {form} {seed}").choice
    arguments = draw_arguments(choose, form, np.eye(ROWS, dtype="float32"), [True, False, "batch"])
    group = choose([1, 1, 1, 2])

    def tally():  # below every label, each weight rises by the weights that its sample was given
        dense = layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(-99))
        model = keras.Sequential([keras.Input((ROWS,)), dense])
        loss = keras.losses.MeanAbsoluteError(reduction="sum")
        model.compile(optimizers.SGD(1.0), loss, metrics=["mae"], steps_per_execution=group)
        return model

    found, same = [], {"same": lambda model: model}
    tally().fit(**for_fit(arguments()), callbacks=[endings(found)], verbose=0)
    study = {"methods": same, "seeds": 2, "monitor": ("mae", "min"), "verbose": 0}
    keras_cdm.compare(tally, **arguments(), callbacks=[endings(found)], **study)
    (updates, (totals,)), *runs = found
    assert updates and len(runs) == 4
    for run_updates, (run_totals,) in runs:
        assert run_updates == updates
        np.testing.assert_allclose(run_totals, totals, atol=1e-3)


def dense(*middle):
    hidden = layers.Dense(12, "tanh")
    return keras.Sequential([keras.Input((6,)), hidden, *middle, layers.Dense(3, "softmax")])


def on_a_shared_backbone():
    backbone = keras.Sequential([keras.Input((6,)), layers.Dense(6), layers.Dropout(0.5)])
    backbone.trainable = False
    return lambda: keras.Sequential([keras.Input((6,)), backbone, *dense().layers])


MODELS = {
    "dropout": lambda: lambda: dense(layers.Dropout(0.3)),
    "batch norm": lambda: lambda: dense(layers.BatchNormalization(), layers.GaussianNoise(0.1)),
    "subclassed": lambda: lambda: Subclassed(0.3),
    "shared backbone": on_a_shared_backbone,
}
OPTIMIZERS = [
    lambda: optimizers.Adam(0.01),
    lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 9), momentum=0.9),
    lambda: optimizers.AdamW(0.01, use_ema=True),
    lambda: optimizers.RMSprop(0.01, gradient_accumulation_steps=2, clipnorm=1.0),
    lambda: optimizers.ScheduleFreeAdamW(0.01),  # its state starts as a copy of the weights
]


class Meddling(callbacks.Callback):
    def on_train_end(self, logs=None):
        self.model.optimizer.weight_decay = 9.0


CALLBACKS = [
    list,
    lambda: [callbacks.EarlyStopping("loss", min_delta=9, restore_best_weights=True)],
    lambda: [callbacks.TerminateOnNaN(), Meddling()],
]
# The backends that compile share the models out, to save time.
KINDS = {"tensorflow": ["shared backbone"], "jax": ["batch norm"]}.get(BACKEND, MODELS)


@pytest.mark.parametrize("kind", KINDS)
def test_the_baseline_is_fit_and_idle_methods_gain_nothing(kind, seed=0):
    choose = random.Random(f"{BACKEND} {kind} {seed}").choice
    form = choose(FORMS)
    arguments = draw_arguments(choose, form, X, [False])
    network, optimizer, steering = MODELS[kind](), choose(OPTIMIZERS), choose(CALLBACKS)

    def build():
        model = network()
        model.compile(optimizer(), LOSS, metrics=["accuracy"])
        return model

    def other(model):
        model.layers[-1].trainable = False
        return model

    found, methods = [], {"same": lambda model: model, "idle": cdm(factor=0)}
    methods = {"other": other} | methods if BACKEND == "torch" else methods
    steered = {"callbacks": [*steering(), endings(found)], "verbose": 0}
    result = keras_cdm.compare(build, **arguments(), **steered, methods=methods, seeds=2)
    assert result.gains["same"] == result.gains["idle"] == (0, 0, 0)
    keras.utils.set_random_seed(0)
    build().fit(**for_fit(arguments()), **steered)

    # Accuracy is too coarse to show a small difference.
    runs = [np.concatenate([weight.ravel() for weight in weights]) for _, weights in found]
    first, second = runs[: len(methods) + 1], runs[len(methods) + 1 : -1]
    for baseline, *_, same, idle in (first, second):
        assert (same == baseline).all()
        np.testing.assert_allclose(idle, baseline, atol=1e-4)  # a compiler may round otherwise
    assert (first[0] != second[0]).any()
    assert found[0][0] == found[-1][0]
    # On torch, dropout draws from the global generator, which `compare` seeds for each epoch.
    if BACKEND != "torch" or kind in ("batch norm", "subclassed"):
        np.testing.assert_allclose(first[0], runs[-1], atol=1e-6)
