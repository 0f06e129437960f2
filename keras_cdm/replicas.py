"""Decides which rows share statistics when a batch is spread over several devices."""

from itertools import pairwise
from operator import itemgetter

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
        return [_gather(batch)]
    distribution = keras.distribution.distribution() if backend == "jax" else None
    if distribution is None or synchronized:
        return [batch]
    mesh = distribution.device_mesh
    replicas = mesh.shape[mesh.axis_names.index(distribution.batch_dim_name)]
    edges = [len(batch.rows) * replica // replicas for replica in range(replicas + 1)]
    return [batch.map(itemgetter(slice(*ends))) for ends in pairwise(edges)]


def _gather(batch: Batch) -> Batch:
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return batch

    def gather(tensor: Tensor) -> Tensor:
        # Collectives take only wide types, and only tensors that an operation put on a device.
        wide = result_type(dtype_of(tensor), "float32") if tensor.dtype.is_floating else "int64"
        gathered = context.all_gather(tf.identity(ops.cast(tensor, wide)), axis=0)
        return tf.ensure_shape(gathered, (None, *tensor.shape[1:]))

    return batch.map(gather)
