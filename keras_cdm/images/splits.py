"""Decides which folders are classes, and which images are for training and for validation."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection

import numpy as np

from keras_cdm.images.decoding import is_image
from keras_cdm.images.files import Classes, Tree, all_paths, without_repeats
from keras_cdm.images.report import brief

_TRAINING = ("train", "training")
_VALIDATION = ("val", "valid", "validation", "test", "testing")  # in order of preference

Folders = dict[str, Tree]


def find(tree: Tree, root: str) -> tuple[Classes, Classes]:
    """The training and validation images of each class. `root` names the folder in errors."""
    images = {parts: list(filter(is_image, paths)) for parts, paths in tree.items()}
    train_folders, validation_folders = _class_folders(_subfolders(images), root)
    _refuse_splits_as_classes(train_folders, root)
    train, validation = without_repeats(
        {name: all_paths(folder) for name, folder in train_folders.items()},
        {name: all_paths(folder) for name, folder in validation_folders.items()},
    )
    if not validation:
        train, validation = _hold_out(train)
    if len(train) < 2 or not validation:
        raise ValueError(
            f"Expected two or more class folders of several images in '{root}'. "
            f"Received: {sorted(train)}"
        )
    if unknown := sorted(set(validation) - set(train)):
        raise ValueError(f"These validation classes have no training images: {unknown}")
    return train, validation


def _subfolders(tree: Tree) -> Folders:
    """Those that hold images, looking through lone folders such as an archive's own."""
    found: Folders = {}
    for parts, paths in tree.items():
        if parts and paths:
            name = unicodedata.normalize("NFC", parts[0])  # a Mac spells accents in its own way
            found.setdefault(name, {}).setdefault(parts[1:], []).extend(paths)
    return (_subfolders(*found.values()) if len(found) == 1 else None) or found


def _named(names: Collection[str], words: tuple[str, ...]) -> list[str]:
    """The names that have one of the words, as `seg_train` and `TrainSet` have "train"."""
    return [
        name
        for word in words
        for name in sorted(names, key=len)
        if {word, f"{word}set", f"{word}data"}
        & {part.lower() for part in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)}
    ]


def _class_folders(folders: Folders, root: str) -> tuple[Folders, Folders]:
    """The class folders for training, and those for validation if there is such a split."""
    # Only a folder with several subfolders can be a split.
    nested = {name: inner for name in folders if len(inner := _subfolders(folders[name])) > 1}
    # Splits repeat the names of the classes, whether those are inside their siblings or beside.
    uses = Counter(name for names in (folders, *nested.values()) for name in names)
    alike = [name for name in nested if np.mean([uses[each] > 1 for each in nested[name]]) > 0.5]
    training = [name for name in nested if name.lower() in _TRAINING] or _named(nested, _TRAINING)
    if not alike and all(_is_one_class_of_many(name, folders) for name in training):
        return folders, {}
    if len(training) != 1:
        raise ValueError(
            f"These folders in '{root}' look like splits, by their subfolders: "
            f"{brief(alike or training)}. Pass the one to train on, or name them `train` and "
            "`val`. If they are classes, move their images out of the subfolders."
        )
    train = nested.pop(training[0])
    validation = _named(nested, _VALIDATION)
    return train, nested[validation[0]] if validation else {}


def _is_one_class_of_many(name: str, folders: Folders) -> bool:
    """Tells a class like `train` or `weight_training`, with subfolders, from a training split."""
    counts = {each: len(all_paths(folder)) for each, folder in folders.items()}
    has_most_images = counts[name] > sum(counts.values()) / 2
    return len(folders) > 3 and not has_most_images and not _named(folders, _VALIDATION)


def _refuse_splits_as_classes(classes: Folders, root: str) -> None:
    """Raise if the classes, or the subfolders of one, are mostly named like `train` and `test`."""
    for names in (classes, *map(_subfolders, classes.values())):
        training, validation = _named(names, _TRAINING), _named(names, _VALIDATION)
        if training and validation and len({*training, *validation}) > len(names) / 2:
            raise ValueError(
                f"Expected two or more class folders in '{root}', or in its training split. "
                f"Received splits in their place: {brief(names)}. Pass the folder that holds "
                "the class folders."
            )


def _hold_out(classes: Classes) -> tuple[Classes, Classes]:
    """A tenth of each class, rounded up, but never its only image."""
    train, validation, random = {}, {}, np.random.default_rng(0)
    for name, paths in classes.items():
        paths = [paths[index] for index in random.permutation(len(paths))]
        kept = max(1, len(paths) * 9 // 10)
        train[name], validation[name] = paths[:kept], paths[kept:]
    return train, {name: paths for name, paths in validation.items() if paths}
