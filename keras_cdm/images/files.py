"""Lists the files under a folder, and tells which paths are links to the same file."""

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

# The paths of the files in each folder, such as {("train", "cat"): ["/pets/train/cat/1.jpg"]}.
Tree = dict[tuple[str, ...], list[str]]
# The paths of the images of each class, by its name.
Classes = dict[str, list[str]]

_SYSTEM_FOLDERS = {
    "__macosx",
    "$recycle.bin",
    "system volume information",
    "@eadir",
    "#recycle",
    "lost+found",
}


def walk(
    folder: str, parts: tuple[str, ...] = (), parents: tuple[Path, ...] = ()
) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """The items of a `Tree`, without hidden files. Links are followed, unless they lead back up."""
    real = Path(folder).resolve()
    if any(parent.is_relative_to(real) for parent in parents):
        return
    paths = {
        name: os.path.join(folder, name)
        for name in sorted(os.listdir(folder))
        if not name.startswith(".") and name.lower() not in _SYSTEM_FOLDERS
    }
    subfolders = {name: path for name, path in paths.items() if os.path.isdir(path)}
    yield parts, [path for name, path in paths.items() if name not in subfolders]
    for name, path in subfolders.items():
        yield from walk(path, (*parts, name), (*parents, real))


def all_paths(groups: Mapping[Any, list[str]]) -> list[str]:
    return [path for paths in groups.values() for path in paths]


def without_repeats(*splits: Classes) -> Iterator[Classes]:
    """Keep one path to each file: in the earlier split, and there the one through fewest links."""

    @functools.cache  # `realpath` on every file would look at each folder above it again
    def resolve(path: str) -> tuple[int, str]:
        """The number of links along the path, and where it really leads."""
        folder, name = os.path.split(path)
        links, real_folder = resolve(folder) if name else (0, folder)
        if os.path.islink(path):
            return links + 1, os.path.realpath(path)
        return links, os.path.join(real_folder, name)

    path_to_file: dict[str, str] = {}
    for classes in splits:
        for path in sorted(all_paths(classes), key=resolve):
            path_to_file.setdefault(resolve(path)[1], path)
        chosen = set(path_to_file.values())
        kept = {name: [path for path in classes[name] if path in chosen] for name in classes}
        yield {name: paths for name, paths in kept.items() if paths}
