"""Other frameworks' tensors as leaves. A framework is looked at only if it is already imported."""

import sys

from fsio.checkpoint.trees.frameworks.foreign import Foreign
from fsio.checkpoint.trees.frameworks.protocols import adapt_by_protocol
from fsio.checkpoint.trees.frameworks.shards import AdaptedShard, Shard


def adapt(leaf: object) -> Foreign | None:
    """Returns None if `leaf` is no tensor. Raises for a tensor that has no exact stored form."""
    if isinstance(leaf, Shard):
        return AdaptedShard(leaf, adapt(leaf.array))
    if (torch := sys.modules.get("torch")) and isinstance(leaf, torch.Tensor):
        from fsio.checkpoint.trees.frameworks.torch_tensors import adapt_torch

        return adapt_torch(leaf)
    if (jax := sys.modules.get("jax")) and isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct)):
        from fsio.checkpoint.trees.frameworks.jax_arrays import adapt_jax

        return adapt_jax(leaf)
    tf = sys.modules.get("tensorflow")
    if tf and isinstance(leaf, (tf.Tensor, tf.Variable, tf.TensorSpec)):
        from fsio.checkpoint.trees.frameworks.tf_tensors import TfTensor

        return TfTensor(leaf)
    return adapt_by_protocol(leaf)
