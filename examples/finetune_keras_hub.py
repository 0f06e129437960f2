"""Fine-tunes a keras-hub backbone: python -m examples.finetune_keras_hub cifar10"""

import keras
import keras_hub

from examples import finetuning


def main(arguments: list[str] | None = None) -> None:
    options = finetuning.parse(__doc__, "hf://timm/resnet18.a1_in1k", arguments)
    backbone = keras_hub.models.Backbone.from_preset(options.preset)
    # The bare backbone does not standardise its input. The preset's converter knows how.
    converter = keras_hub.layers.ImageConverter.from_preset(options.preset)
    rescaling = keras.layers.Rescaling(converter.scale or 1.0, converter.offset or 0.0)
    finetuning.finetune(backbone, rescaling, options)


if __name__ == "__main__":
    main()
