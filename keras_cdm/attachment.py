"""Adds regularizers to an existing model, and takes them out again."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras

from keras_cdm import graphs
from keras_cdm.layers import Regularization, serializable
from keras_cdm.penalty_log import PenaltyLog
from keras_cdm.tensors import Tensor

# Keras's training step hands a model `x` alone, so the targets ride along under these keys.
_INPUTS, _LABELS, _WEIGHTS = "keras_cdm_inputs", "keras_cdm_labels", "keras_cdm_weights"


def attach(
    model: keras.Model,
    regularizers: Mapping[str, Regularization],
    *,
    target: str | int | None = None,
) -> keras.Model:
    """Return a model that trains `model`'s weights with penalties, from plain `fit(x, y)`.

    `model` keeps its structure. If it is compiled, with built-in or registered losses and
    metrics, so is the result, with a fresh optimizer.

    Args:
        model: A Functional or Sequential model.
        regularizers: Maps the name of a layer to the regularizer of its output. Layers of nested
            models go by their name or, if that is ambiguous, a path such as `"backbone/conv1"`.
        target: For a model with several outputs, the name or position of the one whose targets
            are the classes.

    >>> from keras_cdm import CDMRegularization
    >>> hidden = keras.layers.Dense(16, "relu", name="hidden")
    >>> model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(3)])
    >>> trainer = attach(model, {"hidden": CDMRegularization()})
    >>> detach(trainer) is model
    True
    """
    trainer = AttachedModel(model, regularizers, target)
    # Unregistered custom losses cannot be copied; `fit` then asks for a `compile` call.
    if model.compiled:
        with contextlib.suppress(TypeError, ValueError):
            trainer.compile_from_config(model.get_compile_config())
    return trainer


def detach(model: keras.Model) -> keras.Model:
    """Return a stock Keras model with the same weights, no regularizers and no label inputs.

    Args:
        model: The result of `attach`, or a Functional or Sequential model built with the layers.
    """
    if isinstance(model, AttachedModel):
        model = model.original
    graphs.require_graph(model)
    plain = graphs.without(model, Regularization)
    if hidden := {log.name for log in plain.metrics if isinstance(log, PenaltyLog)}:
        raise ValueError(
            f"Cannot remove {sorted(hidden)}, which a custom layer or model calls in its own code. "
            "Call regularizers in the functional graph, or add them with `attach`."
        )
    return plain


def with_labels(x: Any, y: Any, sample_weight: Any = None) -> tuple[Any, ...]:
    """Repeat a batch's targets as a second input, for a hand-built model: `dataset.map(...)`.

    >>> with_labels("x", "y")
    (('x', 'y'), 'y')
    """
    return keras.utils.pack_x_y_sample_weight((x, y), y, sample_weight)


@dataclass(frozen=True)
class _Wiring:
    """Held in a plain object so that Keras tracks, and saves, each layer once."""

    original: keras.Model
    probe: keras.Model
    sites: list[str]  # the key of `regularizers` for each activation that the probe returns
    regularizers: dict[str, Regularization]
    target: str | int | None


@serializable
class AttachedModel(keras.Model):
    """The original graph, with regularizers that see activations and targets in training only.

    They run beside the graph, so a frozen backbone or `training=False` cannot switch them off.
    """

    def __init__(
        self,
        model: keras.Model,
        regularizers: Mapping[str, Regularization],
        target: str | int | None = None,
    ) -> None:
        _check_attachable(model, regularizers)
        layers = {site: graphs.find_layer(model, site) for site in regularizers}
        probe, sources = graphs.tap(model, list(layers.values()))
        for site, regularizer in regularizers.items():
            if not (regularizer.data_format_given or regularizer.built):
                found = graphs.data_format(model, layers[site])
                regularizer.data_format = found or regularizer.data_format
        site_of = {id(layer): site for site, layer in layers.items()}
        if len(site_of) < len(layers):
            raise ValueError(f"Expected one entry per layer. Received: {list(layers)}")
        sites = [site_of[id(source)] for source in sources]
        penalties = _Penalties([regularizers[site] for site in sites], name="penalties")

        # Keras 3.14 tracks only what `layers` lists during construction, not later attributes.
        self.__dict__["_also_track"] = [penalties]
        super().__init__(*graphs.endpoints(model), name=model.name)
        del self.__dict__["_also_track"]
        self.penalties = penalties
        self.input_spec = None  # the probe checks inputs, once the targets are unpacked
        self._wiring = _Wiring(model, probe, sites, dict(regularizers), target)
        self._target_index = self._find_target(target)
        if self._target_index is not None and any(r.needs_labels for r in regularizers.values()):
            shape = self.outputs[self._target_index].shape
            if len(shape) > 2:
                raise ValueError(
                    f"Expected one class per sample. Received: an output of shape {shape}, whose "
                    "targets are per step or pixel. DeCovRegularization needs no classes."
                )
        for regularizer, activations in zip(
            self.penalties.regularizers, probe.outputs[len(self.outputs) :], strict=True
        ):
            # A symbolic call builds the layer, and finds what is wrong with the site now.
            regularizer([activations, None] if regularizer.needs_labels else activations)

    @property
    def layers(self) -> list[keras.layers.Layer]:
        return super().layers + self.__dict__.get("_also_track", [])

    @property
    def original(self) -> keras.Model:
        return self._wiring.original

    @property
    def trainable(self) -> bool:
        return self.original.trainable if hasattr(self, "_wiring") else True

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self.original.trainable = value  # one switch for both, as they share their weights

    @property
    def regularizers(self) -> dict[str, Regularization]:
        return dict(self._wiring.regularizers)

    def call(
        self,
        inputs: Any,
        training: bool | None = None,
        mask: Any = None,
        labels: Tensor | None = None,
        sample_weight: Tensor | None = None,
    ) -> Any:
        if isinstance(inputs, dict) and _INPUTS in inputs:
            inputs, labels, sample_weight = map(inputs.get, (_INPUTS, _LABELS, _WEIGHTS))
            mask = None
        if sample_weight is not None and (rank := keras.ops.ndim(sample_weight)) > 1:
            sample_weight = keras.ops.mean(sample_weight, tuple(range(1, rank)))  # of its steps
        outputs, *activations = self._wiring.probe(inputs, training=training, mask=mask)
        if training is None:
            training = labels is not None
        self.penalties(activations, labels=labels, sample_weight=sample_weight, training=training)
        return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs

    def train_step(self, *args: Any) -> Any:
        *state, data = args  # JAX passes its state first
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        extras = {_LABELS: self._select(y), _WEIGHTS: self._select(sample_weight)}
        x = {_INPUTS: x, **{key: value for key, value in extras.items() if value is not None}}
        return super().train_step(*state, (x, y, sample_weight))

    def get_config(self) -> dict[str, Any]:
        original = keras.saving.serialize_keras_object(self.original)
        original.pop("compile_config", None)
        by_name = {layer.name: layer for layer in self._wiring.regularizers.values()}
        return {
            "model": original,
            "regularizers": keras.saving.serialize_keras_object(list(by_name.values())),
            "sites": [[site, layer.name] for site, layer in self._wiring.regularizers.items()],
            "target": self._wiring.target,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "AttachedModel":
        model, layers = keras.saving.deserialize_keras_object(
            [config["model"], config["regularizers"]], custom_objects
        )
        by_name = {layer.name: layer for layer in layers}
        return cls(model, {site: by_name[name] for site, name in config["sites"]}, config["target"])

    def _find_target(self, target: str | int | None) -> int | None:
        """The position of the classes among the flattened outputs."""
        names = self._output_keys()
        if target is None and len(names) == 1:
            return 0
        if target is None and not any(layer.needs_labels for layer in self.penalties.regularizers):
            return None
        if target in names:
            return names.index(target)
        if (
            isinstance(target, int)
            and not isinstance(self.output, dict)
            and 0 <= target < len(names)
        ):
            return target
        raise ValueError(
            f"`target` must say which output's targets are the classes, one of {names}. "
            f"Received: target={target!r}"
        )

    def _output_keys(self) -> list[Any]:
        if isinstance(self.output, dict):
            paths = keras.tree.flatten_with_path(self.output)
            return ["/".join(map(str, path)) for path, _ in paths]
        return list(self.output_names)

    def _select(self, values: Any) -> Tensor | None:
        """Pick the target output's entry from targets or weights, structured as `fit` allows."""
        if not keras.tree.is_nested(values):
            return values
        if self._target_index is None:
            return None
        if not isinstance(values, dict):
            flat = keras.tree.flatten(values)
            return flat[0] if len(flat) == 1 else flat[self._target_index]
        by_key = {"/".join(map(str, k)): v for k, v in keras.tree.flatten_with_path(values)}
        return by_key.get(self._output_keys()[self._target_index])


