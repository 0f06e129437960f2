"""The networks. Each takes pixels in [−1, 1], and names its penalised layer `site`."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

SITE = "site"
RESNET_PRESETS = {
    "resnet18": "hf://timm/resnet18.a1_in1k",
    "resnet50": "hf://timm/resnet50.a1_in1k",
}
MOBILENET, INCEPTION = "hf://timm/mobilenetv3_small_100.lamb_in1k", "timm/inception_v3.tv_in1k"
# Of ImageNet's pixels, in [0, 1].
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def build(
    network: str,
    site: str,
    shape: tuple[int, ...],
    enlarge: int | None,
    classes: int,
    pretrained: bool,
) -> keras.Model:
    """Build a classifier that returns logits.

    `site` is "features" (the paper's D* layer, or the last feature map), "preactivation" (D*
    before its ReLU) or "head" (the dense layer of the paper's Table 1).
    """

    def mark(x: Any, place: str) -> Any:
        x = layers.Identity(name=SITE)(x) if place == site else x
        return layers.GlobalAveragePooling2D()(x) if len(x.shape) == 4 else x

    inputs = keras.Input(shape)
    x = layers.Resizing(enlarge, enlarge)(inputs) if enlarge else inputs
    if network == "dense":
        x = _dense(layers.Flatten()(x), mark)
    elif network.startswith("resnet"):
        name, _, head = network.partition("+")
        x = mark(_resnet(x, name, pretrained), "features")
        x = mark(layers.Dense(1000, "relu")(x), "head") if head else x
    else:
        backbone = {"inception": _inception, "mobilenet": _mobilenet}[network]
        x = mark(backbone(x, pretrained), "features")
    return keras.Model(inputs, layers.Dense(classes)(x))


def _dense(x: Any, mark: Callable[[Any, str], Any]) -> Any:
    """The paper's D(512)-D(256)-D*(100)-D(256)-D(128)-D(64)."""
    for units in (512, 256):
        x = layers.Dense(units, "relu")(x)
    x = mark(layers.ReLU()(mark(layers.Dense(100)(x), "preactivation")), "features")
    for units in (256, 128, 64):
        x = layers.Dense(units, "relu")(x)
    return x


def convolutions() -> list[layers.Layer]:
    return [
        layer
        for filters in (24, 48, 96, 192)
        for layer in (
            layers.Conv2D(filters, 3, strides=2, padding="same", use_bias=False),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
        )
    ]


def lenet() -> list[layers.Layer]:
    """As in a first tutorial: no batch norm, and a dense layer before the head."""
    blocks = [(layers.Conv2D(n, 3, activation="relu"), layers.MaxPooling2D()) for n in (32, 64)]
    return [*blocks[0], *blocks[1], layers.Flatten(), layers.Dense(64, "relu")]


def standardisation() -> layers.Layer:
    """A bare timm backbone expects ImageNet's standardisation, and does not apply it."""
    return layers.Normalization(mean=2 * MEAN - 1, variance=(2 * STD) ** 2)


def _resnet(x: Any, name: str, pretrained: bool) -> Any:
    import keras_hub

    x = standardisation()(x)
    if pretrained:
        return keras_hub.models.Backbone.from_preset(RESNET_PRESETS[name])(x)
    return keras_hub.models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[7],
        stackwise_num_filters=[64, 128, 256, 512],
        stackwise_num_blocks=[2, 2, 2, 2] if name == "resnet18" else [3, 4, 6, 3],
        stackwise_num_strides=[1, 2, 2, 2],
        block_type="basic_block" if name == "resnet18" else "bottleneck_block",
    )(x)


def _mobilenet(x: Any, pretrained: bool) -> Any:
    import keras_hub

    x = standardisation()(x)
    if pretrained:
        return keras_hub.models.Backbone.from_preset(MOBILENET)(x)
    options = {"include_top": False, "weights": None, "include_preprocessing": False}
    return keras.applications.MobileNetV3Small(x.shape[1:], **options)(x)


def _inception(x: Any, pretrained: bool) -> Any:
    """Keras's InceptionV3, with torchvision's batch norm and weights."""
    x = layers.Resizing(75, 75)(x) if x.shape[1] < 75 else x  # its smallest input

    def like_torchvision(layer: layers.Layer) -> layers.Layer:
        if isinstance(layer, layers.BatchNormalization):
            return layers.BatchNormalization(momentum=0.9, name=layer.name)
        return layer

    backbone = keras.applications.InceptionV3(False, None, input_shape=x.shape[1:])
    backbone = keras.models.clone_model(backbone, clone_function=like_torchvision)
    if pretrained:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file

        saved = load_file(hf_hub_download(INCEPTION, "model.safetensors"))
        names = [key.removesuffix(".conv.weight") for key in saved if ".conv." in key]
        names.sort(key=lambda name: name.replace("5x5", "2x2"))  # the order that Keras builds in
        convolutions, norms = (
            sorted(
                (layer for layer in backbone.layers if isinstance(layer, kind)),
                key=lambda layer: (len(layer.name), layer.name),
            )
            for kind in (layers.Conv2D, layers.BatchNormalization)
        )
        names = [name for name in names if not name.startswith("Aux")]
        for name, convolution, norm in zip(names, convolutions, norms, strict=True):
            convolution.set_weights([saved[f"{name}.conv.weight"].transpose(2, 3, 1, 0)])
            parts = ("weight", "bias", "running_mean", "running_var")
            norm.set_weights([saved[f"{name}.bn.{part}"] for part in parts])
    return backbone(x)
