"""Predicts the activations at a site, for `fit_head` and the monitor."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_cdm._backend import Tensor
from keras_cdm.attachment import graphs, reading, taps
from keras_cdm.attachment.detaching import detach
from keras_cdm.attachment.sites import logits, structure
from keras_cdm.attachment.sites.site import LOGITS, Site, named
from keras_cdm.attachment.trainer import AttachedModel
from keras_cdm.layers import Regularization
from keras_cdm.penalties.batches import prepare


class Probe(keras.Model):
    """Predicts a site's pooled rows and their weights, so its maps are never all in memory.

    The layers `in_training` run in training mode, and the rest in inference mode.
    """

    def __init__(
        self,
        model: keras.Model,
        site: Site,
        data_format: str | None = None,
        in_training: Sequence[keras.Layer] = (),
    ) -> None:
        super().__init__(autocast=False, name="probe")
        self.model, self.site, self.in_training = model, site, in_training
        self.pool = _Pool(data_format or site.data_format)
        self.built = True

    def run_like(self, model: keras.Model) -> None:
        """A model that was told not to compile may hold code that cannot be compiled."""
        self.run_eagerly = model.run_eagerly
        if not model.jit_compile:
            self.jit_compile = False

    def call(self, inputs: Any) -> tuple[Tensor, Tensor]:
        with taps.tapped(self.in_training, training=True):
            _, [(tensors, mask)] = reading.read(self.model, [self.site], inputs, training=False)
        return self.pool(tensors[0], **({} if mask is None else {"mask": mask}))


def probe_layer(model: keras.Model, name: str, data_format: str | None) -> Probe:
    """A probe for a named site, which takes no label input."""
    model = model.original if isinstance(model, AttachedModel) else model
    site = _site(model, name)
    if len(site.makers) > 1:
        raise ValueError(
            f"Expected a layer that the model calls once. Received: {name!r}, called "
            f"{len(site.makers)} times. Name a layer after it."
        )
    if isinstance(site.layer, Regularization) and site.makers:  # which `detach` takes out
        name = site.makers[0].parents[0].layer.name
    if graphs.has_graph(model):
        model = detach(model)
    return Probe(model, _site(model, name), data_format)


def _site(model: keras.Model, name: str) -> Site:
    site = named(model, name, structure.of_graph(model) if graphs.has_graph(model) else None)
    return logits.before_activation(site) if name.endswith(LOGITS) else site


class _Pool(keras.Layer):
    """A layer, so that Keras hands it the activations' mask."""

    def __init__(self, data_format: str | None) -> None:
        super().__init__(autocast=False)
        self.data_format = data_format
        self.built = True

    def call(self, inputs: Tensor, mask: Any = None) -> tuple[Tensor, Tensor]:
        return prepare(inputs, None, None, mask, self.data_format)[:2]

    def compute_mask(self, inputs: Tensor, previous_mask: Any) -> None:
        return None
