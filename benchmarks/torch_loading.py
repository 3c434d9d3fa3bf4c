"""A torch file that is cold, far away, listed by a whole process, or converted.

python -m benchmarks.torch_loading [cold] [far] [inspect] [convert] [--scale 0.1]
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import fsio
import tests.support.environment  # noqa: F401
from benchmarks import cli
from benchmarks.disk import evict
from benchmarks.disk_peers import copy_with_ztensor, pages
from benchmarks.harness import race, report
from benchmarks.interchange import SIZES
from fsio import checkpoint
from tests.support import services

LIST_WITH_TORCH = """
import sys, torch
for name, tensor in torch.load(sys.argv[1], mmap=True, weights_only=True).items():
    print(name, tensor.dtype, tensor.shape)
"""


def saved(path: Path, count: int, shape: tuple[int, ...]) -> Path:
    torch.save({f"layers.{i}.weight": torch.rand(shape) for i in range(count)}, path)
    return path


def files(folder: Path, scale: float):
    for size, (count, shape) in SIZES.items():
        yield size, saved(folder / "model.pt", int(count * scale), shape)


def read_directly(path: Path) -> np.ndarray:
    """The disk's limit: the same bytes, around the page cache, with no format or checksum."""
    memory, step = pages(path.stat().st_size // 4096 * 4096), 4 << 20
    with io.FileIO(os.open(path, os.O_DIRECT)) as file, ThreadPoolExecutor(8) as pool:
        starts = range(0, memory.size, step)
        list(pool.map(lambda at: os.preadv(file.fileno(), [memory[at : at + step]], at), starts))
    return memory


def cold(folder: Path, scale: float) -> None:
    for size, path in files(folder, scale):
        contenders = {
            "fsio": lambda path=path: checkpoint.load(path, framework="torch"),
            "torch": lambda path=path: torch.load(path, weights_only=True),
            "ztensor": lambda path=path: copy_with_ztensor(str(path)),
            "raw": lambda path=path: read_directly(path),
        }
        with path.open("rb") as file:
            os.fsync(file.fileno())
            report(f"Load torch, cold, {size}", race(contenders, 3, lambda _: evict(file.fileno())))


def far(folder: Path, scale: float) -> None:
    """torch reads no bucket, so boto3 downloads the file for it, in parallel ranges."""
    import boto3

    with services.minio() as near, services.far(near) as service:
        os.environ[service.variable] = service.url
        uri = f"s3://{services.BUCKET}/model.pt"
        client = boto3.client("s3", endpoint_url=service.url)

        def with_torch():
            client.download_fileobj(services.BUCKET, "model.pt", buffer := io.BytesIO())
            buffer.seek(0)
            return torch.load(buffer, weights_only=True)

        contenders = {"fsio": lambda: checkpoint.load(uri, framework="torch"), "torch": with_torch}
        for size, path in files(folder, scale):
            fsio.copy(path, uri, overwrite=True)
            report(f"Load torch, far, {size}", race(contenders, 3))


def inspect(folder: Path, scale: float) -> None:
    path = saved(folder / "model.pt", 125, (int(1024 * scale), 1024))
    checkpoint.convert(path, ours := folder / "ours.pt")
    command = [sys.executable, "-c", "import sys, fsio.cli; sys.exit(fsio.cli.main())", "inspect"]
    commands = {
        "fsio": [*command, path],
        "fsio, its own file": [*command, ours],
        "torch": [sys.executable, "-c", LIST_WITH_TORCH, path],
    }
    cli.compare("inspect model.pt", commands, rounds=5)


def convert(folder: Path, scale: float) -> None:
    """Half is one tensor. fsio writes the file, and torch would need all of it in memory."""
    row, rows = np.random.default_rng(0).random(1 << 20, np.float32), int(1280 * scale)
    tree = {f"layers.{i}": np.broadcast_to(row + i, (32, row.size)) for i in range(rows // 32)}
    tree["embedding"] = np.broadcast_to(row, (rows, row.size))
    checkpoint.save(path := folder / "model.pt", tree)
    command = [*cli.FSIO, "convert", path, folder / "model.safetensors"]
    peak = int(subprocess.check_output([sys.executable, "-S", "-c", cli.LAUNCHER, *command]))
    print(f"| Convert {path.stat().st_size / 2**30:.1f} GiB of torch | peak {peak >> 10} MiB |")


JOBS = {job.__name__: job for job in (cold, far, inspect, convert)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--scale", type=float, default=1, help="shrink the files, for a quick try")
    given = parser.parse_args()
    for name in given.jobs:
        with tempfile.TemporaryDirectory() as folder:
            JOBS[name](Path(folder), given.scale)
