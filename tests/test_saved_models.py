"""Files in tests/saved were written by a release, and must open in every later one.

Never rewrite them. For a new format, add a folder with `python -m tests.test_saved_models DIR`,
on TensorFlow and the oldest supported Keras. Older Keras cannot read a newer one's files, and on
torch it saves an optimizer class that no other backend can run.
"""

import inspect
import json
import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_cdm
from tests import reference
from tests.helpers import LAYERS, REFERENCES, call, eager_backend, every_layer, run_python
from tests.models import LABELS, Subclassed, X, cdm, classifier, compiled, convolutional, fit

SAVED = Path(__file__).parent / "saved"
ARGUMENTS = {
    "cdm": {"factor": 0.25, "floor": -0.5},
    "logdet": {"factor": 0.125, "trim": 2.0},
    "decov": {"factor": 0.5},
    "edm": {"factor": 0.75, "groups": 2},
}
SHARED = {"data_format": "channels_first", "synchronized": False}


def outcome(model, x, labels):
    """Predictions, then two more steps of training, which need the optimizer's state too."""
    inputs = [x, labels] if len(getattr(model, "inputs", ())) == 2 else x
    predictions = model.predict(inputs, verbose=0).tolist()
    history = model.fit(
        inputs, labels, batch_size=len(x), epochs=2, shuffle=False, verbose=0
    ).history
    return {"predictions": predictions, **history}


def released(*kinds):
    paths = [path for path in sorted(SAVED.glob("*/*.keras")) if path.stem in kinds]
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parent.name}/{x.stem}")


