"""`fit_head`: sets a model's last layer from one pass over the data."""

import math
import re
from typing import Any

import keras
import numpy as np
from keras import activations

from keras_cdm import _backend, _checks
from keras_cdm.attachment import graphs, samples, tasks
from keras_cdm.attachment.discriminant import Moments, discriminant
from keras_cdm.attachment.probe import Probe
from keras_cdm.attachment.sites import blocks, logits
from keras_cdm.attachment.sites.search import Plan, Search
from keras_cdm.attachment.sites.site import LINEAR
from keras_cdm.attachment.sites.structure import Call
from keras_cdm.attachment.trainer import AttachedModel
from keras_cdm.layers import DeCovRegularization, task_loss

# The logits' standard deviation. Larger ones cost a dense network accuracy under its default.
SPREAD_WITH_BLOCKS, SPREAD_IF_DENSE = 2.0, 1.0
_ONE_CLASS = "`fit_head` needs one class for each sample, and a softmax or a single sigmoid. "


def fit_head(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    batch_size: int = 32,
    sample_weight: Any = None,
    target: str | int | None = None,
) -> None:
    """Set the last layer to the linear discriminant of the features that enter it.

    Call it on a pretrained model with a new head, before `fit`. It takes the place of training the
    head on a frozen backbone. No other weight changes, and after an error none does.

    Args:
        model: A model that `attach` takes, or a trainer. Its head is a dense layer or a 1 × 1
            convolution, for a softmax or for one sigmoid.
        x, y, sample_weight: The training data, as for `fit`. It must end.
        batch_size: For arrays.
        target: As for `attach`.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, "softmax")])
    >>> x = np.array([[0.0, 1.0], [0.1, 0.8], [1.0, 0.0], [0.9, 0.3]])
    >>> fit_head(model, x, [0, 0, 1, 1])  # doctest: +ELLIPSIS
    Fitting the head...
    >>> model.predict(x, verbose=0).argmax(axis=1).tolist()
    [0, 0, 1, 1]
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a Keras model. Received: model={model!r}")
    size = _checks.integer("batch_size", batch_size, minimum=1)
    batches, count = samples.batches(x, y, sample_weight, size)
    loss = vars(model).get("loss")
    features, moments, impurity = _Features(model, target), None, 0.0
    model = features.search.model
    select = features.search.target.select
    loss = select(loss)

    print("Fitting the head")
    progress = keras.utils.Progbar(count)
    for done, batch in enumerate(batches, start=1):
        if tasks.is_task(model):
            batch = keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(*batch))
        rows, weights = features.of(batch[0])
        if moments is None:
            plan = features.plan
            head = _checked_head(plan, loss)
            moments = Moments(rows.shape[1], max(2, plan.outputs))
        if (given := select(batch[2])) is not None:
            weights = weights * _checked_weights(given)
        memberships = _memberships(select(batch[1]), weights, plan, loss)
        counted = memberships.any(axis=1)
        if not np.isfinite(rows[counted]).all():
            raise ValueError(
                f"The features of batch {done} are not finite. Look for NaN or infinity in the "
                "inputs, and for an overflow in half precision."
            )
        moments.add(rows[counted], memberships[counted])
        impurity += _impurity(memberships.sum(axis=0))
        progress.update(done)
    if moments is None or np.count_nonzero(moments.totals) < 2:
        raise ValueError("Expected labelled samples of two classes or more. Received fewer.")
    if features.new_norms and impurity < _impurity(moments.totals) / 2:
        raise ValueError(
            "Most batches hold one class, which the model's new `BatchNormalization` would erase "
            "from them, in training too. Shuffle the samples before you batch them."
        )
    if count is None:
        progress.update(done, finalize=True)

    has_blocks = blocks.has_blocks(plan.sites[None].heads[0])
    spread = SPREAD_WITH_BLOCKS if has_blocks else SPREAD_IF_DENSE
    kernel, bias = discriminant(moments, spread, head.use_bias)
    if head.kernel.shape[-1] == 1:  # one logit stands for two
        kernel, bias = np.diff(kernel), np.diff(bias)
    head.set_weights([kernel.reshape(head.kernel.shape), bias][: 1 + head.use_bias])


class _Features:
    """Predicts the pooled rows that enter the head."""

    def __init__(self, model: keras.Model, target: str | int | None) -> None:
        self.compiled_model = model
        if isinstance(model, AttachedModel):
            model, target = model.original, model.target if target is None else target
        # DeCov asks nothing of the labels or the sizes, so this just finds the site.
        self.search = Search(model, {None: DeCovRegularization(name="features")}, target)
        self.size = 0  # of the largest batch so far

    def of(self, inputs: Any) -> tuple[np.ndarray, np.ndarray]:
        """A batch's rows, and 0 for those that are wholly masked, else 1."""
        inputs = samples.map_arrays(samples.to_numpy, inputs)
        size = next(len(x) for x in keras.tree.flatten(inputs) if x is not None)
        if not self.size:
            self._begin(inputs)
        # A last, smaller batch is filled up with its own rows, or it would be compiled anew.
        self.size = max(self.size, size)
        if size < self.size:
            inputs = samples.map_arrays(lambda x: x[np.arange(self.size) % size], inputs)
        try:
            rows, weights = self.predict(inputs)
        finally:
            for norm in self.new_norms:  # which have learnt from the batch
                norm.moving_mean.assign(np.zeros(norm.moving_mean.shape))
                norm.moving_variance.assign(np.ones(norm.moving_variance.shape))
        return rows[:size].astype("float64"), weights[:size].astype("float64")

    def _begin(self, inputs: Any) -> None:
        model = self.search.model
        sample = samples.map_arrays(lambda x: keras.ops.convert_to_tensor(x[:1]), inputs)
        if not model.built:
            model(sample)
        self.plan = self.search.from_graph() or self.search.from_inputs(sample, training=False)
        # Training will see these normalize each batch, so their blank statistics would mislead.
        self.new_norms = list(filter(_is_new_norm, graphs.inner_layers(model)))
        probe = Probe(model, self.plan.sites[None], in_training=self.new_norms)
        probe.run_like(self.compiled_model)
        self.predict = _backend.predictor(probe)


