"""Connects a model's sites, and the targets that `fit` was given, to regularizers."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_cdm import checks, compiling, flow, graphs, sites, taps
from keras_cdm.backend import Tensor
from keras_cdm.layers import Regularization, Surroundings
from keras_cdm.sites import Site

UNRESOLVED = "(found at the first training step)"


class Wiring:
    """A plain object, so that Keras tracks and saves each layer once, through the trainer.

    Among the keys of `regularizers`, None stands for the automatic site.
    """

    def __init__(
        self, model: keras.Model, regularizers: Mapping[Any, Regularization], target: Any
    ) -> None:
        self.model, self.regularizers, self.target = model, dict(regularizers), target
        self.takes_training = "training" in inspect.signature(model.call).parameters
        self.needs_target = any(r.needs_labels or k is None for k, r in regularizers.items())
        self.added: list[Tensor] = []  # the latest step's penalties
        graph = flow.of_graph(model) if graphs.has_graph(model) else None
        self.input_names = graphs.input_names(model) if graph else []
        self.output_names = graphs.output_names(model) if graph else []

        self.sites = {
            key: sites.named(model, key, graph) for key in regularizers if key is not None
        }
        if len({(id(site.layer), site.entering) for site in self.sites.values()}) < len(self.sites):
            raise ValueError(f"Expected one entry per layer. Received: {list(self.sites)}")
        if graph and (self.needs_target or target is not None):
            self._read_graph(graph, self._position(self.output_names))
        for key, regularizer in regularizers.items():
            if key in self.sites:
                self._prepare(regularizer, self.sites[key])
            if not (regularizer.built or regularizer.needs_sizes):
                regularizer.build(None)
        # Saved files hold the regularizers' weights in the order of their calls.
        order: dict[Any, int] = {call: i for i, call in enumerate(graph.calls if graph else [])}
        uses = [
            (order.get(maker, 0), layer)
            for key, layer in regularizers.items()
            for maker in (key in self.sites and self.sites[key].makers) or [None]
        ]
        self.in_order = [layer for _, layer in sorted(uses, key=lambda use: use[0])]

    def names(self) -> dict[str, Regularization]:
        return {
            self.sites[key].name if key in self.sites else UNRESOLVED: regularizer
            for key, regularizer in self.regularizers.items()
        }

    def positions(self) -> list[int | None]:
        """Of each named site's layer, as loading renames a subclassed model's layers."""
        layers = [layer for _, layer in graphs.walk(self.model)]
        return [
            None if key is None else layers.index(self.sites[key].layer)
            for key in self.regularizers
        ]

    def run(self, inputs: Any, loss: Any = None, /, **kwargs: Any) -> tuple[Any, list[Any]]:
        """Run the model. Return its outputs, and each regularizer with its tensor and options."""
        if not self.model.built:  # building may call a layer once more, which would be recorded
            self.model(keras.tree.map_structure(_symbolic, inputs), **kwargs)
        searching = len(self.sites) < len(self.regularizers)
        layers = [site.layer for site in self.sites.values()]
        if searching:
            layers += [x for _, x in graphs.walk(self.model) if not isinstance(x, keras.Model)]
        with taps.tapped(layers) as records:
            outputs = self.model(inputs, **kwargs)
        if searching:
            position = self._position(self.output_names or graphs.keys(outputs))
            heads = sites.find_heads(flow.of_run(records, outputs), position)
            self.sites[None] = sites.before_head(heads, from_graph=False)
        if not isinstance(inputs, dict):
            inputs = dict(zip(self.input_names, keras.tree.flatten(inputs), strict=False))
        found = []
        for key, site in self.sites.items():
            regularizer = self.regularizers[key]
            for activations in site.read(records):
                options = {"mask": site.padding(activations, inputs)}
                if regularizer.needs_sizes:
                    self._size(regularizer, activations, outputs)
                if regularizer.looks_around:
                    options["around"] = self._surroundings(site, loss, outputs)
                options = {name: value for name, value in options.items() if value is not None}
                found.append((regularizer, activations, options))
        return outputs, found

    def infer(self, inputs: Any, **kwargs: Any) -> Any:
        """JAX builds a model by one call outside training, so that call must size the layers."""
        if all(regularizer.built for regularizer in self.regularizers.values()):
            return self.model(inputs, **kwargs)
        known = dict(self.sites)
        outputs, _ = self.run(inputs, **kwargs)
        self.sites = known  # training may take another path to the head
        return outputs

    def _size(self, regularizer: Regularization, activations: Tensor, outputs: Any) -> None:
        if not regularizer.built:
            regularizer.build(
                [(None, *activations.shape[1:]), (None, max(2, self._width(outputs)))]
            )

    def _width(self, outputs: Any) -> int:
        position = self._position(self.output_names or graphs.keys(outputs))
        return (1, *keras.tree.flatten(outputs)[position].shape[1:])[-1]

    def _surroundings(self, site: Site, loss: Any, outputs: Any) -> Surroundings:
        scale = compiling.loss_scale(self.select(loss), self._width(outputs))
        if (head := site.kernel(self.model)) is None:
            return Surroundings(scale)
        capacity = sum(math.prod(weight.shape) for weight in self.model.trainable_weights)
        return Surroundings(scale, head, capacity)

    def select(self, values: Any) -> Any:
        """Pick the target output's entry from targets, weights or losses, as `fit` takes them."""
        if not keras.tree.is_nested(values):
            return values
        flat = keras.tree.flatten(values)
        if len(flat) == 1 and not (isinstance(values, dict) and len(self.output_names) > 1):
            return flat[0]
        if self.target is None and not self.needs_target:
            return None
        names = self.output_names or graphs.keys(values)
        if not isinstance(values, dict):
            return flat[self._position(names)]
        key = self.target if isinstance(self.target, str) else names[self._position(names)]
        return dict(zip(graphs.keys(values), flat, strict=True)).get(key)

    def labels(self, y: Any, loss: Any) -> Tensor | None:
        """The target's labels, in which those that its loss ignores are unlabelled."""
        labels, loss = self.select(y), self.select(loss)
        config = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
        if labels is None or config.get("ignore_class") is None:
            return labels
        labels = ops.cast(labels, "int32")
        return ops.where(labels == config["ignore_class"], -ops.ones_like(labels), labels)

    def _position(self, names: list[str]) -> int:
        """The position of the classes among the flattened outputs."""
        if self.target is None and len(names) == 1:
            return 0
        if self.target in names:
            return names.index(self.target)
        by_key = self.output_names and isinstance(graphs.endpoints(self.model)[1], dict)
        if isinstance(self.target, int) and not by_key and 0 <= self.target < len(names):
            return self.target
        raise ValueError(
            f"`target` must say which output's targets are the classes, one of {names}. "
            f"Received: target={self.target!r}"
        )

    def _read_graph(self, graph: flow.Flow, position: int) -> None:
        shape = self.model.outputs[position].shape
        if len(shape) > 2 and any(layer.needs_labels for layer in self.regularizers.values()):
            raise ValueError(
                f"Expected one class per sample. Received: an output of shape {shape}, whose "
                "targets are per step or pixel. DeCovRegularization needs no classes."
            )
        if None in self.regularizers:
            heads = sites.find_heads(graph, position)
            # What a subclassed model does inside shows only when it runs.
            if not any(isinstance(head.layer, keras.Model) for head in heads):
                self.sites[None] = sites.before_head(heads, from_graph=True)

    def _prepare(self, regularizer: Regularization, site: Site) -> None:
        if not (regularizer.data_format_given or regularizer.built):
            regularizer.data_format = site.data_format or regularizer.data_format
        for activations in site.symbolic():  # find what is wrong with the site now
            regularizer.compute_output_spec(
                [activations, None] if regularizer.needs_labels else activations
            )
            if regularizer.needs_sizes:
                self._size(regularizer, activations, self.model.outputs)
            if not site.then:
                site.padding(
                    activations, dict(zip(self.input_names, self.model.inputs, strict=True))
                )


def _symbolic(tensor: Tensor) -> Any:
    return None if tensor is None else keras.KerasTensor(tensor.shape, checks.dtype_of(tensor))
