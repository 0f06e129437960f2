"""Files in tests/saved were written by a release, and must open in every later one.

Never rewrite them. For a new format, add a folder with `python -m tests.test_saved_models DIR`,
on TensorFlow and the oldest supported Keras. Older Keras cannot read a newer one's files, and on
torch it saves an optimizer class that no other backend can run.
"""

import inspect
import json
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_cdm
from tests.helpers import LAYERS, call, every_penalty, once, run_python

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
    inputs = [x, labels] if len(model.inputs) == 2 else x
    predictions = model.predict(inputs, verbose=0).tolist()
    history = model.fit(
        inputs, labels, batch_size=len(x), epochs=2, shuffle=False, verbose=0
    ).history
    return {"predictions": predictions, **history}


@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("*/*.keras")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_released_files_load_and_resume(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    x, labels = np.array(expected.pop("x"), "float32"), np.array(expected.pop("labels"))
    model = keras.saving.load_model(path)
    layers = getattr(model, "regularizers", {}).values() or map(model.get_layer, ARGUMENTS)
    for layer in layers:
        assert (ARGUMENTS[layer.name] | SHARED).items() <= layer.get_config().items()
    actual = outcome(model, x, labels)
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(actual[key], values, rtol=1e-4, atol=1e-6, err_msg=key)


@once
def test_importing_the_package_is_all_that_loading_needs():
    code = f"""
import keras, keras_cdm
for name in ("hand_built", "attached"):
    model = keras.saving.load_model({str(SAVED / "1")!r} + f"/{{name}}.keras", safe_mode=True)
    print(*(metric.name for metric in model.metrics))
"""
    assert [
        set(ARGUMENTS) <= set(line.split()) for line in run_python("-c", code).splitlines()
    ] == [True, True]


@every_penalty
def test_configs_store_every_argument(name):
    layer = LAYERS[name](**ARGUMENTS[name], **SHARED)
    config = layer.get_config()
    assert set(inspect.signature(type(layer).__init__).parameters) - {"self", "kwargs"} <= set(
        config
    )
    assert type(layer).from_config(config).get_config() == config


def write(folder):
    folder.mkdir()
    keras.utils.set_random_seed(0)
    x, labels = (
        np.random.default_rng(0).normal(size=(12, 4, 3)).round(2).astype("float32"),
        np.arange(12) % 3,
    )
    for kind in ("hand_built", "attached"):
        layers = {name: LAYERS[name](**ARGUMENTS[name], **SHARED, name=name) for name in ARGUMENTS}
        inputs = [keras.Input((4, 3)), keras.Input(())]
        hidden = inputs[0]
        for name, layer in layers.items():
            hidden = keras.layers.Dense(3, "tanh", name=f"before_{name}")(hidden)
            hidden = call(layer, hidden, inputs[1]) if kind == "hand_built" else hidden
        outputs = keras.layers.Dense(3, "softmax")(keras.layers.Flatten()(hidden))
        if kind == "hand_built":
            model = keras.Model(inputs, outputs)
        else:
            sites = {f"before_{name}": layer for name, layer in layers.items()}
            model = keras_cdm.attach(keras.Model(inputs[0], outputs), sites, target=0)
        model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "sparse_categorical_crossentropy")
        outcome(model, x, labels)
        model.save(folder / f"{kind}.keras")
        record = {"x": x.tolist(), "labels": labels.tolist(), **outcome(model, x, labels)}
        (folder / f"{kind}.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
