"""Cached loads of Flax and Orbax against their libraries: `python -m benchmarks.jax_formats`."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import race, report
from benchmarks.interchange import SIZES
from fsio import checkpoint


def _flax(folder, arrays):
    from flax import serialization

    (path := folder / "model.msgpack").write_bytes(serialization.msgpack_serialize(arrays))
    return path, lambda: serialization.msgpack_restore(path.read_bytes())


def _orbax(folder, arrays):
    import orbax.checkpoint as ocp

    saver = ocp.PyTreeCheckpointer()
    saver.save(path := folder / "model", arrays)
    return path, lambda: saver.restore(path)


def _measure(name, save, size, count, shape):
    chance = np.random.default_rng(0)
    arrays = {f"layer_{i}": chance.standard_normal(shape, np.float32) for i in range(count)}
    with tempfile.TemporaryDirectory() as folder:
        path, load = save(Path(folder), arrays)
        contenders = {"fsio": lambda: checkpoint.load(path), name: load}
        report(f"Load {name}, {size}", race(contenders, rounds=3))


if __name__ == "__main__":
    for name, save in {"flax": _flax, "orbax": _orbax}.items():
        for size, (count, shape) in SIZES.items():
            _measure(name, save, size, count, shape)
