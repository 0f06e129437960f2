"""`keras.ops` for code that runs at every step, and the little that differs between backends.

Torch runs eagerly, so it pays for Keras's conversions and dtype promotion in each of a penalty's
hundred small operations, at every step. Callers pass tensors of matching dtypes, and need none,
so torch's own functions stand in.
"""

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import keras

BACKEND = keras.backend.backend()


def _torch_operations() -> dict[str, Any]:
    import torch

    def cast(x: Any, dtype: Any) -> Any:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        return torch.as_tensor(x, dtype=dtype, device=getattr(x, "device", None))

    def segment_sum(data: Any, index: Any, count: int) -> Any:
        return data.new_zeros((count, *data.shape[1:])).index_add_(0, index.long(), data)

    def segment_max(data: Any, index: Any, count: int) -> Any:
        return data.new_zeros(count).scatter_reduce_(0, index.long(), data, "amax")  # of data ≥ 0

    same = "all any argmax argsort clip concatenate full_like isfinite log nan_to_num "
    same += "ones_like reshape sqrt stack sum where zeros_like"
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
        "slogdet": torch.linalg.slogdet,
        "solve": lambda matrix, right: torch.linalg.solve_ex(matrix, right).result,
        "solve_triangular": lambda x, y, lower: torch.linalg.solve_triangular(
            x, y, upper=not lower
        ),
        "stop_gradient": torch.detach,
        "take": lambda x, index, axis: torch.index_select(x, axis, index),
        "transpose": torch.t,
    }


def add_product(total: Any, left: Any, right: Any) -> Any:
    """total + left·right, which torch does in one pass, overwriting `total`. Do not reuse that."""
    return total.addcmul_(left, right) if BACKEND == "torch" else total + left * right


def largest_magnitude(tensor: Any) -> Any:
    """max |tensor|, for which torch needs no copy."""
    if BACKEND == "torch":
        lowest, highest = tensor.aminmax()
        return highest.maximum(-lowest)
    return ops.max(ops.abs(tensor))


def identity_like(matrix: Any) -> Any:
    if BACKEND != "tensorflow":
        return ops.eye(matrix.shape[1], dtype=matrix.dtype)
    # Ones that depend on the data: TensorFlow computes every constant while it optimises a graph,
    # even a D×D one in a branch that never runs.
    negative = matrix[0] < 0
    return ops.diag(ops.cast(negative | ~negative, matrix.dtype))


def full_precision(tensor: Any) -> AbstractContextManager[Any]:
    """Keep products out of `torch.autocast`'s half precision, and out of JAX's TF32 or bfloat16."""
    if BACKEND == "jax":
        import jax

        return jax.default_matmul_precision("highest")
    if BACKEND == "torch":
        import torch

        if torch.amp.is_autocast_available(tensor.device.type):
            return torch.autocast(tensor.device.type, enabled=False)
    return nullcontext()


def on_cpu(tensor: Any) -> bool:
    """Elsewhere, a branch on a tensor's values costs a round trip to the host."""
    if BACKEND == "jax":
        import jax

        return jax.default_backend() == "cpu"
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return not tf.config.get_visible_devices("GPU")
    return tensor.device.type == "cpu"


ops: Any = keras.ops
if BACKEND == "torch":
    ops = SimpleNamespace(**vars(keras.ops) | _torch_operations())
