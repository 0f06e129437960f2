"""The data pipeline and the two training phases that both fine-tuning examples use."""

import argparse
from pathlib import Path

import keras
import tensorflow as tf

import keras_cdm


def parse(description: str | None, preset: str, arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", help="a tensorflow-datasets name, or a folder of class folders")
    parser.add_argument("--preset", default=preset, help="a name or folder (default: %(default)s)")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--frozen-epochs", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=5, help="with the backbone unfrozen")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="once unfrozen")
    parser.add_argument("--mixed-precision", action="store_true", help="quicker on a GPU")
    parser.add_argument("--output", type=Path, default=Path("finetuned.keras"))
    options = parser.parse_args(arguments)
    if options.output.suffix != ".keras" or options.output.exists():
        parser.error(f"--output must be a new file that ends in .keras, not {options.output}")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    if options.mixed_precision:
        keras.config.set_dtype_policy("mixed_float16")
    return options


def load(options: argparse.Namespace) -> tuple[tf.data.Dataset, tf.data.Dataset, list[str]]:
    """Return training and validation batches (90% and 10%, pixels in [0, 255]), and class names."""
    size = (options.image_size, options.image_size)
    if Path(options.data).is_dir():
        train, validation = keras.utils.image_dataset_from_directory(
            options.data,
            image_size=size,
            batch_size=options.batch_size,
            validation_split=0.1,
            subset="both",
            seed=0,
        )
        return train, validation, train.class_names

    import tensorflow_datasets as tfds

    splits, info = tfds.load(
        options.data, split=["train[:90%]", "train[90%:]"], as_supervised=True, with_info=True
    )

    def resize(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.broadcast_to(tf.image.resize(image, size), (*size, 3)), label  # grey becomes RGB

    train, validation = (
        split.map(resize, tf.data.AUTOTUNE).batch(options.batch_size).prefetch(tf.data.AUTOTUNE)
        for split in (splits[0].shuffle(10_000), splits[1])
    )
    return train, validation, info.features[info.supervised_keys[1]].names


def finetune(
    backbone: keras.Model, preprocessing: keras.layers.Layer, options: argparse.Namespace
) -> None:
    """Train a new head, then everything with the penalty, and save a stock Keras model."""
    train, validation, class_names = load(options)
    images = keras.Input((options.image_size, options.image_size, 3))
    features = keras.layers.GlobalAveragePooling2D(name="features")(backbone(preprocessing(images)))
    model = keras.Model(images, keras.layers.Dense(len(class_names), dtype="float32")(features))

    def fit(model: keras.Model, learning_rate: float, epochs: int) -> None:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(learning_rate), loss, metrics=["accuracy"])
        best = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
        model.fit(train, validation_data=validation, epochs=epochs, shuffle=False, callbacks=[best])

    # A penalty trains only the layers before it, so it would do nothing while they are frozen.
    backbone.trainable = False
    fit(model, 1e-3, options.frozen_epochs)

    backbone.trainable = True
    trainer = keras_cdm.attach(
        model, {"features": keras_cdm.LogDetCDMRegularization(name="logdet")}
    )
    fit(trainer, options.learning_rate, options.epochs)

    plain = keras_cdm.detach(trainer)
    keras.Model(plain.input, plain.output).save(
        options.output
    )  # without the first phase's optimizer
    print(
        f"Saved {options.output}. It takes pixels in [0, 255] and gives logits for {class_names}."
    )
