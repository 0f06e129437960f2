"""Times whole `fit` steps with each regularizer, or with --setup the one-off costs on ResNet50.

KERAS_BACKEND=jax python -m benchmarks.speed.training --networks dense resnet18
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import keras_cdm
from benchmarks import networks, tables
from benchmarks.paper import experiments
from benchmarks.speed import timing

KINDS = ["default", "cdm", "logdet", "decov", "edm"]
BATCH_SIZE = 128


def network(name: str, options: argparse.Namespace) -> keras.Model:
    shape, enlarge = ((28, 28, 1), None) if name == "dense" else ((32, 32, 3), options.enlarge)
    return networks.build(name, "features", shape, enlarge, 10, pretrained=False)


def hand_built(model: keras.Model, layer: keras.layers.Layer) -> keras.Model:
    """The same network with the layer in its graph, and labels as a second input."""
    labels, site = keras.Input(()), model.get_layer(networks.SITE).output
    head = keras.Model(site, model.output)
    x = layer([site, labels] if layer.needs_labels else site)
    for operation in head.layers[1:]:
        x = operation(x)
    return keras.Model([model.input, labels] if layer.needs_labels else model.input, x)


def regularized(model: keras.Model, variant: str) -> keras.Model:
    """`variant` is "none", a kind to attach, or a kind and "-layer" for a hand-built model."""
    kind, _, interface = variant.partition("-")
    if kind == "none":
        return model
    if variant == "default":
        return keras_cdm.attach(model)
    layer = experiments.regularizer(kind, None, model.get_layer(networks.SITE).output.shape[-1])
    return (
        hand_built(model, layer) if interface else keras_cdm.attach(model, {networks.SITE: layer})
    )


def sample(model: keras.Model, size: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    x = random.standard_normal((size, *model.inputs[0].shape[1:]), "float32")
    return x, random.integers(10, size=size, dtype="int32")


def stepper(model: keras.Model, options: argparse.Namespace) -> Callable[[], float]:
    """Return a call that fits one epoch, and gives its milliseconds per step."""
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, jit_compile=options.xla or "auto")
    x, y = sample(model, options.steps * BATCH_SIZE)
    marks = []
    clock = keras.callbacks.LambdaCallback(  # leaves out what `fit` does once a call
        on_epoch_begin=lambda *_: marks.append(time.perf_counter()),
        on_epoch_end=lambda *_: marks.append(time.perf_counter()),
    )

    def epoch() -> float:
        inputs = [x, y] if len(model.inputs) == 2 else x
        model.fit(inputs, y, BATCH_SIZE, shuffle=False, verbose=0, callbacks=[clock])
        return 1000 * (marks[-1] - marks[-2]) / options.steps

    return epoch


def step_growth(name: str, options: argparse.Namespace) -> list[str]:
    """The plain step's time, and each variant's growth over it in the same round, in percent."""
    variants = ["none", *options.variants]
    epochs = [stepper(regularized(network(name, options), v), options) for v in variants]
    times = timing.shuffled_rounds(epochs, options.rounds)
    growth = 100 * (times[:, 1:] / times[:, :1] - 1)
    return [name, f"{np.median(times[:, 0]):.2f}", *(tables.cell(g, "+.1f") for g in growth.T)]


def timed(call: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(*args), time.perf_counter() - start


def setup_costs(name: str, options: argparse.Namespace) -> dict[str, float]:
    code = "import keras, time; t = time.time(); import keras_cdm; print(time.time() - t)"
    costs = {"import, after Keras": float(subprocess.check_output([sys.executable, "-c", code]))}
    model = network(name, options)
    trainer, costs["attach"] = timed(keras_cdm.attach, model)
    costs["detach"] = timed(keras_cdm.detach, trainer)[1]
    by_hand = regularized(model, "cdm-layer")
    costs["detach, hand-built"] = timed(keras_cdm.detach, by_hand)[1]
    for label, candidate in {"plain": model, "attached": trainer}.items():
        costs[f"first epoch, {label}"] = timed(stepper(candidate, options))[1]
    x, y = sample(model, 256)
    monitor = keras_cdm.CovarianceMonitor(networks.SITE, x, y)
    monitor.set_model(trainer)
    monitor.on_train_begin()
    costs["monitor, 256 samples"] = timed(monitor.on_epoch_end, 0)[1]
    model.predict(x, BATCH_SIZE, 0)
    costs["predict, 256 samples"] = timed(model.predict, x, BATCH_SIZE, 0)[1]
    return costs


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    variants = [*KINDS, *(f"{kind}-layer" for kind in KINDS[1:])]
    parser.add_argument("--networks", nargs="+", choices=["dense", *networks.RESNET_PRESETS])
    parser.add_argument("--variants", nargs="+", choices=variants, default=variants)
    parser.add_argument("--enlarge", type=int, help="the ResNets' image size (default: 32)")
    parser.add_argument("--policy", default="float32", help="such as mixed_bfloat16")
    parser.add_argument("--xla", action="store_true", help="even where Keras would not choose it")
    parser.add_argument("--steps", type=int, default=20, help="per model and round")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--setup", action="store_true")
    options = parser.parse_args(arguments)

    keras.config.set_dtype_policy(options.policy)
    print(timing.BACKEND, timing.DEVICE, options.policy)
    if options.setup:
        for name in options.networks or ["resnet50"]:
            rows = [
                [step, f"{seconds:.3f}"] for step, seconds in setup_costs(name, options).items()
            ]
            print(tables.markdown([[name, "Seconds"], *rows]))
        return
    rows = [step_growth(name, options) for name in options.networks or ["dense"]]
    print(tables.markdown([["Network", "Step, ms", *options.variants], *rows]))


if __name__ == "__main__":
    main()
