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
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a tensorflow-datasets name, or a folder of class folders")
parser.add_argument("--preset", default="hf://timm/resnet18.a1_in1k", help="(default: %(default)s)")
parser.add_argument(
    "--penalty",
    choices=["default", "cdm", "none"],
    default="default",
    help="the recommended one, the paper's CDMRegularization before the head, or none",
)
parser.add_argument("--image-size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--frozen-epochs", type=int, default=0, help="of the head alone, first")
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
    """Train, and note the best weights of the whole run."""
    schedule = keras.optimizers.schedules.CosineDecay(learning_rate, max(1, epochs) * len(train))
    model.compile(keras.optimizers.Adam(schedule), LOSS, metrics=["accuracy"])
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: keep(logs["val_accuracy"]))
    stop = keras.callbacks.EarlyStopping("val_accuracy", patience=3)
    model.fit(
        train, validation_data=validation, epochs=epochs, shuffle=False, callbacks=[note, stop]
    )


def keep(accuracy: float) -> None:
    if accuracy >= best["accuracy"]:
        best.update(accuracy=accuracy, weights=model.get_weights())


model = build("mixed_float16" if options.mixed_precision else "float32")
[backbone] = (layer for layer in model.layers if isinstance(layer, keras.Model))
# A random head would spoil the pretrained features in the first steps.
keras_cdm.fit_head(model, train)
model.compile(loss=LOSS, metrics=["accuracy"])
best = {"accuracy": model.evaluate(validation)[1], "weights": model.get_weights()}
if options.frozen_epochs:
    backbone.trainable = False
    fit(model, 1e-3, options.frozen_epochs)

backbone.trainable = True
for layer in backbone.layers:  # a short run would leave their statistics half updated
    if isinstance(layer, keras.layers.BatchNormalization):
        layer.trainable = False
if options.penalty == "cdm":
    trainer = keras_cdm.attach(model, keras_cdm.CDMRegularization())
else:
    trainer = keras_cdm.attach(model) if options.penalty == "default" else model
fit(trainer, options.learning_rate, options.epochs)

# A copy in float32, which TFLite can convert, and without the optimizer.
saved = build("float32")
saved.set_weights(best["weights"])
saved.save(options.output)
names_file.write_text(json.dumps(names))
print(f"The best validation accuracy was {best['accuracy']:.1%}.")
print(f"Saved {options.output}: pixels in [0, 255] to logits for the classes in {names_file}.")
