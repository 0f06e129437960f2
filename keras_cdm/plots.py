"""Pictures of what a penalty does. They need matplotlib, which the `plots` extra brings."""

from __future__ import annotations  # so that signatures can be read without matplotlib

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from keras_cdm._backend import Tensor
from keras_cdm.callbacks import CovarianceMonitor
from keras_cdm.penalties.measurements import correlation_matrices

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TITLES = {"s_mix": "ln S_mix", "s_class": "ln S_class", "gap": "gap", "dead": "dead share"}


def curves(
    monitor: CovarianceMonitor,
    quantities: str | Sequence[str] = ("s_mix", "s_class", "gap"),
    *,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a monitor's measurements against the training step, and return the axes.

    Args:
        monitor: A `CovarianceMonitor` that has been through `fit`.
        quantities: Any of `"s_mix"`, `"s_class"`, `"gap"` and `"dead"`. Both S are drawn as
            natural logarithms, the gap's unit.
        label: Names this run in the legend, to compare runs on the same axes.
        ax: Where to draw. Defaults to a new figure.
    """
    if not isinstance(monitor, CovarianceMonitor):
        raise TypeError(f"Expected the CovarianceMonitor given to `fit`. Received: {monitor!r}")
    keys = [quantities] if isinstance(quantities, str) else list(quantities)
    if not keys or set(keys) - set(_TITLES):
        raise ValueError(f"Expected quantities among {list(_TITLES)}. Received: {quantities!r}")
    if not monitor.history["step"]:
        raise ValueError("The monitor has measured nothing yet. Pass it to `fit` as a callback.")
    ax = ax or new_axes()
    for key in keys:
        values = np.asarray(monitor.history[key])
        if key.startswith("s_"):
            values = np.log(np.where(values > 0, values, np.nan))
        name = _TITLES[key]
        if label is not None:
            name = label if len(keys) == 1 else f"{label}: {name}"
        ax.plot(monitor.history["step"], values, label=name)
    ax.set_xlabel("training step")
    ax.set_ylabel(", ".join(_TITLES[key] for key in keys))
    # Names are the user's text: no TeX for "$", no hiding for a leading "_".
    ax.set_title(monitor.layer, parse_math=False)
    lines = ax.get_lines()
    for text, line in zip(ax.legend(lines, ["x"] * len(lines)).get_texts(), lines, strict=True):
        text.set(text=line.get_label(), parse_math=False)
    return ax


def correlations(
    activations: Tensor, labels: Tensor, *, data_format: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the total and within-class correlation matrices side by side, and return the axes.

    Args:
        activations: A layer's output on a sample, such as a monitor's `activations`.
        labels: The sample's labels.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras's setting.
        ax: Where to draw. Defaults to a new figure.
    """
    total, within_class = correlation_matrices(activations, labels, data_format)
    units = len(total)
    gutter = np.full((units, units // 12 + 1), np.nan)
    ax = ax or new_axes()
    image = ax.imshow(
        np.hstack([total, gutter, within_class]),
        cmap="RdBu_r",
        vmin=-1,
        vmax=1,
        interpolation="nearest",
    )
    middle = (units - 1) / 2
    ax.set_xticks([middle, middle + units + gutter.shape[1]], ["total", "within class"])
    ax.tick_params(axis="x", length=0)
    ax.set_ylabel("unit")
    ax.set_frame_on(False)
    ax.figure.colorbar(image, cax=ax.inset_axes((1.02, 0, 0.02, 1)), label="correlation")
    return ax


def new_axes(figsize: tuple[float, float] | None = None) -> Axes:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("keras_cdm.plots needs matplotlib: `pip install matplotlib`.") from error
    return pyplot.subplots(figsize=figsize, layout="constrained")[1]
