"""Scores a trained model by one quantity that means the same for every method."""

import contextlib
from typing import Any

import keras
import numpy as np

from keras_cdm.comparison.feeds import Arrays, Feed, count, map_arrays, to_numpy


class Scorer:
    """Chooses the quantity from what the baseline reports, and knows which way is better."""

    def __init__(
        self, baseline: keras.Model, monitor: Any, feed: Feed, batch_size: int | None
    ) -> None:
        self.batch_size = batch_size
        names = list(self._evaluate(baseline, feed))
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
        self.sign = _direction(baseline, self.name) if mode is None else 1 if mode == "max" else -1
        # A metric that counts samples moves in steps.
        counts = self.sign > 0 and "loss" not in self.name
        self.step = 1 / sum(count(batch) for batch in feed.batches()) if counts else 0.0

        self.judge = None
        outputs = getattr(baseline, "output_names", None)
        losses = ["loss", *(f"{output}_loss" for output in outputs or [])]
        if self.name in losses and (loss := vars(baseline).get("loss")) is not None:
            # A model without layers: the baseline's loss, and nothing that a method adds to it.
            self.judge = keras.Model()
            self.judge.output_names = outputs
            weights = baseline.get_compile_config().get("loss_weights")
            self.judge.compile(None, loss, keras.saving.deserialize_keras_object(weights))

    def __call__(self, model: keras.Model, feed: Feed) -> float:
        if self.judge is None:
            logs = self._evaluate(model, feed)
            if self.name not in logs:
                raise ValueError(
                    f"A method's model must report {self.name!r}. Received: {list(logs)}"
                )
            return float(np.mean(keras.ops.convert_to_numpy(logs[self.name]), dtype="float64"))
        losses, sizes = [], []
        for batch in feed.batches():
            x, y, weights = keras.utils.unpack_x_y_sample_weight(to_numpy(batch))
            whole = isinstance(feed, Arrays)
            outputs = (
                model.predict(x, self.batch_size, verbose=0) if whole else model.predict_on_batch(x)
            )
            self.judge.reset_metrics()
            total = self.judge.compute_loss(None, map_arrays(np.asarray, y), outputs, weights)
            losses.append(float({**self.judge.get_metrics_result(), "loss": total}[self.name]))
            sizes.append(count(x))
        return float(np.average(losses, weights=sizes))

    def _evaluate(self, model: keras.Model, feed: Feed) -> dict[str, Any]:
        size = {"batch_size": self.batch_size} if isinstance(feed, Arrays) else {}
        if not feed.paired:
            size = {"steps": feed.steps}  # type: ignore[union-attr]
        return model.evaluate(**{**size, **feed.arguments()}, verbose=0, return_dict=True)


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
