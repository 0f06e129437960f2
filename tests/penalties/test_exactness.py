"""Values and gradients against the naive float64 reference."""

import functools

import numpy as np
import pytest
from keras import ops

import keras_cdm
from keras_cdm import _backend
from tests import reference
from tests.helpers import (
    BACKEND,
    FUNCTIONS,
    REFERENCES,
    USUAL_MODE,
    assert_close,
    eager_backend,
    every_mode,
    every_penalty,
    only_on,
    sample,
    supervised,
    to_numpy,
    value_and_gradient,
)

# Tall with few classes, tall with many, and wide enough to take the N×N side.
SHAPES = [(26, 8, 3), (26, 8, 9), (7, 68, 3)]


def check(name, x, labels, mode=USUAL_MODE, weights=None):
    kwargs = {} if weights is None else {"sample_weight": weights.astype("float32")}
    value, gradient = value_and_gradient(FUNCTIONS[name], x, labels, mode, **kwargs)
    x = x.astype("float64")
    assert_close(value, REFERENCES[name](x, labels, weights))
    assert_close(gradient, reference.gradient(REFERENCES[name], x, labels, weights))


def check_large(name, x, labels, mode=USUAL_MODE, tolerance=1e-4):
    """Along random directions, as every entry would take the reference too long."""
    value, gradient = value_and_gradient(FUNCTIONS[name], x, labels, mode)
    x = x.astype("float64")
    assert_close(value, REFERENCES[name](x, labels), tolerance)
    directions = np.random.default_rng(0).normal(size=(4, *x.shape))
    slopes = [reference.slope(REFERENCES[name], x, direction, labels) for direction in directions]
    # A random slope's expected size is the gradient's norm, so this estimates the relative error.
    missed = (directions * gradient).sum(axis=(1, 2)) - slopes
    assert np.sqrt(np.mean(missed**2)) < tolerance * np.linalg.norm(gradient)


def distort(x, labels, kind):
    x = x.astype("float64")
    if kind == "separated":
        x += 1e3 * np.random.default_rng(1).normal(size=(labels.max() + 1, x.shape[1]))[labels]
    elif kind == "rank one":
        x = x[:, :1] * np.random.default_rng(1).normal(size=x.shape[1])
    elif kind == "offset":
        x += 1e3
    elif kind == "several outliers":
        x[:, [1, 2, 5]] *= [1e4, 1e2, 10]
    elif kind.startswith("outlier"):
        x[:, 3] *= float(kind.split()[1])
    else:
        x *= float(kind.split()[1])
    return x.astype("float32")


DISTORTIONS = [
    "separated",
    "offset",
    "rank one",
    "outlier 30",
    "outlier 1e3",
    "outlier 1e5",
    "several outliers",
]


@every_penalty
@every_mode
def test_every_shape(name, mode):
    for shape in SHAPES:
        check(name, *sample(*shape), mode)


@every_penalty
@pytest.mark.parametrize("shape", SHAPES)
def test_sample_weights(name, shape):
    weights = np.random.default_rng(0).integers(0, 5, shape[0]) / 2
    check(name, *sample(*shape), weights=weights)


@supervised
@every_mode
def test_soft_and_one_hot_labels(name, mode):
    for size, units, classes in [(26, 8, 12), (10, 8, 40), (7, 68, 3)]:
        x, ids = sample(size, units)
        one_hot = np.eye(classes, dtype="float32")[ids]
        mixed = 0.7 * one_hot + 0.3 * one_hot[::-1]
        multi_hot = np.maximum(one_hot, np.roll(one_hot, 1, axis=0))
        multi_hot[0] = 0
        for labels in (one_hot, 0.9 * one_hot + 0.1 / classes, mixed, multi_hot):
            check(name, x, labels, mode)


@supervised
@pytest.mark.parametrize("classes", [3, 40])
def test_weighted_soft_labels_with_an_outlier(name, classes):
    x, ids = sample(10, 68)
    labels = (0.8 * np.eye(classes)[ids] + 0.2 / classes).astype("float32")
    check(name, distort(x, ids, "outlier 1e3"), labels, weights=np.arange(10.0))


