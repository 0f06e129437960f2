"""The model that `attach` returns."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

import keras

from keras_cdm import _backend
from keras_cdm._backend import Tensor
from keras_cdm.attachment import compiling, graphs, overrides, sites
from keras_cdm.attachment.wiring import Wiring
from keras_cdm.layers import Regularization
from keras_cdm.layers.base import serializable

# Keras's training step hands a model `x` alone, so the targets ride along under these keys.
_INPUTS, _LABELS, _WEIGHTS = "keras_cdm_inputs", "keras_cdm_labels", "keras_cdm_weights"
# What `compile` and `fit` leave on a model. The trainer has its own.
_TRAINING_STATE = {"optimizer", "loss", "history", "stop_training", "stop_evaluating"}
_TRAINING_STATE |= {"stop_predicting", "train_function", "test_function", "predict_function"}


def _as_the_model_does(name: str) -> Callable[..., Any]:
    stock = getattr(keras.Model, name)

    @functools.wraps(stock)
    def method(self: AttachedModel, *args: Any, **kwargs: Any) -> Any:
        if not graphs.overrides(type(self.original), name):
            return stock(self, *args, **kwargs)
        view = overrides.view(self.original, self)
        return getattr(type(view), name)(view, *args, **kwargs)

    return method


@serializable
class AttachedModel(keras.Model):
    """Runs the original model and, in training, hands what passes its sites to the regularizers.

    They run beside the model, so a frozen backbone or `training=False` cannot switch them off.
    Attributes that the trainer lacks, such as `backbone`, are the original's.
    """

    def __init__(
        self,
        model: keras.Model,
        regularizers: Mapping[Any, Regularization],
        target: str | int | None = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        wiring = Wiring(model, regularizers, target, **options)
        # The policy decides whether `compile` scales the loss.
        super().__init__(name=model.name, dtype=dtype or model.dtype_policy, autocast=False)
        self.penalties = _Penalties(wiring.in_order, name="penalties")
        self._model, self._wiring = model, wiring
        self.built = model.built and wiring.ready

    @property
    def original(self) -> keras.Model:
        return self._wiring.model

    @property
    def regularizers(self) -> dict[str, Regularization]:
        """The regularizer of each site."""
        return self._wiring.names()

    @property
    def target(self) -> str | int | None:
        return self._wiring.target

    @property
    def pending_factor(self) -> float | None:
        """The factor of the default's layers while they wait for the model's first call."""
        return None if self._wiring.regularizers else self._wiring.factor

    @pending_factor.setter
    def pending_factor(self, value: float) -> None:
        self._wiring.factor = value

    @property
    def frozen_sites(self) -> list[str]:
        """The sites before which the model's graph shows no trainable weight."""
        return [site.name for site in self._wiring.sites.values() if site.frozen]

    def call(
        self,
        inputs: Any,
        training: bool | None = None,
        labels: Tensor | None = None,
        sample_weight: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        if isinstance(inputs, dict) and _INPUTS in inputs:
            inputs, labels, sample_weight = map(inputs.get, (_INPUTS, _LABELS, _WEIGHTS))
        # Keras's steps do not tell such a model that it is training, so neither do we.
        kwargs["training"] = training if self._wiring.takes_training else training and None
        if not (labels is not None if training is None else training):
            outputs = self._wiring.infer(inputs, **kwargs)
            self._adopt_layers()
            self._record_inference()
            return outputs
        outputs, found = self._wiring.run(inputs, vars(self).get("loss"), **kwargs)
        self._adopt_layers()
        self.penalties(run=lambda: found, labels=labels, sample_weight=sample_weight)
        self._wiring.added = self.penalties.losses
        return outputs

    def _adopt_layers(self) -> None:
        """The default's may have been chosen only in this call."""
        if not self.penalties.regularizers:
            self.penalties.regularizers.extend(self._wiring.in_order)

    def _record_inference(self) -> None:
        for regularizer in self.penalties.regularizers:
            regularizer.log.record_inference()

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # the outputs already have theirs

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._record_inference()
        return self.original(inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.original.compute_output_shape(input_shape)

    def build(self, input_shape: Any) -> None:
        if not self.original.built and graphs.overrides(type(self.original), "build"):
            self.original.build(input_shape)
            self._wiring.trace()
            self._adopt_layers()

    def train_step(self, *args: Any) -> Any:
        *state, data = args  # JAX passes its state first
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        loss = vars(self).get("loss")
        labels, weights = self._wiring.labels(y, loss), self._wiring.weights(sample_weight, loss)
        extras = {_LABELS: labels, _WEIGHTS: weights}
        x = {_INPUTS: x, **{key: value for key, value in extras.items() if value is not None}}
        return super().train_step(*state, (x, y, sample_weight))

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            super().make_train_function(force)
            self.train_function: Any = _backend.keeping_weights(self, self.train_function)

    @functools.wraps(keras.Model.compile)
    def compile(self, *args: Any, **kwargs: Any) -> None:
        _as_the_model_does("compile")(self, *args, **kwargs)
        self.check_loss()

    def check_loss(self) -> None:
        self._wiring.check(vars(self).get("loss"))

    evaluate = _as_the_model_does("evaluate")
    predict = _as_the_model_does("predict")
    train_on_batch = _as_the_model_does("train_on_batch")
    test_on_batch = _as_the_model_does("test_on_batch")
    predict_on_batch = _as_the_model_does("predict_on_batch")

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        if self.original.compiled and not self.compiled:
            raise ValueError(
                f"Call `compile` on the model that `attach` returned. {compiling.ADVICE}"
            )
        for callback in keras.tree.flatten(kwargs.get("callbacks")):
            if (
                isinstance(callback, keras.callbacks.ModelCheckpoint)
                and not callback.save_weights_only
            ):
                _refuse_legacy(callback.filepath)
        return _as_the_model_does("fit")(self, *args, **kwargs)

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        _refuse_legacy(filepath)
        super().save(filepath, *args, **kwargs)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return _as_the_model_does("compute_metrics")(self, _inputs(x), y, y_pred, sample_weight)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if not graphs.overrides(type(self.original), "compute_loss"):
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        view = overrides.view(self.original, self)
        takes_training = "training" in inspect.signature(view.compute_loss).parameters
        extra = {"training": training} if takes_training else {}
        loss = view.compute_loss(_inputs(x), y, y_pred, sample_weight, **extra)
        if {"losses", "compute_loss"} & set(view.asked) or not training:
            return loss
        return loss + sum(self._wiring.added) / _backend.replicas()

    @property
    def metrics(self) -> list[keras.Metric]:
        # Keras leaves out the metrics that a nested model holds itself, as the original now is.
        inner = {id(metric) for layer in self.layers for metric in layer.metrics}
        own = [m for m in keras.Layer.metrics.fget(self.original) if id(m) not in inner]
        return list({id(metric): metric for metric in super().metrics + own}.values())

    @property
    def layers(self) -> list[keras.Layer]:
        return self.original.layers

    @property
    def weights(self) -> list[keras.Variable]:
        return self.original.weights

    @property
    def trainable(self) -> bool:
        return self.original.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self.original.trainable = value

    @property
    def input(self) -> Any:
        return graphs.endpoints(self.original)[0]

    @property
    def output(self) -> Any:
        warnings.warn(
            "This is the original model's output. A model built on it trains without the penalty, "
            "unless you attach to it again.",
            stacklevel=2,
        )
        return graphs.endpoints(self.original)[1]

    @property
    def outputs(self) -> list[keras.KerasTensor]:
        return keras.tree.flatten(self.output)

    def summary(
        self, *args: Any, print_fn: Callable[[str], Any] | None = None, **kwargs: Any
    ) -> None:
        self.original.summary(*args, print_fn=print_fn, **kwargs)
        for site, layer in self.regularizers.items():
            (print_fn or print)(f" {type(layer).__name__} '{layer.name}' on {site}")

    def export(self, *args: Any, **kwargs: Any) -> Any:
        return self.original.export(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if self._is_the_originals(name):
            value = getattr(self.original, name)
            if inspect.ismethod(value) and value.__self__ is self.original:  # it may call `fit`
                return functools.partial(value.__func__, overrides.view(self.original, self))
            return value
        if hasattr(super(), "__getattr__"):  # torch keeps modules outside `__dict__`
            return super().__getattr__(name)
        raise AttributeError(f"'{type(self).__name__}' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_the_originals(name):
            setattr(self.original, name, value)
        else:
            super().__setattr__(name, value)

    def _is_the_originals(self, name: str) -> bool:
        return (
            "_wiring" in vars(self)
            and not name.startswith("_")
            and name not in {"penalties", *_TRAINING_STATE}
            and name not in vars(self)
            and not hasattr(type(self), name)
            and hasattr(self.original, name)
        )

    # Keras saves weights under the names that `dir` gives, in their order, and a graph's `layers`
    # first. The following keep the original's layout, so that weight files pass between the two.

    def __dir__(self) -> list[str]:
        own = set(super().__dir__()) - {"_model", "original", "outputs", "regularizers"}
        if graphs.has_graph(self.original):
            return list(own)
        return list(
            own - {"outside_the_graph"} | set(filter(self._is_the_originals, dir(self.original)))
        )

    @property
    def outside_the_graph(self) -> list[Any]:
        names = filter(self._is_the_originals, sorted(dir(self.original)))
        return [
            x
            for name in names
            for x in keras.tree.flatten(getattr(self.original, name))
            if isinstance(x, keras.Layer)
        ]

    def save_own_variables(self, store: Any) -> None:
        self.original.save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        self.original.load_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        # Configs lose their "module" while `keras.saving.save_model` writes the legacy format.
        sample = keras.Sequential([keras.layers.Identity(name="sample")], name="sample")
        if "module" not in sample.get_config()["layers"][0]:
            _refuse_legacy(".h5")
        original = keras.saving.serialize_keras_object(self.original)
        original.pop("compile_config", None)
        by_name = {layer.name: layer for layer in self._wiring.regularizers.values()}
        return {
            "model": original,
            "regularizers": keras.saving.serialize_keras_object(list(by_name.values())),
            "sites": [[site, layer.name] for site, layer in self._wiring.regularizers.items()],
            "positions": self._wiring.positions(),
            "target": self._wiring.target,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "factor": self._wiring.factor,
            "older": self._wiring.older,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> AttachedModel:
        model, layers = keras.saving.deserialize_keras_object(
            [config["model"], config["regularizers"]], custom_objects
        )
        if not model.built and config["model"].get("build_config"):
            model.build_from_config(config["model"]["build_config"])  # Keras 3.16 would do it later
        by_name = {layer.name: layer for layer in layers}
        regularizers = {
            site if position is None else sites.renamed(model, site, position): by_name[name]
            for (site, name), position in zip_longest(config["sites"], config.get("positions", []))
        }
        # Format 1 has no policy, but its regularizers were made under the trainer's.
        dtype = config.get("dtype") or layers[0].dtype_policy
        options = {"factor": config.get("factor"), "older": config.get("older", True)}
        return cls(model, regularizers, config["target"], dtype, **options)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        keras.Model.compile(self, **keras.saving.deserialize_keras_object(config))
        if self.optimizer and self.original.built:
            self.optimizer.build(self.trainable_variables)


def _refuse_legacy(path: Any) -> None:
    if str(path).endswith((".h5", ".hdf5")):
        raise ValueError(
            "Keras could not load an attached model from the legacy .h5 format. Save it to a path "
            "that ends in .keras, or save `keras_cdm.detach(model)`."
        )


def _inputs(x: Any) -> Any:
    return x[_INPUTS] if isinstance(x, dict) and _INPUTS in x else x


class _Penalties(keras.Layer):
    """Calls each regularizer on its activations, as one layer so that Keras keeps every loss."""

    def __init__(self, regularizers: list[Regularization], **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.regularizers = regularizers
        self.supports_masking = self.built = True

    def call(self, run: Callable[[], list[Any]], labels: Any, sample_weight: Any) -> list[Tensor]:
        """`run` hides its list of layers and tensors from Keras, which takes no such mixture."""
        if sample_weight is not None and (rank := len(sample_weight.shape)) > 1:
            sample_weight = keras.ops.mean(sample_weight, tuple(range(1, rank)))  # of its steps
        for regularizer, x, options in run():
            if regularizer.needs_labels and labels is None:
                raise ValueError(
                    f"'{regularizer.name}' needs labels to train, but received none. Give `fit` "
                    "the targets, or call `model(x, labels=y, training=True)` in a custom loop. "
                    "To put layers around a model, do that first, and attach to the result."
                )
            inputs = [x, labels] if regularizer.needs_labels else x
            regularizer(inputs, sample_weight=sample_weight, training=True, **options)
        return []
