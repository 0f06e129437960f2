"""`keras.ops` for code that runs at every step. On torch, its own functions stand in.

Torch runs eagerly, so it pays for Keras's conversions and dtype promotion in each of a penalty's
hundred small operations, at every step. Callers pass tensors of matching dtypes, and need none.
"""

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import keras


def _torch_operations() -> dict[str, Any]:
    import torch

    def cast(x: Any, dtype: Any) -> Any:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        return torch.as_tensor(x, dtype=dtype, device=getattr(x, "device", None))

    def segment_sum(data: Any, index: Any, count: int) -> Any:
        return data.new_zeros((count, *data.shape[1:])).index_add_(0, index.long(), data)

    def segment_max(data: Any, index: Any, count: int) -> Any:
        return data.new_zeros(count).scatter_reduce_(0, index.long(), data, "amax")  # of data ≥ 0

    same = "abs all any argmax argsort clip concatenate full_like isfinite log ones_like reshape "
    same += "round sqrt stack sum where zeros_like"
    return {name: getattr(torch, name) for name in same.split()} | {
        "cast": cast,
        "cholesky": lambda x: torch.linalg.cholesky_ex(x).L,  # does not wait for the GPU
        "cumsum": lambda x: torch.cumsum(x, 0),
        "max": torch.amax,
        "maximum": torch.clamp_min,
        "min": torch.amin,
        "minimum": torch.clamp_max,
        "segment_max": segment_max,
        "segment_sum": segment_sum,
        "shape": lambda x: x.shape,
        "stop_gradient": torch.detach,
        "take": lambda x, index, axis: torch.index_select(x, axis, index),
        "transpose": torch.t,
    }


def without_autocast(tensor: Any) -> AbstractContextManager[Any]:
    """A custom loop under `torch.autocast` would run the kernels' products in half precision."""
    if keras.backend.backend() == "torch":
        import torch

        if torch.amp.is_autocast_available(tensor.device.type):
            return torch.autocast(tensor.device.type, enabled=False)
    return nullcontext()


ops: Any = keras.ops
if keras.backend.backend() == "torch":
    ops = SimpleNamespace(**vars(keras.ops) | _torch_operations())
