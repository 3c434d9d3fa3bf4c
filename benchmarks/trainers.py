"""DCP's storage from 4 ranks, and Lightning's plugin, against what those libraries come with.

python -m benchmarks.trainers [disk|dcp|lightning] [MIB]

`dcp` and `lightning` use MinIO behind a proxy that adds 30 ms to each request and holds each
connection to 90 MB/s. The raw rows move as many bytes, with no format and no checksum.
"""

import contextlib
import io
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import fsspec
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import fsio
from benchmarks.disk import each_file, evict, with_best_raw
from benchmarks.disk_peers import raw_bytes
from benchmarks.harness import race, report
from fsio.integrations.dcp import StorageReader, StorageWriter
from fsio.plugin import MIB
from tests.support import services
from tests.support.lives import join_ranks

RANKS, ROUNDS = 4, 3
SIZES = {"disk": 960, "dcp": 192, "lightning": 192}


def model(mib, share=1):
    """A transformer's layers of 48 MiB, or one rank's share of their rows."""
    rows = {"qkv": 3072, "out": 1024, "up": 4096, "down": 4096}
    return {
        f"layers.{layer}.{name}.{kind}": torch.rand(count // share, *rest)
        for layer in range(mib // 48)
        for name, count in rows.items()
        for kind, rest in [("weight", [1024]), ("bias", [])]
    }


def race_ranks(job, contenders, before=lambda name: None):
    """A call lasts until the slowest rank has finished it."""

    def together(call):
        return lambda *name: (call(*name), distributed.barrier())

    seconds = race({name: together(c) for name, c in contenders.items()}, ROUNDS, together(before))
    if distributed.get_rank() == 0:
        has_raw = any(name.startswith("raw") for name in seconds)
        report(job, with_best_raw(seconds) if has_raw else seconds)


def dcp_calls(root, own, writers, readers):
    mesh = init_device_mesh("cpu", (RANKS,))
    state = {name: DTensor.from_local(part, mesh, [Shard(0)]) for name, part in own.items()}

    def save(name):
        dcp.save(state, storage_writer=writers[name](f"{root}/{name}"))

    def load(name):
        dcp.load(state, storage_reader=readers[name](f"{root}/{name}"))

    return {n: partial(save, n) for n in writers}, {n: partial(load, n) for n in readers}


def on_disk(root, mib):
    rank, own = distributed.get_rank(), model(mib, RANKS)
    tuned = partial(dcp.FileSystemWriter, thread_count=4)
    writers = {"fsio": StorageWriter, "stock": dcp.FileSystemWriter, "stock, 4 threads": tuned}
    readers = {"fsio": StorageReader, "stock": dcp.FileSystemReader}
    saves, loads = dcp_calls(root, own, writers, readers)
    arrays = {name: part.numpy() for name, part in own.items()}
    direct = raw_bytes("direct", 8, 4 * MIB)(arrays, raw := Path(root, "raw", str(rank)))

    def save_raw():
        raw.mkdir(parents=True)
        direct.save()
        each_file(raw, os.fsync)

    def load_raw():
        with open(raw / "bytes", "rb", buffering=0) as file:
            for array in arrays.values():
                file.readinto(array.data.cast("B"))

    def clear(name):
        if rank == 0:
            shutil.rmtree(Path(root, name), ignore_errors=True)
            os.sync()

    race_ranks(f"DCP save, {mib} MiB on disk", saves | {"raw": save_raw}, clear)
    loads["raw"] = load_raw
    race_ranks("DCP load, cached", loads)
    loads["raw direct"] = direct.load
    race_ranks("DCP load, cold", loads, lambda _: each_file(Path(root), evict))


def in_bucket(root, mib):
    tuned = partial(FsspecWriter, thread_count=8, sync_files=False)
    stock = partial(FsspecWriter, sync_files=False)  # Or it syncs this machine's disks.
    writers = {"fsio": StorageWriter, "fsspec": stock, "fsspec, tuned": tuned}
    whole = partial(FsspecReader, default_cache_type="all")  # Or each item is fetched many times.
    readers = {"fsio": StorageReader, "fsspec": FsspecReader, "fsspec, tuned": whole}
    saves, loads = dcp_calls(root, model(mib, RANKS), writers, readers)
    race_ranks(f"DCP save, {mib} MiB in a far bucket", saves)
    race_ranks("DCP load, far", loads)


def with_ranks(job, *arguments):
    def live(rank):
        torch.set_num_threads(1)
        join_ranks(rank, RANKS, f"{folder}/ranks")
        job(*arguments)

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork").Process
        processes = [fork(target=live, args=[rank]) for rank in range(RANKS)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    if any(process.exitcode for process in processes):
        sys.exit("A rank failed.")


def with_lightning(root, mib):
    from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

    from fsio.integrations.lightning import CheckpointIO

    state, ours, theirs = {"state_dict": model(mib)}, CheckpointIO(), TorchCheckpointIO()
    threaded = AsyncCheckpointIO(theirs)
    plugins = {"fsio": ours, "default": theirs, "AsyncCheckpointIO": threaded}
    settle = {"fsio": ours.wait, "default": lambda: None, "AsyncCheckpointIO": threaded.teardown}
    stalls = {name: [] for name in plugins}

    def save(name):
        start = time.perf_counter()
        plugins[name].save_checkpoint(state, f"{root}/{name}.ckpt")
        stalls[name].append(time.perf_counter() - start)
        settle[name]()

    size = sum(tensor.nbytes for tensor in state["state_dict"].values())
    raw = partial(fsio.write_bytes, f"{root}/raw", bytes(size))
    whole = race({name: partial(save, name) for name in plugins} | {"raw": raw}, ROUNDS)
    medians = {name: statistics.median(seconds[1:]) for name, seconds in stalls.items()}
    report(f"Lightning save, {mib} MiB, far: the stall", medians)
    report("Lightning save, far: until stored", whole)
    loads = {
        n: partial(plugins[n].load_checkpoint, f"{root}/{n}.ckpt") for n in ("fsio", "default")
    }
    fetch = partial(fsspec.filesystem("s3").cat_file, f"{root}/default.ckpt")
    loads["s3fs, whole file"] = lambda: torch.load(io.BytesIO(fetch()))
    report("Lightning load, far", race(loads, ROUNDS))


@contextlib.contextmanager
def far_bucket():
    with services.minio() as near, services.far(near) as store:
        os.environ[store.variable] = store.url
        yield store.fresh_uri()


def main(part=None, mib=None):
    warnings.simplefilter("ignore")
    places = {"disk": tempfile.TemporaryDirectory, "dcp": far_bucket, "lightning": far_bucket}
    jobs = {"disk": partial(with_ranks, on_disk), "dcp": partial(with_ranks, in_bucket)}
    for name in [part] if part else places:
        with places[name]() as root:
            jobs.get(name, with_lightning)(root, int(mib or SIZES[name]))


if __name__ == "__main__":
    main(*sys.argv[1:])
