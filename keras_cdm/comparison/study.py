"""`compare`: which runs to make, in which order."""

import math
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_cdm
from keras_cdm import backend, checks, graphs
from keras_cdm.callbacks import regularizers_of
from keras_cdm.comparison import feeds, ledger, reuse, runs
from keras_cdm.comparison.feeds import Arrays, Feed, Stream
from keras_cdm.comparison.methods import BASELINE, RATES, UNCHANGED, Method, given, usual
from keras_cdm.comparison.report import Comparison, Record
from keras_cdm.comparison.scoring import Scorer


def compare(
    build: Callable[[], keras.Model],
    x: Any,
    y: Any = None,
    *,
    methods: Mapping[str, Any] | None = None,
    seeds: int | range = 5,
    monitor: str | tuple[str, str] | None = None,
    test_data: Any = None,
    directory: str | os.PathLike | None = None,
    **fit_arguments: Any,
) -> Comparison:
    """Train a baseline and some methods with paired seeds, and say which of them help.

    With one seed, every method gets the same initial weights, batches and dropout masks.

    Args:
        build: Returns a new, compiled model each time. That model is the baseline.
        x, y: The training data, as for `fit`.
        methods: Maps names to functions from the baseline to the model to train, such as
            `keras_cdm.attach`. A regularizer stands for attaching a copy of it. By default: three
            times and a third of the learning rate; then, at the best rate, the recommended
            regularizer at three strengths and label smoothing at two.
        seeds: How many seeds, or a range of them.
        monitor: The metric to compare. By default accuracy if the model has it, else the loss. If
            Keras cannot tell which way is better, give a pair such as `("score", "max")`.
        test_data: Is scored after each run and reported, but chooses nothing.
        directory: Keeps the finished runs, so that a later call resumes, or adds seeds or methods.
        **fit_arguments: For `fit`. They must hold `validation_data` or `validation_split`.
            `verbose=0` hides the progress bar.

    >>> import numpy as np
    >>> def build():
    ...     model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
    ...     model.compile("adam", "sparse_categorical_crossentropy")
    ...     return model
    >>> x, y, methods = np.eye(4), np.arange(4) % 2, {"same": lambda model: model}
    >>> result = compare(build, x, y, methods=methods, seeds=2, validation_split=0.5, verbose=0)
    >>> result.gains["same"], result.best
    (Gain(mean=0.0, low=0.0, high=0.0), None)
    """
    seeds = seeds if isinstance(seeds, range) else range(checks.integer("seeds", seeds, minimum=2))
    callbacks = keras.tree.flatten(fit_arguments.get("callbacks") or [])
    fit_arguments["callbacks"] = callbacks
    _check(build, methods, seeds, fit_arguments)
    verbose = int(fit_arguments.pop("verbose", 1) != 0)
    baseline = runs.make(build, UNCHANGED, 0)
    same_start = _same_start(baseline, runs.make(build, UNCHANGED, 1))
    candidates, notes = (
        usual(baseline) if methods is None else ([given(*m) for m in methods.items()], [])
    )
    rates = [UNCHANGED._replace(name=name, rate=rate) for name, rate in RATES.items()] * (
        methods is None
    )
    # Making each method's model now finds what is wrong with it before any training.
    settings = {
        f"method {m.name!r}": _identify(runs.make(build, m, 0), [build, m.apply], directory)
        for m in [UNCHANGED, *rates, *candidates]
    }

    book = ledger.Ledger(directory)
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        train, validation, test = _feeds(x, y, test_data, fit_arguments, Path(scratch))
        pool = reuse.Pool()
        batch_size = fit_arguments.get("validation_batch_size") or fit_arguments.get("batch_size")
        scorer = Scorer(pool.like(baseline, BASELINE), monitor, validation, batch_size)
        if test is not None:
            scorer(baseline, test)  # to find what is wrong with it now
        del baseline
        if directory is not None:
            book.require(settings | _settings(train, validation, test, scorer, fit_arguments))
        notes += _caveats(train, bool(book.records), same_start)
        runner = runs.Runner(build, train, validation, test, scorer, fit_arguments, pool)
        stages = bool(rates) + 1
        total = len(seeds) * (len(rates) + len(candidates) + (1 if train.repeatable else stages))
        study = _Study(
            runner, book, seeds, keras.utils.Progbar(total, verbose=verbose, unit_name="run")
        )

        rows, against, reference = {}, {}, UNCHANGED
        if rates:
            rows = study.measure([UNCHANGED, *rates])
            against = dict.fromkeys(RATES, BASELINE)
            reference = max([UNCHANGED, *rates], key=lambda m: _mean(rows[m.name], scorer.sign))
            notes.insert(0, _rate_note(reference, rows))
        if rates and not train.repeatable:  # its first runs were on another recording
            reference = reference._replace(name=f"{reference.name}, again")
        rows |= study.measure([reference, *(m._replace(rate=reference.rate) for m in candidates)])
        against |= {method.name: reference.name for method in candidates}
    return Comparison(rows, against, scorer.name, scorer.sign, scorer.step, notes)