@pytest.mark.parametrize("name", ["cdm", "logdet", "decov"])
@pytest.mark.parametrize("kind", [*DISTORTIONS, "scale 1e-6", "scale 1e6"])
def test_awkward_activations(name, kind):
    for shape in SHAPES:
        x, labels = sample(*shape)
        check(name, distort(x, labels, kind), labels)


@every_mode
@pytest.mark.parametrize("shape", [(128, 512, 10), (600, 64, 10), (32, 512, 25)])
def test_cdm_at_full_size(shape, mode):
    x, labels = sample(*shape)
    for kind in [*DISTORTIONS, "scale 1", "scale 1e-12", "scale 1e12"]:
        rows = distort(x, labels, kind)
        value, gradient = value_and_gradient(FUNCTIONS["cdm"], rows, labels, mode)
        expected = reference.cdm(rows.astype("float64"), labels)
        # A difference of logarithms is 0 when the two S are equal, so compare their ratio too.
        assert value == pytest.approx(expected, rel=1e-4, abs=1e-5), kind
        assert_close(gradient, reference.cdm_gradient(rows.astype("float64"), labels))


@pytest.mark.parametrize("name", ["logdet", "decov"])
@pytest.mark.parametrize("shape", [(128, 300, 10), (600, 64, 10)])
@pytest.mark.parametrize("kind", [*DISTORTIONS, "scale 1"])
def test_others_at_full_size(name, shape, kind):
    x, labels = sample(*shape)
    check_large(name, distort(x, labels, kind), labels)


@supervised
@every_mode
def test_scattered_ids_in_a_batch_large_enough_to_sort(name, mode):
    x, labels = sample(300, 8, 7)
    labels[:9] = -1
    check_large(name, x, 1000 * labels, mode)


def test_distant_classes_cost_one_hot_labels_no_precision():
    x, ids = sample(26, 8)
    check("cdm", distort(x, ids, "separated"), np.eye(3, dtype="float32")[ids])


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@every_penalty
@eager_backend
def test_only_the_ratios_of_the_weights_matter_to_a_function(name, scale):
    x, labels = sample(26, 8)
    weights = np.arange(1, 27, dtype="float32")
    value = FUNCTIONS[name](x, labels, sample_weight=scale * weights)
    assert_close(to_numpy(value), REFERENCES[name](x.astype("float64"), labels, weights))


def test_a_dominant_unit_does_not_hide_the_others_in_a_wide_batch():
    x, labels = sample(7, 68)
    x[:, 40] *= 1e4
    check("decov", x, labels)


@pytest.mark.parametrize("name", ["cdm", "decov"])
def test_units_that_tie_for_the_top_are_each_counted_once(name):
    x, labels = sample(7, 4)
    check(name, np.tile(x, 17), labels)


def rounded_to_tf32(tensor):
    mantissa, exponent = np.frexp(ops.convert_to_numpy(tensor))
    return ops.convert_to_tensor(np.ldexp(np.round(mantissa * 2**11), exponent - 11), "float32")


@every_penalty
@pytest.mark.skipif(BACKEND == "jax", reason="JAX is asked for float32 products")
def test_products_that_round_their_inputs_to_tf32(name, monkeypatch):
    def check_all():
        for shape in [(64, 32, 2), (32, 128, 2), (32, 128, 10)]:
            x, ids = sample(*shape)
            one_hot = np.eye(shape[2], dtype="float32")[ids]
            for labels in (
                ids,
                0.9 * one_hot + 0.1 / shape[2],
                0.7 * one_hot + 0.3 * one_hot[::-1],
            ):
                for kind in ("scale 1", "separated", "outlier 1e3")[:: 2 if shape[2] == 2 else 1]:
                    check_large(name, distort(x, ids, kind), labels, "eager", tolerance=1e-3)

    monkeypatch.setattr(_backend, "matmul", lambda a, b: rounded_to_tf32(a) @ rounded_to_tf32(b))
    if name in ("cdm", "logdet"):
        with pytest.raises(AssertionError):
            check_all()
    monkeypatch.setattr(_backend, "rounds_products", lambda _: True)
    check_all()


