"""Tasks on which a penalty can do harm: their data, and how each is trained and scored."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.accuracy import tasks

Samples = tuple[np.ndarray, np.ndarray]
Source = Callable[[Path, str], Samples]  # from the data folder, and "train" or "test"


@dataclass(frozen=True)
class Hazard:
    source: Source
    size: int = 2000
    shares: tuple[float, ...] = ()  # of each class in the training set, if not the source's
    wrong: float = 0.0  # the share of wrong training labels
    class_weight: float = 0.0  # the samples' mean weight, if classes are weighted to be equal
    labels: str = "ids"  # or "binary", "multi-hot", "one-hot", "smoothed" or "mixed"
    loss: str = ""  # if not the cross-entropy that suits the labels
    network: str = "dense"  # or "shallow", "linear", "head", "convnet", "lenet" or "resnet18"
    hidden: int = 128  # the dense network's first layer
    width: int = 64
    activation: str = "relu"
    head: str = "glorot_uniform"  # how the last layer's kernel starts
    optimizer: str = "adam"
    schedule: str = "cosine"  # or "constant", or "warm-up" for a cosine after one
    rate: float = 3e-3
    batch: int = 128
    steps: int = 600
    metric: str = "accuracy"  # or "recall", of class 1, "auc" or "f1"

    def splits(self, folder: Path) -> tuple[Samples, Samples, Samples]:
        """Training, validation and test samples. Validation samples are unused training ones."""
        x, y = self.source(folder, "train")
        random = np.random.default_rng(0)
        order = random.permutation(len(x))
        chosen = order[: self.size]
        if self.shares:
            counts = np.round(self.size * np.divide(self.shares, sum(self.shares))).astype(int)
            picks = [order[y[order] == k][:count] for k, count in enumerate(counts)]
            chosen = random.permutation(np.concatenate(picks))
        unused = order[~np.isin(order, chosen)][:10000]
        given = y[chosen]
        if self.wrong:
            shifts = random.integers(1, y.max() + 1, len(given))
            given = (given + shifts * (random.random(len(given)) < self.wrong)) % (y.max() + 1)
        return (x[chosen], given), (x[unused], y[unused]), self.source(folder, "test")


@functools.cache
def _small_images(name: str, folder: Path, split: str) -> Samples:
    """MNIST or Fashion-MNIST, averaged down to 14 × 14."""
    arrays = np.load(folder / f"{name}.npz")
    x = arrays[f"x_{split}"].reshape(-1, 14, 2, 14, 2).mean((2, 4), "float32") / 255
    return x.reshape(-1, 196), arrays[f"y_{split}"].astype("int32")


digits = functools.partial(_small_images, "mnist")
clothes = functools.partial(_small_images, "fashion_mnist")


def merged(source: Source, classes: list[int]) -> Source:
    """Class k becomes `classes[k]`, or is left out where that is −1."""

    def read(folder: Path, split: str) -> Samples:
        x, y = source(folder, split)
        y = np.array(classes, "int32")[y]
        return x[y >= 0], y[y >= 0]

    return read


def pairs(folder: Path, split: str) -> Samples:
    """Two digits side by side, in 100 classes."""
    x, y = digits(folder, split)
    other = np.random.default_rng(1).permutation(len(y))
    return np.hstack([x, x[other]]), 10 * y + y[other]


def pair_tags(folder: Path, split: str) -> Samples:
    """The same images, tagged with the digits that they show."""
    x, y = pairs(folder, split)
    tags = np.eye(10, dtype="float32")
    return x, np.maximum(tags[y // 10], tags[y % 10])


def table(name: str, standardised: bool = True) -> Source:
    """One of KEEL's tables. A third of its rows is the test set."""

    def read(folder: Path, split: str) -> Samples:
        rows = data.keel_table(name, folder)
        x, y = rows.take(np.random.RandomState(0).permutation(len(rows.x)))
        x = (x - x.mean(axis=0)) / x.std(axis=0) if standardised else x
        chosen = (np.arange(len(x)) % 3 == 0) == (split == "test")
        return x[chosen], y[chosen]

    return read


