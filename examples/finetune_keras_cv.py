"""Fine-tunes a keras-cv backbone: python -m examples.finetune_keras_cv cifar10"""

import keras
import keras_cv

from examples import finetuning


def main(arguments: list[str] | None = None) -> None:
    options = finetuning.parse(__doc__, "resnet50_imagenet", arguments)
    # The base class loads any handle or folder, but knows no preset by name.
    known = keras_cv.models.ImageClassifier.backbone_presets.get(options.preset, {})
    backbone = keras_cv.models.Backbone.from_preset(known.get("kaggle_handle", options.preset))
    # Most presets rescale their input themselves; the others expect pixels in [0, 1].
    scale = 1.0 if backbone.include_rescaling else 1 / 255
    finetuning.finetune(backbone, keras.layers.Rescaling(scale), options)


if __name__ == "__main__":
    main()
