"""Every form that a batch comes in, and batches that have no penalty."""

import functools

import keras
import numpy as np
import pytest
from keras import ops

import keras_cdm
from tests import reference
from tests.helpers import (
    BACKEND,
    FUNCTIONS,
    LAYERS,
    REFERENCES,
    A,
    P,
    Y,
    added_loss,
    assert_close,
    call,
    eager_backend,
    every_mode,
    every_penalty,
    sample,
    supervised,
    to_numpy,
    value_and_gradient,
)

CDM = FUNCTIONS["cdm"]
LABEL_FORMS = {
    **{dtype: Y.astype(dtype) for dtype in ["int64", "uint8", "bool", "float16", "float64"]},
    "large uint32": np.array([0, 0, 2**32 - 9, 2**32 - 9], "uint32"),
    "column": Y[:, None],
    "one-hot": np.eye(2)[Y],
    "one-hot bool": np.eye(5, dtype=bool)[Y],
    "scaled rows": 3 * np.eye(2, dtype="int32")[Y],
    "sparse ids": np.array([7, 7, 2000000, 2000000]),
}


@every_mode
@pytest.mark.parametrize("form", LABEL_FORMS)
def test_label_forms(form, mode):
    assert_close(value_and_gradient(CDM, A, LABEL_FORMS[form], mode)[0], P)


@pytest.mark.skipif(BACKEND == "jax", reason="JAX narrows integers to 32 bits on arrival")
def test_ids_beyond_32_bits():
    assert_close(to_numpy(CDM(A, np.array([2**40, 2**40, 2**41, 2**41]))), P)


def test_lists_and_integer_activations():
    assert_close(to_numpy(CDM(A.astype(int).tolist(), Y.tolist())), P)


@every_mode
def test_scale_and_offset(mode):
    for x in (A * 1e-12, A * 1e12, A * 1e38, A * 1e-30, A + 1000):
        value, gradient = value_and_gradient(CDM, x, Y, mode)
        assert_close(value, P)
        assert np.isfinite(gradient).all()


@every_mode
def test_float16(mode):
    x = (200 * A).astype("float16")
    value, gradient = value_and_gradient(CDM, x, Y, mode)
    assert_close(value, P)
    assert_close(gradient, reference.cdm_gradient(x.astype("float64"), Y), 1e-3)


@every_penalty
@pytest.mark.parametrize("space", [(5,), (3, 2), (2, 3, 2)])
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_maps_are_averaged(name, space, data_format):
    maps = np.random.default_rng(0).normal(size=(10, *space, 8)).astype("float32")
    labels = np.arange(10) % 3
    rows = maps.reshape(10, -1, 8).mean(axis=1, dtype="float64")
    naive = (
        functools.partial(reference.logdet, layer=True) if name == "logdet" else REFERENCES[name]
    )
    expected = reference.gradient(naive, rows, labels) / np.prod(space)
    expected = np.broadcast_to(expected.reshape(10, *[1] * len(space), 8), maps.shape)
    if data_format == "channels_first":
        maps, expected = np.moveaxis(maps, -1, 1), np.moveaxis(expected, -1, 1)
    loss = added_loss(LAYERS[name](1.0, data_format=data_format))
    value, gradient = value_and_gradient(loss, maps, labels)
    assert_close(value, REFERENCES[name](rows, labels))
    assert_close(gradient, expected)


@every_mode
def test_half_precision_maps_are_averaged_in_float32(mode):
    maps = (100 + np.random.default_rng(0).normal(size=(10, 4, 4, 8))).astype("float16")
    labels = np.arange(10) % 3
    expected = reference.cdm(maps.mean(axis=(1, 2), dtype="float64"), labels)
    assert_close(value_and_gradient(CDM, maps, labels, mode)[0], expected)


@pytest.mark.skipif(BACKEND == "tensorflow", reason="its tape does not show what it keeps")
@every_penalty
def test_no_float32_copy_of_a_half_map_is_kept(name):
    maps, labels = ops.ones((4, 6, 6, 4), "float16"), ops.convert_to_tensor(Y)
    if BACKEND == "jax":
        import jax

        kept = jax.tree.leaves(
            jax.eval_shape(lambda x: jax.vjp(lambda x: FUNCTIONS[name](x, labels), x)[1], maps)
        )
    else:
        import torch

        kept = []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            FUNCTIONS[name](maps.requires_grad_(), labels)
    assert kept and not [x for x in kept if len(x.shape) == 4 and "16" not in str(x.dtype)]


