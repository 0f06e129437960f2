"""Connects a model's sites, and the targets that `fit` was given, to regularizers."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import ops

from keras_cdm import checks, default, flow, graphs, sites, taps, task_loss
from keras_cdm.backend import Tensor
from keras_cdm.layers import Regularization
from keras_cdm.sites import Site

UNRESOLVED = "(found at the first training step)"


class Wiring:
    """A plain object, so that Keras tracks and saves each layer once, through the trainer.

    Among the keys of `regularizers`, None stands for the automatic site. With no regularizers, it
    chooses the default ones, with this `factor`, as soon as it knows the model's structure.
    """

    def __init__(
        self,
        model: keras.Model,
        regularizers: Mapping[Any, Regularization],
        target: Any,
        factor: float | None = None,
        past_norms: bool = True,
    ) -> None:
        self.model, self.regularizers, self.target = model, dict(regularizers), target
        self.factor, self.past_norms = factor, past_norms
        self.takes_training = "training" in inspect.signature(model.call).parameters
        self.needs_labels = not regularizers or any(r.needs_labels for r in regularizers.values())
        self.needs_target = self.needs_labels or None in regularizers
        self.added: list[Tensor] = []  # the latest step's penalties
        self.activation: str | None = None  # that ends the model
        self.seen = False  # whether the whole structure has been, in a graph or a training call
        self.graph = graph = flow.of_graph(model) if graphs.has_graph(model) else None
        self.input_names = graphs.input_names(model) if graph else []
        self.output_names = graphs.output_names(model) if graph else []

        self.sites: dict[Any, Site] = {
            key: sites.named(model, key, graph, layer.takes_logits)
            for key, layer in regularizers.items()
            if key is not None
        }
        if len({(id(s.layer), s.entering, s.then) for s in self.sites.values()}) < len(self.sites):
            raise ValueError(f"Expected one entry per layer. Received: {list(self.sites)}")
        for regularizer in regularizers.values():
            if not (regularizer.built or regularizer.needs_sizes):
                regularizer.build(None)
        if graph and (self.needs_target or target is not None):
            self._read_graph(graph)
        for key, site in self.sites.items():
            self._prepare(self.regularizers[key], site, graph, getattr(model, "outputs", None))
        if not self.regularizers and model.built:
            self._trace()

    @property
    def in_order(self) -> list[Regularization]:
        """Saved files hold the regularizers' weights in the order of their calls.

        The default's layer before the head comes first, where older files have their only one.
        """
        if self.graph is None or self.factor is not None:
            return list(self.regularizers.values())
        uses = [
            (order, layer)
            for key, layer in self.regularizers.items()
            for order in (key in self.sites and self._orders(self.sites[key])) or [0]
        ]
        return [layer for _, layer in sorted(uses, key=lambda use: use[0])]

    def _orders(self, site: Site) -> list[int]:
        return [0 if isinstance(maker.layer, str) else maker.order for maker in site.makers]

    def names(self) -> dict[str, Regularization]:
        """By site. The default's are in the order of depth."""
        keys = sorted(self.regularizers, key=lambda key: key is None)
        return {
            self.sites[key].name if key in self.sites else UNRESOLVED: self.regularizers[key]
            for key in keys
        }

    def positions(self) -> list[int | None]:
        """Of each named site's layer, as loading renames a subclassed model's layers."""
        layers = [layer for _, layer in graphs.walk_all(self.model)]
        return [
            None if key is None else layers.index(self.sites[key].layer)
            for key in self.regularizers
        ]

    def run(self, inputs: Any, loss: Any = None, /, **kwargs: Any) -> tuple[Any, list[Any]]:
        """Run the model. Return its outputs, and each regularizer with its tensor and options."""
        if not self.model.built:  # building may call a layer once more, which would be recorded
            self.model(keras.tree.map_structure(_symbolic, inputs), **kwargs)
        searching = self.needs_target and not self.seen
        layers = [site.layer for site in self.sites.values()]
        if searching:
            layers += [x for _, x in graphs.walk_all(self.model) if x not in self._models()]
        with taps.tapped(layers) as records:
            outputs = self.model(inputs, **kwargs)
        if not isinstance(inputs, dict):
            inputs = dict(zip(self.input_names, keras.tree.flatten(inputs), strict=False))
        if searching:
            leaves = {x for _, x in graphs.walk(self.model)} - self._models()
            run = flow.of_run([r for r in records if r.layer in leaves], inputs, outputs)
            self._read(run, outputs)
        self.check(loss)
        found = []
        for key, regularizer in self.regularizers.items():
            for activations, padding in self.sites[key].read(records, inputs):
                options = {} if padding is None else {"mask": padding}
                self._size(regularizer, activations, outputs)
                if regularizer.reads_loss:
                    described = self.select(loss), self._width(outputs), self.activation
                    options["loss"] = task_loss.describe(*described)
                found.append((regularizer, activations, options))
        return outputs, found

    def _models(self) -> set[keras.Model]:
        return {layer for _, layer in graphs.walk(self.model) if isinstance(layer, keras.Model)}

    def infer(self, inputs: Any, **kwargs: Any) -> Any:
        """JAX builds a model by one call outside training, so that call must make the layers."""
        if self.regularizers and all(layer.built for layer in self.regularizers.values()):
            return self.model(inputs, **kwargs)
        seen = self.seen
        outputs, _ = self.run(inputs, **kwargs)
        self.seen = seen  # training may take another path to the head
        return outputs

    def check(self, loss: Any) -> None:
        """Refuse regression, once the model's end is known."""
        if self.needs_labels and self.seen:
            task_loss.require_classes(self.select(loss), self.activation)

    def _size(self, regularizer: Regularization, activations: Tensor, outputs: Any) -> None:
        if not regularizer.built:
            regularizer.build(
                [(None, *activations.shape[1:]), (None, max(2, self._width(outputs)))]
            )

    def _width(self, outputs: Any) -> int:
        position = self._position(self.output_names or graphs.keys(outputs))
        return (1, *keras.tree.flatten(outputs)[position].shape[1:])[-1]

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
        labels, ignored = self.select(y), task_loss.ignored_class(self.select(loss))
        if labels is None or ignored is None:
            return labels
        labels = ops.cast(labels, "int32")
        return ops.where(labels == ignored, -ops.ones_like(labels), labels)

    def weights(self, sample_weight: Any, loss: Any) -> Tensor | None:
        """The target's sample weights, as its loss applies them."""
        weights, loss = self.select(sample_weight), self.select(loss)
        if weights is None or getattr(loss, "reduction", None) != "mean_with_sample_weight":
            return weights
        weights = ops.cast(weights, keras.config.floatx())
        return ops.divide_no_nan(weights, ops.sum(weights)) * ops.sum(ops.sign(weights))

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

    def _read_graph(self, graph: flow.Flow) -> None:
        """What a subclassed model inside does shows only when it runs."""
        position = self._position(self.output_names)
        self._require_one_class(self.model.outputs[position])
        heads = sites.find_heads(graph, position, self.past_norms)
        needed = heads if self.regularizers else [x for head in heads for x in head.upstream()]
        if not any(isinstance(call.layer, keras.Model) for call in needed):
            self._read(graph, self.model.outputs)

    def _trace(self) -> None:
        """Run a model with no graph on placeholders, so that its layers are chosen now."""
        shape = None if self.graph else graphs.built_shape(self.model)
        inputs = (
            graphs.endpoints(self.model)[0] if self.graph else shape and keras.KerasTensor(shape)
        )
        # Keras notes no dtype, so this can fail on a sound model. Its first call then serves.
        with contextlib.suppress(Exception):
            if inputs is not None:
                _Traced(self.infer).compute_output_spec(inputs)

    def _read(self, found: flow.Flow, outputs: Any) -> None:
        """Find the automatic site and, if there are no regularizers yet, choose them."""
        position = self._position(self.output_names or graphs.keys(outputs))
        self._require_one_class(keras.tree.flatten(outputs)[position])
        self.activation = sites.activation(found, position)
        if None in self.regularizers or not self.regularizers:
            head = sites.before_head(sites.find_heads(found, position, self.past_norms))
            chosen = self.regularizers or default.choose(
                self.model, found, head, self._width(outputs), self.factor or 0.0
            )
            for key, layer in chosen.items():
                if key is None:
                    site = sites.at_logits(found, position, head) if layer.takes_logits else head
                else:
                    site = self.sites.get(key) or sites.named(self.model, key, found)
                self._prepare(layer, site, found, outputs)
                self.sites[key] = site
            self.regularizers = chosen
        self.seen = True

    def _require_one_class(self, output: Any) -> None:
        if len(output.shape) > 2 and self.needs_labels:
            raise ValueError(
                f"Expected one class per sample. Received: an output of shape {output.shape}, "
                "whose targets are per step or pixel. DeCovRegularization needs no classes."
            )

    def _prepare(self, regularizer: Regularization, site: Site, found: Any, outputs: Any) -> None:
        if not (regularizer.data_format_given or regularizer.built and regularizer.needs_sizes):
            regularizer.data_format = site.data_format or regularizer.data_format
        for activations in site.symbolic():  # find what is wrong with the site now
            regularizer.compute_output_spec(
                [activations, None] if regularizer.needs_labels else activations
            )
            self._size(regularizer, activations, outputs)
            if not site.then:
                site.padding(activations, found.inputs)


class _Traced(keras.Layer):
    """Keras finds a layer's output shape by calling it on the backend's placeholders."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(autocast=False, name="traced")
        self.function = function

    def call(self, inputs: Any) -> Any:
        return self.function(inputs)


def _symbolic(tensor: Tensor) -> Any:
    return None if tensor is None else keras.KerasTensor(tensor.shape, checks.dtype_of(tensor))
