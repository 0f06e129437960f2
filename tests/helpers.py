"""Fixtures and backend-neutral differentiation."""

import functools
import math
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from keras import ops

import keras_cdm
from tests import reference

ROOT = Path(__file__).parent.parent
BACKEND = keras.backend.backend()
MODES = {"tensorflow": ["graph", "xla"], "jax": ["xla"], "torch": ["eager"]}[BACKEND]
# The quickest mode that runs the same code as training does.
USUAL_MODE = "xla" if BACKEND == "jax" else "eager"

A = np.array([[3, 3], [1, 1], [-1, -1], [-3, -3]], "float32")
Y = np.array([0, 0, 1, 1])
P = 2 * math.log(5)

FUNCTIONS = {
    "cdm": keras_cdm.cdm_penalty,
    "logdet": keras_cdm.logdet_cdm_penalty,
    "decov": lambda x, labels, **kwargs: keras_cdm.decov_penalty(x, **kwargs),
    "edm": lambda x, labels, **kwargs: keras_cdm.edm_penalty(x, 4, **kwargs),
}
LAYERS = {
    "cdm": functools.partial(keras_cdm.CDMRegularization, floor=None),
    "logdet": keras_cdm.LogDetCDMRegularization,
    "decov": keras_cdm.DeCovRegularization,
    "edm": functools.partial(keras_cdm.EDMRegularization, groups=4),
    "prototypes": functools.partial(keras_cdm.PrototypeRegularization, classes=3),
    "logits": keras_cdm.LogitVarianceRegularization,
}
REFERENCES = {name: getattr(reference, name) for name in FUNCTIONS}

every_penalty = pytest.mark.parametrize("name", FUNCTIONS)
supervised = pytest.mark.parametrize("name", ["cdm", "logdet"])
every_layer = pytest.mark.parametrize("name", LAYERS)
layers_with_labels = pytest.mark.parametrize("name", ["cdm", "logdet", "prototypes", "logits"])
every_mode = pytest.mark.parametrize("mode", MODES)


def only_on(backend):
    return pytest.mark.skipif(backend != BACKEND, reason=f"specific to {backend}")


# For what does not depend on the backend, and needs a new interpreter, which is slow to start.
once = only_on("tensorflow")
# For what does not depend on the backend, and trains many models: torch has nothing to compile.
eager_backend = only_on("torch")


def to_numpy(tensor):
    return ops.convert_to_numpy(ops.cast(tensor, "float32")).astype("float64")


def call(layer, x, labels, **kwargs):
    return layer([x, labels] if layer.needs_labels else x, **kwargs)


def added_loss(layer):
    """The layer's loss as a function of its inputs."""
    layer.build((None, None))

    def loss(x, labels, **kwargs):
        call(layer, x, labels, **kwargs)
        return layer.losses[0]

    return loss


@functools.cache
def _differentiated(function, mode, signature):
    if BACKEND == "jax":
        import jax

        run = jax.value_and_grad(lambda x, labels, kwargs: function(x, labels, **kwargs))
        return run if mode == "eager" else jax.jit(run)
    if BACKEND == "torch":

        def run(x, labels, kwargs):
            value = function(x.requires_grad_(), labels, **kwargs)
            value.backward()
            return value, x.grad

        return run
    import tensorflow as tf

    def run(x, labels, kwargs):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = function(x, labels, **kwargs)
        return value, tape.gradient(value, x)

    if mode == "eager":
        return run
    # As in `fit`, the batch size is unknown while tracing.
    x, labels, *extras = (tf.TensorSpec((None, *shape), dtype) for _, shape, dtype in signature)
    kwargs = {name: spec for (name, _, _), spec in zip(signature[2:], extras, strict=True)}
    return tf.function(run, input_signature=[x, labels, kwargs], jit_compile=mode == "xla")


def value_and_gradient(function, x, labels, mode=USUAL_MODE, **kwargs):
    x, labels, kwargs = keras.tree.map_structure(
        ops.convert_to_tensor, (np.array(x), np.array(labels), kwargs)
    )
    tensors = {"x": x, "labels": labels, **kwargs}
    signature = tuple((name, tuple(t.shape[1:]), t.dtype) for name, t in tensors.items())
    value, gradient = _differentiated(function, mode, signature)(x, labels, kwargs)
    return float(to_numpy(value)), to_numpy(gradient)


def assert_close(actual, expected, tolerance=1e-4):
    """Relative error in the Euclidean norm."""
    error = np.linalg.norm(np.ravel(actual - expected)) / np.linalg.norm(np.ravel(expected))
    assert error < tolerance, f"relative error {error:.2e}"


def sample(size, units, classes=3, seed=0):
    """Correlated ReLU activations that depend on the class."""
    random = np.random.default_rng(seed)
    labels = random.permutation(size) % classes
    causes = random.normal(size=(size, 6)) + random.normal(size=(classes, 6))[labels]
    x = causes @ random.normal(size=(6, units)) + 2 * random.normal(size=(size, units))
    return np.maximum(x, -1).astype("float32"), labels


def run_program(path, *arguments):
    """Run a script in this process, which spares the imports, and return its variables."""
    with mock.patch.object(sys, "argv", [str(path), *map(str, arguments)]):
        return runpy.run_path(str(path), run_name="__main__")


def run_python(*args, cwd=ROOT, expect=0, **environment):
    """Run a new interpreter that can import the package, and return what it printed."""
    result = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **environment},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == expect, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout
