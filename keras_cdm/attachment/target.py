"""Picks the labels, weights and loss of the output whose targets are the classes."""

from typing import Any

import keras
from keras import ops

from keras_cdm._backend import Tensor
from keras_cdm.attachment import graphs
from keras_cdm.layers import task_loss


class Target:
    """`key` is the output's name or position. It is `needed` unless no layer uses the classes."""

    def __init__(self, model: keras.Model, key: str | int | None, needed: bool) -> None:
        self.key, self.needed = key, needed or key is not None
        has_graph = graphs.has_graph(model)
        self.names = graphs.output_names(model) if has_graph else []
        self.is_dict = has_graph and isinstance(graphs.endpoints(model)[1], dict)

    def position(self, outputs: Any) -> int:
        """Its position among the flattened outputs."""
        names = self.names or graphs.keys(outputs)
        if self.key is None and len(names) == 1:
            return 0
        if self.key in names:
            return names.index(self.key)
        if isinstance(self.key, int) and not self.is_dict and 0 <= self.key < len(names):
            return self.key
        raise ValueError(
            f"`target` must say which output's targets are the classes, one of {names}. "
            f"Received: target={self.key!r}"
        )

    def select(self, values: Any) -> Any:
        """Its entry among targets, weights or losses, in any form that `fit` takes."""
        if not keras.tree.is_nested(values):
            return values
        flat = keras.tree.flatten(values)
        if len(flat) == 1 and not (isinstance(values, dict) and len(self.names) > 1):
            return flat[0]
        if not self.needed:
            return None
        if not isinstance(values, dict):
            return flat[self.position(values)]
        names = self.names or graphs.keys(values)
        name = self.key if isinstance(self.key, str) else names[self.position(values)]
        return dict(zip(graphs.keys(values), flat, strict=True)).get(name)

    def labels(self, y: Any, loss: Any) -> Tensor | None:
        """Its labels, with −1 for those that its loss ignores."""
        labels, ignored = self.select(y), task_loss.ignored_class(self.select(loss))
        if labels is None or ignored is None:
            return labels
        labels = ops.cast(labels, "int32")
        return ops.where(labels == ignored, -ops.ones_like(labels), labels)

    def weights(self, sample_weight: Any, loss: Any) -> Tensor | None:
        """Its sample weights, as its loss applies them."""
        weights, loss = self.select(sample_weight), self.select(loss)
        if weights is None or getattr(loss, "reduction", None) != "mean_with_sample_weight":
            return weights
        weights = ops.cast(weights, keras.config.floatx())
        return ops.divide_no_nan(weights, ops.sum(weights)) * ops.sum(ops.sign(weights))
