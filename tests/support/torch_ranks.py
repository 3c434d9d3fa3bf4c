"""What each rank does under torchrun: `save FOLDER`, or `restore FOLDER`."""

import os
import signal
import sys

import tests.support.environment  # noqa: F401

# isort: split
import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import fsio
from fsio import checkpoint
from tests.support.runs import assert_listens_on_loopback


def whole_tensors():
    grid = torch.arange(70.0).reshape(10, 7)
    return {
        "rows": grid,
        "blocks": grid.bfloat16(),
        "half_replicated": grid + 1,
        "strided": torch.arange(16.0).reshape(8, 2),
        "fewer_rows_than_ranks": torch.arange(2),
        "replicated": grid * 2,
    }


def spread(tensor, mesh, *placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def sharded_training(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 9), torch.nn.Linear(9, 4))
    fully_shard(model, mesh=init_device_mesh("cpu", (distributed.get_world_size(),)))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def take_a_step(model, optimizer):
    model(torch.ones(2, 5)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def save(folder, group):
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    layouts = {
        "rows": (line, Shard(0)),
        "blocks": (square, Shard(0), Shard(1)),
        "half_replicated": (square, Replicate(), Shard(1)),
        "strided": (square, _StridedShard(0, split_factor=2), Shard(0)),
        "fewer_rows_than_ranks": (line, Shard(0)),
        "replicated": (line, Replicate()),
    }
    tree = {name: spread(tensor, *layouts[name]) for name, tensor in whole_tensors().items()}
    checkpoint.save_async(f"{folder}/tensors", tree, group=group).result()

    for cause, refused in {
        "partial sum": DTensor.from_local(torch.ones(2), line, [Partial()]),
        "one block": spread(torch.arange(16), line, _StridedShard(0, split_factor=2)),
    }.items():
        with pytest.raises(fsio.InvalidArgumentError, match=cause):
            checkpoint.save(f"{folder}/refused", refused, group=group)

    save_replicas(folder, group)
    state = sharded_training(seed=0)
    with checkpoint.Manager(f"{folder}/run", keep_last=1, group=group) as manager:
        for step in (1, 2):
            take_a_step(**state)
            manager.save(step, state)
    take_a_step(**state)
    weight = state["model"][0].weight.full_tensor()
    checkpoint.save(f"{folder}/weight-after-step-3", weight, group=group)

    die_while_saving(folder, {name: -tensor for name, tensor in tree.items()}, group)


def save_replicas(folder, group):
    def network():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        model.register_buffer("seen", torch.tensor(0))
        return model

    model = torch.nn.parallel.DistributedDataParallel(network())
    model(torch.randn(4, 2) + group.rank)
    model.module.seen = torch.tensor(10 + group.rank)
    checkpoint.save(f"{folder}/replicas", model, group=group)
    restored = checkpoint.load(f"{folder}/replicas", into=network())
    assert restored.seen == 10
    assert restored[1].running_mean.equal(model.module[1].running_mean) == (group.rank == 0)

    model.module[0].bias.data += group.rank
    with pytest.raises(fsio.InvalidArgumentError, match=r"0\.bias'.* differs"):
        checkpoint.save(f"{folder}/diverged", model, group=group)


def die_while_saving(folder, tree, group):
    def progress(done, total):
        if group.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    signal.signal(
        signal.SIGTERM, signal.SIG_IGN
    )  # torchrun would end the others before they raise.
    with pytest.raises(fsio.AbortedError):
        checkpoint.save(f"{folder}/tensors", tree, overwrite=True, group=group, progress=progress)
    fsio.write_bytes(f"{folder}/raised-{group.rank}", b"")
    os._exit(0)


def restore(folder, group):
    line = init_device_mesh("cpu", (group.size,))
    expected = whole_tensors()
    blank = {n: spread(torch.zeros_like(t), line, Shard(t.ndim - 1)) for n, t in expected.items()}
    for restored in (
        checkpoint.load(f"{folder}/tensors", like=blank),
        checkpoint.load(f"{folder}/tensors", into=blank) and blank,
    ):
        for name, tensor in restored.items():
            assert tensor.placements == blank[name].placements
            assert torch.equal(tensor.full_tensor(), expected[name]), name

    state = sharded_training(seed=1)
    assert checkpoint.Manager(f"{folder}/run", group=group).restore(into=state)[0] == 2
    take_a_step(**state)
    weight = checkpoint.load(f"{folder}/weight-after-step-3", like=torch.empty(9, 5))
    torch.testing.assert_close(state["model"][0].weight.full_tensor(), weight, atol=1e-7, rtol=0)
    distributed.barrier()
    os._exit(0)  # Gloo's threads can abort an interpreter that exits right after a collective.


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    group = checkpoint.TorchGroup(timeout=60)
    assert_listens_on_loopback(os.getpid(), os.getppid())
    {"save": save, "restore": restore}[sys.argv[1]](sys.argv[2], group)
