"""Keeps finished runs, makes those that are missing, and refuses those of other settings."""

import contextlib
import hashlib
import inspect
import json
import os
from pathlib import Path
from typing import Any, NoReturn

import keras

from keras_cdm import _backend
from keras_cdm.attachment.samples import to_numpy
from keras_cdm.comparison.feeds import Arrays
from keras_cdm.comparison.methods import Method
from keras_cdm.comparison.pipelines import Pipeline
from keras_cdm.comparison.report import Record, alike
from keras_cdm.comparison.runs import Runner


class Ledger:
    """With no folder, it lives in memory."""

    def __init__(
        self, runner: Runner, folder: str | os.PathLike | None, settings: dict[str, Any]
    ) -> None:
        self.runner, self.folder = runner, None if folder is None else Path(folder)
        self.records: dict[tuple[str, float, int], Record] = {}
        self.reused, self.repeatable = False, not _backend.on_gpu()
        if self.folder:
            (self.folder / "runs.jsonl").touch()
            for line in (self.folder / "runs.jsonl").read_text("utf-8-sig").splitlines():
                with contextlib.suppress(json.JSONDecodeError):  # it was cut short
                    run = json.loads(line)
                    self.records[run["method"], run["rate"], run["seed"]] = run
            self._check_settings(self.folder / "settings.json", settings)

    def measure(self, methods: list[Method], seeds: range) -> dict[str, list[Record]]:
        """Each method's runs, by seed."""
        records = self.records
        for method in methods:
            stored = [run for key, run in records.items() if key[:2] == (method.name, method.rate)]
            if stored and self.repeatable:
                self._repeat(method, min(stored, key=lambda run: run["diverged"]))
        for seed in seeds:
            missing = [m for m in methods if (m.name, m.rate, seed) not in records]
            # A recording does not outlive the call, so a seed's runs are all made, or none.
            recordings = {records.get((m.name, m.rate, seed), {}).get("batches") for m in methods}
            missing = methods if len(recordings) > 1 else missing
            self.reused |= missing != methods
            if missing:
                self.runner.train.restart(seed)
            for method in missing:
                records[method.name, method.rate, seed] = run = self.runner.run(method, seed)
                if self.folder:
                    with (self.folder / "runs.jsonl").open("a", encoding="utf-8") as file:
                        file.write("\n" + json.dumps(run))
        return {m.name: [records[m.name, m.rate, seed] for seed in seeds] for m in methods}

    def _check_settings(self, path: Path, settings: dict[str, Any]) -> None:
        digests = {name: _digest(value) for name, value in settings.items()}
        known = json.loads(path.read_text("utf-8-sig")) if self.records and path.exists() else {}
        changed = [name for name, value in digests.items() if known.get(name, value) != value]
        if changed or self.records and not known:
            self._refuse(", ".join(changed) or "unknown ones")
        path.with_suffix(".new").write_text(json.dumps(known | digests, indent=1), "utf-8")
        path.with_suffix(".new").replace(path)

    def _repeat(self, method: Method, stored: Record) -> None:
        """Code can read anything, so the only way to check it is to repeat one of its runs."""
        self.runner.train.restart(seed := stored["seed"])
        first = self.runner.run(method, seed, ", to check the stored run")
        if alike(first, stored):
            return
        for pipeline in self.runner.pipelines:  # read anew, to see whether it is random
            pipeline.rewind(seed if pipeline is self.runner.train else 0)
            pipeline.begin_epoch(0)
        if alike(first, self.runner.run(method, seed, ", to check it again")):
            self._refuse(f"a run of {method.name!r} now comes out differently")
        self.repeatable = False

    def _refuse(self, cause: str) -> NoReturn:
        raise ValueError(
            f"'{self.folder}' holds runs with other settings: {cause}. "
            "Give another `directory`, or delete this one."
        )


def _digest(value: Any) -> str:
    plain = keras.tree.flatten_with_path(keras.tree.map_structure(_plain, value))
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:16]


def _plain(value: Any) -> Any:
    """The same in another process. Code shows only as its type, as repeating a run checks it."""
    if isinstance(value, Arrays):
        return _digest([value.data, value.batch_size, value.steps])
    if isinstance(value, Pipeline):  # its samples may be random
        return type(value.source).__name__, value.length, value.rows
    if isinstance(value, keras.callbacks.Callback):
        names = inspect.signature(type(value).__init__).parameters.keys() & vars(value).keys()
        return type(value).__name__, _digest({name: vars(value)[name] for name in names})
    if hasattr(value, "shape") and hasattr(value, "__array__"):
        array = to_numpy(value)
        data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        return array.shape, hashlib.sha256(data).hexdigest()
    return value if isinstance(value, int | float | str) else type(value).__name__
