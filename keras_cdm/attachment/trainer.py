"""The model that `attach` returns."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

import keras

from keras_cdm import _backend
from keras_cdm._backend import Tensor
from keras_cdm.attachment import compiling, graphs, reading, tasks
from keras_cdm.attachment.sites import logits
from keras_cdm.attachment.sites.search import Key, Plan, Search
from keras_cdm.attachment.sites.site import renamed
from keras_cdm.layers import Regularization, task_loss
from keras_cdm.layers.base import serializable

# Keras's training step hands a model `x` alone, so the targets ride along under these keys.
_INPUTS, _LABELS, _WEIGHTS = "keras_cdm_inputs", "keras_cdm_labels", "keras_cdm_weights"
_NOT_FOUND_YET = "(found at the model's first call)"
# A trainer runs Keras's own versions of these.
_TRAINING_METHODS = ["train_step", "test_step", "predict_step", "compute_metrics"]
_TRAINING_METHODS += ["fit", "evaluate", "train_on_batch", "test_on_batch"]

type Use = tuple[Regularization, Tensor, dict[str, Any]]  # a layer, its activations, its options


@serializable
class AttachedModel(tasks.TaskProxy):
    """Runs the original model and, in training, hands what passes its sites to the regularizers.

    They run beside the model, so a frozen backbone or `training=False` cannot switch them off.
    Attributes that the trainer lacks, such as `backbone`, are the original's.
    """

    def __init__(
        self,
        model: keras.Model,
        regularizers: Mapping[Key, Regularization],
        target: str | int | None = None,
        dtype: Any = None,
        factor: float | None = None,
        old_format: bool = False,
    ) -> None:
        search = Search(model, dict(regularizers), target, factor, old_format)
        plan = search.from_graph() or search.from_shapes()
        super().__init__(model, dtype)
        self.penalties = _Penalties(search.in_saved_order())
        self._search, self._takes_training = search, graphs.takes_training(model)
        self._own_loss = graphs.overrides(model, "compute_loss")
        # As they were when this was last compiled: the original's optimizer, and what is known of
        # the loss. Keras does not track a namespace.
        optimizer = getattr(model, "optimizer", None)
        self._seen = SimpleNamespace(optimizer=optimizer, loss_weights=None, loss_pull=None)
        self._use_plan(plan)
        layers = self.penalties.regularizers
        self.built = model.built and bool(layers) and all(layer.built for layer in layers)

    def _use_plan(self, plan: Plan | None) -> None:
        self._plan = plan
        if plan and not self._search.regularizers:  # the default's layers have just been chosen
            self._search.regularizers = plan.regularizers
            self.penalties.regularizers.extend(plan.regularizers.values())

    @property
    def regularizers(self) -> dict[str, Regularization]:
        """The regularizer of each site. The default's are in the order of depth."""
        layers = self._search.regularizers
        names = {key: site.name for key, site in self._plan.sites.items()} if self._plan else {}
        keys = sorted(layers, key=lambda key: key is None)
        return {names.get(key) or key or _NOT_FOUND_YET: layers[key] for key in keys}

    @property
    def target(self) -> str | int | None:
        return self._search.target_key

    @property
    def pending_factor(self) -> float | None:
        """The factor of the default's layers while they wait for the model's first call."""
        return None if self._search.regularizers else self._search.factor

    @pending_factor.setter
    def pending_factor(self, value: float) -> None:
        self._search.factor = value

    @property
    def frozen_sites(self) -> list[str]:
        """The sites before which the model's graph shows no trainable weight."""
        sites = self._plan.sites.values() if self._plan else []
        return [site.name for site in sites if site.frozen]

    def build(self, input_shape: Any) -> None:
        if not self.original.built and graphs.overrides(type(self.original), "build"):
            self.original.build(_inputs(input_shape))
            self._use_plan(self._plan or self._search.from_shapes())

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
        # Keras's steps do not tell a model without this argument that it is training.
        in_training = self._takes_training or None
        if self._plan is None:
            self._use_plan(self._search.from_inputs(inputs, **kwargs, training=in_training))
        if not (labels is not None if training is None else training):
            self.penalties.record_inference()
            return self.original(inputs, **kwargs, training=training)
        self._refuse_regression()
        outputs, uses = self._read(inputs, labels, **kwargs, training=training and in_training)
        self.penalties(uses=lambda: uses, labels=labels, sample_weight=sample_weight)
        if self._own_loss:
            self.penalties.latest.losses = self.penalties.losses
        return outputs

    def _read(self, inputs: Any, labels: Any, **kwargs: Any) -> tuple[Any, list[Use]]:
        plan = self._plan
        assert plan is not None
        outputs, readings = reading.read(self.original, [*plan.sites.values()], inputs, **kwargs)
        uses = []
        for (key, site), (tensors, mask) in zip(plan.sites.items(), readings, strict=True):
            layer, options = plan.regularizers[key], {} if mask is None else {"mask": mask}
            if layer.reads_loss:
                options["loss"] = task_loss.describe(self._target_loss(), plan.outputs, plan.ending)
            if layer.takes_logits and labels is not None:
                pull = self._loss_pull(plan, labels, outputs)
                options["loss"] = replace(options["loss"], pull=pull)
            if site.output is not None:
                tensors = [logits.of_output(tensors[0], options["loss"])]
            uses += [(layer, tensor, options) for tensor in tensors]
        return outputs, uses

    def _target_loss(self) -> Any:
        return self._search.target.select(vars(self).get("loss"))

    def _loss_pull(self, plan: Plan, labels: Any, outputs: Any) -> float | Tensor:
        flat = keras.tree.flatten(outputs)
        if self._seen.loss_pull is None:
            loss, weight = self._target_loss(), self._search.target.select(self._seen.loss_weights)
            if self._own_loss and len(flat) == 1:  # which applies the weight itself, if at all
                loss, weight = (lambda y, p: self.original.compute_loss(None, y, p, None)), None
            shape = tuple(getattr(labels, "shape", ()))
            pull = task_loss.measure_pull(loss, plan.outputs, plan.ending, shape)
            self._seen.loss_pull = task_loss.Pull(*(x * min(weight or 1.0, 1.0) for x in pull))
        return self._seen.loss_pull.at(flat[self._search.target.position(outputs)])

    def _refuse_regression(self) -> None:
        if self._plan and self._search.needs_labels and not self._search.old_format:
            task_loss.require_classes(self._target_loss(), self._plan.ending)

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self.penalties.record_inference()
        return self.original(inputs)

    @functools.wraps(keras.Model.compile)
    def compile(self, *args: Any, **kwargs: Any) -> None:
        options = tasks.by_name(keras.Model.compile, args, kwargs)
        if tasks.is_task(self.original):  # whose own `compile` has other defaults
            own = compiling.arguments(self.original) or {}
            for key in own.keys() & {"optimizer", "loss", "metrics"}:
                if options.get(key, "auto") == "auto":
                    options[key] = own[key]
        super().compile(**options)
        if self._own_loss:  # which may use the model's compiled loss, or its optimizer
            keras.Model.compile(self.original, **options | {"optimizer": self.optimizer})
        self._seen.optimizer, self._seen.loss_pull = getattr(self.original, "optimizer", None), None
        self._seen.loss_weights = options.get("loss_weights")
        self._refuse_regression()

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        check_overrides(self.original)  # a loaded trainer has not been through `attach`
        if self.original.compiled and not self.compiled:
            raise ValueError(
                f"Call `compile` on the model that `attach` returned. {compiling.ADVICE}"
            )
        if self.compiled and self._seen.optimizer is not getattr(self.original, "optimizer", None):
            self._seen.optimizer = self.original.optimizer
            warnings.warn(
                "The original model was compiled after its trainer, which keeps its own optimizer "
                "and loss. To train with the new ones, compile the trainer, or attach again.",
                stacklevel=2,
            )
        for callback in keras.tree.flatten(kwargs.get("callbacks")):
            is_checkpoint = isinstance(callback, keras.callbacks.ModelCheckpoint)
            if is_checkpoint and not callback.save_weights_only:
                _refuse_legacy(callback.filepath)
        return super().fit(*args, **kwargs)

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            super().make_train_function(force)
            self.train_function: Any = _backend.keeping_weights(self, self.train_function)

    def train_step(self, *args: Any) -> Any:
        *state, data = args  # JAX passes its state first
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        target, loss = self._search.target, vars(self).get("loss")
        extras = {_LABELS: target.labels(y, loss), _WEIGHTS: target.weights(sample_weight, loss)}
        x = {_INPUTS: x, **{key: value for key, value in extras.items() if value is not None}}
        return super().train_step(*state, (x, y, sample_weight))

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if not self._own_loss:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        ours = set(map(id, self.penalties.latest.losses))
        penalties = [loss for loss in self.losses if id(loss) in ours]
        others = [loss for loss in self.losses if id(loss) not in ours]
        unseen = others[: len(others) - len(self.original.losses)]
        compute = self.original.compute_loss
        extra = (
            {"training": training} if "training" in inspect.signature(compute).parameters else {}
        )
        with _backend.lending_losses(self, unseen):
            loss = compute(_inputs(x), y, y_pred, sample_weight, **extra)
        return loss + sum(penalties) / _backend.replicas()

    @property
    def metrics(self) -> list[keras.Metric]:
        # Keras leaves out the metrics that a nested model holds itself, as the original now is.
        own = list(keras.Layer.metrics.fget(self.original))
        if self._own_loss:  # the original's compiled loss tracks each output's part
            own += [x for x in self.original.metrics if x.name not in ("loss", "compile_metrics")]
        inner = {id(metric) for layer in self.layers for metric in layer.metrics}
        own = [metric for metric in own if id(metric) not in inner]
        return list({id(metric): metric for metric in super().metrics + own}.values())

    def summary(
        self, *args: Any, print_fn: Callable[[str], Any] | None = None, **kwargs: Any
    ) -> None:
        self.original.summary(*args, print_fn=print_fn, **kwargs)
        for site, layer in self.regularizers.items():
            (print_fn or print)(f" {type(layer).__name__} '{layer.name}' on {site}")

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        _refuse_legacy(filepath)
        super().save(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        original = keras.saving.serialize_keras_object(self.original)
        original.pop("compile_config", None)
        layers = self._search.regularizers
        return {
            "model": original,
            "regularizers": keras.saving.serialize_keras_object([*dict.fromkeys(layers.values())]),
            "sites": [[site, layer.name] for site, layer in layers.items()],
            "positions": self._search.positions(),
            "target": self.target,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "factor": self._search.factor,
            "older": self._search.old_format,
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
            site if position is None else renamed(model, site, position): by_name[name]
            for (site, name), position in zip_longest(config["sites"], config.get("positions", []))
        }
        # Format 1 has no policy, but its regularizers were made under the trainer's.
        dtype = config.get("dtype") or layers[0].dtype_policy
        old_format = config.get("older", True)
        return cls(model, regularizers, config["target"], dtype, config.get("factor"), old_format)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer and self.original.built:
            self.optimizer.build(self.trainable_variables)


class _Penalties(keras.Layer):
    """Calls each regularizer on its activations, as one layer so that Keras keeps every loss."""

    def __init__(self, regularizers: list[Regularization]) -> None:
        super().__init__(autocast=False, name="penalties")
        self.regularizers = regularizers
        self.latest = SimpleNamespace(losses=[])  # Keras would track a list, and treat it as state
        self.supports_masking = self.built = True

    def call(self, uses: Callable[[], list[Use]], labels: Any, sample_weight: Any) -> list[Tensor]:
        """`uses` hides its list of layers and tensors from Keras, which takes no such mixture."""
        if sample_weight is not None and (rank := len(sample_weight.shape)) > 1:
            sample_weight = keras.ops.mean(sample_weight, tuple(range(1, rank)))  # of its steps
        for layer, activations, options in uses():
            if layer.needs_labels and labels is None:
                raise ValueError(
                    f"'{layer.name}' needs labels to train, but received none. Give `fit` "
                    "the targets, or call `model(x, labels=y, training=True)` in a custom loop. "
                    "To put layers around a model, do that first, and attach to the result."
                )
            inputs = [activations, labels] if layer.needs_labels else activations
            layer(inputs, sample_weight=sample_weight, training=True, **options)
        return []

    def record_inference(self) -> None:
        for layer in self.regularizers:
            layer.log.record_inference()


def check_overrides(model: keras.Model) -> None:
    """Refuse a model that trains in its own way. keras-hub's only adds the preprocessing."""
    if own := [name for name in _TRAINING_METHODS if graphs.has_users_method(model, name)]:
        raise ValueError(
            f"Expected a model that trains as Keras's do. Received: a {type(model).__name__}, "
            f"which overrides {own}. Attach to the network that it runs, call that in your step as "
            '`network(x, labels=y, training=True)`, and add its `losses`. See "Custom training '
            'steps" in the manual.'
        )


def _refuse_legacy(path: Any) -> None:
    if str(path).endswith((".h5", ".hdf5")):
        raise ValueError(
            "Keras could not load an attached model from the legacy .h5 format. Save it to a path "
            "that ends in .keras, or save `keras_cdm.detach(model)`."
        )


def _inputs(x: Any) -> Any:
    return x[_INPUTS] if isinstance(x, dict) and _INPUTS in x else x
