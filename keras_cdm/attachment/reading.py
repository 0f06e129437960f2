"""Runs a model, and collects the activations at its sites."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from keras_cdm._backend import Tensor
from keras_cdm.attachment import graphs, taps
from keras_cdm.attachment.sites import padding
from keras_cdm.attachment.sites.site import Site, require_one


class Reading(NamedTuple):
    tensors: list[Tensor]  # one for each call of the site's layer
    mask: Tensor | None  # of the padding, where Keras's own masks do not show it


def read(
    model: keras.Model, sites: Sequence[Site], inputs: Any, /, **kwargs: Any
) -> tuple[Any, list[Reading]]:
    """Return `model(inputs, **kwargs)`, and a reading for each site."""
    layers = [layer for site in sites for layer in (site.layer, site.masked_layer) if layer]
    with taps.tapped(layers) as records:
        outputs = model(inputs, **kwargs)
    readings = []
    for site in sites:
        tensors = _tensors(site, records)
        if site.masked_layer is not None:
            masks = [record.mask for record in records if record.layer is site.masked_layer]
            mask = next((padding.of_steps(mask) for mask in masks if mask is not None), None)
        elif len(tensors[0].shape) == 3:
            by_name = graphs.inputs_by_name(model, inputs)
            maker = next(iter(site.makers), None)
            mask = padding.from_inputs(site.name, maker, tensors[0].shape, by_name)
        else:
            mask = None
        readings.append(Reading(tensors, mask))
    return outputs, readings


def _tensors(site: Site, records: list[taps.Record]) -> list[Tensor]:
    calls = [record for record in records if record.layer is site.layer]
    found = [call.inputs if site.entering else call.outputs for call in calls]
    if site.number is not None:
        found = found[site.number : site.number + 1]
    if not found:
        raise ValueError(f"The model did not call '{site.layer.name}'. Name a layer in use.")
    if site.output is not None:
        return [keras.tree.flatten(found[-1])[site.output]]
    for tensors in found:
        require_one(site.name, tensors)
    return [site.finish(tensor) for tensor in keras.tree.flatten(found)]
