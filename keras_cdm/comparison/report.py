"""Turns paired scores into intervals, verdicts, a table and a plot."""

import html
import math
import textwrap
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from keras_cdm import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Record = dict[str, Any]
CONFIDENCE = 0.95
MOST_SEEDS = 1000


class Gain(NamedTuple):
    mean: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        return "helps" if self.low > 0 else "harms" if self.high < 0 else "cannot tell"


def paired_gain(differences: np.ndarray, methods: int, step: float = 0.0) -> Gain:
    """Student's interval, widened so that those of all `methods` hold together (Bonferroni).

    A score that moves in steps can differ by the same amount in a few seeds by chance, so the
    deviation counts as at least half a `step`.
    """
    if not np.isfinite(differences).all():
        lost = np.isneginf(differences).any() and not np.isposinf(differences).any()
        return Gain(*[-math.inf if lost else math.nan] * 3)
    mean = float(differences.mean())
    margin = float(_margin(_deviation(differences, step), len(differences), methods))
    return Gain(mean, mean - margin, mean + margin)


def seeds_needed(differences: np.ndarray, methods: int, step: float = 0.0) -> int | None:
    """How many seeds would exclude 0, if the mean and the deviation stayed as they are."""
    seeds = np.arange(len(differences) + 1, MOST_SEEDS + 1)
    enough = seeds[_margin(_deviation(differences, step), seeds, methods) < abs(differences.mean())]
    return int(enough[0]) if len(enough) else None


def _deviation(differences: np.ndarray, step: float) -> float:
    return max(differences.std(ddof=1), step / 2 * differences.any())


def _margin(deviation: float, seeds: Any, methods: int) -> Any:
    from scipy import stats  # slow to import

    return stats.t.isf((1 - CONFIDENCE) / 2 / methods, seeds - 1) * deviation / np.sqrt(seeds)


class Comparison:
    """What `compare` found. Print it for a table.

    Attributes:
        monitor: The name of what was measured on the validation data.
        gains: For each method, `(mean, low, high)` over its baseline. Positive is better.
        verdicts: For each method, "helps", "harms" or "cannot tell".
        best: The name of the best method among those that help, or None.
        records: One dict for each run: its `method`, `rate` (times the baseline's learning rate),
            `seed`, `batches` (which recording of a pipeline),
            `score`, `test_score`, `diverged`, `seconds_per_step` and `history`.
    """

    def __init__(
        self,
        runs: dict[str, list[Record]],
        baselines: dict[str, str],
        monitor: str,
        sign: int,
        step: float,
        notes: list[str],
    ) -> None:
        """`runs` holds each row's records by seed, and `baselines` what each is set against."""
        self.monitor, self.notes = monitor, notes
        self._runs, self._baselines, self._sign, self._step = runs, baselines, sign, step
        self.records = [record for records in runs.values() for record in records]
        self.gains = {
            name: paired_gain(self.differences(name), len(baselines), step) for name in baselines
        }
        self.verdicts = {name: self._verdict(name) for name in baselines}
        helpful = [name for name, verdict in self.verdicts.items() if verdict == "helps"]
        self.best = max(helpful, key=lambda name: self._goodness(name).mean(), default=None)

    def differences(self, method: str, key: str = "score") -> np.ndarray:
        """The method's gain in each seed, in `"score"` or `"test_score"`."""
        with np.errstate(invalid="ignore"):
            return self._goodness(method, key) - self._goodness(self._baselines[method], key)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each seed's gain and each method's interval, and return the axes."""
        ax = ax or plots.new_axes(figsize=(7, 1.3 + 0.4 * len(self.gains)))
        colors = {"helps": "tab:green", "harms": "tab:red", "cannot tell": "tab:gray"}
        ax.axvline(0, color="black", linewidth=0.8)
        for row, (name, (mean, low, high)) in enumerate(self.gains.items()):
            color, differences = colors[self.verdicts[name]], self.differences(name)
            ax.plot(differences, [-row] * len(differences), ".", color=color, alpha=0.5)
            ax.plot([low, mean, high], [-row] * 3, "|-", color=color, markersize=10)
        labels = [f"{name}: {verdict}" for name, verdict in self.verdicts.items()]
        ax.set_yticks(
            -np.arange(len(labels)), labels, parse_math=False
        )  # names are the user's text
        ax.set_xlabel(f"gain in validation {self.monitor} (dots are seeds)", parse_math=False)
        return ax

    def __str__(self) -> str:
        rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, "", *(textwrap.fill(note, 90) for note in self._all_notes())])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            return "".join(
                f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells
            )

        head, *body = self._table()
        rows = "".join(f"<tr>{row(cells, 'td')}</tr>" for cells in body)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._all_notes())
        return (
            f"<table><thead><tr>{row(head, 'th')}</tr></thead><tbody>{rows}</tbody></table>{notes}"
        )

    def _goodness(self, name: str, key: str = "score") -> np.ndarray:
        """Higher is better, and a run without a score is worst."""
        values = self._sign * np.array([record[key] for record in self._runs[name]], float)
        return np.where(np.isfinite(values), values, -np.inf)

    def _diverged(self, name: str) -> int:
        return sum(record["diverged"] for record in self._runs[name])

    def _verdict(self, name: str) -> str:
        verdict = self.gains[name].verdict
        return "cannot tell" if verdict == "helps" and self._diverged(name) else verdict

    def _table(self) -> list[list[str]]:
        tested = self.records[0]["test_score"] is not None
        rows = [
            ["Method", self.monitor, "Gain", "Interval", "Verdict", *["Test"] * tested, "ms/step"]
        ]
        for name, records in self._runs.items():
            scores = {key: [record[key] for record in records] for key in records[0]}
            cells = [""] * 3
            if name in self.gains:
                mean, low, high = (_number(value, "+") for value in self.gains[name])
                cells = [mean, f"{low} to {high}", self.verdicts[name] + self._advice(name)]
            if diverged := self._diverged(name):
                cells[2] = f"{cells[2]} ({diverged} of {len(records)} diverged)".strip()
            test = [_number(np.mean(scores["test_score"]))] if tested else []
            cost = f"{1000 * np.median(scores['seconds_per_step']):.1f}"
            rows.append([name, _number(np.mean(scores["score"])), *cells, *test, cost])
        return rows

    def _advice(self, name: str) -> str:
        differences = self.differences(name)
        if self.gains[name].verdict != "cannot tell" or not np.isfinite(differences).all():
            return ""
        if not differences.any():
            return " (no change)"
        seeds = seeds_needed(differences, len(self.gains), self._step)
        return f" (about {seeds} seeds)" if seeds else f" (over {MOST_SEEDS} seeds)"

    def _all_notes(self) -> list[str]:
        seeds = len(next(iter(self._runs.values())))
        return [
            f"Best: {self.best}." if self.best else "No method is shown to help.",
            *self.notes,
            f"The intervals hold together with {CONFIDENCE:.0%} confidence, from {seeds} paired "
            "seeds. They cover the luck of initial weights, batch order and dropout, but not the "
            "luck of which samples you have for training and validation.",
        ]


def _number(value: Any, sign: str = "") -> str:
    if math.isnan(value):
        return "none"
    return f"{value:{sign}.4f}" if value == 0 or 1e-4 <= abs(value) < 1e4 else f"{value:{sign}.2g}"