class _Penalties(keras.layers.Layer):
    """Calls each regularizer on its activations, as one layer so that Keras keeps every loss."""

    def __init__(self, regularizers: list[Regularization], **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.regularizers = regularizers
        self.supports_masking = True
        self.built = True

    @property
    def metrics(self) -> list[keras.Metric]:
        return []  # the model finds the regularizers' logs itself, and would list them twice

    def call(
        self,
        activations: list[Tensor],
        labels: Tensor | None = None,
        sample_weight: Tensor | None = None,
        training: bool | None = None,
    ) -> list[Tensor]:
        for regularizer, x in zip(self.regularizers, activations, strict=True):
            if training and regularizer.needs_labels and labels is None:
                raise ValueError(
                    f"'{regularizer.name}' needs labels to train, but received none. Give `fit` "
                    "the targets, or call `model(x, labels=y, training=True)` in a custom loop."
                )
            inputs = [x, labels] if regularizer.needs_labels else x
            regularizer(inputs, sample_weight=sample_weight, training=training)
        return []


def _check_attachable(model: keras.Model, regularizers: Mapping[str, Regularization]) -> None:
    if isinstance(model, AttachedModel):
        raise ValueError(
            "This model is already attached. Attach all regularizers at once, to `detach(model)`."
        )
    graphs.require_graph(model)
    if not (
        isinstance(regularizers, Mapping)
        and regularizers
        and all(isinstance(layer, Regularization) for layer in regularizers.values())
    ):
        raise TypeError(
            'Expected a dict such as `{"layer_name": keras_cdm.CDMRegularization()}`. '
            f"Received: regularizers={regularizers!r}"
        )
    layers = set(regularizers.values())
    if len({layer.name for layer in layers}) < len(layers):
        raise ValueError(
            "Regularizers need distinct names, which label their logs. "
            f"Received: {sorted(layer.name for layer in layers)}"
        )
    # The attached model runs the graph alone, and must not drop such behaviour silently.
    steps = ("train_step", "test_step", "predict_step", "compute_loss")
    custom = [name for name in steps if graphs.overrides(model, name)]
    if getattr(model, "preprocessor", None) is not None:
        raise ValueError(
            f"Expected a model without a preprocessor. Received: '{model.name}', whose `fit` runs "
            "one outside its graph. Apply it in your data pipeline, then set "
            "`model.preprocessor = None`."
        )
    if custom:
        raise ValueError(
            f"Expected a model that trains in the stock way. Received: a {type(model).__name__}, "
            f"which overrides {custom}. Call the regularizer inside the model instead."
        )
