"""The statistics, the table and the plot of a comparison."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from keras_cdm import Comparison
from keras_cdm.comparison.report import paired_gain, seeds_needed


def comparison(scores, sign=1, step=0.0, tests=None):
    runs = {
        name: [
            {
                "score": score,
                "test_score": tests and tests[name],
                "diverged": False,
                "seconds_per_step": 0.002,
            }
            for score in values
        ]
        for name, values in scores.items()
    }
    return Comparison(runs, dict.fromkeys(list(scores)[1:], "baseline"), "score", sign, step, [])


def test_intervals_are_students_and_widen_with_the_number_of_methods():
    differences = np.array([1.0, 2, 3, 4, 5])
    for methods, quantile in [(1, 2.776), (5, 4.604)]:  # from a table, for 4 degrees of freedom
        margin = quantile * np.sqrt(2.5 / 5)
        assert paired_gain(differences, methods) == pytest.approx(
            (3, 3 - margin, 3 + margin), abs=1e-3
        )


@pytest.mark.parametrize("seeds, methods", [(2, 1), (3, 7), (5, 7)])
@pytest.mark.parametrize("noise", ["normal", "skewed", "coarse"])
def test_equal_methods_seldom_help(seeds, methods, noise):
    random, shape = np.random.default_rng(0), (400, methods + 1, seeds)
    draws, step = {
        "normal": (random.normal(size=shape), 0),
        "skewed": (-random.exponential(size=shape), 0),
        "coarse": (random.binomial(20, 0.97, shape) / 20, 1 / 20),
    }[noise]
    names = ["baseline", *map(str, range(methods))]
    helped = [comparison(dict(zip(names, d, strict=True)), step=step).best for d in draws]
    assert np.mean([best is not None for best in helped]) <= 0.05


def test_the_seeds_that_would_settle_it():
    differences = np.array([-1.0, 0, 1, 2, 3])
    # t·1.581/√n first falls below the mean of 1 at n = 13, where t = 2.179.
    assert seeds_needed(differences, 1) == 13
    assert "cannot tell (about 13 seeds)" in str(
        comparison({"baseline": [0] * 5, "a": differences})
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_verdicts_and_the_best_ignore_the_test_scores(sign):
    scores = {
        "baseline": [0, 0, 0],
        "up": [5, 5.1, 5.2],
        "more": [6, 6.1, 6.2],
        "down": [-5, -5.1, -5.2],
    }
    scores["lucky"] = [30, -5, 9]
    signed = {name: sign * np.array(values) for name, values in scores.items()}
    result = comparison(
        signed, sign, tests={name: sign * -values[0] for name, values in scores.items()}
    )
    assert list(result.verdicts.values()) == ["helps", "helps", "harms", "cannot tell"]
    assert result.best == "more" and result.gains["up"].mean == pytest.approx(5.1)


def test_names_stay_text():
    name = r"<b>$\bad$</b>"
    result = comparison({"baseline": [0, 0], name: [1, 2]})
    assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()
    ax = result.plot(Figure().subplots())
    ax.figure.draw_without_rendering()  # would fail if the name were read as TeX
    assert ax.get_yticklabels()[0].get_text().startswith(name)
    assert list(ax.lines[1].get_xdata()) == [1, 2]