def blobs(folder: Path, split: str) -> Samples:
    """Ten overlapping clouds of points."""
    y = np.arange(10000, dtype="int32") % 10
    random = np.random.default_rng(int(split == "test"))
    return random.normal(np.eye(10, 20)[y], 0.5).astype("float32"), y


def clusters(folder: Path, split: str) -> Samples:
    """Twenty classes, each of four clouds."""
    from sklearn.datasets import make_classification

    shape = {"n_informative": 12, "n_classes": 20, "n_clusters_per_class": 4, "class_sep": 1.5}
    x, y = make_classification(24000, 20, random_state=0, **shape)
    part = slice(18000) if split == "train" else slice(18000, None)
    return (x / x.std(axis=0))[part].astype("float32"), y[part].astype("int32")


def sparse_tags(folder: Path, split: str) -> Samples:
    """Fifty correlated tags, each rarer than the last."""
    random = np.random.default_rng(int(split == "test"))
    x = random.normal(size=(8000, 24))
    scores = x @ np.random.default_rng(2).normal(size=(24, 50)) + random.normal(size=(8000, 50))
    tags = scores / scores.std(axis=0) > np.linspace(0.8, 2.2, 50)
    return x.astype("float32"), tags.astype("float32")


def spirals(classes: int, turns: float) -> Source:
    """Arms that wind around one another in a plane."""

    def read(folder: Path, split: str) -> Samples:
        y = np.arange(8000, dtype="int32") % classes
        random = np.random.default_rng(int(split == "test"))
        radius = random.uniform(0.3, 2, len(y))
        angle = 2 * np.pi * (y / classes + turns * radius / 2) + random.normal(
            0, 0.6 / classes, len(y)
        )
        return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).astype("float32"), y

    return read


def cifar10(folder: Path, split: str) -> Samples:
    arrays = np.load(folder / "cifar10.npz")
    return arrays[f"x_{split}"], arrays[f"y_{split}"].ravel().astype("int32")


def full_digits(folder: Path, split: str) -> Samples:
    arrays = np.load(folder / "mnist.npz")
    x = arrays[f"x_{split}"].reshape(-1, 784).astype("float32") / 255
    return x, arrays[f"y_{split}"].astype("int32")


def pictures(source: Source) -> Source:
    """Flat images, 14 pixels wide, as pictures with pixels up to 255."""

    def read(folder: Path, split: str) -> Samples:
        x, y = source(folder, split)
        return 255 * x.reshape(len(x), -1, 14, 1), y

    return read


def features(dataset: str, network: str, *counts: int) -> Source:
    """What a frozen, pretrained network makes of so many training and test samples a class."""
    task = tasks.Task(dataset, f"{network} frozen", counts[0], 0, counts[1])
    return lambda folder, split: tasks.splits(f"{dataset}-features", folder, task)[
        2 * (split == "test")
    ]


eights = merged(digits, [0, 0, 0, 0, 0, 0, 0, 0, 1, 0])
odd = merged(digits, [0, 1] * 5)
large = merged(digits, [0] * 5 + [1] * 5)
thirds = merged(digits, [k % 3 for k in range(10)])
shirts = merged(clothes, [0, -1, -1, -1, -1, -1, 1, -1, -1, -1])
coats = merged(clothes, [0, 0, 0, 0, 1, 0, 0, 0, 0, 0])
letters = table("letter")
some_letters = merged(letters, [0] * 14 + list(range(1, 13)))
cifar10_features = features("cifar10", "resnet18", 300, 300)
cifar100_features = features("cifar100", "resnet18", 50, 30)
banking77_features = features("BANKING77", "minilm", 35, 35)
LONG_TAIL = tuple(0.6**k for k in range(10))  # the first class is 99 times the last

SHALLOW = {"network": "shallow", "batch": 32}
SMALL = {"hidden": 64, "batch": 64, "steps": 1500}
FEW_SHOT = {"network": "shallow", "width": 256, "batch": 32, "schedule": "constant"}
HIDDEN = {"network": "shallow", "width": 256, "batch": 32, "rate": 1e-3}
CONVNET = {"network": "convnet", "batch": 64, "steps": 400}
LENET = {"network": "lenet", "batch": 64, "steps": 400}
WIDE = {"hidden": 384, "width": 384, "batch": 64}

