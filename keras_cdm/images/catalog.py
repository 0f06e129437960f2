"""Loads a data set of tensorflow-datasets by its name."""

import os
import re
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_cdm.images import report

# Such as "cifar10", "imagenette/160px:1.0.0" or "huggingface:beans".
_NAME = r"(?P<community>[a-z]{2,}:)?(?P<set>[a-z][\w-]*)(/(?P<config>[\w.=-]+))?(:[\d.*]+)?"


def load(name: str, size: int, batch_size: int) -> tuple[Any, Any, list[str]]:
    splits, info = _import_tfds(name).load(
        name, split=["train[:90%]", "train[90%:]"], as_supervised=True, with_info=True
    )
    if (dtype := splits[0].element_spec[0].dtype) != tf.uint8:
        raise ValueError(f"Expected images of 8 bits in '{name}'. Received: {dtype.name}")
    names = info.features[info.supervised_keys[1]].names
    report.show_totals(name, *map(len, splits))
    report.show(f"{len(names):,} classes: {report.brief(names)}")

    def shrink(image: Any, label: Any) -> tuple[Any, Any]:
        image = tf.image.resize(image[..., :3], (size, size), antialias=True)
        return tf.cast(tf.round(tf.broadcast_to(image, (size, size, 3))), "uint8"), label

    train, validation = (split.map(shrink, tf.data.AUTOTUNE) for split in splits)
    # Shuffled after resizing, so that the buffer's memory does not depend on the photos' size.
    train = train.shuffle(4096)
    return train.batch(batch_size).prefetch(2), validation.batch(batch_size).prefetch(2), names


def _import_tfds(name: str) -> Any:
    """The library, if it knows the name. It would look for a mistyped path on the network."""
    missing = f"No such folder: '{name}'."
    if not (match := re.fullmatch(_NAME, name)) or os.path.isdir(match["set"]):
        raise FileNotFoundError(missing)
    try:
        import tensorflow_datasets as tfds
    except ModuleNotFoundError as error:
        raise FileNotFoundError(
            f"{missing} For a tensorflow-datasets name: pip install 'keras-cdm[vision]'"
        ) from error
    listed = match["set"] in tfds.list_builders(with_community_datasets=False) and (
        not match["config"] or match["config"] in tfds.builder_cls(match["set"]).builder_configs
    )
    downloads = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    if not (listed or match["community"] or (downloads / name.split(":")[0]).is_dir()):
        raise FileNotFoundError(f"{missing} Nor is it a tensorflow-datasets name.")
    return tfds
