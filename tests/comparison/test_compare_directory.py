"""`compare(directory=...)` resumes, and never reports old runs as new ones."""

import json

import keras
import numpy as np
import pytest

import keras_cdm
from keras_cdm import _backend
from tests.comparison.helpers import SAME, Noisy, X, Y, build, compare, scores
from tests.helpers import eager_backend
from tests.models import Subclassed, cdm, compiled

pytestmark = eager_backend


class Fixed(keras.utils.PyDataset):
    def __init__(self, x):
        super().__init__()
        self.x = x

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.x[index:32:2], Y[index:32:2]


def cut_short(folder):
    """As if the process were killed while it wrote the last result."""
    log = folder / "runs.jsonl"
    log.write_text(log.read_text()[:-20])


def test_it_resumes_and_takes_more_seeds_at_the_cost_of_one_run_for_each_method(
    tmp_path, trainings
):
    first = compare(directory=tmp_path)
    cut_short(tmp_path)
    trainings.clear()
    second = compare(directory=tmp_path, seeds=3)
    assert trainings == [("baseline", 0), ("same", 0), ("same", 1), ("baseline", 2), ("same", 2)]
    assert scores(second)[:2] == scores(first) and second.gains["same"] == (0, 0, 0)
    assert json.loads(json.dumps(second.records)) == second.records
    assert second.notes == ["Earlier runs were reused."]


def test_other_settings_are_refused_without_training(tmp_path, trainings):
    def stop(patience):
        return [keras.callbacks.EarlyStopping(patience=patience)]

    compare(directory=tmp_path, callbacks=stop(1))
    trainings.clear()
    for options, cause in [
        ({"epochs": 2}, "arguments of `fit`"),
        ({"callbacks": stop(2)}, "arguments of `fit`"),
        ({"x": X[:32] + 1}, "training data"),
        ({"batch_size": 8}, "training data"),
        ({"monitor": "accuracy"}, "monitor"),
        ({"build": lambda: build(0.02)}, "baseline"),
        ({"methods": {"same": cdm()}}, "same"),
    ]:
        with pytest.raises(ValueError, match=f"other settings.*{cause}"):
            compare(directory=tmp_path, **{"callbacks": stop(1), **options})
    assert not trainings
    assert sorted(path.name for path in tmp_path.iterdir()) == ["runs.jsonl", "settings.json"]


@pytest.mark.parametrize("reader", ["build", "callback", "method", "pipeline"])
def test_a_value_that_code_reads_from_outside_is_noticed(reader, tmp_path):
    outside = dict.fromkeys(["build", "callback", "method", "pipeline"], 1.0)

    def maker():
        return build(
            loss=lambda y, p: keras.losses.sparse_categorical_crossentropy(y, p) ** outside["build"]
        )

    def method(model):
        model.layers[0].kernel.regularizer = keras.regularizers.L2(outside["method"])
        return model

    def run():
        rate = keras.callbacks.LearningRateScheduler(lambda e, _: 0.01 * outside["callback"] ** e)
        data = {"x": Fixed(X * outside[reader]), "y": None} if reader == "pipeline" else {}
        options = {"methods": {"decay": method}, "callbacks": [rate], "epochs": 2}
        return compare(maker, **data, **options, directory=tmp_path)

    assert run().records == run().records
    outside[reader] = 2.0
    with pytest.raises(ValueError, match="other settings: a run of .* comes out differently"):
        run()


@pytest.mark.parametrize("role", ["training", "validation"])
def test_a_random_pipeline_resumes_unchecked_and_by_whole_seeds(role, tmp_path, trainings):
    def run(**options):
        data = {"x": Noisy(), "y": None} if role == "training" else {"validation_data": Noisy()}
        return compare(**data, **options, directory=tmp_path)

    run()
    cut_short(tmp_path)
    trainings.clear()
    result = run()
    assert trainings == [("baseline", 0)] * 2 + [("baseline", 1), ("same", 1)]
    assert result.gains["same"] == (0, 0, 0) and "reuse is unchecked" in result.notes[-1]
    assert run(methods={"other": SAME["same"]}).gains["other"] == (0, 0, 0)


def test_a_gpu_repeats_no_run_but_still_refuses_another_model(tmp_path, trainings, monkeypatch):
    def subclassed(rate):
        return lambda: compiled(Subclassed(rate))

    monkeypatch.setattr(_backend, "on_gpu", lambda: True)
    compare(subclassed(0.1), directory=tmp_path)
    trainings.clear()
    assert "reuse is unchecked" in compare(subclassed(0.1), directory=tmp_path).notes[-1]
    with pytest.raises(ValueError, match="other settings.*baseline"):
        compare(subclassed(0.2), directory=tmp_path)
    assert not trainings


def test_it_resumes_with_a_site_that_keras_numbered(tmp_path):
    def before_head(model):
        return keras_cdm.attach(model, {f"{model.layers[-1].name}:input": cdm()})

    first, second = (compare(methods={"ours": before_head}, directory=tmp_path) for _ in range(2))
    assert first.records == second.records and np.all(first.differences("ours"))
