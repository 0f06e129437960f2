"""Times the examples' image loader beside Keras's: python -m benchmarks.loading FOLDER"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import keras

from benchmarks import tables
from keras_cdm import images


def rates(load: Callable[[], Any]) -> list[str]:
    """Images a second in the first epoch, with all that comes before it, and in the second."""
    start, cells = time.perf_counter(), []
    parts = load()[:2]
    for _ in range(2):
        count = sum(len(labels) for part in parts for _, labels in part)
        cells.append(f"{count / (time.perf_counter() - start):,.0f}")
        start = time.perf_counter()
    return cells


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="of class folders")
    parser.add_argument("--image-size", type=int, default=224)
    options = parser.parse_args(arguments)
    folder, size = options.folder, options.image_size
    split = {"validation_split": 0.1, "subset": "both", "seed": 0, "verbose": False}
    loaders = {
        "keras_cdm": lambda: images.load(folder, size, 64),
        "Keras": lambda: keras.utils.image_dataset_from_directory(
            folder, batch_size=64, image_size=(size, size), **split
        ),
    }
    rows = [[name, *rates(load)] for name, load in loaders.items()]
    print(tables.markdown([["Images a second", "First epoch", "Later epochs"], *rows]))


if __name__ == "__main__":
    main()
