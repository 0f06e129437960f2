"""Turns the arguments of `attach` into a plan: a site for each regularizer."""

from dataclasses import dataclass
from typing import Any

import keras

from keras_cdm.attachment import graphs
from keras_cdm.attachment.sites import default, logits, padding, structure
from keras_cdm.attachment.sites.head import before_head, find_heads
from keras_cdm.attachment.sites.site import LOGITS, Site, layer_of, named
from keras_cdm.attachment.sites.structure import Call, Structure
from keras_cdm.attachment.target import Target
from keras_cdm.layers import Regularization

type Key = str | None  # a site's name, or None for the site at the head


@dataclass(frozen=True)
class Plan:
    sites: dict[Key, Site]
    regularizers: dict[Key, Regularization]
    outputs: int  # the width of the target output
    ending: str | None  # from `logits.ending`
    last_calls: list[Call]  # from that output back to the head


@dataclass
class Search:
    """With no `regularizers`, it chooses the default ones, with this `factor`."""

    model: keras.Model
    regularizers: dict[Key, Regularization]
    target_key: str | int | None
    factor: float | None = None
    old_format: bool = False  # in files of format 1 or 2, a normalization can be the head

    def __post_init__(self) -> None:
        self.graph = structure.of_graph(self.model) if graphs.has_graph(self.model) else None
        names = [key for key in self.regularizers if key is not None]
        self.named = [self._named(name, self.regularizers[name], self.graph) for name in names]
        if len({(site.layer, site.entering, site.then) for site in self.named}) < len(names):
            raise ValueError(f"Expected one entry per layer. Received: {names}")
        layers = self.regularizers.values()
        self.needs_labels = not layers or any(layer.needs_labels for layer in layers)
        self.target = Target(self.model, self.target_key, self.needs_labels or not names)
        for layer in layers:
            if not (layer.built or layer.needs_sizes):
                layer.build(None)

    def from_graph(self) -> Plan | None:
        """The plan, or None if no graph shows enough of the model."""
        return self._plan(self.graph) if self.graph and self._shows_enough(self.graph) else None

    def from_shapes(self) -> Plan | None:
        """The plan, or None if the model's structure will show only when it gets inputs."""
        traced = structure.of_built(self.model)
        return self._plan(traced) if traced else None

    def from_inputs(self, inputs: Any, /, **kwargs: Any) -> Plan:
        return self._plan(structure.of_call(self.model, inputs, **kwargs))

    def in_saved_order(self) -> list[Regularization]:
        """Files hold the weights of a graph's named regularizers in the order of their calls."""
        if self.graph is None or self.factor is not None or not self.named:
            return list(self.regularizers.values())
        uses = [
            (order, layer)
            for site, layer in zip(self.named, self.regularizers.values(), strict=True)
            for order in [0 if x.is_input else x.order for x in site.makers] or [0]
        ]
        return [layer for _, layer in sorted(uses, key=lambda use: use[0])]

    def positions(self) -> list[int | None]:
        """Of each named site's layer, since loading renames the layers of a subclassed model."""
        layers = [layer for _, layer in graphs.walk_all(self.model)]
        return [
            None if key is None else layers.index(layer_of(self.model, key))
            for key in self.regularizers
        ]

    def _shows_enough(self, graph: Structure) -> bool:
        """A graph does not show what a subclassed model inside it does."""
        needed = []
        if self.target.needed:
            needed = find_heads(graph, self._position(graph), not self.old_format)
        if not self.regularizers:
            needed = [call for head in needed for call in head.upstream()]
        hidden = any(isinstance(call.layer, keras.Model) for call in needed)
        return not hidden and all(site.makers for site in self.named)

    def _position(self, found: Structure) -> int:
        position = self.target.position(found.outputs)
        if len(shape := found.output_shape(position)) > 2 and self.needs_labels:
            raise ValueError(
                f"Expected one class per sample. Received: an output of shape {shape}, "
                "whose targets are per step or pixel. DeCovRegularization needs no classes."
            )
        return position

    def _plan(self, found: Structure) -> Plan:
        chosen, outputs, ending, last_calls = self.regularizers, 0, None, []
        if self.target.needed:
            position = self._position(found)
            outputs, ending = found.width(position), logits.ending(found, position)
            last_calls = logits.from_head(found, position)
        if None in chosen or not chosen:
            head = before_head(find_heads(found, position, not self.old_format))
            chosen = chosen or default.choose(self.model, found, head, outputs, self.factor or 0.0)
        sites = {}
        for key, layer in chosen.items():
            if key is not None:
                site = self._named(key, layer, found)
            elif layer.takes_logits:
                site = logits.at_head(self.model, found, position, head)
            else:
                site = head
            _build_for(site, layer, found, outputs)
            sites[key] = site
        return Plan(sites, chosen, outputs, ending, last_calls)

    def _named(self, name: str, layer: Regularization, found: Structure | None) -> Site:
        site = named(self.model, name, found)
        wants_logits = layer.takes_logits or name.endswith(LOGITS)
        return logits.before_activation(site) if wants_logits else site


def _build_for(site: Site, layer: Regularization, found: Structure, outputs: int) -> None:
    """Give the layer the site's layout and sizes, and raise now what a step would raise later."""
    if not (layer.data_format_given or layer.built and layer.needs_sizes):
        layer.data_format = site.data_format or layer.data_format
    tensors = site.symbolic() if site.output is None else [keras.KerasTensor((None, outputs))]
    for tensor in tensors:
        layer.compute_output_spec([tensor, None] if layer.needs_labels else tensor)
        if not layer.built:
            layer.build([(None, *tensor.shape[1:]), (None, max(2, outputs))])
        if site.makers and not (site.then or site.masked_layer):
            padding.from_inputs(site.name, site.makers[0], tensor.shape, found.inputs)
    if not layer.built:
        raise ValueError(f"The model did not call '{site.layer.name}'. Name a layer in use.")
