"""What makes a step slow on a GPU: waits for the host, and memory that outgrows the batch."""

import math
import re

import numpy as np
import pytest
from keras import ops

from tests.helpers import FUNCTIONS, LAYERS, call, every_penalty, only_on, sample, supervised

SHAPES = [(300, 8), (10, 200)]


def batches():
    for shape in SHAPES:
        x, ids = sample(*shape)
        for labels in (ids.astype("int32"), np.eye(3, dtype="float32")[ids]):
            yield ops.convert_to_tensor(x), ops.convert_to_tensor(labels)


@only_on("torch")
@every_penalty
def test_torch_runs_without_reading_a_value_or_making_a_large_matrix(name):
    import torch

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert function.__name__ not in ("item", "__bool__", "__float__", "nonzero", "tensor")
            # A number that becomes a tensor is copied to the GPU, which waits.
            assert function is not torch.as_tensor or isinstance(args[0], np.ndarray | torch.Tensor)
            assert not torch.is_tensor(result) or result.numel() < 10_000
            return result

    layer = LAYERS[name]()
    layer.build(None)
    for x, labels in batches():
        with Watch():
            call(layer, x.requires_grad_(), labels, training=True)
        layer.losses[0].backward()
        assert x.grad.any()


@only_on("torch")
@supervised
def test_torch_compiles_one_graph(name):
    import torch

    compiled = torch.compile(FUNCTIONS[name], backend="eager", fullgraph=True, dynamic=False)
    for x, labels in batches():
        assert math.isclose(compiled(x, labels), FUNCTIONS[name](x, labels), rel_tol=1e-5)


@only_on("tensorflow")
@supervised
def test_tensorflows_xla_has_no_branch_or_loop(name):
    import tensorflow as tf

    for x, labels in list(batches())[1:3]:
        specs = [tf.TensorSpec((None, *tensor.shape[1:]), tensor.dtype) for tensor in (x, labels)]
        function = tf.function(
            lambda x, y: FUNCTIONS[name](x, y), specs, jit_compile=True, autograph=False
        )
        program = function.experimental_get_compiler_ir(x, labels)("optimized_hlo")
        assert "fusion(" in program and not re.search(r" (conditional|while)\(", program)


@only_on("tensorflow")
@pytest.mark.parametrize("name", ["cdm", "logdet"])
def test_tensorflows_graph_holds_no_matrix_of_units_by_units(name):
    """At this width it would take a terabyte."""
    import tensorflow as tf

    x, labels = sample(4, 2**19, classes=2)
    specs = [tf.TensorSpec((None, 2**19)), tf.TensorSpec((None,), "int64")]
    assert np.isfinite(
        tf.function(lambda x, y: FUNCTIONS[name](x, y), specs, autograph=False)(x, labels)
    )