class _Study:
    def __init__(self, runner: runs.Runner, book: ledger.Ledger, seeds: range, bar: Any) -> None:
        self.runner, self.book, self.seeds, self.bar = runner, book, seeds, bar
        self.seen: set[tuple[str, float, int]] = set()
        self.trained = 0

    def measure(self, methods: list[Method]) -> dict[str, list[Record]]:
        records, train = self.book.records, self.runner.train
        plan = []
        for seed in self.seeds:
            missing = [m for m in methods if (m.name, m.rate, seed) not in records]
            # A recording does not outlive the call, so a seed's runs are all made, or none.
            recordings = {records.get((m.name, m.rate, seed), {}).get("batches") for m in methods}
            whole = not train.repeatable and (missing or len(recordings) > 1)
            plan.append(methods if whole else missing)
        keys = {(m.name, m.rate, seed) for m in methods for seed in self.seeds}
        self.bar.target -= len(keys - self.seen) - sum(map(len, plan))
        self.seen |= keys
        for seed, missing in zip(self.seeds, plan, strict=True):
            if missing:
                train.restart(seed)
            for method in missing:
                self.book.add(self.runner.run(method, seed))
                self.trained += 1
                self.bar.update(self.trained)
        return {m.name: [records[m.name, m.rate, seed] for seed in self.seeds] for m in methods}


def _check(build: Any, methods: Any, seeds: range, fit_arguments: dict[str, Any]) -> None:
    if isinstance(build, keras.Model) or not callable(build):
        raise TypeError(f"`build` must be a function that makes a new model. Received: {build!r}")
    checks.integer("seeds", len(seeds), minimum=2)
    if methods is not None and not (isinstance(methods, Mapping) and methods):
        raise TypeError(
            f'`methods` must be a dict like {{"ours": keras_cdm.attach}}. Received: {methods!r}'
        )
    if fit_arguments.get("validation_data") is None and not fit_arguments.get("validation_split"):
        raise ValueError(
            "Methods are compared on held-out data. Give `validation_data` or `validation_split`."
        )
    if any(isinstance(c, keras.callbacks.BackupAndRestore) for c in fit_arguments["callbacks"]):
        raise ValueError("`BackupAndRestore` would resume one run from another. Use `directory`.")


def _same_start(first: keras.Model, second: keras.Model) -> bool:
    """Whether the models of two seeds have equal weights. They must not share them."""

    def state(model: keras.Model) -> set[int]:
        return set(map(id, [model, model.optimizer, *model.trainable_weights]))

    if state(first) & state(second):
        raise ValueError(
            "`build` must return a new model each time, but two of them share weights or an "
            "optimizer, so each run would go on from the last. Make the layers, the backbone and "
            "the optimizer inside `build`."
        )
    pairs = list(zip(first.weights, second.weights, strict=False))
    return bool(pairs) and all(np.array_equal(a.numpy(), b.numpy()) for a, b in pairs)


