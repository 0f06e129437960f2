"""Counts the kernels that each layer launches on an H100, by compiling for one. Needs no GPU.

pip install "jax[cuda12]" && python -m benchmarks.speed.launches
A count covers the forward and backward pass, the skip rules and the logs.
"""

import argparse
import os
import re
from typing import Any

os.environ.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import jax  # noqa: E402
import keras  # noqa: E402
import numpy as np  # noqa: E402
from jax.experimental import topologies  # noqa: E402

import keras_cdm  # noqa: E402
from benchmarks import tables  # noqa: E402
from benchmarks.speed.cases import Case  # noqa: E402
from keras_cdm.layers.task_loss import TaskLoss  # noqa: E402

CASES = ["128x2048,10", "32x512,1000", "128x100,10", "1024x256,10", "4096x512,100"]
LAYERS = {
    "Prototypes": keras_cdm.PrototypeRegularization,
    "Logit variance": keras_cdm.LogitVarianceRegularization,
    "CDM": keras_cdm.CDMRegularization,
    "Log-det": keras_cdm.LogDetCDMRegularization,
}
H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_core": 233472,
    "registers_per_block_limit": 65536,
    "registers_per_core_limit": 65536,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "memory_bandwidth": 3352320000000,
    "l2_cache_size": 52428800,
    "device_memory_size": 84942979072,
    "cuda_compute_capability": "{major: 9}",
}


def h100() -> jax.sharding.Sharding:
    fields = " ".join(f"{key}: {value}" for key, value in H100.items())
    config = f'gpu_device_info {{{fields}}} platform_name: "CUDA" dnn_version_info {{major: 9}}'
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def count(layer: keras.Layer, case: Case, told: bool, device: jax.sharding.Sharding) -> str:
    """The launches and, if there are any, the branches and loops, at which a GPU waits.

    Unless the layer is `told` the kind of head, as `attach` does, label rows must show it.
    """
    x, labels = case.arrays()
    if layer.takes_logits:
        x = np.zeros((len(x), case.classes), "float32")
    layer.build([x.shape, (None, case.classes)])
    options = {"loss": TaskLoss(sigmoid=False)} if told and layer.reads_loss else {}

    def loss(x: Any, labels: Any, state: Any) -> Any:
        _, state, [value] = layer.stateless_call(
            [], state, [x, labels], training=True, return_losses=True, **options
        )
        return value, state

    def step(x: Any, labels: Any, sums: Any, *state: Any) -> Any:
        results = jax.value_and_grad(loss, has_aux=True)(x, labels, state)
        with keras.StatelessScope([(layer.log.sums, sums)]) as scope:
            return results, layer.log.result(), scope.get_current_value(layer.log.sums)

    arrays = [x, labels, layer.log.sums, *layer.non_trainable_variables]
    specs = [jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=device) for array in arrays]
    program = jax.jit(step, donate_argnums=range(2, len(specs))).lower(*specs).compile().as_text()
    waits = len(re.findall(r" (conditional|while)\(", program))
    launches = len(re.findall(r" (fusion|custom-call|sort)\(", program.partition("\nENTRY")[2]))
    return str(launches) + f" and {waits} waits" * bool(waits)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", default=CASES, help="NxD,CLASSES")
    parser.add_argument("--layers", nargs="+", default=list(LAYERS), choices=LAYERS)
    parser.add_argument("--by-hand", action="store_true", help="do not tell the kind of head")
    options = parser.parse_args(arguments)
    forms = {"ids": "", "label rows": ",soft"}
    rows, device = (
        [["Case", *(f"{name}, {form}" for name in options.layers for form in forms)]],
        h100(),
    )
    for case in options.cases:
        cases = [Case.parse(case + ending) for ending in forms.values()]
        kinds, told = map(LAYERS.get, options.layers), not options.by_hand
        rows.append([case, *(count(kind(), c, told, device) for kind in kinds for c in cases)])
    print(tables.markdown(rows))


if __name__ == "__main__":
    main()
