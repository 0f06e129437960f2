"""Reads a site's pooled activations outside training."""

from typing import Any

import keras

from keras_cdm._backend import Tensor
from keras_cdm.attachment import graphs
from keras_cdm.attachment.attaching import detach
from keras_cdm.attachment.trainer import AttachedModel
from keras_cdm.attachment.wiring import Wiring
from keras_cdm.layers import DeCovRegularization, Regularization
from keras_cdm.penalties.batches import prepare


class Probe(keras.Model):
    """Predicts a layer's pooled rows and their weights, so its maps are never all in memory."""

    def __init__(self, model: keras.Model, name: str, data_format: str | None) -> None:
        super().__init__(autocast=False, name="probe")
        model = model.original if isinstance(model, AttachedModel) else model
        stand_in = DeCovRegularization(data_format=data_format, name="probe")
        site = Wiring(model, {name: stand_in}, None).sites[name]
        if len(site.makers) > 1:
            raise ValueError(
                f"Expected a layer that the model calls once. Received: {name!r}, called "
                f"{len(site.makers)} times. Name a layer after it."
            )
        if isinstance(site.layer, Regularization) and site.makers:  # which `detach` takes out
            name = site.makers[0].parents[0].layer.name
        self.model = detach(model) if graphs.has_graph(model) else model
        self.wiring = Wiring(self.model, {name: stand_in}, None)
        self.pool = Pool()
        self.built = True

    def call(self, inputs: Any) -> tuple[Tensor, Tensor]:
        _, [(layer, activations, options), *_] = self.wiring.run(inputs, training=False)
        return self.pool(activations, data_format=layer.data_format, **options)


class Pool(keras.Layer):
    """A layer, so that Keras hands it the activations' mask."""

    def __init__(self) -> None:
        super().__init__(autocast=False)
        self.built = True

    def call(self, inputs: Tensor, data_format: str, mask: Any = None) -> tuple[Tensor, Tensor]:
        return prepare(inputs, None, None, mask, data_format)[:2]

    def compute_mask(self, inputs: Tensor, previous_mask: Any) -> None:
        return None
