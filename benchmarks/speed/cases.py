"""The inputs that the speed, memory and launch benchmarks share."""

from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np

import keras_cdm

PENALTIES = {
    "cdm": keras_cdm.cdm_penalty,
    "logdet": keras_cdm.logdet_cdm_penalty,
    "decov": lambda x, _: keras_cdm.decov_penalty(x),
    "edm": lambda x, _: keras_cdm.edm_penalty(x, 10),
}


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    classes: int
    labels: str = "ids"
    dtype: str = "float32"

    @classmethod
    def parse(cls, text: str) -> Case:
        """SHAPE,CLASSES, then one-hot or soft, and a dtype: 128x7x7x512,10,soft,bfloat16"""
        shape, classes, *words = text.split(",")
        options = {"labels" if word in ("one-hot", "soft") else "dtype": word for word in words}
        return cls(tuple(map(int, shape.split("x"))), int(classes), **options)

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """ReLU activations that depend on the class, and their labels."""
        size, *positions, units = self.shape
        random = np.random.default_rng(0)
        ids = random.integers(self.classes, size=size, dtype="int32")
        x = random.normal(size=(size, units)) + random.normal(size=(self.classes, units))[ids]
        x = np.maximum(x, 0).astype(self.dtype).reshape(size, *[1] * len(positions), units)
        one_hot = np.eye(self.classes, dtype="float32")[ids]
        labels = {"ids": ids, "one-hot": one_hot, "soft": 0.9 * one_hot + 0.1 / self.classes}
        return np.broadcast_to(x, self.shape).copy(), labels[self.labels]