HAZARDS = {
    "3% positives": Hazard(eights, 6000, (97, 3), metric="recall"),
    "2 classes, SGD": Hazard(odd, 4000, optimizer="momentum", rate=0.1),
    "4 units": Hazard(digits, 4000, width=4, steps=1200),
    "digits": Hazard(digits),
    "25% wrong": Hazard(digits, 4000, wrong=0.25, steps=900),
    "clothes": Hazard(clothes, 4000, steps=900),
    "100 classes, batch 32": Hazard(pairs, 6000, batch=32, steps=2000),
    "2 shirts": Hazard(shirts),
    # Balance
    "1% positives": Hazard(eights, 10000, (99, 1), steps=900, metric="recall"),
    "3% positives, class_weight": Hazard(eights, 6000, (97, 3), class_weight=1, metric="recall"),
    "5% positives, sigmoid, batch 16": Hazard(
        coats, 4000, (95, 5), labels="binary", batch=16, steps=2000, rate=1e-3, metric="recall"
    ),
    "long tail": Hazard(digits, 4000, LONG_TAIL),
    "long tail, class_weight": Hazard(clothes, 4000, LONG_TAIL, class_weight=1, steps=900),
    # Classes made of several clusters
    "3 classes of digits": Hazard(thirds),
    "3 classes, 25% wrong": Hazard(thirds, wrong=0.25),
    "large digits, constant rate": Hazard(
        large, **SHALLOW, labels="binary", schedule="constant", rate=1e-3
    ),
    "5 classes of clothes": Hazard(merged(clothes, [k % 5 for k in range(10)]), 4000, steps=900),
    # Winding borders in two dimensions
    "banana": Hazard(table("banana"), **SHALLOW, labels="binary"),
    "5 spirals": Hazard(spirals(5, 1), **SHALLOW, steps=900),
    "10 spirals": Hazard(spirals(10, 0.7), batch=32, steps=900),
    # Optimizers
    "zero head, warm-up": Hazard(digits, **SHALLOW, head="zeros", schedule="warm-up", steps=1000),
    "SGD, rate 0.2": Hazard(clothes, 4000, optimizer="momentum", rate=0.2, steps=900),
    "SGD, no momentum": Hazard(digits, optimizer="sgd", rate=0.1, steps=1200),
    "RMSprop, rate 0.01": Hazard(clothes, 4000, optimizer="rmsprop", rate=1e-2, steps=900),
    "Adam, rate 0.0003": Hazard(clothes, 4000, rate=3e-4, steps=1200),
    # Runs that stop long before they fit
    "blobs, 120 steps": Hazard(blobs, 384, batch=32, steps=120, rate=1e-3),
    "digits, 62 steps": Hazard(digits, batch=32, steps=62, rate=1e-3),
    "100 classes, 374 steps": Hazard(pairs, 6000, batch=32, steps=374, rate=1e-3),
    "digits, rate 0.0001": Hazard(digits, batch=32, rate=1e-4),
    "100 classes, rate 0.0002": Hazard(pairs, 6000, batch=32, steps=1500, rate=2e-4),
    "clothes, rate 0.00002": Hazard(clothes, 4000, batch=32, steps=3000, rate=2e-5),
    # Sites
    "2 units, 2 classes": Hazard(odd, 4000, width=2, activation="tanh"),
    "16 tanh units": Hazard(digits, width=16, activation="tanh"),
    "32 sigmoid units": Hazard(clothes, 4000, width=32, activation="sigmoid", steps=900),
    "linear site": Hazard(clothes, 4000, activation="linear", steps=900),
    "512 GELU units": Hazard(digits, width=512, activation="gelu", batch=64),
    "only a batch norm before the head": Hazard(digits, 4000, network="linear", rate=1e-2),
    # Batches
    "batch 2": Hazard(clothes, batch=2, steps=8000, rate=5e-4),
    "batch 8": Hazard(clothes, batch=8, steps=3000, rate=1e-3),
    "batch 8, 2 classes": Hazard(shirts, batch=8, steps=3000, rate=1e-3),
    "batch 512": Hazard(digits, 4000, batch=512, steps=300, rate=1e-2),
    # Labels
    "multi-label": Hazard(pair_tags, 4000, labels="multi-hot", steps=900, metric="f1"),
    "MixUp": Hazard(digits, labels="mixed", steps=900),
    "100 smoothed classes, batch 8": Hazard(
        pairs, 6000, labels="smoothed", batch=8, steps=6000, rate=1e-3
    ),
    # Networks that are small for their data
    "letters": Hazard(letters, 10000, **SMALL),
    "clusters": Hazard(clusters, 8000, **SMALL),
    "all clothes, 32 units": Hazard(clothes, 50000, network="shallow", width=32, steps=3120),
    # Wide ones, on classes that no single direction describes
    "clusters, wide, 280 steps": Hazard(clusters, 4500, **WIDE, steps=280),
    "letters, wide, 210 steps": Hazard(letters, 4500, **WIDE, steps=210),
    "12 letters and the rest, class_weight": Hazard(
        some_letters, 4000, (45, *[1] * 12), class_weight=1, **WIDE
    ),
    # Small losses
    "50 sparse tags": Hazard(sparse_tags, 4000, labels="multi-hot", **WIDE, metric="f1"),
    "letters, one against all": Hazard(
        letters, labels="one-hot", loss="binary_crossentropy", **WIDE
    ),
    "letters, focal loss": Hazard(
        letters, labels="one-hot", loss="categorical_focal_crossentropy", **WIDE
    ),
    "letters, weights of 0.01": Hazard(letters, class_weight=0.01, **WIDE),
    # Tables
    "phoneme": Hazard(table("phoneme"), 1500, labels="binary", batch=32, steps=1500, metric="auc"),
    "magic": Hazard(table("magic"), 1000, labels="binary", batch=32, steps=600, metric="auc"),
    "spambase, unscaled": Hazard(
        table("spambase", False), 1500, labels="binary", batch=64, rate=1e-3, metric="auc"
    ),
    # Few samples, and training that goes on long after they are fitted
    "320 digits, 50 epochs": Hazard(full_digits, 320, **FEW_SHOT, steps=500),
    "320 digits, 100 epochs": Hazard(full_digits, 320, **FEW_SHOT, steps=1000),
    "160 clothes, 100 epochs": Hazard(clothes, 160, **FEW_SHOT, steps=500),
    # Frozen, pretrained features
    "CIFAR-10 features": Hazard(cifar10_features, 1000, **HIDDEN, steps=310),
    "CIFAR-100 features": Hazard(cifar100_features, 2000, **HIDDEN, steps=620),
    "BANKING77 features": Hazard(banking77_features, 770, **HIDDEN | {"rate": 3e-3}, steps=720),
    "CIFAR-10 features, head alone": Hazard(cifar10_features, 1000, network="head", batch=32),
    "CIFAR-100 features, head alone": Hazard(cifar100_features, 2000, network="head", batch=32),
    # Small convolutional networks
    "convnet, 2 shirts": Hazard(pictures(shirts), **CONVNET),
    "convnet, 3% positives": Hazard(pictures(eights), 6000, (97, 3), **CONVNET, metric="recall"),
    "convnet, multi-label": Hazard(
        pictures(pair_tags), 4000, labels="multi-hot", **CONVNET, metric="f1"
    ),
    "convnet, 25% wrong": Hazard(pictures(digits), 4000, wrong=0.25, **CONVNET),
    "convnet, 320 digits": Hazard(pictures(digits), 320, **CONVNET, schedule="constant"),
    "LeNet, large digits": Hazard(pictures(large), labels="binary", **LENET),
    "LeNet, 5% positives": Hazard(
        pictures(eights), 4000, (95, 5), labels="binary", **LENET, metric="recall"
    ),
    "LeNet, multi-label": Hazard(
        pictures(pair_tags), 4000, labels="multi-hot", **LENET, metric="f1"
    ),
    "LeNet, 25% wrong": Hazard(pictures(clothes), 4000, wrong=0.25, **LENET),
    "LeNet, long tail": Hazard(pictures(digits), 4000, LONG_TAIL, **LENET),
    "LeNet, 320 digits": Hazard(pictures(digits), 320, **LENET, schedule="constant"),
    "convnet": Hazard(cifar10, 5120, network="convnet", steps=480),
    "ResNet18": Hazard(cifar10, 2048, network="resnet18", batch=64, steps=128, rate=1e-3),
}