def read(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    x, labels = np.array(expected.pop("x"), "float32"), np.array(expected.pop("labels"))
    return keras.saving.load_model(path), x, labels, expected


@released("sequential", "functional", "named", "normalized")
@eager_backend
def test_released_files_of_the_default_load_and_resume(path):
    model, x, labels, expected = read(path)
    [(site, layer)] = model.regularizers.items()
    assert site == "features" and type(layer) is keras_cdm.PrototypeRegularization
    rows = keras.Model(model.inputs[0], model.get_layer("features").output).predict(x, verbose=0)
    assert_resumes(model, layer, rows, x, labels, expected)


@released("dense", "blocks", "subclassed", "stateful_by_hand")
def test_released_files_keep_the_layers_state(path):
    model, x, labels, expected = read(path)
    state = expected.pop("state")
    assert state_of(model) == state and all(np.any(array) for array in state.values())
    actual = outcome(model, x, labels)
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose(actual["predictions"], expected["predictions"], rtol=1e-4, atol=1e-6)
    # A later release may change the formulas, but not the task's loss or the factors.
    task_losses = [
        logs["loss"][0] - 4 * sum(logs[f"{name}_penalty"][0] for name in state)
        for logs in (actual, expected)
    ]
    np.testing.assert_allclose(*task_losses, rtol=1e-4)


def state_of(model):
    """The prototypes or the means of each layer that has them."""
    layers = [*getattr(model, "regularizers", {}).values(), *model.layers]
    layers = [x for x in layers if isinstance(x, keras_cdm.layers.Regularization)]
    return {x.name: x.weights[1].numpy().tolist() for x in layers if len(x.weights) > 1}


def assert_resumes(model, layer, rows, x, labels, expected):
    prototypes = layer.prototypes.numpy()
    penalty = layer.strength / 4 * reference.prototype(rows, labels, prototypes)[0]
    actual, key = outcome(model, x, labels), f"{layer.name}_penalty"
    assert actual.keys() == expected.keys() and prototypes.any()
    np.testing.assert_allclose(actual["predictions"], expected["predictions"], rtol=1e-4, atol=1e-6)
    # The formula has changed since, but the factor and the task's loss have not.
    task_loss = expected["loss"][0] - layer.factor * expected[key][0]
    np.testing.assert_allclose(actual[key][0], penalty, rtol=1e-4)
    np.testing.assert_allclose(actual["loss"][0], task_loss + layer.factor * penalty, rtol=1e-4)


@eager_backend
def test_a_released_file_in_the_legacy_format_loads_and_saves_again(tmp_path):
    model, x, labels, expected = read(SAVED / "2" / "legacy.h5")
    model.save(tmp_path / "again.h5")
    model = compiled(keras.saving.load_model(tmp_path / "again.h5", compile=False))
    layer = model.get_layer("prototypes")
    rows = keras.Model(model.inputs[0], layer.input[0]).predict(x, verbose=0)
    assert_resumes(model, layer, rows, x, labels, expected)


@pytest.mark.parametrize("kind", ["dense", "convolutional"])
@eager_backend
def test_released_weight_files_load_into_the_default(kind):
    body = [keras.layers.Flatten(), keras.layers.Dense(9, "tanh")]
    if kind == "convolutional":
        body = [*(keras.layers.Conv1D(32, 1) for _ in range(3)), keras.layers.GlobalAvgPool1D()]
    model = keras.Sequential([keras.Input((4, 3)), *body, keras.layers.Dense(3, "softmax")])
    trainer = compiled(keras_cdm.attach(model))
    trainer.optimizer.build(trainer.trainable_variables)
    trainer.load_weights(SAVED / "2" / f"{kind}_weights.weights.h5")
    assert trainer.optimizer.iterations.numpy() == 2
    if kind == "convolutional":  # the file's prototypes are those before the head
        assert [x.prototypes.numpy().any() for x in trainer.regularizers.values()] == [False, True]
    expected = json.loads((SAVED / "2" / f"{kind}_weights.json").read_text())
    actual = outcome(trainer, np.array(expected["x"], "float32"), np.array(expected["labels"]))
    np.testing.assert_allclose(actual["predictions"], expected["predictions"], rtol=1e-4, atol=1e-6)


@released("attached", "hand_built")
def test_released_files_load_and_resume(path):
    model, x, labels, expected = read(path)
    layers = getattr(model, "regularizers", {}).values() or map(model.get_layer, ARGUMENTS)
    for layer in layers:
        assert (ARGUMENTS[layer.name] | SHARED).items() <= layer.get_config().items()
    predicted = naive_outcome(model, x, labels)
    actual = outcome(model, x, labels)
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose(actual["predictions"], expected["predictions"], rtol=1e-4, atol=1e-6)
    # The log-det formula may have changed since, and with it all but the first step of the others.
    for name in ARGUMENTS:
        key = f"{name}_penalty"
        np.testing.assert_allclose(actual[key], predicted[name], rtol=2e-4, atol=1e-6, err_msg=key)
        if name != "logdet":
            np.testing.assert_allclose(actual[key][0], expected[key][0], rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(actual["loss"], predicted["loss"], rtol=1e-4)


def naive_outcome(model, x, labels):
    """The two steps of `outcome` in float64, from the loaded weights and the saved momentum."""
    shapes = [weight.shape for weight in model.trainable_weights]
    weights, momentum = (
        np.concatenate([variable.numpy().ravel() for variable in variables]).astype("float64")
        for variables in (model.trainable_weights, model.optimizer.variables[2:])
    )
    assert momentum.any()

    def terms(weights):
        parts = np.split(weights, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
        parts = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        hidden, values, loss = x, {}, 0
        for number, (name, options) in enumerate(ARGUMENTS.items()):
            hidden = np.tanh(hidden @ parts[2 * number] + parts[2 * number + 1])
            extra = {key: options[key] for key in options.keys() & {"trim", "groups"}}
            extra |= {"layer": True} if name == "logdet" else {}
            values[name] = REFERENCES[name](hidden.mean(axis=2), labels, **extra)
            floored = values[name].real < options.get("floor", -np.inf)
            loss = loss + options["factor"] * (options["floor"] if floored else values[name])
        odds = np.exp(hidden.reshape(len(x), -1) @ parts[-2] + parts[-1])
        task_loss = -np.log(odds[np.arange(len(x)), labels] / odds.sum(axis=1)).mean()
        return {**values, "loss": loss + task_loss}

    first = terms(weights)
    gradient = reference.gradient(lambda weights: terms(weights)["loss"], weights)
    second = terms(weights + 0.9 * momentum - 0.05 * gradient)
    return {key: [first[key], second[key]] for key in first}


@pytest.mark.slow
@eager_backend
def test_every_kind_of_file_opens_and_resumes_in_a_new_process(tmp_path):
    """Keras treats a class differently once a process has made one."""
    expected = {}
    for name, (model, x) in kinds().items():
        fit(model, x)
        model.save(tmp_path / f"{name}.keras")
        if name in ("sequential", "by hand"):
            (tmp_path / f"{name}.pickle").write_bytes(pickle.dumps(model))
        expected[name] = fit(model, x)
    code = f"""
import json, pathlib, pickle
import keras, keras_cdm
from tests.models import LABELS, X, fit
results = {{}}
for path in sorted(pathlib.Path({str(tmp_path)!r}).iterdir(), reverse=True):
    is_pickle = path.suffix == ".pickle"
    model = pickle.loads(path.read_bytes()) if is_pickle else keras.saving.load_model(path)
    results[path.name] = fit(model, [X, LABELS] if path.stem == "by hand" else X)
for path in pathlib.Path({str(SAVED)!r}).glob("*/*.keras"):
    assert keras.saving.load_model(path).optimizer.iterations.numpy() == 2
print(json.dumps(results))
"""
    results = json.loads(run_python("-c", code).splitlines()[-1])
    assert len(results) == len(expected) + 2
    for name, history in results.items():
        assert history == {
            key: pytest.approx(v, rel=1e-3) for key, v in expected[Path(name).stem].items()
        }, name


def kinds():
    def sequential(**options):
        hidden = keras.layers.Dense(8, "tanh", name="hidden", **options)
        return keras.Sequential([keras.Input((6,)), hidden, keras.layers.Dense(3, "softmax")])

    models = {
        "sequential": keras_cdm.attach(sequential(), {"hidden": cdm()}),
        "functional": keras_cdm.attach(classifier()),
        "nested": keras_cdm.attach(keras.Sequential([keras.Input((6,)), sequential()])),
        "subclassed": keras_cdm.attach(Subclassed()),
        "blocks": keras_cdm.attach(convolutional()),
        "by hand": classifier(cdm()),
    }
    keras.config.set_dtype_policy("mixed_float16")
    models["mixed"] = keras_cdm.attach(classifier())
    keras.config.set_dtype_policy("float32")
    return {k: (compiled(m), [X, LABELS] if k == "by hand" else X) for k, m in models.items()}


@every_layer
def test_configs_store_every_argument(name):
    stateful = {"factor": 3, "sigmoid": True} | ({"classes": 7} if name == "prototypes" else {})
    arguments = ARGUMENTS.get(name, stateful) | SHARED
    layer = LAYERS[name](**arguments)
    config = layer.get_config()
    parameters = inspect.signature(type(layer).__init__).parameters.keys() - {"self", "kwargs"}
    assert parameters <= config.keys() and arguments.items() <= config.items()
    assert type(layer).from_config(config).get_config() == config


def write(folder):
    folder.mkdir()
    keras.utils.set_random_seed(0)
    x, labels = (
        np.random.default_rng(0).normal(size=(12, 4, 3)).round(2).astype("float32"),
        np.arange(12) % 3,
    )
    models = {}
    for kind in ("hand_built", "attached"):
        layers = {name: LAYERS[name](**ARGUMENTS[name], **SHARED, name=name) for name in ARGUMENTS}
        inputs = [keras.Input((4, 3)), keras.Input(())]
        hidden = inputs[0]
        for name, layer in layers.items():
            hidden = keras.layers.Dense(3, "tanh", name=f"before_{name}")(hidden)
            hidden = call(layer, hidden, inputs[1]) if kind == "hand_built" else hidden
        outputs = keras.layers.Dense(3, "softmax")(keras.layers.Flatten()(hidden))
        if kind == "hand_built":
            models[kind] = keras.Model(inputs, outputs)
        else:
            sites = {f"before_{name}": layer for name, layer in layers.items()}
            models[kind] = keras_cdm.attach(keras.Model(inputs[0], outputs), sites, target=0)
    inputs = [keras.Input((6,)), keras.Input(())]
    hidden = LAYERS["prototypes"]()([keras.layers.Dense(9, "tanh")(inputs[0]), inputs[1]])
    logits = LAYERS["logits"]()([keras.layers.Dense(3)(hidden), inputs[1]])
    stateful = {
        "dense": keras_cdm.attach(classifier()),
        "blocks": keras_cdm.attach(convolutional()),
        "subclassed": keras_cdm.attach(Subclassed()),
        "stateful_by_hand": keras.Model(inputs, keras.layers.Softmax()(logits)),
    }
    for kind, model in (models | stateful).items():
        data = x[:, :2].reshape(12, 6) if kind in stateful else x
        model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "sparse_categorical_crossentropy")
        outcome(model, data, labels)
        model.save(folder / f"{kind}.keras")
        record = {"state": state_of(model)} if kind in stateful else {}
        record |= {"x": data.tolist(), "labels": labels.tolist(), **outcome(model, data, labels)}
        (folder / f"{kind}.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