@every_mode
@supervised
def test_unlabelled_and_weightless_rows_have_no_influence(name, mode):
    x = np.concatenate([[[3e38, np.nan]], A, [[-np.inf, 7]]]).astype("float32")
    expected = REFERENCES[name](A.astype("float64"), Y)
    ids = np.array([-1, *Y, -5])
    weights = np.array([0, 2, 2, 2, 2, 0], "float32")
    for labels, kwargs in [
        (ids, {}),
        ((ids[:, None] == [0, 1]).astype("float32"), {}),
        (np.array([0, *Y, 1]), {"sample_weight": weights}),
    ]:
        value, gradient = value_and_gradient(FUNCTIONS[name], x, labels, mode, **kwargs)
        assert_close(value, expected)
        assert np.isfinite(gradient).all() and not gradient[[0, -1]].any()


@pytest.mark.parametrize(
    "label, weight, expected",
    [
        (0.5, 0, P),
        (0.5, 1, 0),
        ([np.nan, 9], 0, P),
        ([-1, -1], 1, P),  # unlabelled
        ([-0.5, 1], 1, 0),
        ([0.5, 1.1], 1, 0),
    ],
)
@eager_backend
def test_a_label_that_is_no_class_spoils_the_batch_only_if_its_row_counts(label, weight, expected):
    labels = np.array([*(np.eye(2)[Y] if np.ndim(label) else Y), label], "float32")
    value = CDM(np.vstack([A, [[5, -7]]]), labels, sample_weight=[1, 1, 1, 1, weight])
    assert to_numpy(value) == pytest.approx(expected, rel=1e-5)


@every_penalty
@pytest.mark.parametrize("weighted", [False, True])
def test_masked_steps_are_left_out_and_the_mask_passes_on(name, weighted):
    x = np.random.default_rng(0).normal(size=(9, 4, 8)).astype("float32")
    lengths, labels = np.array([1, 2, 3, 4, 4, 3, 2, 1, 0]), np.arange(9) % 2
    x[np.arange(4) >= lengths[:, None]] = 99
    inputs = [keras.Input((4, 8)), keras.Input(()), keras.Input(())]
    kwargs = {"sample_weight": inputs[2]} if weighted else {}
    kept = call(LAYERS[name](1.0), keras.layers.Masking(99)(inputs[0]), inputs[1], **kwargs)
    model = keras.Model(inputs, [keras.layers.GlobalAveragePooling1D()(kept), *inputs[1:]])
    weights = np.arange(1.0, 10)
    pooled = model([x, labels, weights], training=True)[0]
    rows = np.array(
        [row[:n].mean(axis=0, dtype="float64") for row, n in zip(x[:8], lengths[:8], strict=True)]
    )
    assert_close(to_numpy(pooled)[:8], rows)
    expected = REFERENCES[name](rows, labels[:8], weights[:8] if weighted else None)
    assert_close(to_numpy(model.losses[0]), expected)


@every_mode
def test_masked_steps_get_no_gradient(mode):
    x = np.stack([A, A, np.full_like(A, 1e30)], axis=1)
    mask = np.tile([True, True, False], (4, 1))
    value, gradient = value_and_gradient(CDM, x, Y, mode, mask=mask)
    assert_close(value, P)
    assert_close(gradient[:, 0], reference.cdm_gradient(A.astype("float64"), Y) / 2)
    assert not gradient[:, 2].any()


@every_mode
@supervised
@pytest.mark.parametrize("units", [2, 7])
def test_undefined_batches_give_zero(name, mode, units):
    x = sample(4, units)[0]
    one_live_unit = np.where(np.arange(units) == 1, x, np.float32(0.1))
    batches = [
        (x, [0, 1, 2, 3]),
        (x, [0, 0, 0, 0]),
        (x, [-1] * 4),
        (x[:1], [0]),
        (x[:0], Y[:0]),
        (0 * x, Y),
    ]
    if name == "cdm":  # the log-det form needs no pair of units, and no spread within classes
        batches += [(x[:, :1], Y), (one_live_unit, Y), (x[Y], Y)]
    for rows, labels in batches:
        value, gradient = value_and_gradient(FUNCTIONS[name], rows, labels, mode)
        assert value == 0 and not gradient.any(), (rows, labels)


