"""`python -m tests.support.jax_ranks FOLDER PORT RANK` is one of two JAX processes."""

import os
import sys

import tests.support.environment  # noqa: F401

# isort: split
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import fsio
from fsio import checkpoint
from tests.support.runs import assert_listens_on_loopback

WHOLE = np.arange(96, dtype=np.float32).reshape(8, 12)
LAYOUTS = {"blocks": ("hosts", "chips"), "by_chip": (None, "chips"), "replicated": ()}


def main(folder, port, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", None)  # They would leave loopback.
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    group = checkpoint.JaxGroup(timeout=60)
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("hosts", "chips"))
    assert_listens_on_loopback(os.getpid())

    def sharding(*axes):
        return NamedSharding(mesh, PartitionSpec(*axes))

    tree = {
        name: jax.make_array_from_callback(WHOLE.shape, sharding(*axes), WHOLE.__getitem__)
        for name, axes in LAYOUTS.items()
    }
    with pytest.raises(fsio.InvalidArgumentError, match="group="):
        checkpoint.save(f"{folder}/alone", tree)

    wanted = jax.ShapeDtypeStruct(WHOLE.shape, WHOLE.dtype, sharding=sharding("chips", "hosts"))
    with checkpoint.Manager(folder, group=group) as manager:
        manager.save(1, tree)
        _, restored = manager.restore(like=dict.fromkeys(tree, wanted))
    for array in restored.values():
        assert array.sharding == wanted.sharding
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(shard.data, WHOLE[shard.index])


if __name__ == "__main__":
    main(*sys.argv[1:])
