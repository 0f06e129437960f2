"""What the traced programs hold, where that decides cost or precision on a GPU or a wide layer."""

import re
import sys

import numpy as np
import pytest

from benchmarks import memory, timing
from keras_cdm import classes
from tests.helpers import FUNCTIONS, every_penalty, only_on, sample, supervised


def jax_program(name, *shape):
    import jax

    # A new function each time, so that JAX cannot reuse an earlier trace.
    step = jax.value_and_grad(lambda x, labels: FUNCTIONS[name](x, labels))
    return jax.jit(step).lower(*sample(*shape)).as_text()


@only_on("jax")
@every_penalty
def test_every_product_asks_for_float32(name):
    products = re.findall(r"dot_general.*", jax_program(name, 10, 24))
    assert products and all("HIGHEST" in product for product in products)


@only_on("jax")
@supervised
def test_ids_need_no_branch_on_a_gpu(name, monkeypatch):
    assert "stablehlo.case" in jax_program(name, 26, 8)
    monkeypatch.setattr(classes, "on_cpu", lambda _: False)
    assert "stablehlo.case" not in jax_program(name, 26, 8)


@only_on("tensorflow")
@pytest.mark.parametrize("xla", [False, True])
def test_xla_gets_no_factorisation(xla):
    import tensorflow as tf

    function = tf.function(FUNCTIONS["logdet"], jit_compile=xla, autograph=False)
    graph = function.get_concrete_function(*map(tf.constant, sample(10, 24))).graph
    assert ("Cholesky" in str(graph.as_graph_def())) != xla


@only_on("tensorflow")
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_optimising_the_graph_makes_no_matrix_of_units_by_units():
    x = np.random.default_rng(0).normal(size=(4, 8192)).astype("float32")
    step = timing.differentiated(FUNCTIONS["decov"])
    peak = memory.peak_bytes(lambda: timing.compiled(step, "graph", x, np.zeros(4))())
    assert peak < 8192**2 * 4 / 2
