"""Seeded invariances."""

import numpy as np
import pytest

from tests.helpers import FUNCTIONS, assert_close, eager_backend, sample, value_and_gradient

pytestmark = [
    eager_backend,
    pytest.mark.parametrize("name", ["cdm", "logdet", "decov"]),
    pytest.mark.parametrize("shape", [(26, 24), (10, 68)]),
]


def draws(name, shape):
    for seed in range(5):
        random = np.random.default_rng(seed)
        x, labels = sample(*shape, classes=int(random.integers(2, 6)), seed=seed)
        yield random, x, labels, *value_and_gradient(FUNCTIONS[name], x, labels)


def assert_result(name, x, labels, value, gradient, **kwargs):
    actual = value_and_gradient(FUNCTIONS[name], x.astype("float32"), labels, **kwargs)
    assert_close(actual[0], value)
    assert_close(actual[1], gradient)


def test_scale(name, shape):
    degree = 4 if name == "decov" else 0
    for random, x, labels, value, gradient in draws(name, shape):
        scale = -(10 ** random.uniform(-6, 6))
        assert_result(
            name, scale * x, labels, value * scale**degree, gradient * scale ** (degree - 1)
        )


def test_shift(name, shape):
    for random, x, labels, value, gradient in draws(name, shape):
        assert_result(name, x + random.uniform(-50, 50, shape[1]), labels, value, gradient)


def test_order_of_rows_and_units(name, shape):
    for random, x, labels, value, gradient in draws(name, shape):
        rows, units = map(random.permutation, shape)
        assert_result(name, x[rows][:, units], labels[rows], value, gradient[rows][:, units])


def test_renaming_classes(name, shape):
    for random, x, labels, value, gradient in draws(name, shape):
        assert_result(name, x, random.choice(2**30, 6, replace=False)[labels], value, gradient)


def test_dead_units_switch_the_side_but_not_the_result(name, shape):
    for _, x, labels, value, gradient in draws(name, shape):
        extra = [(0, 0), (0, 50)]
        assert_result(name, np.pad(x, extra), labels, value, np.pad(gradient, extra))


def test_repeating_rows_switches_the_side_but_not_the_result(name, shape):
    for _, x, labels, value, gradient in draws(name, shape):
        repeated = np.tile(gradient, (8, 1)) / 8
        assert_result(name, np.tile(x, (8, 1)), np.tile(labels, 8), value, repeated)