def _impurity(totals: np.ndarray) -> float:
    """Gini's impurity of the classes, times their total weight. It is 0 for one class."""
    return totals.sum() - totals @ totals / (totals.sum() or 1)


def _is_new_norm(layer: keras.Layer) -> bool:
    is_norm = isinstance(layer, keras.layers.BatchNormalization)
    return is_norm and layer.trainable and layer.built and not _has_statistics(layer)


def _has_statistics(norm: keras.layers.BatchNormalization) -> bool:
    return bool(norm.moving_mean.numpy().any() or (norm.moving_variance.numpy() != 1).any())


def _checked_head(plan: Plan, loss: Any) -> Any:
    """The head, if a linear discriminant can take its place."""
    call, *others = plan.sites[None].heads
    head = call.layer
    linear = isinstance(head, LINEAR) and getattr(head, "groups", 1) == 1
    if others or call.number or not linear or set(getattr(head, "kernel_size", [1])) != {1}:
        raise ValueError(
            "Expected a head that is a dense layer or a 1 × 1 convolution, called once. "
            f"Received: '{head.name}', a {type(head).__name__}."
        )
    gives_logits = head.activation in (activations.linear, activations.log_softmax)
    if head.lora_enabled or head.quantization_mode or not (gives_logits or logits.squashing(head)):
        raise ValueError(
            f"Cannot set the head '{head.name}', which has LoRA, is quantized, or has an "
            "activation other than softmax or sigmoid."
        )
    outputs = head.kernel.shape[-1]
    if outputs != plan.outputs:
        raise ValueError(
            f"Expected a head with a unit for each of the model's {plan.outputs} outputs. "
            f"Received: '{head.name}', the last layer with weights, which has {outputs}."
        )
    _check_after_head(call, plan.last_calls)
    task_loss.require_classes(loss, plan.ending)
    binary = task_loss.describe(loss, outputs, plan.ending).sigmoid
    if outputs > 1 and binary and plan.ending != "softmax":
        raise ValueError(_ONE_CLASS + f"Received: a head of {outputs} sigmoids.")
    return head


def _check_after_head(head: Call, last_calls: list[Call]) -> None:
    """The discriminant is fitted to the features' mean over space, and gives the final logits."""
    after = [call.layer for call in last_calls if call is not head]
    for layer in after:
        if isinstance(layer, keras.layers.BatchNormalization) and _has_statistics(layer):
            raise ValueError(
                f"The normalization '{layer.name}' has learnt the statistics of the old head's "
                "logits, and would distort the new ones. Replace it with a new one."
            )
    if any(type(call.layer).__name__ == "Add" and len(call.parents) > 1 for call in last_calls):
        raise ValueError(
            f"The model adds another tensor to the logits of the head '{head.layer.name}', which "
            "`fit_head` cannot allow for. Join that tensor to the features before the head."
        )
    one_position = math.prod(size or 0 for size in head.shape[1:]) == head.layer.kernel.shape[-1]
    averaged = any(re.search("Average|Mean", type(layer).__name__) for layer in after)
    if not (one_position or averaged) and after and all(map(logits.is_stock, after)):
        raise ValueError(
            f"The head '{head.layer.name}' gives logits for each step or pixel, and the model does "
            "not average them. Pool the features, or pick the token, before the head."
        )


def _checked_weights(sample_weight: Any) -> np.ndarray:
    weights = samples.to_numpy(sample_weight)
    if weights.shape[1:] not in ((), (1,)):
        raise ValueError(f"Expected one weight for each sample. Received: shape {weights.shape}.")
    return weights.reshape(-1)


def _memberships(y: Any, weights: np.ndarray, plan: Plan, loss: Any) -> np.ndarray:
    """Each row's weight in each class, which is 0 throughout for an unlabelled row."""
    labels, classes = samples.to_numpy(_checks.required_labels(y)), max(2, plan.outputs)
    _checks.numeric_labels(labels)
    labels = labels.astype("float64").reshape(len(labels), -1)
    if len(labels) != len(weights) or labels.shape[1] not in (1, classes):
        raise ValueError(
            f"Expected an id or a row of {classes} for each of {len(weights)} samples. "
            f"Received: labels of shape {labels.shape}."
        )
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("`sample_weight` must be finite, and at least 0.")
    labels = np.where(weights[:, None] > 0, labels, -1)
    if labels.shape[1] > 1:
        totals = labels.sum(axis=1, keepdims=True).clip(0)
        if not ((totals < 1.01) & ((labels >= 0) | (labels.max(1, keepdims=True) <= 0))).all():
            raise ValueError(_ONE_CLASS + "Received: label rows with several tags, or quantities.")
        return weights[:, None] * labels.clip(0) / np.where(totals > 0, totals, 1)

    ids = np.where(labels == task_loss.ignored_class(loss), -1, labels)
    soft = classes == 2 and task_loss.describe(loss, 1, plan.ending).sigmoid
    if not ((ids <= classes - 1) & ((ids % 1 == 0) | bool(soft) & (ids >= 0))).all():
        raise ValueError(
            f"Expected class ids from 0 to {classes - 1}, not regression targets. Received: "
            f"labels from {ids.min():g} to {ids.max():g}, such as {ids[ids.argmax(), 0]:g}."
        )
    return weights[:, None] * (1 - np.abs(ids - np.arange(classes))).clip(0)
