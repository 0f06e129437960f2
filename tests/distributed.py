"""Trains on two devices and on one, in a fresh process, and asserts that they agree.

Usage: python -m tests.distributed mirrored|worker|jax
"""

import contextlib
import sys
import time
from pathlib import Path

import keras
import numpy as np

import keras_cdm
from tests.helpers import LAYERS
from tests.models import LABELS, X, cdm, classifier, compiled, fit, weights_of


def summed_loss():
    # Keras averages a mean loss over replicas, not rows, so on uneven shards it would differ from
    # one device's with or without a penalty.
    return keras.losses.SparseCategoricalCrossentropy(reduction="sum")


def make(form="attached", **kwargs):
    if form == "hand-built":
        return compiled(classifier(cdm(**kwargs)), summed_loss())
    if form in ("other losses", "other losses, by hand"):
        model = classifier(cdm(**kwargs) if "hand" in form else None)
        for name in ("hidden", "classes"):  # before the site, and after it
            model.get_layer(name).activity_regularizer = keras.regularizers.L2(0.3)
        return compiled(model if "hand" in form else keras_cdm.attach(model, cdm()))
    sites = {"hidden": cdm(**kwargs)}
    if form == "all":
        sites = {"hidden": LAYERS["logdet"](name="a"), "classes": LAYERS["decov"](name="b")}
    if form == "default":
        sites = {
            "hidden": keras_cdm.PrototypeRegularization(),
            "classes": keras_cdm.LogitVarianceRegularization(),
        }
    return compiled(keras_cdm.attach(classifier(), sites), summed_loss())


def train(scope, form="attached", rows=16, batch_size=8, **kwargs):
    with scope():
        model = make(form, **kwargs)
        x = [X[:rows], LABELS[:rows]] if "hand" in form else X[:rows]
        history = fit(model, x, LABELS[:rows].astype("uint8"), batch_size=batch_size)
    return weights_of(model), history


def compare(scope, **options):
    weights, history = train(scope, **options)
    expected_weights, expected_history = train(contextlib.nullcontext, **options)
    np.testing.assert_allclose(weights, expected_weights, atol=1e-5, err_msg=str(options))
    # Keras logs a summed loss for each replica.
    for key in set(history) - ({"loss"} if "other" not in options.get("form", "") else set()):
        np.testing.assert_allclose(history[key], expected_history[key], rtol=1e-4, err_msg=key)


def compare_unsynchronized(scope):
    _, history = train(scope, rows=16, batch_size=16, synchronized=False)
    hidden = classifier().get_layer("hidden")(X)
    shards = [keras_cdm.cdm_penalty(hidden[i : i + 8], LABELS[i : i + 8]) for i in (0, 8)]
    np.testing.assert_allclose(history["cdm_penalty"], np.mean(shards), rtol=1e-4)


def mirrored():
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope
    compare(scope, form="all")
    compare(scope, form="default", rows=21)
    compare(scope, form="other losses")
    compare(scope, form="other losses, by hand")
    compare(scope, form="hand-built", rows=21)  # uneven shards
    compare(scope, rows=5, batch_size=4)  # the last batch leaves one replica empty
    compare_unsynchronized(scope)


def worker():
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = make()
        model.optimizer.build(model.trainable_variables)
    # Shards of 4 and 4, 4 and 4, then 1 and 0 rows.
    dataset = tf.data.Dataset.from_tensor_slices((X[:17], LABELS[:17])).batch(8)
    dataset = strategy.experimental_distribute_dataset(dataset)

    @tf.function(input_signature=[dataset.element_spec])
    def step(batch):  # Keras's own `fit` fails under this strategy, with any model
        strategy.run(model.train_step, (batch,))

    for batch in dataset:
        step(batch)
    np.save(sys.argv[2], weights_of(model))
    # A worker that exits at once can cut off its peer's last collective.
    deadline = time.time() + 60
    while len(list(Path(sys.argv[2]).parent.glob("*.npy"))) < 2 and time.time() < deadline:
        time.sleep(0.1)


def jax():
    scope = keras.distribution.DataParallel(devices=keras.distribution.list_devices()).scope
    assert len(keras.distribution.list_devices()) == 2
    compare(scope, form="all")
    compare(scope, form="default")
    compare(scope, form="hand-built")
    compare_unsynchronized(scope)


if __name__ == "__main__":
    {"mirrored": mirrored, "worker": worker, "jax": jax}[sys.argv[1]]()
    print("agree")
