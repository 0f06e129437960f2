"""Fine-tunes a keras-hub backbone: python finetune_keras_hub.py cifar10

Transformers work too: hf://facebook/dinov2-small, or hf://google/vit-base-patch16-224.
"""

import argparse
import json
from pathlib import Path

import keras
import keras_hub
import numpy as np

import keras_cdm
from keras_cdm import images

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
IMAGENET = (1 / 255 / DEVIATION).tolist(), (-MEAN / DEVIATION).tolist()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a tensorflow-datasets name, or a folder of class folders")
parser.add_argument("--preset", default="hf://timm/resnet18.a1_in1k", help="(default: %(default)s)")
parser.add_argument("--image-size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--frozen-epochs", type=int, default=2)
parser.add_argument("--epochs", type=int, default=5, help="with the backbone unfrozen")
parser.add_argument("--learning-rate", type=float, default=1e-4, help="once unfrozen")
parser.add_argument("--mixed-precision", action="store_true", help="quicker on a GPU")
parser.add_argument("--output", type=Path, default=Path("finetuned.keras"))
options = parser.parse_args()
names_file = options.output.with_suffix(".classes.json")
if options.output.suffix != ".keras" or options.output.exists():
    parser.error(f"--output must be a new file that ends in .keras, not {options.output}")
options.output.parent.mkdir(parents=True, exist_ok=True)
train, validation, names = images.load(options.data, options.image_size, options.batch_size)
shape = (options.image_size, options.image_size, 3)


def build(policy: str) -> keras.Model:
    keras.config.set_dtype_policy(policy)
    backbone = keras_hub.models.Backbone.from_preset(options.preset)
    if isinstance(backbone, keras_hub.models.DINOV2Backbone):  # it adapts to a size as it loads
        backbone = keras_hub.models.Backbone.from_preset(options.preset, image_shape=shape)
    side = backbone.inputs[0].shape[1] or options.image_size  # ViT takes only its own
    # The bare backbone does not standardise its input. Without a converter, it expects ImageNet's.
    converter = keras_hub.layers.ImageConverter.from_preset(options.preset)
    scaling = (converter.scale or 1.0, converter.offset or 0.0) if converter else IMAGENET
    pixels = keras.Input(shape)
    x = keras.layers.Resizing(side, side)(pixels) if side != options.image_size else pixels
    x = keras.layers.Rescaling(*scaling)(x)
    x = backbone(keras.tree.pack_sequence_as(backbone.input, [x]))  # some take a dict
    x = x[:, 0] if len(x.shape) == 3 else keras.layers.GlobalAveragePooling2D()(x)  # class token
    return keras.Model(pixels, keras.layers.Dense(len(names), dtype="float32")(x))


def fit(model: keras.Model, learning_rate: float, epochs: int) -> None:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(learning_rate), loss, metrics=["accuracy"])
    best = keras.callbacks.EarlyStopping("val_accuracy", patience=3, restore_best_weights=True)
    model.fit(train, validation_data=validation, epochs=epochs, shuffle=False, callbacks=[best])


model = build("mixed_float16" if options.mixed_precision else "float32")
[backbone] = (layer for layer in model.layers if isinstance(layer, keras.Model))
# The penalty trains the layers before the head, so it has nothing to do while they are frozen.
backbone.trainable = False
fit(model, 1e-3, options.frozen_epochs)
backbone.trainable = True
fit(keras_cdm.attach(model), options.learning_rate, options.epochs)

# A copy in float32, which TFLite can convert, and without the optimizer.
saved = build("float32")
saved.set_weights(model.get_weights())
saved.save(options.output)
names_file.write_text(json.dumps(names))
print(f"Saved {options.output}: pixels in [0, 255] to logits for the classes in {names_file}.")
