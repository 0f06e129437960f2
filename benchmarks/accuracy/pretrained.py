"""The fine-tuning benchmark's tasks, in which a whole pretrained network trains.

No pretrained network was fine-tuned whole on the held-out ones while the library was developed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from benchmarks import networks
from benchmarks.accuracy import backbones, tasks

PRESETS = {
    **networks.RESNET_PRESETS,
    "dinov2": "hf://facebook/dinov2-small",
    "minilm": backbones.MINILM,
}
BATCH_SIZE = 16


@dataclass(frozen=True)
class Task:
    dataset: str
    network: str
    classes: int  # the data set's first so many, which keeps a run to minutes on a CPU
    counts: tuple[int, int, int]  # training, validation and test samples of each class
    size: int  # the images' side, or the number of tokens
    rate: float  # where the search for the learning rate begins
    stored: int | None = None  # the side at which images are augmented, if they are resized later

    def splits(self, name: str, folder: Path) -> list[tasks.Samples]:
        drawn = tasks.Task(self.dataset, f"{self.network} {self.size}", *self.counts)
        splits = tasks.splits(f"whole-{name}", folder, drawn, self._encode)
        return [(x[y < self.classes], y[y < self.classes]) for x, y in splits]

    def _encode(self, samples: np.ndarray) -> np.ndarray:
        if self.network != "minilm":
            side = (self.stored or self.size,) * 2
            return np.array([keras.utils.load_img(x, "rgb", side, "bilinear") for x in samples])
        import keras_hub

        preprocessor = keras_hub.models.TextClassifierPreprocessor.from_preset(
            PRESETS["minilm"], sequence_length=self.size
        )
        return ops.convert_to_numpy(preprocessor(samples.tolist())["token_ids"])

    def build(self) -> keras.Model:
        """The backbone, its usual pooling, and a head that gives logits."""
        import keras_hub

        shape = {"image_shape": (self.size, self.size, 3)} if self.network != "minilm" else {}
        backbone = keras_hub.models.Backbone.from_preset(PRESETS[self.network], **shape)
        if self.network == "minilm":
            inputs = keras.Input((self.size,), dtype="int32")
            real = ops.not_equal(inputs, 0)
            parts = {"token_ids": inputs, "segment_ids": inputs * 0}
            x = backbone(parts | {"padding_mask": ops.cast(real, "int32")})["sequence_output"]
            x = layers.GlobalAveragePooling1D()(x, mask=real)
        else:
            inputs = keras.Input((self.stored or self.size,) * 2 + (3,), dtype="uint8")
            x = networks.standardisation()(layers.Rescaling(1 / 127.5, -1)(inputs))
            x = layers.Resizing(self.size, self.size)(x) if self.stored else x
            x = backbone(keras.tree.pack_sequence_as(backbone.input, [x]))
            x = x[:, 0] if self.network == "dinov2" else layers.GlobalAveragePooling2D()(x)
        return keras.Model(inputs, layers.Dense(self.classes)(x))


DEVELOPMENT = {
    "caltech101-5": Task("caltech101", "resnet18", 30, (5, 12, 20), 64, 1e-3),
    "grocery-5": Task("grocery", "dinov2", 25, (5, 12, 20), 56, 3e-5),
    "banking77-5": Task("BANKING77", "minilm", 30, (5, 20, 40), 16, 1e-4),
}
HELD_OUT = {
    "cifar100-30": Task("cifar100", "resnet18", 10, (30, 50, 100), 64, 1e-3, stored=32),
    "tiny-imagenet-10": Task("tiny-imagenet-200", "dinov2", 15, (10, 24, 48), 56, 3e-5, stored=64),
    "clinc150-5": Task("CLINC150", "minilm", 40, (5, 15, 30), 16, 1e-4),
}
FULL_SIZE = {"grocery-5-224": Task("grocery", "resnet50", 81, (5, 12, 20), 224, 1e-3)}
TASKS = DEVELOPMENT | HELD_OUT | FULL_SIZE


def batches(x: np.ndarray, rows: np.ndarray, seed: int) -> Iterator[tuple[Any, np.ndarray]]:
    """Endless, shuffled batches. Images are shifted by up to an eighth, and half are mirrored."""
    random, side = np.random.default_rng(seed), x.shape[1]
    margin = side // 8
    if x.ndim == 4:
        x = np.pad(x, [(0, 0), (margin, margin), (margin, margin), (0, 0)], "reflect")
        x = np.stack([x, x[:, :, ::-1]], axis=1)

    def view(index: int) -> np.ndarray:
        if x.ndim == 2:
            return x[index]
        mirrored, top, left = random.integers([2, 2 * margin + 1, 2 * margin + 1])
        return x[index, mirrored, top : top + side, left : left + side]

    while True:
        order = random.permutation(len(x))[: len(x) // BATCH_SIZE * BATCH_SIZE]
        for chosen in order.reshape(-1, BATCH_SIZE):
            yield np.stack(list(map(view, chosen))), rows[chosen]
