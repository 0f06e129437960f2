"""Measures each penalty's error against float64 on this device.

On a GPU, TensorFlow and torch run under TF32. On JAX, the penalties always ask for float32.

KERAS_BACKEND=jax python -m benchmarks.precision
"""

import argparse
from typing import Any

import numpy as np
from keras import ops

from benchmarks import timing
from benchmarks.cases import PENALTIES, Case
from examples.experiments.runner import markdown_table
from tests import reference

CASES = ["128x100,10", "128x256,10", "64x128,50", "1024x64,10"]


def variants(x: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    means = np.random.default_rng(1).normal(size=(labels.max() + 1, x.shape[1]))
    return {
        "Plain": x,
        "Offset 10³": x + 1e3,
        "Classes 10³ apart": x + 1e3 * means[labels],
        "One unit × 10³": x * np.where(np.arange(x.shape[1]) == 3, 1e3, 1),
    }


def error(name: str, step: Any, x: np.ndarray, labels: np.ndarray) -> float:
    """The larger relative error: the value's, or the gradient's along random directions."""
    x = x.astype("float32")
    value, gradient = map(
        ops.convert_to_numpy, timing.compiled(step, timing.MODES[-1], x, labels)()
    )
    x, exact = x.astype("float64"), getattr(reference, name)
    directions = np.random.default_rng(2).normal(size=(4, *x.shape))
    slopes = np.array([reference.slope(exact, x, direction, labels) for direction in directions])
    missed = (directions * gradient).sum(axis=(1, 2)) - slopes
    # A random slope's expected size is the gradient's norm.
    return max(
        abs(value / exact(x, labels) - 1), np.sqrt(np.mean(missed**2)) / np.linalg.norm(gradient)
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", default=CASES, help="NxD,CLASSES; 4 must divide D")
    options = parser.parse_args(arguments)
    if timing.BACKEND == "torch":
        import torch

        torch.set_float32_matmul_precision("high")  # TF32, which is TensorFlow's default

    rows = []
    for name, penalty in PENALTIES.items():
        step, worst = timing.differentiated(penalty), {}
        for case in options.cases:
            x, labels = Case.parse(case).arrays()
            for kind, activations in variants(x, labels).items():
                worst[kind] = max(worst.get(kind, 0), error(name, step, activations, labels))
        rows.append([name, *(f"{value:.0e}" for value in worst.values())])
    print(timing.BACKEND, timing.DEVICE)
    print(markdown_table([["Penalty", *worst], *rows]))


if __name__ == "__main__":
    main()
