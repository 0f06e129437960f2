"""`compare`: checks its arguments, chooses the methods and the rate, and says what it did."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import keras

import keras_cdm
from keras_cdm import _backend, _checks
from keras_cdm.attachment import graphs
from keras_cdm.comparison.feeds import Feed, open_feeds
from keras_cdm.comparison.ledger import Ledger
from keras_cdm.comparison.methods import BASELINE, RATES, UNCHANGED, Method, given, usual
from keras_cdm.comparison.report import Comparison, Record, goodness
from keras_cdm.comparison.reuse import Pool, describe
from keras_cdm.comparison.runs import Runner
from keras_cdm.comparison.scoring import Scorer
from keras_cdm.comparison.starts import Builder, is_trained

# The seeds that choose the learning rate favour it by luck, so others judge the gains over it.
SEED_SHIFT = 1_000_000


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
            times and a third of the learning rate; then, at the best rate and on other seeds,
            `attach` at three factors, `fit_head`, `CDMRegularization` and label smoothing.
        seeds: How many seeds, or a range of them.
        monitor: The metric to compare. By default accuracy if the model has it, else the loss. If
            Keras cannot tell which way is better, give a pair such as `("score", "max")`.
        test_data: Is scored after each run and reported, but chooses nothing.
        directory: Keeps the finished runs, so that a later call resumes, or adds seeds or methods.
        **fit_arguments: For `fit`. They must hold `validation_data` or `validation_split`.
            `verbose=0` hides the progress.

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
    seeds = seeds if isinstance(seeds, range) else range(_checks.integer("seeds", seeds, minimum=2))
    fit_arguments["callbacks"] = keras.tree.flatten(fit_arguments.get("callbacks") or [])
    _check(build, methods, seeds, fit_arguments)
    verbose = fit_arguments.pop("verbose", 1) != 0
    builder, pool = Builder(build), Pool()
    baseline = builder.make(UNCHANGED, 0, tensorflow=True)
    trained = is_trained(baseline.optimizer)
    data = "x_train" + ", y_train" * (y is not None)
    data += ", sample_weight=sample_weight" * (fit_arguments.get("sample_weight") is not None)
    candidates = usual(baseline, data) if methods is None else [given(*m) for m in methods.items()]
    rates = [UNCHANGED._replace(name=name, rate=r, optional=True) for name, r in RATES.items()]
    candidates = rates + candidates if methods is None else candidates
    if directory is not None:
        os.makedirs(directory, exist_ok=True)

    with contextlib.ExitStack() as stack:
        stack.callback(builder.restore)
        feeds = open_feeds(baseline, (x, y, test_data), fit_arguments, directory, stack)
        train, validation, test = feeds
        scorer = Scorer(pool.like(baseline, BASELINE), monitor, validation)
        if test:
            scorer(baseline, test)  # to find what is wrong with it now
        configs, notes = _dry_run(builder, [UNCHANGED, *candidates], train)
        settings = {
            **{f"method {name!r}": config for name, config in configs.items()},
            **dict(zip(["training data", "validation data", "test data"], feeds, strict=True)),
            "initial weights": baseline.weights,
            "monitor": [scorer.name, scorer.sign],
            "arguments of `fit`": fit_arguments,
            "versions": [_backend.BACKEND, keras.__version__, keras_cdm.__version__],
        }
        runner = Runner(builder, *feeds, scorer, pool, fit_arguments, verbose)
        ledger = Ledger(runner, directory, settings)
        result = judge(ledger, [m for m in candidates if m.name in configs], seeds, scorer)
    result.notes += notes + _caveats(ledger, trained)
    return result


def judge(ledger: Ledger, methods: list[Method], seeds: range, scorer: Scorer) -> Comparison:
    """Choose among the methods that scale the rate, if any do, and run the others at the best."""
    rates, methods = [m for m in methods if m.rate != 1], [m for m in methods if m.rate == 1]
    rows, reference, notes = {}, UNCHANGED, []
    if rates:
        rows = ledger.measure([UNCHANGED, *rates], seeds)
        best = max([UNCHANGED, *rates], key=lambda m: goodness(rows[m.name], scorer.sign).mean())
        reference, notes = best._replace(name=f"{best.name}, new seeds"), [_rate_note(best, rows)]
        seeds = range(seeds.start + SEED_SHIFT, seeds.stop + SEED_SHIFT, seeds.step)
    methods = [method._replace(rate=reference.rate) for method in methods]
    rows |= ledger.measure([reference, *methods], seeds)
    baselines = {m.name: BASELINE for m in rates} | {m.name: reference.name for m in methods}
    code = {method.name: method.code for method in rates + methods}
    return Comparison(rows, baselines, scorer.name, scorer.sign, scorer.step, notes, code)


def _check(build: Any, methods: Any, seeds: range, fit_arguments: dict[str, Any]) -> None:
    if isinstance(build, keras.Model) or not callable(build):
        raise TypeError(f"`build` must be a function that makes a new model. Received: {build!r}")
    _checks.integer("seeds", len(seeds), minimum=2)
    if not 0 <= min(seeds) <= max(seeds) < 2**31:
        raise ValueError(f"Seeds must lie between 0 and 2**31. Received: {seeds=}")
    if methods is not None and not (isinstance(methods, Mapping) and methods):
        raise TypeError(
            f'`methods` must be a dict like {{"ours": keras_cdm.attach}}. Received: {methods!r}'
        )
    if fit_arguments.get("validation_data") is None and not fit_arguments.get("validation_split"):
        raise ValueError(
            "Methods are compared on held-out data. Give `validation_data` or `validation_split`."
        )
    if any(isinstance(c, keras.callbacks.CallbackList) for c in fit_arguments["callbacks"]):
        raise TypeError("A `CallbackList` belongs to one model. Give a list of callbacks.")
    if any(isinstance(c, keras.callbacks.BackupAndRestore) for c in fit_arguments["callbacks"]):
        raise ValueError("`BackupAndRestore` would resume one run from another. Use `directory`.")


def _dry_run(
    builder: Builder, methods: list[Method], train: Feed
) -> tuple[dict[str, Any], list[str]]:
    """Find the methods' faults before any training. Returns their models' configs, and notes."""
    configs, left_out = {}, dict[str, list[str]]()
    for method in methods:
        try:
            model = builder.make(method, 0, train)
            if not method.built_in:  # a second model shows what the method shares
                builder.make(method, 0)
            # A subclassed model's config does not hold those of its layers.
            plain = graphs.has_graph(getattr(model, "original", model))
            layers = [layer for _, layer in graphs.walk(model) if not plain]
            configs[method.name] = list(map(describe, [model, *layers]))
        except ValueError as error:
            if not method.optional:
                raise
            cause = str(error) + " All methods ran at your learning rate." * (method.rate != 1)
            left_out.setdefault(cause, []).append(method.name)
    return configs, [f"Left out: {' and '.join(names)}. {why}" for why, names in left_out.items()]


def _caveats(ledger: Ledger, trained: bool) -> list[str]:
    runner = ledger.runner
    applies = {
        "A GPU sums in a random order, so equal methods differ a little.": _backend.on_gpu(),
        "The batches were too large to record, so runs of one seed may have had different batches. "
        "That widens the intervals.": not all(each.recorded for each in runner.pipelines),
        "Keras may have shuffled these arrays in the same way for every seed, and then the "
        "intervals do not cover that luck. A `PyDataset` avoids this.": runner.train.same_order,
        "Earlier runs were reused.": ledger.reused,
        "Runs do not repeat exactly here, so that reuse is unchecked. Give another `directory` "
        "after a change to your code or pipeline.": ledger.reused and not ledger.repeatable,
        "The optimizer from `build` has trained before. The methods went on from its state where "
        "it fits them, whereas `attach` on its own starts a new one.": trained,
        "Every seed had the same initial weights, so the intervals do not cover their luck. Does "
        "`build` set a seed, or load them?": runner.builder.same_weights,
    }
    return [note for note, true in applies.items() if true]


def _rate_note(best: Method, rows: dict[str, list[Record]]) -> str:
    if len({str([record["history"].get("loss") for record in row]) for row in rows.values()}) == 1:
        return (
            "Scaling the learning rate changed nothing, so it is untested. Does a callback set it?"
        )
    further = " A rate further that way may be better still." * (best.name != BASELINE)
    return (
        f"The best of three rates was {'yours' if best.name == BASELINE else best.name}. The other "
        f"methods ran at that rate, on new seeds, and their gains are over it.{further}"
    )
