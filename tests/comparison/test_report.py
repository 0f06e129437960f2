"""The statistics, the table and the plot of a comparison."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure

from keras_cdm import Comparison
from keras_cdm.comparison import study
from keras_cdm.comparison.intervals import RISKS, paired_gain, seeds_needed
from keras_cdm.comparison.methods import UNCHANGED, given
from tests.helpers import only_on

pytestmark = only_on("jax")  # nothing here depends on the backend


def records(scores, first_seed=0, test=None):
    return [
        {
            "seed": seed,
            "score": score,
            "test_score": test,
            "diverged": bool(np.isnan(score)),
            "seconds_per_step": 0.002,
            "history": {},
        }
        for seed, score in enumerate(scores, first_seed)
    ]


def comparison(scores, sign=1, step=0.0, tests=None, first_seed=0):
    runs = {name: records(row, first_seed, tests and tests[name]) for name, row in scores.items()}
    code = {name: given(name, print).code for name in list(scores)[1:]}
    return Comparison(runs, dict.fromkeys(code, "baseline"), "score", sign, step, [], code)


def has_verdict(result):
    return set(result.verdicts.values()) != {"cannot tell"}


def follow_the_advice(draw):
    """Compare with 5 seeds, and again as the table says, until it stops saying so."""
    first, seeds = 0, 5
    while True:
        result = comparison({"baseline": np.zeros(seeds), "a": draw(seeds)}, first_seed=first)
        text = " ".join(str(result).split())
        if not (advice := re.search(r"about (\d+) new seeds.*seeds=range\((\d+), \2 \+ n", text)):
            return result
        seeds, first = map(int, advice.groups())


def test_intervals_are_students():
    differences = np.array([1.0, 2, 3, 4, 5])
    for risk, quantile in [(0.05, 2.776), (0.01, 4.604)]:  # from a table, for 4 degrees of freedom
        margin = quantile * np.sqrt(2.5 / 5)
        expected = (3, 3 - margin, 3 + margin)
        assert paired_gain(differences, risk) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("seeds, methods", [(2, 3), (5, 9)])
@pytest.mark.parametrize("noise", ["normal", "skewed", "coarse", "diverging"])
def test_equal_methods_seldom_get_a_verdict(seeds, methods, noise):
    seeds += 2 * (noise == "diverging")
    random, shape = np.random.default_rng(0), (300, methods + 1, seeds)
    draws, step = {
        "normal": (random.normal(size=shape), 0),
        "skewed": (-random.exponential(size=shape), 0),
        "coarse": (random.binomial(20, 0.97, shape) / 20, 1 / 20),
        "diverging": (np.where(random.random(shape) < 0.2, np.nan, random.normal(size=shape)), 0),
    }[noise]
    names = ["baseline", *map(str, range(methods))]
    results = [comparison(dict(zip(names, d, strict=True)), step=step) for d in draws]
    assert np.mean(list(map(has_verdict, results))) <= 0.05


def test_following_the_advice_keeps_false_verdicts_rare_and_finds_real_gains():
    random = np.random.default_rng(0)
    assert sum(RISKS.values()) == pytest.approx(0.05)
    null = [follow_the_advice(lambda n: random.normal(size=n)) for _ in range(400)]
    assert np.mean(list(map(has_verdict, null))) <= 0.05
    assert {result.records[0]["seed"] for result in null} == set(RISKS)
    real = [follow_the_advice(lambda n: random.normal(1, size=n)) for _ in range(100)]
    assert np.mean([result.best == "a" for result in real]) > 0.9


def test_the_rates_luck_does_not_bias_the_gains():
    def measure(methods, seeds):  # a run is the same whatever its row is called
        def score(method, seed):
            return luck.setdefault((method.family, method.rate, seed), random.normal())

        return {m.name: records([score(m, seed) for seed in seeds], seeds[0]) for m in methods}

    random, results = np.random.default_rng(0), []
    rates = [UNCHANGED._replace(name=str(rate), rate=rate) for rate in (3, 1 / 3)]
    methods = [given(name, print) for name in "abc"]
    scorer = SimpleNamespace(name="score", sign=1, step=0)
    for _ in range(300):
        luck = {}
        results.append(
            study.judge(SimpleNamespace(measure=measure), rates + methods, range(5), scorer)
        )
    # On the seeds that chose the rate, this would be the best of three's luck: -0.85 / √5.
    assert abs(np.mean([result.gains["a"].mean for result in results])) < 0.1
    assert np.mean(list(map(has_verdict, results))) <= 0.05


def test_the_seeds_that_would_settle_it():
    # (t + 0.84) · 1.581 / √n first falls below the mean of 1 at n = 22, where t = 2.080.
    assert seeds_needed(np.array([-1.0, 0, 1, 2, 3]), 0.05) == 22


@pytest.mark.parametrize("sign", [1, -1])
def test_verdicts_and_the_best_ignore_the_test_scores(sign):
    scores = {"baseline": [0, 0, 0], "up": [5, 5.1, 5.2], "more": [6, 6.1, 6.21]}
    scores |= {"down": [-5, -5.1, -5.2], "lucky": [30, -5, 9]}
    signed = {name: sign * np.array(values) for name, values in scores.items()}
    tests = {name: sign * -values[0] for name, values in scores.items()}
    result = comparison(signed, sign, tests=tests)
    assert list(result.verdicts.values()) == ["helps", "helps", "harms", "cannot tell"]
    assert result.best == "more" and result.gains["up"].mean == pytest.approx(5.1)
    assert not result.tied
    assert "Best: more. To apply it:\n    model = build(); model = methods['more'](model)\n" in str(
        result
    )


@pytest.mark.parametrize("second", [[5, 5.1, 5.2], [5.1, 4.9, 5.2]])
def test_methods_that_help_equally_tie(second):
    result = comparison({"baseline": [0] * 3, "a": [5, 5.1, 5.2], "b": second, "c": [1, 1.1, 1.2]})
    assert (result.best, result.tied) == ("a", ["b"])
    assert "These tie: a; b." in str(result) and "Best" not in str(result)


def test_seeds_that_all_gave_the_same_run_show_nothing():
    result = comparison({"baseline": [0.5] * 5, "a": [0.6] * 5}, step=0.01)
    assert result.best is None and "every seed gave the same run" in str(result)


def test_rounding_is_no_gain():
    scores = np.array([0.5, 0.6, 0.7])
    assert comparison({"baseline": scores, "a": scores + 1e-7}).gains["a"] == (0, 0, 0)


def test_a_method_that_diverged_once_is_worst_but_not_shown_to_harm():
    result = comparison({"baseline": [0, 0.1, 0], "a": [9, 9, np.nan]})
    assert result.gains["a"].mean == -np.inf and "cannot tell (1 of 3 diverged)" in str(result)


def test_names_stay_text():
    name = r"<b>$\bad$</b>"
    result = comparison({"baseline": [0, 0], name: [1, 1.01]})
    ax = result.plot(Figure().subplots())
    ax.figure.draw_without_rendering()  # would fail if the name were read as TeX
    assert ax.get_yticklabels()[0].get_text().startswith(name)
    assert list(ax.lines[1].get_xdata()) == [1, 1.01]
