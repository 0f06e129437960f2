"""Eighteen tasks with small data sets, and how their samples are drawn."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import data
from benchmarks.accuracy import backbones


@dataclass(frozen=True)
class Task:
    dataset: str
    network: str  # a key of `backbones.NETWORKS`
    train: int  # samples of each class, or of the commonest in a long tail
    validation: int
    test: int  # or as many as are left
    batch: int = 32
    tail: float = 1.0  # the commonest class over the rarest, in training only
    wrong: float = 0.0  # the share of wrong labels, in training only


TASKS = {
    "cifar100-5": Task("cifar100", "resnet18", 5, 20, 30),
    "caltech101-5": Task("caltech101", "resnet18", 5, 10, 30),
    "tiny-imagenet-5": Task("tiny-imagenet-200 odd", "resnet18", 5, 15, 30),
    "banking77-5": Task("BANKING77", "minilm", 5, 25, 40),
    "clinc150-5": Task("CLINC150", "minilm", 5, 10, 20),
    "hwu64-5": Task("HWU64", "minilm", 5, 15, 45),
    "letter": Task("letter", "dense", 80, 150, 300, batch=64),
    "satimage": Task("satimage", "dense", 200, 100, 600, batch=64),
    "penbased": Task("penbased", "dense", 50, 200, 600, batch=64),
    "cifar10-wrong": Task("cifar10", "resnet18 frozen", 400, 300, 400, batch=64, wrong=0.3),
    "hwu64-wrong": Task("HWU64", "minilm frozen", 30, 15, 60, wrong=0.3),
    "banking77-wrong": Task("BANKING77", "minilm frozen", 30, 15, 45, wrong=0.3),
    "cifar100-tail": Task("cifar100", "resnet18 frozen", 100, 30, 40, tail=20),
    "tiny-imagenet-tail": Task("tiny-imagenet-200", "resnet18 frozen", 100, 20, 40, tail=20),
    "clinc150-tail": Task("CLINC150", "minilm frozen", 100, 15, 35, tail=20),
    "cifar10-scratch": Task("cifar10", "convnet", 400, 300, 500, batch=64),
    "caltech101-scratch": Task("caltech101", "convnet", 20, 5, 50),
    "cifar100-scratch": Task("cifar100", "convnet", 40, 20, 50),
}
# Each baseline's learning rate and epochs, as the `schedules` stage found them.
SCHEDULES = {
    "cifar100-5": (0.009, 10),
    "caltech101-5": (0.009, 40),
    "tiny-imagenet-5": (0.009, 20),
    "banking77-5": (0.001, 16),
    "clinc150-5": (0.001, 8),
    "hwu64-5": (0.001, 16),
    "letter": (0.01, 60),
    "satimage": (0.01, 30),
    "penbased": (0.01, 30),
    "cifar10-wrong": (0.009, 4),
    "hwu64-wrong": (0.003, 4),
    "banking77-wrong": (0.001, 8),
    "cifar100-tail": (0.003, 4),
    "tiny-imagenet-tail": (0.003, 4),
    "clinc150-tail": (0.003, 16),
    "cifar10-scratch": (0.01, 6),
    "caltech101-scratch": (0.01, 12),
    "cifar100-scratch": (0.01, 12),
}

Samples = tuple[np.ndarray, np.ndarray]


def splits(name: str, folder: Path, task: Task | None = None, prepare: Any = None) -> list[Samples]:
    """Training, validation and test samples, after `prepare` or else the network's frozen part."""
    task, path = task or TASKS[name], folder / "cache" / f"{name}.npz"
    if not path.exists() or np.load(path)["task"] != repr(task):
        path.parent.mkdir(exist_ok=True)
        samples, y = _read(task.dataset, folder)
        chosen = _draw(task, y)
        rows = np.concatenate(chosen)
        x = (prepare or backbones.NETWORKS[task.network].frozen)(samples[rows])
        np.savez(path, x=x, y=y[rows], sizes=list(map(len, chosen)), task=repr(task))
    saved = np.load(path)
    x, y = (np.split(saved[key], np.cumsum(saved["sizes"])[:2]) for key in "xy")
    y[0] = mislabel(y[0], task.wrong)
    return list(zip(x, y, strict=True))


def _read(dataset: str, folder: Path) -> Samples:
    """A data set's rows, sentences or image files, and the ids of their classes."""
    root = folder / dataset.removesuffix(" odd")
    if dataset in ("letter", "satimage", "penbased"):
        return data.keel_table(dataset, folder)
    if dataset.isupper():
        parts = [root / part for part in ("train", "valid", "test")]
        samples, names = (
            [line for part in parts for line in (part / file).read_text("utf-8").splitlines()]
            for file in ("seq.in", "label")
        )
    elif dataset == "grocery":
        lines = [(root / f"{part}.txt").read_text().splitlines() for part in ("train", "test")]
        rows = [line.split(", ") for part in lines for line in part]
        samples, names = [str(root / row[0]) for row in rows], [row[1] for row in rows]
    else:
        root = root if dataset == "caltech101" else root / "train"
        classes = sorted(set(root.glob("*/")) - {root / "BACKGROUND_Google"})
        if dataset.startswith("tiny"):
            classes = classes[dataset.endswith(" odd") :: 2]
        pairs = [
            (str(path), each.name)
            for each in classes
            for path in sorted(each.rglob("*"))
            if path.suffix in (".png", ".jpg", ".JPEG")
        ]
        samples, names = zip(*pairs, strict=True)
    return np.array(samples), np.unique(names, return_inverse=True)[1].astype("int32")


def _draw(task: Task, y: np.ndarray) -> list[np.ndarray]:
    """Three disjoint, shuffled sets of rows."""
    random, parts = np.random.default_rng(0), []
    for k, share in enumerate(random.permutation(np.geomspace(1, 1 / task.tail, y.max() + 1))):
        ends = np.cumsum([round(task.train * share), task.validation, task.test])
        parts.append(np.split(random.permutation(np.flatnonzero(y == k)), ends)[:3])
    return [random.permutation(np.concatenate(part)) for part in zip(*parts, strict=True)]


def mislabel(y: np.ndarray, share: float) -> np.ndarray:
    """Give a share of the samples a label drawn from the other classes."""
    random, classes = np.random.default_rng(0), y.max() + 1
    wrong = random.permutation(len(y)) < share * len(y)
    return (y + wrong * random.integers(1, classes, len(y), "int32")) % classes
