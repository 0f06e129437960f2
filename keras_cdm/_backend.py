"""All that differs between backends: precision, host waits, and batches on several devices."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

type Tensor = Any

BACKEND = keras.backend.backend()
if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "jax":
    import jax
elif BACKEND == "torch":
    import torch


def product(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product with float32's precision, whatever the user's settings are."""
    if rounds_products(left):
        # One product of four times the length, of the high and low parts. The smallest go first.
        left_high, right_high = _leading_bits(left), _leading_bits(right)
        left_low, right_low = left - left_high, right - right_high
        left = ops.concatenate([left_low, left_high, left_low, left_high], axis=-1)
        right = ops.concatenate([right_low, right_low, right_high, right_high], axis=-2)
    return matmul(left, right)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if BACKEND == "jax":
        return jax.numpy.matmul(left, right, precision="highest")
    if BACKEND == "torch":
        with torch.autocast("cuda" if left.is_cuda else "cpu", enabled=False):
            return left @ right
    return left @ right


def rounds_products(tensor: Tensor) -> bool:
    """Whether the device may round a product's inputs to TF32. Only JAX can be told not to."""
    if BACKEND == "tensorflow" and tensor.dtype == "float32":
        enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        return enabled and bool(tf.config.get_visible_devices("GPU"))
    return BACKEND == "torch" and tensor.is_cuda and tensor.dtype == torch.float32


def _leading_bits(tensor: Tensor) -> Tensor:
    """Round to TF32's 10 bits, in integers: a compiler would drop a pair of casts."""
    return ops.view((ops.view(tensor, "int32") + 0x1000) & -0x2000, "float32")


def by_size(
    condition: bool | Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]
) -> Any:
    """Branch on the batch size, which TensorFlow learns only after tracing, but before XLA runs."""
    if ops.is_tensor(condition):
        return tf.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def batch_size(tensor: Tensor, axis: int = 0) -> int | Tensor:
    size = ops.shape(tensor)[axis]
    # JAX infers shapes with a size that cannot be compared. Any branch gives the same shapes.
    return 1 if BACKEND == "jax" and not isinstance(size, int) else size


def with_size_of(activations: Tensor, labels: Tensor) -> Tensor:
    """Return the labels. Where TensorFlow's tracing hides the batch sizes, compare them later."""
    if BACKEND != "tensorflow" or None not in (activations.shape[0], labels.shape[0]):
        return labels
    rows, count = tf.shape(activations)[0], tf.shape(labels)[0]
    message = [
        "Activations and labels must have the same batch size. Received:",
        rows,
        "and",
        count,
    ]
    with tf.control_dependencies([tf.raw_ops.Assert(condition=rows == count, data=message)]):
        labels = tf.identity(labels)
    # XLA drops assertions, but fails here, with both sizes and this name.
    name = "activations_and_labels_must_have_the_same_batch_size"
    return tf.reshape(labels, (rows, *labels.shape[1:]), name)


def narrow_ids(labels: Any) -> Any:
    """On torch, Keras 3.16 cuts integers to 32 bits, which would merge large ids or negate them."""
    if BACKEND != "torch" or not str(getattr(labels, "dtype", "")).endswith(("int64", "uint32")):
        return labels
    return torch.fmod(torch.as_tensor(labels).long(), 2**31 - 1)


def outside_trace() -> contextlib.AbstractContextManager:
    """A block whose operations run at once, even while a step is being traced."""
    if BACKEND == "tensorflow":
        return tf.init_scope()
    return jax.ensure_compile_time_eval() if BACKEND == "jax" else contextlib.nullcontext()


def identity_like(matrices: Tensor) -> Tensor:
    if BACKEND == "tensorflow":
        # Not a constant, which TensorFlow would compute even in a branch that never runs.
        return tf.linalg.diag(
            tf.cast(matrices[(0,) * (len(matrices.shape) - 1)] < 0, matrices.dtype) * 0 + 1
        )
    return ops.eye(matrices.shape[-1], dtype=matrices.dtype)


def constant(array: np.ndarray, like: Tensor) -> Tensor:
    if BACKEND == "torch":  # Keras's conversion would wait for the GPU
        return torch.as_tensor(array, dtype=like.dtype).to(like.device, non_blocking=True)
    return ops.convert_to_tensor(array, like.dtype)


def segment_sum(values: Tensor, segments: Tensor) -> Tensor:
    """Row i of the result sums the rows in segment i."""
    if BACKEND == "torch":  # Keras's version would wait for the GPU
        return torch.zeros_like(values).index_add_(0, segments, values)
    return ops.segment_sum(values, segments, ops.shape(values)[0])


def with_gradient(value: Tensor, rows: Tensor, gradient: Tensor) -> Tensor:
    """Return the scalar `value`, and tell autodiff that its derivative by `rows` is `gradient`."""
    if BACKEND == "torch":  # torch.compile cannot trace Keras's `custom_gradient`
        return value + ops.sum(ops.nan_to_num(rows - rows.detach()) * gradient)

    @ops.custom_gradient
    def attach(rows: Tensor, value: Tensor, gradient: Tensor) -> tuple[Tensor, Any]:
        return value, lambda upstream: (upstream * gradient, None, None)

    return attach(rows, value, gradient)


