"""Times whole `fit` steps with each regularizer, or `fit_head` beside `predict`.

KERAS_BACKEND=jax python -m benchmarks.speed.training --networks dense resnet18
"""

import argparse
import contextlib
import functools
import io
import time
from collections.abc import Callable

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


def head_cost(name: str, options: argparse.Namespace) -> list[str]:
    """Each call gets a new model, so both times include compiling."""

    def seconds(fits_head: bool) -> float:
        model = network(name, options)
        x, y = sample(model, options.steps * BATCH_SIZE)
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):  # both show their progress
            keras_cdm.fit_head(model, x, y) if fits_head else model.predict(x)
        return time.perf_counter() - start

    calls = [functools.partial(seconds, fits_head) for fits_head in (False, True)]
    predict, fit_head = timing.shuffled_rounds(calls, options.rounds).T
    return [name, f"{np.median(predict):.2f}", tables.cell(fit_head / predict, ".2f")]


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
    parser.add_argument("--fit-head", action="store_true", help="on steps × 128 samples")
    options = parser.parse_args(arguments)

    keras.config.set_dtype_policy(options.policy)
    print(timing.BACKEND, timing.DEVICE, options.policy)
    measure = head_cost if options.fit_head else step_growth
    columns = (
        ["predict, s", "fit_head over it"] if options.fit_head else ["Step, ms", *options.variants]
    )
    print(tables.markdown([["Network", *columns]]))
    for name in options.networks or ["dense"]:
        print(f"| {' | '.join(measure(name, options))} |", flush=True)


if __name__ == "__main__":
    main()
