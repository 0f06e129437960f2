"""Several devices give the update of one. Devices are fixed at start-up, hence the processes."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from tests import distributed
from tests.helpers import only_on, run_python
from tests.models import LABELS, X, cdm


@only_on("tensorflow")
@pytest.mark.slow
def test_mirrored_strategy():
    assert "agree" in run_python("-m", "tests.distributed", "mirrored", CUDA_VISIBLE_DEVICES="")


@only_on("tensorflow")
@pytest.mark.slow
def test_multi_worker_mirrored_strategy(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]

    def work(index):
        config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
        path = tmp_path / f"{index}.npy"
        environment = {"TF_CONFIG": json.dumps(config), "CUDA_VISIBLE_DEVICES": ""}
        run_python(
            "-m", "tests.distributed", "worker", path, no_grpc_proxy="127.0.0.1", **environment
        )
        return np.load(path)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, range(2)))
    expected, _ = distributed.train(contextlib.nullcontext, rows=17)
    np.testing.assert_allclose(results, [expected, expected], atol=1e-5)


@only_on("jax")
def test_data_parallel():
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    assert "agree" in run_python("-m", "tests.distributed", "jax", **environment)


@only_on("torch")
def test_torch_processes_say_that_they_do_not_pool(monkeypatch, recwarn):
    import torch

    layers = [cdm(synchronized=False), cdm()]
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    for expected, layer in enumerate(layers):
        layer([X, LABELS])
        assert sum("cannot pool" in str(warning.message) for warning in recwarn) == expected

    parallel = object.__new__(keras.distribution.ModelParallel)
    monkeypatch.setattr(keras.distribution, "distribution", lambda: parallel)
    with pytest.raises(ValueError, match="Use `DataParallel`"):
        cdm()([X, LABELS])
