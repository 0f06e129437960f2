"""Decides which rows share statistics when a batch is spread over several devices."""

import keras
from keras import ops
from keras.backend import result_type

from keras_cdm.formulas import Batch
from keras_cdm.tensors import Tensor, dtype_of


def statistical_batches(batch: Batch, synchronized: bool) -> list[Batch]:
    """Return the global batch, or each replica's own rows. Callers average over the list.

    TensorFlow shows each replica its shard, JAX shows the global batch, and torch's processes
    always keep to their own.
    """
    backend = keras.backend.backend()
    if backend == "tensorflow" and synchronized:
        return [keras.tree.map_structure(_gather, batch, none_is_leaf=False)]
    distribution = keras.distribution.distribution() if backend == "jax" else None
    if distribution is None or synchronized:
        return [batch]
    mesh = distribution.device_mesh
    replicas = mesh.shape[mesh.axis_names.index(distribution.batch_dim_name)]
    edges = [len(batch.rows) * replica // replicas for replica in range(replicas + 1)]
    return [
        Batch(*(None if tensor is None else tensor[start:stop] for tensor in batch))
        for start, stop in zip(edges, edges[1:], strict=False)
    ]


def _gather(tensor: Tensor) -> Tensor:
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return tensor
    # Collectives take only wide types, and only tensors that an operation has placed on a device.
    wide = result_type(dtype_of(tensor), "float32") if tensor.dtype.is_floating else "int64"
    gathered = context.all_gather(tf.identity(ops.cast(tensor, wide)), axis=0)
    return tf.ensure_shape(gathered, (None, *tensor.shape[1:]))
