"""Confidence intervals for paired gains."""

import math
from typing import Any, NamedTuple

import numpy as np

# The chance of a false verdict in a first comparison, and in each of those that a table may advise
# after it, by their first seed. Those use new seeds, and all the chances sum to 5%.
RISKS = {0: 0.045, 10_000: 0.003, 20_000: 0.001, 30_000: 0.001}
MOST_SEEDS = 1000


class Gain(NamedTuple):
    mean: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        return "helps" if self.low > 0 else "harms" if self.high < 0 else "cannot tell"


def risks(first_seed: int) -> tuple[float, int | None]:
    """A comparison's risk of a false verdict, and the first seed of the next, if one is left."""
    start = first_seed if first_seed in RISKS else 0
    return RISKS[start], min((seed for seed in RISKS if seed > start), default=None)


def paired_gain(differences: np.ndarray, risk: float, step: float = 0.0) -> Gain:
    """Student's interval, which misses the true gain with probability `risk`.

    A score that moves in steps can differ by the same amount in a few seeds by chance, so the
    deviation counts as at least half a `step`.
    """
    if not np.isfinite(differences).all():
        if np.isposinf(differences).any() or not np.isneginf(differences).any():
            return Gain(math.nan, math.nan, math.nan)
        # Any method may diverge now and then, so only one that always does is shown to harm.
        return Gain(-math.inf, -math.inf, -math.inf if np.isneginf(differences).all() else math.inf)
    mean, seeds = float(differences.mean()), len(differences)
    margin = float(_quantile(risk, seeds) * _deviation(differences, step) / math.sqrt(seeds))
    return Gain(mean, mean - margin, mean + margin)


def seeds_needed(differences: np.ndarray, risk: float, step: float = 0.0) -> int | None:
    """How many new seeds would exclude 0 four times in five, at this mean and deviation."""
    seeds = np.arange(len(differences), MOST_SEEDS + 1)
    margins = (_quantile(risk, seeds) + 0.84) * _deviation(differences, step) / np.sqrt(seeds)
    enough = seeds[margins < abs(differences.mean())]
    return int(enough[0]) if len(enough) else None


def _deviation(differences: np.ndarray, step: float) -> float:
    return max(differences.std(ddof=1), step / 2 * differences.any())


def _quantile(risk: float, seeds: Any) -> Any:
    from scipy import special  # slow to import

    return -special.stdtrit(seeds - 1, risk / 2)