def _feeds(
    x: Any, y: Any, test: Any, arguments: dict[str, Any], folder: Path
) -> tuple[Feed, Feed, Feed | None]:
    """Takes what concerns the data out of `arguments`."""

    def feed(name: str, data: Any, steps: str, epochs: int = 1, shuffle: bool = False) -> Feed:
        if not feeds.is_stream(data):
            held_out = name != "train" and arguments.get("validation_batch_size")
            size = held_out or arguments.get("batch_size") or 32
            return Arrays(data, None if arguments.get(steps) else size, shuffle)
        stream = Stream(data, arguments.get(steps), epochs, shuffle, folder / name)
        if stream.paired:
            arguments.pop(steps, None)
        return stream

    validation, share = arguments.pop("validation_data", None), arguments.pop("validation_split", 0)
    train = (x, y, arguments.pop("sample_weight", None))
    if feeds.is_stream(x):
        if validation is None or train[1] is not None or train[2] is not None:
            raise ValueError(
                "A dataset brings its own targets and weights, and cannot be split. Give it "
                "without `y` or `sample_weight`, and with `validation_data`."
            )
        train = x
    elif validation is None:
        size = math.floor(feeds.count(train) * (1 - share))
        if not 0 < size < feeds.count(train):
            raise ValueError(
                f"`validation_split` must leave samples on both sides. Received: {share}"
            )
        validation = feeds.map_arrays(lambda array: array[size:], train)
        train = feeds.map_arrays(lambda array: array[:size], train)
    keras.utils.set_random_seed(0)
    epochs, shuffle = arguments.get("epochs", 1), arguments.get("shuffle", True)
    training = feed("train", train, "steps_per_epoch", epochs, shuffle)
    if training.dataset is not None or isinstance(training, Stream) and training.paired:
        arguments["shuffle"] = False  # the feed does that
    held_out = feed("validation", validation, "validation_steps")
    return training, held_out, None if test is None else feed("test", test, "")


def _identify(model: keras.Model, makers: list[Any], directory: Any) -> str | None:
    if directory is None:
        return None
    layers = [getattr(model, "original", model), *(layer for _, layer in graphs.walk(model))]
    # A subclassed model's config does not hold those of its layers.
    configs = map(reuse.describe, [model] if graphs.has_graph(layers[0]) else [model, *layers[1:]])
    if any(type(layer).__module__.startswith("keras_cdm") for layer in regularizers_of(model)):
        makers = [*makers, ledger.formulas()]
    return ledger.digest([*configs, layers, model.get_weights(), vars(model).get("loss"), makers])


def _settings(
    train: Feed, validation: Feed, test: Feed | None, scorer: Scorer, arguments: dict[str, Any]
) -> dict[str, Any]:
    data = {"training data": train, "validation data": validation, "test data": test}
    return {
        **{name: ledger.contents(feed) for name, feed in data.items()},
        "monitor": [scorer.name, scorer.sign],
        "arguments of `fit`": arguments,
        "backend or versions": [backend.BACKEND, keras.__version__, keras_cdm.__version__],
    }


def _caveats(train: Feed, resumed: bool, same_start: bool) -> list[str]:
    applies = {
        "A GPU sums in a random order, so equal methods differ a little.": backend.on_gpu(),
        "The batches were too large to record, so runs of one seed may have had "
        "different batches. That widens the intervals.": not train.paired,
        "Earlier runs were reused. A change inside a dataset, or in code that your functions call, "
        "can go unnoticed: give another `directory` after one.": resumed,
        "Every seed had the same initial weights, so the intervals do not cover their luck. Does "
        "`build` set a seed?": same_start,
    }
    return [note for note, true in applies.items() if true]


def _rate_note(best: Method, rows: dict[str, list[Record]]) -> str:
    if len({str([record["history"].get("loss") for record in row]) for row in rows.values()}) == 1:
        return (
            "Scaling the learning rate changed nothing, so it is untested. Does a callback set it?"
        )
    if best.name == BASELINE:
        return "Your learning rate was the best of three, and the other methods ran at it."
    return (
        f"The best of three rates was {best.name}. The other methods ran at that rate, and their "
        "gains are over it. A rate further that way may be better still."
    )


def _mean(records: list[Record], sign: int) -> float:
    if any(record["diverged"] for record in records):
        return -math.inf
    return sign * float(np.mean([record["score"] for record in records]))
