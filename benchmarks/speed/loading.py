"""Times the examples' image loader beside Keras's: python -m benchmarks.speed.loading FOLDER"""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from PIL import Image

from benchmarks import tables
from keras_cdm import images

PHONE = (4032, 3024)


def make_photos(folder: Path, count: int) -> None:
    """JPEGs of 12 megapixels, with enough grain to take the 3 MB or so that a phone's do."""
    random = np.random.default_rng(0)
    for label in "ab":
        scene = Image.fromarray(random.integers(20, 235, (48, 64, 3), dtype="uint8")).resize(PHONE)
        grain = random.integers(12, size=(*PHONE[::-1], 1), dtype="uint8")
        Image.fromarray(np.asarray(scene) + grain).save(photo := io.BytesIO(), "JPEG", quality=92)
        (folder / label).mkdir()
        for index in range(count // 2):
            (folder / label / f"{index}.jpg").write_bytes(photo.getvalue())


def rates(load: Callable[[], Any]) -> list[np.ndarray]:
    """Images a second and a CPU second: in the first epoch, loading included, and in the second."""
    start, result = np.array([time.perf_counter(), time.process_time()]), []
    with contextlib.redirect_stdout(io.StringIO()):
        parts = load()[:2]
    for _ in range(2):
        count = sum(len(labels) for part in parts for _, labels in part)
        end = np.array([time.perf_counter(), time.process_time()])
        result.append(count / (end - start))
        start = end
    return result


def race(title: str, folder: Path, size: int, repeats: int) -> str:
    split = {"validation_split": 0.1, "subset": "both", "seed": 0}
    loaders = {
        "keras_cdm": lambda: images.load(folder, size, 64),
        "Keras": lambda: keras.utils.image_dataset_from_directory(
            folder, batch_size=64, image_size=(size, size), **split
        ),
    }
    for path in folder.rglob("*.*"):  # so that the first loader does not pay for the disk
        if path.is_file():
            path.read_bytes()
    # The loaders take turns, so that a change in the machine's load reaches both.
    runs = np.array([[rates(load) for load in loaders.values()] for _ in range(repeats)])
    rows = [[f"{title}: images a second (a CPU second)", "First epoch", "Later epochs"]]
    for name, epochs in zip(loaders, np.median(runs, axis=0), strict=True):
        rows.append([name, *(f"{wall:,.0f} ({cpu:,.0f})" for wall, cpu in epochs)])
    for clock, ratios in zip(("wall", "CPU"), (runs[:, 0] / runs[:, 1]).T, strict=True):
        cells = (f"{np.median(x):.2f}, from {x.min():.2f} to {x.max():.2f}" for x in ratios)
        rows.append([f"Ratio by {clock} time", *cells])
    return tables.markdown(rows) + "\n"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="of class folders")
    parser.add_argument("--photos", type=int, default=0, help="also time this many phone photos")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args(arguments)
    if options.repeats < 1 or 0 < options.photos < 10 or not (options.folder or options.photos):
        parser.error("expected a folder or --photos of 10 or more, and --repeats of 1 or more")
    settings = options.image_size, options.repeats
    if options.folder:
        print(race(options.folder.name, options.folder, *settings))
    if options.photos:
        with tempfile.TemporaryDirectory() as folder:
            make_photos(Path(folder), options.photos)
            print(race("12 megapixels", Path(folder), *settings))


if __name__ == "__main__":
    main()
