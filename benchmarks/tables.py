"""Markdown tables for the manual."""

import numpy as np
from scipy import stats


def markdown(rows: list[list[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def margin(values: np.ndarray) -> float:
    """Half the width of the mean's 95% Student interval."""
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def cell(values: np.ndarray, form: str = "+.2f") -> str:
    return f"{values.mean():{form}} ± {margin(values):{form.lstrip('+')}}"