@pytest.mark.parametrize(
    "sizes, units, strength",
    [
        ([8, 8], 64, 1 / 14),
        ([2] * 20, 80, 1 / 20),
        ([4] * 10, 4, 1 / 140),
        ([28, 4], 64, 0.5436**2 / 14),  # that is the entropy of an eighth, in bits
    ],
)
def test_logdet_is_weaker_for_many_classes_narrow_layers_and_rare_classes(sizes, units, strength):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    x = sample(len(labels), units)[0].astype("float64")
    mix, within = (
        np.eye(units) + 32 * c / x.var(axis=0).sum() for c in reference.covariances(x, labels)
    )
    expected = strength * np.log(np.linalg.det(within) / np.linalg.det(mix))
    actual = keras_cdm.logdet_cdm_penalty(x.astype("float32"), labels, trim=None)
    assert_close(to_numpy(actual), expected, 1e-3)


@pytest.mark.parametrize("trim", [None, 1.5])
def test_trimming_keeps_a_wrong_label_from_pulling(trim):
    x, labels = sample(26, 8)
    x += 30 * np.eye(3, 8, dtype="float32")[labels]
    labels[0] = (labels[0] + 1) % 3
    penalty = functools.partial(keras_cdm.logdet_cdm_penalty, trim=trim)
    value, gradient = value_and_gradient(penalty, x, labels)
    assert_close(value, reference.logdet(x.astype("float64"), labels, trim=trim))
    assert gradient[0].any() == (trim is None)


def test_trimming_spares_a_small_class_that_is_merely_wide():
    labels = (np.arange(128) < 13).astype("int32")
    x = np.random.default_rng(0).normal(size=(128, 64)) * (1 + labels[:, None]) + labels[:, None]
    value, gradient = value_and_gradient(FUNCTIONS["logdet"], x.astype("float32"), labels)
    assert gradient[:13].any(axis=1).all()
    assert value == pytest.approx(reference.logdet(x, labels, trim=None), rel=0.05)


@supervised
@pytest.mark.parametrize("shape", [(24, 8), (7, 68)])
@pytest.mark.parametrize("classes", [3, 100])
def test_soft_labels_that_are_nearly_hard(name, shape, classes):
    x, ids = sample(*shape)
    x += 30 * np.random.default_rng(1).normal(size=(3, shape[1])).astype("float32")[ids]
    check(name, x, (0.995 * np.eye(classes)[ids] + 0.005 / classes).astype("float32"))


@only_on("torch")
@every_penalty
def test_torch_autocast_costs_no_precision(name):
    import torch

    with torch.autocast("cpu", torch.bfloat16):
        check(name, *sample(10, 24))


@pytest.mark.parametrize("units", [2, 3, 13])
def test_edm_takes_any_width(units):
    check("edm", *sample(26, units))


def test_edm_with_a_large_offset():
    x, labels = sample(26, 64)
    check("edm", x + np.float32(1e4), labels)


def test_the_references_two_gradients_agree():
    x, labels = sample(10, 6)
    x = x.astype("float64")
    assert_close(
        reference.cdm_gradient(x, labels), reference.gradient(reference.cdm, x, labels), 1e-9
    )


def test_decov_equals_chainers_value():
    x = np.maximum(np.random.RandomState(0).randn(128, 100), 0)
    assert_close(to_numpy(keras_cdm.decov_penalty(x)), 4.19234161255113, 1e-5)


@only_on("tensorflow")
@pytest.mark.parametrize("name", ["cdm", "decov", "edm"])
def test_float64_keeps_its_precision(name):
    for shape in SHAPES:
        x, labels = sample(*shape)
        x = x.astype("float64")
        assert_close(FUNCTIONS[name](x, labels).numpy(), REFERENCES[name](x, labels), 1e-11)


@only_on("tensorflow")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_xla_compiles_more_rows_than_units_when_the_batch_size_is_unknown(name):
    x, labels = sample(100, 70)
    xla, graph = (value_and_gradient(FUNCTIONS[name], x, labels, mode) for mode in ("xla", "graph"))
    assert_close(xla[1], graph[1])
