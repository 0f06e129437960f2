"""Keeps finished runs on disk, and refuses those that came from other settings."""

import contextlib
import functools
import hashlib
import json
import os
import pickle
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import keras
import numpy as np

from keras_cdm.comparison.feeds import Arrays, Feed, count

Record = dict[str, Any]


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
        path, digests = self.folder / "settings.json", {k: digest(v) for k, v in settings.items()}
        known = json.loads(path.read_text("utf-8-sig")) if self.records and path.exists() else {}
        changed = [key for key, value in digests.items() if known.get(key, value) != value]
        if changed or self.records and not known:
            changed = changed or ["unknown ones"]
            raise ValueError(
                f"'{self.folder}' holds runs with other settings: {', '.join(changed)}. "
                "Give another `directory`, or delete this one."
            )
        path.with_suffix(".new").write_text(json.dumps(known | digests, indent=1), "utf-8")
        path.with_suffix(".new").replace(path)

    def add(self, record: Record) -> None:
        self._remember(record)
        if self.folder:
            with (self.folder / "runs.jsonl").open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps(record))

    def _remember(self, record: Record) -> None:
        self.records[record["method"], record["rate"], record["seed"]] = record


def contents(feed: Feed | None) -> Any:
    """What identifies the data. A stream's samples may be random, so only its size can."""
    if feed is None or isinstance(feed, Arrays):
        return feed and feed.data
    sizes = [len(feed.offsets[0]), sum(map(count, feed.batches()))] if feed.paired else []
    return [type(feed.source).__name__, *sizes]


def formulas() -> list[bytes]:
    """The penalties' code, which can change while the library's version does not."""
    return [path.read_bytes() for path in sorted(Path(__file__).parent.parent.glob("*.py"))]


def digest(value: Any) -> str:
    return hashlib.sha256(repr(_plain(value, depth=12)).encode()).hexdigest()[:16]


def _plain(value: Any, depth: int) -> Any:
    """The value as a nest of strings and numbers, which is the same in another process."""
    plain = functools.partial(_plain, depth=depth - 1)
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return value
    if depth == 0:
        return type(value).__name__
    if isinstance(value, dict):
        return sorted((str(key), plain(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, set | frozenset | os.PathLike):
        return str(value) if isinstance(value, os.PathLike) else sorted(map(repr, value))
    if hasattr(value, "shape") and hasattr(value, "__array__"):
        array = (
            keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)
        )
        data = pickle.dumps(array.astype(str)) if array.dtype == object else array.tobytes()
        return array.shape, hashlib.sha256(data).hexdigest()
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, plain(value.co_consts)
    if isinstance(value, keras.Layer):  # a config says nothing of a user's own code
        own = not type(value).__module__.startswith("keras")
        return type(value).__name__, own and plain([type(value).__init__, type(value).call])
    if isinstance(value, FunctionType):
        # A list in a closure is more often a log than a setting.
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        captured += [value.__globals__.get(name) for name in value.__code__.co_names]
        kinds = (int, float, str, tuple, dict, np.ndarray, FunctionType)
        settings = [x for x in captured if isinstance(x, kinds)]
        return plain([value.__code__, value.__defaults__, settings])
    if isinstance(value, functools.partial):
        return plain([value.func, value.args, value.keywords])
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return type(value).__name__, plain(public)
