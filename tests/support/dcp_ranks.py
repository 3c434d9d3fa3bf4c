"""What the ranks do in the tests of DCP's storage. Each asserts for itself."""

import os
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import init_from_local_shards
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import fsio
from fsio import checkpoint
from fsio.integrations.dcp import StorageReader, StorageWriter


def whole(version):
    grid = torch.arange(35.0).reshape(5, 7) + version
    return {
        "grid": grid,
        "thin": grid[:1].bfloat16(),
        "rows": grid[:, :2].reshape(-1)[:6] * 2,
        "list": [grid[0] * 3, torch.tensor(version), {"lr": 0.5 + version, "betas": (0.9, 1)}],
    }


def spread(state, axis):
    """Some ranks have none of `thin`, and each has several pieces of `rows`."""
    rank, size = distributed.get_rank(), distributed.get_world_size()
    mesh = init_device_mesh("cpu", (size,))
    cut = {n: distribute_tensor(state[n], mesh, [Shard(axis)]) for n in ("grid", "thin")}
    rows = [
        LocalShard.from_tensor_and_offsets(state["rows"][i : i + 1].clone(), [i], rank)
        for i in range(rank, 6, size)
    ]
    return state | cut | {"rows": init_from_local_shards(rows, 6)}


def assert_loads(uri, version):
    state, expected = spread(whole(-1), axis=1), whole(version)
    dcp.load(state, storage_reader=StorageReader(uri))
    for name in ("grid", "thin"):
        assert state[name].full_tensor().equal(expected[name])
    for piece in state["rows"].local_shards():
        assert piece.tensor == expected["rows"][piece.metadata.shard_offsets]
    torch.testing.assert_close(state["list"], expected["list"])


def save_every_way(folder):
    rank = distributed.get_rank()
    dcp.save(spread(whole(7), axis=0), checkpoint_id=f"{folder}/stock")
    for version in range(3):  # From the second on, the ranks send no plans.
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        state = spread(whole(version), axis=0) | {"own": {rank: f"rank {rank}"}}
        dcp.save(state, storage_writer=StorageWriter(f"{folder}/ours"), planner=planner)

    pair = distributed.new_group([1, 2])
    if rank:
        dcp.save(
            {f"r{rank}": rank}, storage_writer=StorageWriter(f"{folder}/pair"), process_group=pair
        )
    else:
        dcp.save({"r0": 0}, storage_writer=StorageWriter(f"{folder}/alone"), no_dist=True)

    class Failing(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            return super().resolve_data(item) if rank != 1 else 1 / 0

    state, writer = spread(whole(9), axis=0), StorageWriter(f"{folder}/ours")
    with pytest.raises(dcp.CheckpointException, match="ZeroDivisionError"):
        dcp.save(state, storage_writer=writer, planner=Failing())
    with pytest.raises(dcp.CheckpointException, match="AlreadyExistsError"):
        dcp.save(state, storage_writer=StorageWriter(f"{folder}/ours", overwrite=False))
    with pytest.raises(fsio.InvalidArgumentError, match="use_collectives"):
        dcp.save(state, storage_writer=writer, use_collectives=False)


def load_both(folder):
    assert_loads(f"{folder}/ours", 2)
    assert_loads(f"{folder}/stock", 7)


def lose_a_rank(folder):
    """Rank 1 dies as its data starts to go out."""
    state, save = spread(whole(9), axis=0), checkpoint.save

    def dying(*args, **kwargs):
        save(*args, **kwargs, progress=lambda *_: os.kill(os.getpid(), signal.SIGKILL))

    if distributed.get_rank() == 1:
        checkpoint.save = dying
    with pytest.raises((dcp.CheckpointException, RuntimeError)):
        dcp.save(state, storage_writer=StorageWriter(f"{folder}/ours"))
