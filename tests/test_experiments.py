"""Every experiment, benchmark and example that needs no download, at toy size."""

import importlib.util
import re
import sys

import numpy as np
import pytest

from benchmarks import accuracy, cases, memory, precision, speed, timing, training
from examples import quickstart, reproduce
from examples.experiments import data, runner
from tests.helpers import only_on

# These use the public API alone, so one backend is enough; torch has nothing to compile.
eager_backend = only_on("torch")
needs_keras_hub = pytest.mark.skipif(
    not importlib.util.find_spec("keras_hub"), reason="needs keras-hub"
)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("toy"), np.random.default_rng(0)
    shapes = {
        "mnist": (28, 28),
        "dna": (180,),
        **dict.fromkeys(["cifar10", "cifar100"], (32, 32, 3)),
    }
    for name, shape in shapes.items():
        x, y = random.integers(256, size=(16, *shape), dtype="uint8"), np.arange(16) % 2
        np.savez(folder / name, x_train=x, y_train=y, x_test=x, y_test=y)
    sizes = ["--seeds=1", "--epochs=1", "--train-size=8", "--test-size=8", "--random-weights"]
    return folder, ["--data", str(folder), "--output", str(folder), *sizes]


@only_on("tensorflow")
def test_quickstart(capsys):
    quickstart.main(["--epochs", "2"])
    *trained, reloaded = map(float, re.findall(r"(\d+\.\d\d)%\n", capsys.readouterr().out))
    assert len(trained) == 3 and min(trained) > 60 and reloaded == trained[-1]


@eager_backend
@needs_keras_hub
@pytest.mark.parametrize(
    "experiment, options, rows",
    [
        ("table2", "--only mnist", 7),
        ("table2", "--only resnet18 --methods dropout edm", 2),
        ("table3", "--methods none", 2),
        ("table4", "--methods paper", 2),
        ("figure3", "--only mnist", 5),
        ("figure4", "--methods none", 2),
        ("readings", "", 6),
        ("figure2", "", 0),
    ],
)
def test_reproduction(experiment, options, rows, toy, capsys):
    folder, arguments = toy
    reproduce.main([experiment, "--stand-in", "cifar100", *options.split(), *arguments])
    assert len(re.findall(r"\d\.\d\d \|\n", capsys.readouterr().out)) == rows
    assert bool(list(folder.glob(f"{experiment}*.png"))) == experiment.startswith("figure")


@eager_backend
def test_accuracy_benchmark_resumes(toy, monkeypatch):
    folder, arguments = toy
    accuracy.main(["tune", "--tasks", "mnist-4k-wrong", "--methods", "logdet", *arguments])
    command = ["test", "--tasks", "cifar100", "dna", *arguments, "--seeds", "2"]
    accuracy.main(command)
    table = (folder / "test.md").read_text(encoding="utf-8")
    assert len(table.splitlines()) == 10 and (folder / "test.png").exists()

    log = folder / "runs.jsonl"
    log.write_text(log.read_text()[:-20])  # as if killed while writing the last result
    trained, train = [], runner.train
    monkeypatch.setattr(runner, "train", lambda *args: trained.append(args) or train(*args))
    accuracy.main(command)
    assert len(trained) == 1 and (folder / "test.md").read_text(encoding="utf-8") == table


@eager_backend
def test_methods_with_one_seed_are_paired(toy):
    task = runner.Task("mnist", "dense", 2, batch_size=8, monitor_every=1)
    none, *others = (
        runner.train(runner.Run(task, runner.Method(kind, 0.0), 3), toy[0])["monitor"]["gap"]
        for kind in ("none", "dropout", "smoothing", "logdet")
    )
    np.testing.assert_allclose(others, [none] * 3, atol=1e-3)


def test_wrong_labels_and_intervals():
    samples = data.Samples(np.zeros(50), np.arange(50) % 5)
    assert (data.mislabel(samples, 0.2, 5).y != samples.y).sum() == 10
    assert accuracy.cell(np.array([1.0, 2, 3, 4, 5])) == "+3.00 ± 1.96"  # 2.776 · √(2.5 / 5)


def test_speed_benchmark(tmp_path, capsys):
    case = "8x2x2x12,2,soft,bfloat16"
    options = ["--penalties", "edm", "--seconds", "0", "--modes", timing.MODES[0]]
    speed.main(["--cases", case, *options, "--output", str(tmp_path)])
    assert re.search(rf"\| {case} (\| \d+\.\d+ ){{5}}\|", capsys.readouterr().out)
    assert (tmp_path / "speed.png").exists()


@eager_backend
def test_training_benchmark(capsys):
    training.main(["--steps", "1", "--rounds", "2"])
    assert capsys.readouterr().out.count("±") == 8
    training.main(["--setup", "--networks", "dense", "--steps", "1"])
    assert len(re.findall(r"\d\.\d{3} \|", capsys.readouterr().out)) == 8


@eager_backend
def test_precision_benchmark_tells_right_from_wrong():
    x, labels = cases.Case.parse("12x8,2").arrays()
    right, wrong = (
        precision.error("cdm", timing.differentiated(penalty), x, labels)
        for penalty in (cases.PENALTIES["cdm"], cases.PENALTIES["logdet"])
    )
    assert right < 1e-4 and wrong > 0.1


@eager_backend
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_benchmark_sees_an_allocation():
    assert memory.peak_bytes(lambda: np.ones(10**7).sum()) == pytest.approx(8e7, rel=0.1)
