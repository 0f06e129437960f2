"""Connects a model's sites, and the targets that `fit` was given, to regularizers."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import ops

from keras_cdm import _checks
from keras_cdm._backend import Tensor
from keras_cdm.attachment import default, flow, graphs, logits, sites, taps
from keras_cdm.attachment.sites import Site
from keras_cdm.layers import Regularization, task_loss

UNRESOLVED = "(found at the first training step)"


class Wiring:
    """A plain object, so that Keras tracks and saves each layer once, through the trainer.

    Among the keys of `regularizers`, None stands for the automatic site. With no regularizers, it
    chooses the default ones, with this `factor`, as soon as it knows the model's structure.
    An `older` one comes from a file of format 1 or 2, and keeps their rules: a normalization can be
    the head, and no loss is refused.
    """

    def __init__(
        self,
        model: keras.Model,
        regularizers: Mapping[Any, Regularization],
        target: Any,
        factor: float | None = None,
        older: bool = False,
    ) -> None:
        self.model, self.regularizers, self.target = model, dict(regularizers), target
        self.factor, self.older = factor, older
        self.takes_training = "training" in inspect.signature(model.call).parameters
        self.needs_labels = not regularizers or any(r.needs_labels for r in regularizers.values())
        self.needs_target = self.needs_labels or None in regularizers
        self.added: list[Tensor] = []  # the latest step's penalties
        self.ending: str | None = None  # from `logits.ending`
        self.outputs = 0  # the width of the target's
        self.seen = False  # whether the whole structure has been, in a graph or a training call
        self.graph = graph = flow.of_graph(model) if graphs.has_graph(model) else None
        self.input_names = graphs.input_names(model) if graph else []
        self.output_names = graphs.output_names(model) if graph else []

        self.sites: dict[Any, Site] = {
            key: self._named(key, layer, graph)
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
        if graph and not self.seen:
            for key, site in self.sites.items():
                self._prepare(self.regularizers[key], site, graph)
        self.trace()

    @property
    def ready(self) -> bool:
        """Whether all the layers and their weights exist."""
        return bool(self.regularizers) and all(x.built for x in self.regularizers.values())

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
        outputs, records, by_name = self._recorded(inputs, searching, **kwargs)
        if searching:
            self._read(flow.of_run(self.model, records, by_name, outputs), outputs)
        self.check(loss)
        found = []
        for key, regularizer in self.regularizers.items():
            site, options = self.sites[key], {}
            if regularizer.reads_loss:
                described = self.select(loss), self.outputs, self.ending
                options["loss"] = task = task_loss.describe(*described)
            for tensor in site.read(records):
                if site.output is not None:
                    tensor = logits.of_output(tensor, task.probabilities, bool(task.sigmoid))
                self._size(regularizer, tensor)
                mask = site.mask(tensor, records, by_name)
                found.append(
                    (regularizer, tensor, options | ({} if mask is None else {"mask": mask}))
                )
        return outputs, found

    def _recorded(self, inputs: Any, everything: bool, /, **kwargs: Any) -> tuple[Any, Any, Any]:
        """The model's outputs, the records of the layers' calls, and the inputs by name."""
        layers = [x for site in self.sites.values() for x in (site.layer, site.masked_layer) if x]
        if everything:
            layers += [self.model, *(layer for _, layer in graphs.walk_all(self.model))]
        with taps.tapped(layers) as records:
            outputs = self.model(inputs, **kwargs)
        if not isinstance(inputs, dict):
            inputs = dict(zip(self.input_names, keras.tree.flatten(inputs), strict=False))
        return outputs, records, inputs

    def infer(self, inputs: Any, **kwargs: Any) -> Any:
        """JAX builds a model by one call outside training, so that call must make the layers."""
        if self.ready:
            return self.model(inputs, **kwargs)
        seen = self.seen
        outputs, _ = self.run(inputs, **kwargs)
        self.seen = seen  # training may take another path to the head
        return outputs

    def check(self, loss: Any) -> None:
        """Refuse regression, once the model's end is known."""
        if self.needs_labels and self.seen and not self.older:
            task_loss.require_classes(self.select(loss), self.ending)

    def _size(self, regularizer: Regularization, activations: Tensor) -> None:
        if not regularizer.built:
            regularizer.build([(None, *activations.shape[1:]), (None, max(2, self.outputs))])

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
        self._read_output(self.model.outputs[position])
        heads = sites.find_heads(graph, position, not self.older)
        needed = heads if self.regularizers else [x for head in heads for x in head.upstream()]
        if not any(isinstance(call.layer, keras.Model) for call in needed):
            self._read(graph, self.model.outputs)

    def trace(self) -> None:
        """Run a built model on placeholders, to see what no graph shows."""
        if self.seen or not (self.needs_target and self.model.built):
            return
        flows = []

        def call(inputs: Any) -> Any:
            training = self.takes_training or None
            outputs, records, by_name = self._recorded(inputs, True, training=training)
            flows.append(flow.of_run(self.model, records, by_name, outputs))
            return outputs

        try:
            outputs = _Traced(call).compute_output_spec(graphs.placeholders(self.model))
        except Exception:  # Keras notes shapes but no dtypes. The model's first call then serves
            return
        self._read(flows[-1], outputs)

    def _read(self, found: flow.Flow, outputs: Any) -> None:
        """Settle the sites and, if there are no regularizers yet, choose them."""
        position = self._position(self.output_names or graphs.keys(outputs))
        self._read_output(keras.tree.flatten(outputs)[position])
        self.ending, chosen = logits.ending(found, position), self.regularizers
        if None in chosen or not chosen:
            head = sites.before_head(sites.find_heads(found, position, not self.older))
            chosen = chosen or default.choose(
                self.model, found, head, self.outputs, self.factor or 0.0
            )
        for key, layer in chosen.items():
            if key is not None:
                self.sites[key] = self._named(key, layer, found)
            elif layer.takes_logits:
                self.sites[key] = logits.at_head(self.model, found, position, head, self.outputs)
                if self.sites[key].output is not None:
                    self._size(layer, keras.KerasTensor((None, self.outputs)))
            else:
                self.sites[key] = head
            self._prepare(layer, self.sites[key], found)
        self.regularizers, self.seen = chosen, True

    def _named(self, name: str, regularizer: Regularization, found: flow.Flow | None) -> Site:
        site = sites.named(self.model, name, found)
        wanted = regularizer.takes_logits or name.endswith(sites.LOGITS)
        return logits.before_activation(site) if wanted else site

    def _read_output(self, output: Any) -> None:
        self.outputs = (1, *output.shape[1:])[-1]
        if len(output.shape) > 2 and self.needs_labels:
            raise ValueError(
                f"Expected one class per sample. Received: an output of shape {output.shape}, "
                "whose targets are per step or pixel. DeCovRegularization needs no classes."
            )

    def _prepare(self, regularizer: Regularization, site: Site, found: flow.Flow) -> None:
        if not (regularizer.data_format_given or regularizer.built and regularizer.needs_sizes):
            regularizer.data_format = site.data_format or regularizer.data_format
        for activations in site.symbolic():  # find what is wrong with the site now
            regularizer.compute_output_spec(
                [activations, None] if regularizer.needs_labels else activations
            )
            self._size(regularizer, activations)
            if not site.then:
                site.mask(activations, [], found.inputs)


class _Traced(keras.Layer):
    """Keras finds a layer's output shape by calling it on the backend's placeholders."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(autocast=False, name="traced")
        self.function = function

    def call(self, inputs: Any) -> Any:
        return self.function(inputs)


def _symbolic(tensor: Tensor) -> Any:
    return None if tensor is None else keras.KerasTensor(tensor.shape, _checks.dtype_of(tensor))
