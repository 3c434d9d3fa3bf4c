"""Saves and loads on the local disk, against every peer and the machine's raw limit.

A save counts until its files are synced, and a load until every array is in memory.
Usage: python -m benchmarks.disk [WORKLOAD...] [--only CONTENDER,...] [--chart FILE.svg]
"""

import argparse
import functools
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import chart
from benchmarks.disk_peers import CONTENDERS, Contender, Tensors
from benchmarks.harness import race, report
from fsio import checkpoint


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).random(shape, np.float32)


def transformer() -> dict[str, np.ndarray]:
    """129 tensors and 964 MiB, from 4 KiB to 195 MiB."""
    layer = {
        "qkv": (1024, 3072),
        "out": (1024, 1024),
        "up": (1024, 4096),
        "down": (4096, 1024),
        "up_bias": (4096,),
        "down_bias": (1024,),
        "scale": (1024,),
        "shift": (1024,),
    }
    layers = {f"layer{i}.{name}": noise(*shape) for i in range(16) for name, shape in layer.items()}
    return {"embedding": noise(50_000, 1024), **layers}


WORKLOADS = {
    "mixed": transformer,
    "single": lambda: {"table": noise(250_000, 1024)},
    "small": lambda: {f"block{i}.weight": row.copy() for i, row in enumerate(noise(20_000, 1024))},
}


def each_file(folder: Path, action) -> None:
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        action(descriptor)
        os.close(descriptor)


def evict(descriptor: int) -> None:
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder: Path) -> None:
    buffer = bytearray(8 << 20)
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def time_saves(contenders: dict[str, Contender], root: Path, rounds: int = 5) -> dict[str, float]:
    def clear(name: str) -> None:
        shutil.rmtree(root / name, ignore_errors=True)
        (root / name).mkdir()
        os.sync()

    def save(name: str) -> None:
        contenders[name].save()
        each_file(root / name, os.fsync)

    return race({name: functools.partial(save, name) for name in contenders}, rounds, clear)


def compare(tensors: Tensors, root: Path, names: list[str]) -> dict[str, dict[str, float]]:
    contenders = {name: CONTENDERS[name](tensors, root / name) for name in names}
    saves = time_saves(contenders, root)
    loads = {name: contender.load for name, contender in contenders.items()}
    cold = race(loads, before=lambda name: each_file(root / name, evict))
    loads["fsio mmap"] = lambda: checkpoint.load(root / "fsio", mmap=True)
    cached = race(loads, before=lambda name: warm(root / name.removesuffix(" mmap")))
    return {"save": saves, "cold load": cold, "cached load": cached}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--only", default=",".join(CONTENDERS))
    parser.add_argument("--chart")
    options = parser.parse_args()
    for job in options.workloads:
        # Orbax writes files for each tensor, and would take minutes over 20,000.
        names = [name for name in options.only.split(",") if (job, name) != ("small", "orbax")]
        with tempfile.TemporaryDirectory() as root:
            results = compare(WORKLOADS[job](), Path(root), names)
        for action, seconds in results.items():
            report(f"{job}, {action}", seconds)
        if options.chart and job == "mixed":
            chart.draw(
                options.chart, "Seconds for 964 MiB in 129 tensors, on a local disk", results
            )


if __name__ == "__main__":
    main()
