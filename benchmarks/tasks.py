"""The accuracy benchmark's twelve tasks. Every one is scored by accuracy.

One of each kind is held out: no formula and no strength is chosen on it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    kind: str
    dataset: str
    network: str  # a key of `backbones.NETWORKS`
    train: int  # samples of each class, or of the commonest in a long tail
    validation: int
    test: int  # or as many as are left
    batch: int = 32
    tail: float = 1.0  # the commonest class over the rarest, in training only
    wrong: float = 0.0  # the share of wrong labels, in training only


DEVELOPMENT = {
    "cifar100-5": Task("fine-tuning", "cifar100", "resnet18", 5, 20, 30),
    "banking77-5": Task("text", "BANKING77", "minilm", 5, 25, 40),
    "letter": Task("tables", "letter", "dense", 80, 150, 300, batch=64),
    "cifar10-wrong": Task(
        "wrong labels", "cifar10", "resnet18 frozen", 400, 300, 400, batch=64, wrong=0.3
    ),
    "cifar100-tail": Task("long tails", "cifar100", "resnet18 frozen", 100, 30, 40, tail=20),
    "cifar10-scratch": Task("from scratch", "cifar10", "convnet", 400, 300, 500, batch=64),
}
HELD_OUT = {
    "caltech101-5": Task("fine-tuning", "caltech101", "resnet18", 5, 10, 30),
    "clinc150-5": Task("text", "CLINC150", "minilm", 5, 10, 20),
    "satimage": Task("tables", "satimage", "dense", 200, 100, 600, batch=64),
    "hwu64-wrong": Task("wrong labels", "HWU64", "minilm frozen", 30, 15, 60, wrong=0.3),
    "tiny-imagenet-tail": Task(
        "long tails", "tiny-imagenet-200", "resnet18 frozen", 100, 20, 40, tail=20
    ),
    "caltech101-scratch": Task("from scratch", "caltech101", "convnet", 20, 5, 50),
}
TASKS = DEVELOPMENT | HELD_OUT
