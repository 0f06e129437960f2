"""Keeps finished runs on disk, and refuses those that came from other settings."""

import contextlib
import hashlib
import inspect
import json
import os
from pathlib import Path
from typing import Any, NoReturn

import keras

from keras_cdm.attachment.samples import to_numpy
from keras_cdm.comparison.arrays import Arrays
from keras_cdm.comparison.pipelines import Pipeline
from keras_cdm.comparison.report import Record


class Ledger:
    """With no folder, it lives in memory."""

    def __init__(self, folder: str | os.PathLike | None) -> None:
        self.folder = None if folder is None else Path(folder)
        self.records: dict[tuple[str, float, int], Record] = {}
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / "runs.jsonl").touch()
            for line in (self.folder / "runs.jsonl").read_text("utf-8-sig").splitlines():
                with contextlib.suppress(json.JSONDecodeError):  # it was cut short
                    self._remember(json.loads(line))

    def require(self, settings: dict[str, Any]) -> None:
        """Raise if the folder's runs had another value for one of these, and store the new ones."""
        if not self.folder:
            return
        path, digests = self.folder / "settings.json", {k: _digest(v) for k, v in settings.items()}
        known = json.loads(path.read_text("utf-8-sig")) if self.records and path.exists() else {}
        changed = [key for key, value in digests.items() if known.get(key, value) != value]
        if changed or self.records and not known:
            self.refuse(", ".join(changed) or "unknown ones")
        path.with_suffix(".new").write_text(json.dumps(known | digests, indent=1), "utf-8")
        path.with_suffix(".new").replace(path)

    def refuse(self, cause: str) -> NoReturn:
        raise ValueError(
            f"'{self.folder}' holds runs with other settings: {cause}. "
            "Give another `directory`, or delete this one."
        )

    def add(self, record: Record) -> None:
        self._remember(record)
        if self.folder:
            with (self.folder / "runs.jsonl").open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps(record))

    def _remember(self, record: Record) -> None:
        self.records[record["method"], record["rate"], record["seed"]] = record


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
