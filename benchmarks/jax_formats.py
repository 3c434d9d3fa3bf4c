"""Cached loads of Flax and Orbax against their libraries: `python -m benchmarks.jax_formats`."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import race, report
from fsio import checkpoint

# Orbax takes milliseconds for each array, so it gets fewer.
JOBS = [
    ("flax", "500 MiB", 125, (1024, 1024)),
    ("flax", "10,000 small tensors", 10_000, (4, 256)),
    ("orbax", "500 MiB", 125, (1024, 1024)),
    ("orbax", "2,000 small tensors", 2_000, (4, 256)),
]


def _flax(folder, arrays):
    from flax import serialization

    (path := folder / "model.msgpack").write_bytes(serialization.msgpack_serialize(arrays))
    return path, lambda: serialization.msgpack_restore(path.read_bytes())


def _orbax(folder, arrays):
    import orbax.checkpoint as ocp

    saver = ocp.PyTreeCheckpointer()
    saver.save(path := folder / "model", arrays)
    return path, lambda: saver.restore(path)


def _measure(name, size, count, shape):
    chance = np.random.default_rng(0)
    arrays = {f"layer_{i}": chance.standard_normal(shape, np.float32) for i in range(count)}
    with tempfile.TemporaryDirectory() as folder:
        path, load = {"flax": _flax, "orbax": _orbax}[name](Path(folder), arrays)
        contenders = {"fsio": lambda: checkpoint.load(path), name: load}
        report(f"Load {name}, {size}", race(contenders, rounds=3))


if __name__ == "__main__":
    for job in JOBS:
        _measure(*job)
