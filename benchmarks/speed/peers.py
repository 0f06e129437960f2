"""What the speed benchmark compares the library with."""

import importlib.util
from collections.abc import Callable
from typing import Any

from keras import ops


def _rows(x: Any) -> Any:
    x = ops.cast(x, "float32")
    return ops.mean(x, axis=tuple(range(1, len(x.shape) - 1))) if len(x.shape) > 2 else x


def direct_energy(left: Any, right: Any) -> Any:
    covariance = ops.transpose(left) @ right
    return ops.sum(covariance * covariance) - ops.sum(ops.diagonal(covariance) ** 2)


def gram_energy(left: Any, right: Any) -> Any:
    gram = right @ ops.transpose(left)
    squared_norm = ops.sum(gram * (gram if left is right else ops.transpose(gram)))
    return squared_norm - ops.sum(ops.sum(left * right, axis=0) ** 2)


def plain_cdm(energy: Callable[[Any, Any], Any], classes: int, x: Any, labels: Any) -> Any:
    """What one would write by hand: a known class count, no guards, and autodiff."""
    ids = len(labels.shape) == 1
    x, members = _rows(x), ops.one_hot(labels, classes) if ids else labels
    means = (ops.transpose(members) @ x) / ops.maximum(ops.sum(members, axis=0), 1e-9)[:, None]
    total, within = x - ops.mean(x, axis=0), x - members @ means
    return ops.log(energy(total, total) / energy(within if ids else total, within))


def covariance_losses() -> dict[str, Callable[[Any, Any], Any]]:
    """Other libraries' relatives of DeCov, on torch, if they are installed."""
    losses = {}
    if importlib.util.find_spec("lightly"):
        from lightly.loss.vicreg_loss import covariance_loss

        losses["lightly"] = lambda x, _: covariance_loss(x)
    if importlib.util.find_spec("pytorch_metric_learning"):
        from pytorch_metric_learning.losses import VICRegLoss

        vicreg = VICRegLoss()
        # It always takes two batches, but only one needs a gradient here.
        losses["pml"] = lambda x, _: vicreg.covariance_loss(x, x.detach())
    return losses
