"""Prints what was read, so that the user sees when it is not what they meant."""

import os
import sys
from collections import Counter
from collections.abc import Iterable

from keras_cdm.images.decoding import is_image
from keras_cdm.images.files import Classes, Tree, all_paths


def brief(items: Iterable[str]) -> str:
    """The items with commas between them, leaving out the middle of a long list."""
    shown = list(items)
    if len(shown) > 12:
        shown[5:-5] = [f"... {len(shown) - 10:,} more ..."]
    return ", ".join(shown)


def show(line: str) -> None:
    """Print, even if the output's encoding lacks a letter of a folder's name."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding))


def show_totals(source: str, train: int, validation: int) -> None:
    show(f"Read {train:,} training images from '{source}', and {validation:,} to validate.")


def show_folder(tree: Tree, train: Classes, validation: Classes) -> None:
    train_paths, validation_paths = all_paths(train), all_paths(validation)
    source = os.path.commonpath({os.path.dirname(path) for path in train_paths})
    show_totals(source, len(train_paths), len(validation_paths))
    sizes = Counter({name: len(train[name]) for name in sorted(train)})
    show(f"{len(train):,} classes: {_with_counts(sizes)}")

    # Validation images count here if they were held out from the training folders.
    inside = os.path.join(source, "")
    folders = {
        name: {os.path.dirname(p) for p in paths + validation.get(name, []) if p.startswith(inside)}
        for name, paths in train.items()
    }
    if merged := [name for name in train if len(folders[name]) > 1]:
        show(f"Several folders were merged into each of these classes: {brief(merged)}")

    used = {*train_paths, *validation_paths}
    unused = Counter(_group(path, source) for path in all_paths(tree) if path not in used)
    if unused:
        show(f"Files passed over: {_with_counts(unused)}")


def _group(path: str, source: str) -> str:
    """A file's type or, for an image, the folder at which its path turns away from `source`."""
    if not is_image(path):
        return "*" + os.path.splitext(path)[1]
    shared = os.path.commonpath([path, source])
    return os.path.relpath(os.path.dirname(path), shared).split(os.sep)[0] + "/"


def _with_counts(counts: Counter[str]) -> str:
    return brief(f"{name} ({count:,})" for name, count in counts.most_common())
