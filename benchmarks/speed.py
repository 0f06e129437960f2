"""Times each penalty, forward plus backward, beside other ways to compute CDM.

KERAS_BACKEND=jax python -m benchmarks.speed
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from keras import ops

import keras_cdm
from benchmarks import timing
from examples.experiments.runner import markdown_table

SHAPES = ["128,100,10", "128,512,10", "128,2048,10", "32,2048,100", "1024,256,10", "4096,512,100"]
PENALTIES = {
    "cdm": keras_cdm.cdm_penalty,
    "logdet": keras_cdm.logdet_cdm_penalty,
    "decov": lambda x, _: keras_cdm.decov_penalty(x),
    "edm": lambda x, _: keras_cdm.edm_penalty(
        x, next(g for g in range(2, 2**15) if not x.shape[1] % g)
    ),
}


def direct_energy(rows: Any) -> Any:
    covariance = ops.transpose(rows) @ rows
    return ops.sum(covariance * covariance) - ops.sum(ops.square(ops.diagonal(covariance)))


def gram_energy(rows: Any) -> Any:
    gram = rows @ ops.transpose(rows)
    return ops.sum(gram * gram) - ops.sum(ops.square(ops.sum(rows * rows, axis=0)))


def plain_cdm(energy: Callable[[Any], Any], classes: int, x: Any, labels: Any) -> Any:
    """What one would write by hand: a known class count, no guards, and autodiff."""
    members = ops.one_hot(labels, classes)
    means = (ops.transpose(members) @ x) / ops.maximum(ops.sum(members, axis=0), 1)[:, None]
    return ops.log(energy(x - ops.mean(x, axis=0)) / energy(x - members @ means))


def bare_products(wide: bool, x: Any, labels: Any) -> Any:
    """The two matrix products that no method can avoid."""
    return (x @ ops.transpose(x)) @ x if wide else x @ (ops.transpose(x) @ x)


def measure(shape: str, mode: str, options: argparse.Namespace) -> list[str]:
    size, units, classes = map(int, shape.split(","))
    random = np.random.default_rng(0)
    ids = random.integers(classes, size=size, dtype="int32")
    x = random.normal(size=(size, units)) + random.normal(size=(classes, units))[ids]
    x = np.maximum(x, 0).astype("float32")
    one_hot = np.eye(classes, dtype="float32")[ids]
    labels = {"ids": ids, "one-hot": one_hot, "soft": 0.9 * one_hot + 0.1 / classes}[options.labels]

    def step(penalty: Callable[[Any, Any], Any], labels: np.ndarray) -> Callable[[], Any]:
        return timing.compiled(timing.differentiated(penalty), mode, x, labels)

    calls = {
        name: step(PENALTIES[name], labels) for name in dict.fromkeys(["cdm", *options.penalties])
    }
    others = list(calls)[1:]
    calls["products"] = timing.compiled(partial(bare_products, size <= units), mode, x, ids)
    calls["direct"] = step(partial(plain_cdm, direct_energy, classes), ids)
    if size <= units:
        calls["gram"] = step(partial(plain_cdm, gram_energy, classes), ids)
    if options.labels != "soft":  # a comparison is fair only between equal results
        ours, theirs = (ops.convert_to_numpy(calls[name]()[1]) for name in ("cdm", "direct"))
        assert np.linalg.norm(ours - theirs) < 1e-2 * np.linalg.norm(theirs)

    ms = timing.interleaved(calls, options.seconds)
    return [
        f"{timing.BACKEND} {mode}",
        f"{size}, {units}, {classes}",
        f"{ms['cdm']:.2f}",
        f"{ms['direct'] / ms['cdm']:.1f}x",
        f"{ms['gram'] / ms['cdm']:.1f}x" if "gram" in ms else "",
        f"{ms['cdm'] / ms['products']:.1f}x",
        *(f"{ms[name] / ms['cdm']:.1f}x" for name in others),
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="N,D,K")
    parser.add_argument("--penalties", nargs="+", choices=PENALTIES, default=list(PENALTIES))
    parser.add_argument("--labels", choices=["ids", "one-hot", "soft"], default="ids")
    parser.add_argument("--modes", nargs="+", choices=timing.MODES, default=timing.MODES)
    parser.add_argument("--seconds", type=float, default=1.5, help="of timing per row")
    options = parser.parse_args(arguments)

    header = ["Backend", "N, D, K", "CDM, ms", "Direct / CDM", "Gram / CDM", "CDM / products"]
    header += [f"{name} / CDM" for name in dict.fromkeys(options.penalties) if name != "cdm"]
    print(markdown_table([header]))
    for mode in options.modes:
        for shape in options.shapes:
            print(f"| {' | '.join(measure(shape, mode, options))} |", flush=True)


if __name__ == "__main__":
    main()
