"""Chooses the recommended layers and their sites, from the model's structure alone."""

import keras

from keras_cdm.attachment import graphs
from keras_cdm.attachment.sites import blocks, padding
from keras_cdm.attachment.sites.site import INPUT, Site, named
from keras_cdm.attachment.sites.structure import Structure
from keras_cdm.layers import LogitVarianceRegularization, PrototypeRegularization, Regularization

DEPTHS = {"middle": 1 / 2, "late": 3 / 4}
FEWEST_UNITS = 32  # prototypes cost accuracy on a narrower site
MOST_CLASSES = 1024  # for the logit variance, whose state grows with their square


def choose(
    model: keras.Model, found: Structure, head: Site, classes: int, factor: float
) -> dict[str | None, Regularization]:
    """The layer for each named site, and under None the one for the head."""
    chosen: dict[str | None, Regularization] = {}
    if len(head.heads) == 1 and blocks.has_blocks(call := head.heads[0]):
        if (head.units or 0) >= FEWEST_UNITS:
            chosen[None] = PrototypeRegularization(factor, name="prototype_regularization")
        all_blocks = blocks.find(call)
        # The first layer is too close to the input to tell classes apart. The last one's output is
        # what enters the head, but for the pooling.
        suitable = [
            block
            for block in all_blocks
            if not (block.first or block.last and None in chosen)
            and blocks.has_a_row_per_sample(block, call)
        ]
        for label, depth in DEPTHS.items():
            deeper = [block for block in blocks.from_depth(all_blocks, depth) if block in suitable]
            name = next(filter(None, (_site_name(model, found, block) for block in deeper)), None)
            if name and name not in chosen:
                chosen[name] = PrototypeRegularization(factor, name=f"{label}_prototypes")
    if chosen:
        return chosen
    if classes > MOST_CLASSES:
        return {None: PrototypeRegularization(factor, name="prototype_regularization")}
    return {None: LogitVarianceRegularization(factor, name="logit_variance_regularization")}


def _site_name(model: keras.Model, found: Structure, block: blocks.Block) -> str | None:
    """Name the block's output as some layer's output or input, if it suits the prototypes."""
    ways = [(block.end, "")] if block.end.one_output else []
    ways += [(reader, INPUT) for reader in block.readers if reader.one_input]
    for call, suffix in ways:
        if found.counts[id(call.layer)] == 1 and (name := graphs.name_of(model, call.layer)):
            site = named(model, name + suffix, found)
            if (site.units or 0) >= FEWEST_UNITS and padding.is_known(found, block.end):
                return site.name
    return None
