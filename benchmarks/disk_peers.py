"""How each contender saves a dict of arrays in a folder, and loads it."""

import functools
import io
import mmap
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsio import checkpoint

Tensors = dict[str, np.ndarray]

MIB = 1 << 20
HUGE_PAGE = 2 * MIB


class Contender(NamedTuple):
    save: Callable[[], object]
    load: Callable[[], object]
    """Gives arrays that no longer depend on the file."""
    map: Callable[[], Mapping] | None = None
    """Gives arrays that are views of the file."""


def with_fsio(tensors: Tensors, folder: Path, name: str = "model") -> Contender:
    path = folder / name
    return Contender(
        lambda: checkpoint.save(path, tensors),
        lambda: checkpoint.load(path),
        lambda: checkpoint.load(path, mmap=True),
    )


def with_tensorflow(tensors: Tensors, folder: Path) -> Contender:
    import tensorflow as tf

    values = [tf.constant(array) for array in tensors.values()]
    where = {
        "prefix": str(folder / "model"),
        "tensor_names": tf.constant(list(tensors)),
        "shape_and_slices": tf.constant([""] * len(tensors)),
    }
    dtypes = [value.dtype for value in values]
    return Contender(
        lambda: tf.raw_ops.SaveV2(**where, tensors=values),
        lambda: tf.raw_ops.RestoreV2(**where, dtypes=dtypes),
    )


def with_safetensors(tensors: Tensors, folder: Path, backend: str = "mmap") -> Contender:
    """Its loader for numpy copies, and that for torch maps."""
    from safetensors.numpy import load_file, save_file

    path = folder / "model.safetensors"

    def map_file() -> Mapping:
        import safetensors.torch

        return safetensors.torch.load_file(path)

    load = functools.partial(load_file, path, backend=backend)
    return Contender(
        lambda: save_file(tensors, path), load, map_file if backend == "mmap" else None
    )


def with_ztensor(tensors: Tensors, folder: Path) -> Contender:
    """Its own API, at the least alignment: the default pads each tensor to 64 KiB."""
    import ztensor

    path = str(folder / "model.zt")
    kinds = {array.dtype for array in tensors.values()}
    types = {dtype: f"{dtype.kind}{8 * dtype.itemsize}" for dtype in kinds}

    def save() -> None:
        with ztensor.Writer(path, canonical=False, align=4096) as writer:
            for name, array in tensors.items():
                writer.add(name, array.ravel().view(np.uint8), array.shape, types[array.dtype])

    return Contender(save, lambda: copy_with_ztensor(path), lambda: map_with_ztensor(path))


def map_with_ztensor(path: str) -> Tensors:
    """It reads other formats too, and checks no digest unless asked."""
    import ztensor

    with ztensor.open(path) as source:
        return dict(zip(source.keys(), map(np.from_dlpack, source.values()), strict=True))


def copy_with_ztensor(path: str) -> Tensors:
    return {name: array.copy() for name, array in map_with_ztensor(path).items()}


def with_h5py(tensors: Tensors, folder: Path) -> Contender:
    import h5py

    def save() -> None:
        with h5py.File(folder / "model.h5", "w") as file:
            file.update(tensors)

    def load() -> Tensors:
        with h5py.File(folder / "model.h5") as file:
            return {name: dataset[()] for name, dataset in file.items()}

    return Contender(save, load)


def with_torch(tensors: Tensors, folder: Path) -> Contender:
    import torch

    state = {name: torch.from_numpy(array) for name, array in tensors.items()}
    path = folder / "model.pt"
    return Contender(
        lambda: torch.save(state, path),
        lambda: torch.load(path),
        lambda: torch.load(path, mmap=True),
    )


def with_npz(tensors: Tensors, folder: Path) -> Contender:
    def load() -> Tensors:
        with np.load(folder / "model.npz") as file:
            return dict(file)

    return Contender(lambda: np.savez(folder / "model.npz", **tensors), load)


def with_orbax(tensors: Tensors, folder: Path) -> Contender:
    from orbax.checkpoint import PyTreeCheckpointer

    saver, path = PyTreeCheckpointer(), folder / "model"
    return Contender(lambda: saver.save(path, tensors), lambda: saver.restore(path))


def pages(size: int) -> np.ndarray:
    block = np.empty(size + HUGE_PAGE, np.uint8)
    return block[-block.ctypes.data % HUGE_PAGE :][:size]


@functools.lru_cache(1)
def random_pages(size: int) -> np.ndarray:
    data = pages(size)
    np.random.default_rng(0).random(out=data.view(np.float64))
    return data


def raw_bytes(way: str, threads: int, step: int) -> Callable[[Tensors, Path], Contender]:
    """As many bytes with no format or checksum, `step` at a time, in huge pages.

    The way is "cached", "direct" (around the page cache), or "mapped" (a load copies from a map).
    """

    def in_steps(move: Callable[[slice], object], size: int) -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(move, [slice(at, at + step) for at in range(0, size, step)]))

    def prepare(tensors: Tensors, folder: Path) -> Contender:
        size = sum(array.nbytes for array in tensors.values()) // 4096 * 4096
        data = random_pages(size)

        def opened(mode: str) -> io.FileIO:
            extra = os.O_DIRECT if way == "direct" else 0
            return io.FileIO(folder / "bytes", mode, opener=lambda p, f: os.open(p, f | extra))

        def save() -> None:
            with opened("x") as file:
                os.posix_fallocate(file.fileno(), 0, size)
                in_steps(lambda at: os.pwritev(file.fileno(), [data[at]], at.start), size)

        def map_file() -> Tensors:
            with opened("r") as file:
                view = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return {"bytes": np.frombuffer(view, np.uint8)}

        def load() -> np.ndarray:
            memory = pages(size)
            if way == "mapped":
                view = map_file()["bytes"]
                in_steps(lambda at: np.copyto(memory[at], view[at]), size)
                return memory
            with opened("r") as file:
                in_steps(lambda at: os.preadv(file.fileno(), [memory[at]], at.start), size)
            return memory

        return Contender(save, load, map_file if way == "mapped" else None)

    return prepare


CONTENDERS = {
    "fsio": with_fsio,
    "tensorflow": with_tensorflow,
    "safetensors": with_safetensors,
    "safetensors, pread": functools.partial(with_safetensors, backend="pread"),
    "h5py": with_h5py,
    "ztensor": with_ztensor,
    "torch": with_torch,
    "npz": with_npz,
    "orbax": with_orbax,
    "raw in order": raw_bytes("cached", 1, 1024 * MIB),
    "raw cached": raw_bytes("cached", 8, 4 * MIB),
    "raw direct": raw_bytes("direct", 8, 4 * MIB),
    "raw direct, deep": raw_bytes("direct", 16, 8 * MIB),
    "raw mapped": raw_bytes("mapped", os.cpu_count() or 1, 32 * MIB),
}
