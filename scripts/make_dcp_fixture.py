"""Writes tests/fixtures/dcp*: `python scripts/make_dcp_fixture.py`, with zstandard installed.

Four ranks save a 2 x 2 mesh: together, each by itself, and each by itself with compression.
"""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

RANKS = 4


def save(rank, meeting):
    dist.init_process_group("gloo", f"file://{meeting}/ranks", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (2, 2))
    whole = torch.arange(35.0).reshape(5, 7)
    model = {
        "tiles": distribute_tensor(whole, mesh, [Shard(0), Shard(1)]),
        "columns": distribute_tensor(whole.long(), mesh, [Replicate(), Shard(1)]),
        "short": distribute_tensor(whole[0, :3].half(), mesh, [Shard(0), Shard(0)]),
    }
    state = {"model": model, "groups": [{"lr": 0.5, "betas": (0.9, 0.99)}], "step": 7}
    dcp.save(state, checkpoint_id="tests/fixtures/dcp")
    state |= {"seed": rank, "noise": torch.full((3,), rank), "turned": whole.T}
    state["pair"] = (whole.T[1:], "text")
    for name, extensions in {"dcp_apart": [], "dcp_zstd": [ZStandard()]}.items():
        writer = dcp.FileSystemWriter(f"tests/fixtures/{name}", _extensions=extensions)
        dcp.save(state, storage_writer=writer, use_collectives=False)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(save, (folder,), RANKS, start_method="fork")