@every_mode
@pytest.mark.parametrize("name", ["decov", "edm"])
def test_unsupervised_penalties_of_trivial_batches(name, mode):
    x = sample(4, 8)[0]
    for rows in (x[:1], x[:0], 0 * x, x * (np.arange(8) == 1).astype("float32")):
        value, gradient = value_and_gradient(FUNCTIONS[name], rows, Y[: len(rows)], mode)
        assert value == 0 and not gradient.any()


@every_mode
def test_one_pair_is_enough(mode):
    labels = np.array([0, 1, 1, 3])
    value, _ = value_and_gradient(added_loss(LAYERS["cdm"](1.0)), A, labels, mode)
    assert_close(value, reference.cdm(A.astype("float64"), labels))


@supervised
def test_a_nearly_identical_pair_causes_no_gradient_spike(name):
    x, _ = sample(16, 24)
    labels = np.array([0, *range(15)])
    loss = added_loss(LAYERS[name](1.0))
    ordinary = np.linalg.norm(value_and_gradient(loss, x, labels)[1])
    difference = x[1] - x[0]
    for closeness in 0.5 ** np.arange(1, 22):
        x[1] = x[0] + closeness * difference
        assert np.linalg.norm(value_and_gradient(loss, x, labels)[1]) < 10 * ordinary


@supervised
@pytest.mark.parametrize("classes", [8, 100])
def test_smoothing_gives_no_row_a_classmate(name, classes):
    x, _ = sample(8, 24)
    loss = added_loss(LAYERS[name](1.0))
    for ids, skipped in [(np.arange(8), True), (np.zeros(8, int), True), (np.arange(8) % 7, False)]:
        labels = (0.9 * np.eye(classes)[ids] + 0.1 / classes).astype("float32")
        value, gradient = value_and_gradient(loss, x, labels)
        assert (value == 0 and not gradient.any()) == skipped


@every_mode
def test_classes_of_identical_rows_are_not_a_gradient_spike(mode):
    x, labels = sample(21, 8)
    value, gradient = value_and_gradient(CDM, x[labels], labels, mode)
    assert value == 0 and not gradient.any()


def test_well_separated_classes_are_not_mistaken_for_such_a_pair():
    x = A + 1000 * Y[:, None].astype("float32")
    value, gradient = value_and_gradient(added_loss(LAYERS["cdm"](1.0)), x, Y)
    assert_close(value, reference.cdm(x.astype("float64"), Y))
    assert_close(gradient, reference.cdm_gradient(x.astype("float64"), Y))


@every_mode
@every_penalty
def test_nan_in_nan_out(name, mode):
    loss = added_loss(keras_cdm.CDMRegularization() if name == "cdm" else LAYERS[name]())
    for size in (4, 12):
        for bad in (np.nan, np.inf):
            x, labels = sample(size, 8)
            x[2, 3] = bad
            for ids in (labels, np.arange(size)):
                assert np.isnan(value_and_gradient(loss, x, ids, mode)[0])


def test_logdet_is_finite_on_any_finite_batch():
    for shape in [(26, 8), (10, 24)]:
        x, labels = sample(*shape)
        extremes = [np.sign(x) * 3.4e38, x * 1e-37, x * 1e-44, x[labels], x[:, :1] + 0 * x]
        extremes.append(x * np.logspace(-30, 30, shape[1]))
        for rows in extremes:
            value, gradient = value_and_gradient(
                FUNCTIONS["logdet"], rows.astype("float32"), labels
            )
            assert np.isfinite(value) and np.isfinite(gradient).all()


@every_penalty
def test_upstream_gradients_scale_the_penalty(name):
    x, labels = sample(10, 24)
    value, gradient = value_and_gradient(FUNCTIONS[name], x, labels)
    squared = value_and_gradient(lambda *batch: ops.square(FUNCTIONS[name](*batch)), x, labels)
    assert_close(squared[1], 2 * value * gradient)
