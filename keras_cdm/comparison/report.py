"""Turns paired scores into verdicts, a table and a plot."""

import math
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_cdm import plots
from keras_cdm.comparison.intervals import MOST_SEEDS, Gain, paired_gain, risks, seeds_needed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Record = dict[str, Any]
ROUNDING = 1e-6  # the share of a score that summing in another order can change


def goodness(records: list[Record], sign: int, key: str = "score") -> np.ndarray:
    """Higher is better. A run that diverged is worst, though its accuracy is still a number."""
    values = sign * np.array([record[key] for record in records], float)
    diverged = np.array([record["diverged"] for record in records])
    return np.where(np.isfinite(values) & ~diverged, values, -np.inf)


def alike(first: Record, second: Record) -> bool:
    """Whether two runs differ by no more than rounding."""
    ours, theirs = (
        np.array([run["score"], *run["history"].get("loss", [])]) for run in (first, second)
    )
    return ours.shape == theirs.shape and np.allclose(ours, theirs, ROUNDING, 0, equal_nan=True)


@dataclass(repr=False, eq=False)
class Comparison:
    """What `compare` found. Print it for a table.

    Attributes:
        monitor: The name of what was measured on the validation data.
        gains: For each method, `(mean, low, high)` over its baseline. Positive is better.
        verdicts: For each method, "helps", "harms" or "cannot tell".
        best: The name of the method with the highest score among those that help, or None.
        tied: The other methods that help, and that `best` is not shown to beat.
        code: The line of Python that applies `best`, or None.
        records: One dict for each run: its `method`, `rate` (times the baseline's learning rate),
            `seed`, `batches` (which recording of a pipeline),
            `score`, `test_score`, `diverged`, `seconds_per_step` and `history`.
    """

    _runs: dict[str, list[Record]]  # each row's, by seed
    _baselines: dict[str, str]  # the row that each method is set against
    monitor: str
    _sign: int
    _step: float
    notes: list[str]
    _code: dict[str, str]

    def __post_init__(self) -> None:
        baselines = self._baselines
        self.records = [record for records in self._runs.values() for record in records]
        self._risk, self._next = risks(self.records[0]["seed"])
        self.gains = {name: self._gain(name, other) for name, other in baselines.items()}
        self.verdicts = {name: gain.verdict for name, gain in self.gains.items()}
        helpful = [name for name, verdict in self.verdicts.items() if verdict == "helps"]
        # A method that helps at the best learning rate beats the rates alone, which come first.
        helpful = [name for name in helpful if baselines[name] == baselines[helpful[-1]]]
        helpful.sort(key=lambda name: -self.gains[name].mean)
        self.best = helpful[0] if helpful else None
        self.tied = [name for name in helpful[1:] if self._gain(helpful[0], name).low <= 0]
        self.code = self._code[helpful[0]] if helpful else None

    def differences(self, method: str, key: str = "score") -> np.ndarray:
        """The method's gain in each seed, in `"score"` or `"test_score"`."""
        return self._differences(method, self._baselines[method], key)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each seed's gain and each method's interval, and return the axes."""
        ax = ax or plots.new_axes(figsize=(7, 1.3 + 0.4 * len(self.gains)))
        colors = {"helps": "tab:green", "harms": "tab:red", "cannot tell": "tab:gray"}
        ax.axvline(0, color="black", linewidth=0.8)
        for row, (name, (mean, low, high)) in enumerate(self.gains.items()):
            color, differences = colors[self.verdicts[name]], self.differences(name)
            ax.plot(differences, [-row] * len(differences), ".", color=color, alpha=0.5)
            ax.plot([low, mean, high], [-row] * 3, "|-", color=color, markersize=10)
        labels = [f"{name}: {verdict}" for name, verdict in self.verdicts.items()]
        ax.set_yticks(-np.arange(len(labels)), labels, parse_math=False)  # the user's text
        ax.set_xlabel(f"gain in validation {self.monitor} (dots are seeds)", parse_math=False)
        return ax

    def __str__(self) -> str:
        rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        first, *notes = (textwrap.fill(note, 90) for note in self._all_notes())
        return "\n".join([*lines, "", first, *[f"    {self.code}"] * bool(self.code), *notes])

    __repr__ = __str__

    def _differences(self, name: str, other: str, key: str = "score") -> np.ndarray:
        ours, theirs = (goodness(self._runs[row], self._sign, key) for row in (name, other))
        with np.errstate(invalid="ignore"):
            rounding = abs(ours - theirs) <= ROUNDING * np.minimum(abs(ours), abs(theirs))
            return np.where(rounding, 0.0, ours - theirs)

    def _gain(self, name: str, other: str) -> Gain:
        differences = self._differences(name, other)
        gain = paired_gain(differences, self._risk / len(self._baselines), self._step)
        copies = all(
            alike(run, self._runs[row][0]) for row in (name, other) for run in self._runs[row]
        )
        if copies and 0 < abs(gain.mean) < math.inf:
            return Gain(gain.mean, -math.inf, math.inf)  # one pair of runs shows no luck
        return gain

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
            if diverged := sum(scores["diverged"]):
                cells[2] = f"{cells[2]} ({diverged} of {len(records)} diverged)".strip()
            test = [_number(np.mean(scores["test_score"]))] if tested else []
            cost = f"{1000 * np.median(scores['seconds_per_step']):.1f}"
            rows.append([name, _number(np.mean(scores["score"])), *cells, *test, cost])
        return rows

    def _advice(self, name: str) -> str:
        differences = self.differences(name)
        if self.verdicts[name] != "cannot tell" or not np.isfinite(differences).all():
            return ""
        if not differences.any():
            return " (no change)"
        if self.gains[name].high == math.inf:
            return " (every seed gave the same run)"
        if self._next is None:
            return ""
        seeds = seeds_needed(differences, risks(self._next)[0] / len(self.gains), self._step)
        return f" (about {seeds} new seeds)" if seeds else f" (over {MOST_SEEDS} seeds)"

    def _all_notes(self) -> list[str]:
        best = f"Best: {self.best}. To apply it:" if self.best else "No method is shown to help."
        if self.tied:
            best = f"These tie: {self.best}; {'; '.join(self.tied)}. To apply the first:"
        advice = (
            f"To settle a row that names n new seeds, run again with `seeds=range({self._next}, "
            f"{self._next} + n)`. Adding seeds to these until a verdict appears gives false ones."
        )
        undecided = any("new seeds" in self._advice(name) for name in self.gains)
        seeds = len(next(iter(self._runs.values())))
        return [
            best,
            *self.notes,
            *[advice] * undecided,
            f"The intervals hold together with {100 - 100 * self._risk:g}% confidence, from "
            f"{seeds} paired seeds. They cover the luck of initial weights, batch order and "
            "dropout, but not the luck of which samples you have for training and validation.",
        ]


def _number(value: Any, sign: str = "") -> str:
    if math.isnan(value):
        return "none"
    return f"{value:{sign}.4f}" if value == 0 or 1e-4 <= abs(value) < 1e4 else f"{value:{sign}.2g}"
