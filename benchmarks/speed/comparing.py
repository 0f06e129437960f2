"""Times `compare` against the obvious loop, on a small network, and checks that they agree.

KERAS_BACKEND=jax python -m benchmarks.speed.comparing
"""

import argparse
import time
from typing import Any
from unittest import mock

import keras
import numpy as np

import keras_cdm
from keras_cdm.comparison import reuse


def build() -> keras.Model:
    hidden = [keras.layers.Dense(128, "relu"), keras.layers.Dense(64, "relu")]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args(arguments)
    x = np.random.default_rng(0).normal(size=(2 * options.rows, 64)).astype("float32")
    train, held_out = ((rows, rows[:, :10].argmax(axis=1)) for rows in np.split(x, 2))
    fitting: dict[str, Any] = {"batch_size": 128, "epochs": 5, "verbose": 0}

    def loop(seeds: int = options.seeds) -> None:
        for seed in range(seeds):
            for method in (lambda model: model, keras_cdm.attach):
                keras.utils.set_random_seed(seed)
                model = method(build())
                model.fit(*train, **fitting)
                model.evaluate(*held_out, 128, verbose=0)

    def compare() -> list[float]:
        study = {"methods": {"ours": keras_cdm.attach}, "seeds": options.seeds}
        result = keras_cdm.compare(build, *train, validation_data=held_out, **study, **fitting)
        return [record["score"] for record in result.records]

    loop(seeds=1)  # the first training in a process pays for imports
    clock = time.process_time if options.cpu_time else time.perf_counter
    start = clock()
    loop()
    middle = clock()
    scores, end = compare(), clock()
    with mock.patch.object(reuse, "LARGEST", 0):
        agreement = "the same" if compare() == scores else "OTHER"
    print(
        f"{keras.backend.backend()}: the loop took {middle - start:.1f} s and compare "
        f"{end - middle:.1f} s. Compiling for every run gives {agreement} scores."
    )


if __name__ == "__main__":
    main()
