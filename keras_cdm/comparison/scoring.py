"""Scores a trained model by one quantity that means the same for every method."""

import contextlib
from typing import Any

import keras
import numpy as np

from keras_cdm.attachment import tasks
from keras_cdm.comparison.feeds import Feed
from keras_cdm.comparison.methods import compile_arguments


class Scorer:
    """Chooses the quantity from what the baseline reports, and knows which way is better."""

    def __init__(self, baseline: keras.Model, monitor: Any, feed: Feed) -> None:
        names = list(_evaluate(baseline, feed))
        monitor, mode = monitor if isinstance(monitor, tuple) else (monitor, None)
        if monitor is None:
            accuracies = [name for name in names if "accuracy" in name or name.endswith("acc")]
            monitor = min(accuracies, key=lambda name: "top" in name, default="loss")
        self.name = monitor if monitor in names else str(monitor).removeprefix("val_")
        if self.name not in names or mode not in (None, "max", "min"):
            raise ValueError(
                f'`monitor` must be one of {names}, or a pair of one with "max" or "min". '
                f"Received: monitor={monitor!r}. Compile the model with the metric that you want."
            )
        self.sign = {"max": 1, "min": -1}.get(mode) or _direction(baseline, self.name)
        # A metric that counts samples moves in steps.
        self.step = 1 / feed.rows if self.sign > 0 else 0.0

        self.outputs = getattr(baseline, "output_names", None)
        is_loss = self.name in ["loss", *(f"{name}_loss" for name in self.outputs or [])]
        self.loss = vars(baseline).get("loss") if is_loss else None
        several = self.loss and (keras.tree.is_nested(self.loss) or len(self.outputs or []) > 1)
        self.weights = compile_arguments(baseline)["loss_weights"] if several else None
        self.plain_losses: dict[keras.Model, _PlainLoss] = {}  # kept, to be compiled once

    def __call__(self, model: keras.Model, feed: Feed) -> float:
        if self.loss is None:
            logs = _evaluate(model, feed)
        else:
            if model not in self.plain_losses:
                self.plain_losses[model] = _PlainLoss(model, self.outputs, self.loss, self.weights)
            logs = _evaluate(
                self.plain_losses[model], feed, model if tasks.is_task(model) else None
            )
        if self.name not in logs:
            raise ValueError(f"A method's model must report {self.name!r}. Received: {list(logs)}")
        return float(np.mean(keras.ops.convert_to_numpy(logs[self.name]), dtype="float64"))


class _PlainLoss(keras.Model):
    """A model under the baseline's loss, and without what a method or a weight adds to that."""

    def __init__(self, model: keras.Model, outputs: Any, loss: Any, loss_weights: Any) -> None:
        super().__init__(name="plain_loss", autocast=False)
        self.model, self.output_names, self.built = model, outputs, True
        options = {"run_eagerly": model.run_eagerly, "jit_compile": model.jit_compile}
        self.compile(None, loss, loss_weights, **options)

    def call(self, inputs: Any) -> Any:
        return self.model(inputs, training=False)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # the outputs already have theirs

    @property
    def losses(self) -> list[Any]:
        return []


def _evaluate(model: keras.Model, feed: Feed, task: keras.Model | None = None) -> dict[str, Any]:
    arguments = feed.arguments()
    if task is not None:
        data = keras.utils.unpack_x_y_sample_weight(feed.packed())
        arguments = {"x": tasks.preprocessed(task, data, feed.batch_size)}
    return model.evaluate(**arguments, steps=feed.steps, verbose=0, return_dict=True)


def _direction(model: keras.Model, name: str) -> int:
    """Keras knows which way its metrics are better, and shows it only through callbacks."""
    if "accuracy" in name:
        return 1
    outputs = getattr(model, "output_names", None) or []
    for bare in [name, *(name.removeprefix(f"{output}_") for output in outputs)]:
        probe = keras.callbacks.EarlyStopping(bare, patience=2)
        probe.set_model(model)
        with contextlib.suppress(ValueError):
            probe.on_train_begin()
            for value in (0, 1):
                probe.on_epoch_end(value, {bare: value})
            return 1 if probe.best == 1 else -1
    raise ValueError(
        f'Cannot tell which way {name!r} is better. Pass `monitor=({name!r}, "max")`, or "min".'
    )
