"""Saves and loads on the local disk, against every peer and the machine's raw limit.

A save counts until its files are synced, and a load until every array is in memory. A mapped load
counts until a byte of each page has been read. The raw limit is the best of several ways.

Usage: python -m benchmarks.disk [mixed|single|small|safetensors...] [--only CONTENDER,...]
    [--rounds N] [--chart FILE.svg]
"""

import argparse
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from benchmarks.disk_peers import (
    CONTENDERS,
    Contender,
    copy_with_ztensor,
    with_fsio,
    with_safetensors,
)
from benchmarks.harness import race, report

Results = dict[str, dict[str, float]]
"""Seconds, by action and contender."""


_DICE = np.random.default_rng(0)


def noise(*shape: int) -> np.ndarray:
    """No two are alike, as in real weights: ztensor would store equal tensors once."""
    return _DICE.random(shape, np.float32)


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

    return race({n: functools.partial(save, n) for n in contenders}, rounds, clear, knock_out=True)


def touched(map_file: Callable[[], Mapping]) -> Mapping:
    """A map alone reads nothing."""
    tensors = map_file()
    for tensor in tensors.values():
        array = np.asarray(tensor)
        array.ravel()[:: 4096 // array.itemsize].tobytes()
    return tensors


def time_cached(loads: dict[str, Callable], root: Path, rounds: int = 5) -> dict[str, float]:
    """Each contender's files are in the folder of its name."""
    each_file(root, evict)  # How a file came to be cached decides the size of its pages.
    return race(loads, rounds, lambda name: warm(root / name), knock_out=True)


def time_loads(contenders: dict[str, Contender], root: Path, rounds: int) -> Results:
    loads = {name: contender.load for name, contender in contenders.items()}
    maps = {name: functools.partial(touched, c.map) for name, c in contenders.items() if c.map}
    cold = race(loads, rounds, lambda name: each_file(root / name, evict), knock_out=True)
    results = {"cold load": cold, "cached load": time_cached(loads, root, rounds)}
    if any(not name.startswith(("fsio", "raw")) for name in maps):
        results["mapped load"] = race(maps, rounds, lambda name: warm(root / name))
    return results


def rehearse(name: str) -> None:
    """Pays for a library's first use, which must not be what knocks it out."""
    with tempfile.TemporaryDirectory() as folder:
        contender = CONTENDERS[name]({"w": noise(1024)}, Path(folder))
        contender.save()
        contender.load()


def compare(job: str, root: Path, names: list[str], rounds: int) -> Results:
    tensors = WORKLOADS[job]()
    # Orbax writes files for each tensor, and would take minutes over 20,000.
    names = [name for name in names if (job, name) != ("small", "orbax")]
    contenders = {name: CONTENDERS[name](tensors, root / name) for name in names}
    saves = time_saves(contenders, root, rounds if job == "small" else min(rounds, 3))
    return {"save": saves, **time_loads(contenders, root, rounds)}


def compare_safetensors(root: Path, rounds: int) -> Results:
    """The small tensors in safetensors files. Ours has checksums, which only fsio verifies."""
    tensors, file = WORKLOADS["small"](), "model.safetensors"
    writers = {
        "fsio": with_fsio(tensors, root / "fsio", file),
        "safetensors": with_safetensors(tensors, root / "safetensors"),
    }
    results = {"save": time_saves(writers, root, rounds)}
    for whose, writer in [("ours", "fsio"), ("theirs", "safetensors")]:
        folder = root / writer
        readers = {
            "fsio": with_fsio(tensors, folder, file).load,
            "safetensors": with_safetensors(tensors, folder).load,
            "safetensors, pread": with_safetensors(tensors, folder, "pread").load,
            "ztensor": functools.partial(copy_with_ztensor, str(folder / file)),
        }
        results[f"cold load of {whose}"] = race(
            readers, rounds, lambda _, folder=folder: each_file(folder, evict)
        )
        results[f"cached load of {whose}"] = race(
            readers, rounds, lambda _, folder=folder: warm(folder)
        )
    return results


def with_best_raw(seconds: Mapping[str, float]) -> dict[str, float]:
    ways = sorted((name for name in seconds if name.startswith("raw")), key=seconds.__getitem__)
    return {name: time for name, time in seconds.items() if name not in ways[1:]}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS, "safetensors"])
    parser.add_argument("--only", default=",".join(CONTENDERS), help="'raw' names all its ways")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart")
    options = parser.parse_args()
    names = [name for name in CONTENDERS if name.startswith(tuple(options.only.split(",")))]
    for name in names:
        rehearse(name)
    for job in options.workloads:
        with tempfile.TemporaryDirectory() as root:
            if job == "safetensors":
                results = compare_safetensors(Path(root), options.rounds)
            else:
                results = compare(job, Path(root), names, options.rounds)
        results = {action: with_best_raw(seconds) for action, seconds in results.items()}
        for action, seconds in results.items():
            report(f"{job}, {action}", seconds)
        if options.chart and job == "mixed":
            from benchmarks import chart  # Only this needs matplotlib.

            chart.draw(
                options.chart, "Seconds for 964 MiB in 129 tensors, on a local disk", results
            )


if __name__ == "__main__":
    main()
