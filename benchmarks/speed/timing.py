"""Compiles forward-plus-backward steps on the active backend, and times them in turn."""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_cdm._backend import on_gpu

BACKEND = keras.backend.backend()
MODES = {"tensorflow": ["graph", "xla"], "jax": ["xla"], "torch": ["eager"]}[BACKEND]
DEVICE = "GPU" if on_gpu() else "CPU"


def differentiated(penalty: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Return a function that gives the penalty's value and its gradient by the activations."""
    if BACKEND == "jax":
        import jax

        return jax.value_and_grad(penalty)

    def step(x: Any, labels: Any) -> tuple[Any, Any]:
        if BACKEND == "torch":
            import torch

            value = penalty(x := x.detach().requires_grad_(), labels)
            return value.detach(), torch.autograd.grad(value, x)[0]
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            value = penalty(x, labels)
        return value, tape.gradient(value, x)

    return step


def compiled(step: Callable[..., Any], mode: str, *arrays: np.ndarray) -> Callable[[], Any]:
    """Return a call that runs `step` on the arrays and waits for it, on a GPU too."""
    tensors = [keras.ops.convert_to_tensor(array) for array in arrays]
    if BACKEND == "jax":
        import jax

        step = jax.jit(step)
        return lambda: jax.block_until_ready(step(*tensors))
    if BACKEND == "tensorflow":
        import tensorflow as tf

        # As in `fit`, the batch size is unknown while tracing.
        specs = [tf.TensorSpec((None, *tensor.shape[1:]), tensor.dtype) for tensor in tensors]
        function = tf.function(step, jit_compile=mode == "xla", autograph=False)
        step, wait = function.get_concrete_function(*specs), tf.test.experimental.sync_devices
    else:
        import torch

        wait = torch.cuda.synchronize

    def run() -> Any:
        result = step(*tensors)
        if DEVICE == "GPU":
            wait()
        return result

    return run


def interleaved(calls: dict[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    """Median milliseconds of each call. They take turns, so that drift affects all alike."""
    for call in calls.values():
        call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < deadline:
        rounds += 1
        for name, call in calls.items():
            # A turn lasts 20 ms, so that quick calls are not timed on the slow ones' cold caches.
            turn_end = time.perf_counter() + 0.02
            while (start := time.perf_counter()) < turn_end:
                call()
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * float(np.median(values)) for name, values in times.items()}


def shuffled_rounds(measurements: list[Callable[[], float]], rounds: int) -> np.ndarray:
    """After a warm-up, take each measurement once a round, in random order. A row is a round."""
    for measurement in measurements:
        measurement()
    results = np.zeros((rounds, len(measurements)))
    for number, row in enumerate(results):
        for index in np.random.default_rng(number).permutation(len(row)):
            row[index] = measurements[index]()
    return results
