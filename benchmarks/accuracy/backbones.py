"""The accuracy benchmark's networks: a frozen part that runs once, and the layers that train."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from benchmarks import networks

MINILM = "hf://sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 16


class Network(NamedTuple):
    frozen: Callable[[Any], np.ndarray]  # from image files, sentences or rows
    trained: Callable[[], list[layers.Layer]]  # all but the last layer
    start: tuple[float, int]  # the learning rate and epochs at which the search for both begins


def pixels(paths: list[str], size: int) -> np.ndarray:
    images = [keras.utils.load_img(path, "rgb", (size, size), "bilinear") for path in paths]
    return np.array(images, "float32") / 127.5 - 1


@functools.cache
def resnet18(cut: str = "stack3_block0_out") -> tuple[keras.Model, keras.Model]:
    """A pretrained ResNet18 at 64 pixels, before and after a layer: by default, its last block."""
    import keras_hub

    preset = networks.RESNET_PRESETS["resnet18"]
    backbone = keras_hub.models.Backbone.from_preset(preset, image_shape=(64, 64, 3))
    between = backbone.get_layer(cut).output
    early = [networks.standardisation(), keras.Model(backbone.input, between)]
    return keras.Sequential(early), keras.Model(between, backbone.output)


def last_block() -> keras.Model:
    """ResNet18's, with its convolutions as products: on 2 × 2 maps a CPU is far quicker so."""
    places = list(np.ndindex(2, 2))

    def convolve(layer: layers.Conv2D, maps: Any) -> Any:
        taps = {tap: layers.Dense(512, use_bias=False) for tap in np.ndindex(3, 3)}
        sums = [
            layers.Add()([taps[1 + i - y, 1 + j - x](maps[:, i, j]) for i, j in places])
            for y, x in places
        ]
        for tap, dense in taps.items():
            dense.set_weights([layer.kernel.numpy()[tap]])
        return layers.Reshape((2, 2, 512))(layers.Concatenate()(sums))

    def call(layer: layers.Layer, x: Any, **kwargs: Any) -> Any:
        return convolve(layer, x) if isinstance(layer, layers.Conv2D) else layer(x, **kwargs)

    block = copy(resnet18()[1])
    return keras.models.clone_model(block, clone_function=lambda x: x, call_function=call)


@functools.cache
def minilm() -> tuple[Any, keras.Model, keras.Model]:
    """A pretrained MiniLM: its tokenizer, its first five layers, and its last."""
    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset(MINILM)
    tokenizer = keras_hub.models.TextClassifierPreprocessor.from_preset(
        MINILM, sequence_length=TOKENS
    )
    *_, fifth, last = backbone.transformer_layers
    tokens = keras.Input((TOKENS, backbone.hidden_dim))
    late = keras.Model(tokens, layers.GlobalAveragePooling1D()(last(layers.Masking()(tokens))))
    return tokenizer, keras.Model(backbone.input, fifth.output), late


def copy(model: keras.Model) -> keras.Model:
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return clone


def _maps(paths: list[str]) -> np.ndarray:
    return resnet18()[0].predict(pixels(paths, 64), 100, verbose=0)


def _tokens(sentences: list[str]) -> np.ndarray:
    """Padding comes out as zeros."""
    tokenizer, early, _ = minilm()
    inputs = keras.tree.map_structure(keras.ops.convert_to_numpy, tokenizer(list(sentences)))
    return early.predict(inputs, 100, verbose=0) * inputs["padding_mask"][..., None]


def _hidden(*widths: int) -> Callable[[], list[layers.Layer]]:
    return lambda: [layers.Dense(width, "relu") for width in widths]


def _pooled(make: Callable[[], list[layers.Layer]]) -> Callable[[], list[layers.Layer]]:
    return lambda: [*make(), layers.GlobalAveragePooling2D()]


def _image_features(paths: list[str]) -> np.ndarray:
    return resnet18()[1].predict(_maps(paths), 100, verbose=0).mean((1, 2))


def _embeddings(sentences: list[str]) -> np.ndarray:
    return minilm()[2].predict(_tokens(sentences), 100, verbose=0)


NETWORKS = {
    "resnet18": Network(_maps, _pooled(lambda: [last_block()]), (3e-3, 10)),
    "resnet18 frozen": Network(_image_features, _hidden(256), (3e-3, 4)),
    "minilm": Network(_tokens, lambda: [copy(minilm()[2])], (1e-3, 8)),
    "minilm frozen": Network(_embeddings, _hidden(256), (3e-3, 4)),
    "dense": Network(lambda x: (x - x.mean(0)) / x.std(0), _hidden(128, 128), (1e-2, 30)),
    "convnet": Network(lambda paths: pixels(paths, 32), _pooled(networks.convolutions), (1e-2, 6)),
}