def watch_gradient(tensor: Tensor) -> tuple[Tensor, Callable[[], bool]]:
    """Return `tensor`, and a test, for the end of the step, of whether its gradient was used."""
    if BACKEND == "torch":
        needed = tensor.requires_grad
        return tensor, lambda: needed
    gradients: list[Tensor] = []

    def backward(upstream: Tensor) -> Tensor:
        gradients.append(upstream + 0)
        return gradients[-1]

    def used() -> bool:
        if BACKEND != "tensorflow" or not any(map(tf.is_symbolic_tensor, gradients)):
            return bool(gradients)
        # TensorFlow differentiates frozen layers too, so follow its graph to an update.
        pending, seen = [gradient.op for gradient in gradients], set[Any]()
        while pending and not pending[-1].op_def.is_stateful:
            following = {op for output in pending.pop().outputs for op in output.consumers()}
            pending += following - seen
            seen |= following
        return bool(pending)

    return ops.custom_gradient(lambda tensor: (tensor, backward))(tensor), used


def replicas() -> int:
    """How many replicas' losses are summed."""
    return tf.distribute.get_strategy().num_replicas_in_sync if BACKEND == "tensorflow" else 1


def loss_across_replicas(loss: Callable[..., Tensor], batch: Any, synchronized: bool) -> Tensor:
    """`loss(batch)` for the global batch or, unless `synchronized`, its mean over the replicas."""
    if synchronized and replicas() > 1 and tf.distribute.get_replica_context():
        return _Deferred(lambda: loss(batch.map(_gather)))  # each replica sees its own shard
    distribution = keras.distribution.distribution()
    if BACKEND == "jax" and distribution is not None and not synchronized:  # it sees all rows
        mesh = distribution.device_mesh
        count = mesh.shape[mesh.axis_names.index(distribution.batch_dim_name)]
        shards = [batch.map(lambda x, i=i: ops.split(x, count)[i]) for i in range(count)]
        return sum(map(loss, shards)) / count
    if BACKEND == "torch" and torch.distributed.is_available():
        _require_one_process(distribution, synchronized)
    return loss(batch)


def _gather(tensor: Tensor) -> Tensor:
    # Collectives take only wide types, and only tensors that an operation put on a device.
    wide = tf.float64 if tensor.dtype == tf.float64 else tf.float32
    gathered = tf.distribute.get_replica_context().all_gather(
        tf.identity(tf.cast(tensor, wide if tensor.dtype.is_floating else tf.int64)), axis=0
    )
    return tf.ensure_shape(gathered, (None, *tensor.shape[1:]))


class _Deferred:
    """A loss that is computed when TensorFlow first reads it.

    Gathering hands control to the next replica, whose forward pass resets the lists of losses that
    all replicas share. So it must wait until this replica has collected `model.losses`.
    """

    is_tensor_like = True
    shape = ()

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.read = functools.cache(compute)
        self.dtype = tf.as_dtype(keras.config.floatx())

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        return self.read()

    def __add__(self, other: Any) -> Tensor:
        return self.read() + other

    def __mul__(self, other: Any) -> Tensor:
        return self.read() * other

    def __truediv__(self, other: Any) -> Tensor:
        return self.read() / other

    __radd__, __rmul__ = __add__, __mul__


def _require_one_process(distribution: Any, synchronized: bool) -> None:
    if isinstance(distribution, keras.distribution.ModelParallel):
        raise ValueError("keras_cdm cannot run under `ModelParallel` on torch. Use `DataParallel`.")
    if (
        synchronized
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    ):
        warnings.warn(
            "keras_cdm cannot pool the rows of torch's processes, so each is penalised on its own "
            "shard. Keep the shards large enough to repeat classes, and pass `synchronized=False`.",
            stacklevel=2,
        )


def predictor(model: keras.Model) -> Callable[[Any], Any]:
    """`predict_on_batch`. JAX's copies all variables in and out, which outlasts a small network."""
    if BACKEND != "jax" or model.run_eagerly or not model.jit_compile:
        return model.predict_on_batch
    state = [
        [x.value for x in part]
        for part in (model.trainable_variables, model.non_trainable_variables)
    ]
    step = jax.jit(lambda state, inputs: model.stateless_call(*state, inputs)[0])
    return lambda inputs: jax.device_get(step(state, inputs))


def keeping_weights(model: keras.Model, step: Callable[..., Any]) -> Callable[..., Any]:
    """JAX's `fit` takes the weights out of the model for a step. Put them back if it fails."""
    if BACKEND != "jax":
        return step

    def guarded(state: Any, *args: Any) -> Any:
        try:
            return step(state, *args)
        except Exception:
            owners = [model.trainable_variables, model.non_trainable_variables]
            owners += [model.optimizer.variables, model.metrics_variables]
            with contextlib.suppress(RuntimeError):  # a step that did run has used them up
                for variable, value in zip(*map(keras.tree.flatten, (owners, state)), strict=True):
                    variable.assign(value)
            raise

    return guarded


@contextlib.contextmanager
def lending_losses(fitted: keras.Model, losses: list[Tensor]) -> Iterator[None]:
    """On JAX only the fitted model keeps the forward pass's losses. Show them to those inside."""
    if not losses:
        yield
        return
    variables = fitted.variables + fitted.metrics_variables
    with keras.StatelessScope([(x, x.value) for x in variables], collect_losses=True) as scope:
        for loss in losses:
            scope.add_loss(loss)
        yield
    for variable in variables:
        variable.assign(scope.get_current_value(variable))


def seed_loaders(seed: int) -> None:
    """Torch shuffles arrays with its own generator. TensorFlow's seed is set once for a run."""
    if BACKEND == "torch":
        torch.manual_seed(seed)


def on_gpu() -> bool:
    device = str(ops.ones(1).device).lower()
    return "gpu" in device or "cuda" in device
