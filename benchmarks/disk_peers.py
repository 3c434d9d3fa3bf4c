"""How each contender saves a dict of arrays in a folder, and loads it."""

import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsio import checkpoint

Tensors = dict[str, np.ndarray]


class Contender(NamedTuple):
    save: Callable[[], object]
    load: Callable[[], object]


def with_fsio(tensors: Tensors, folder: Path) -> Contender:
    path = folder / "model"
    return Contender(lambda: checkpoint.save(path, tensors), lambda: checkpoint.load(path))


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


def with_safetensors(tensors: Tensors, folder: Path) -> Contender:
    from safetensors.numpy import load_file, save_file

    path = folder / "model.safetensors"
    return Contender(lambda: save_file(tensors, path), lambda: load_file(path))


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
    return Contender(lambda: torch.save(state, path), lambda: torch.load(path))


def with_npz(tensors: Tensors, folder: Path) -> Contender:
    def load() -> Tensors:
        with np.load(folder / "model.npz") as file:
            return dict(file)

    return Contender(lambda: np.savez(folder / "model.npz", **tensors), load)


def with_orbax(tensors: Tensors, folder: Path) -> Contender:
    from orbax.checkpoint import PyTreeCheckpointer

    saver, path = PyTreeCheckpointer(), folder / "model"
    return Contender(lambda: saver.save(path, tensors), lambda: saver.restore(path))


def raw_bytes(flags: int) -> Callable[[Tensors, Path], Contender]:
    """As many bytes with no format or checksum, on 8 threads and huge pages."""
    step = 4 << 20

    def pages(size: int) -> memoryview:
        block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        block.madvise(mmap.MADV_HUGEPAGE)
        return memoryview(block)

    def prepare(tensors: Tensors, folder: Path) -> Contender:
        size = sum(array.nbytes for array in tensors.values()) // 4096 * 4096
        data = pages(size)
        np.random.default_rng(0).random(out=np.frombuffer(data))

        def move(call, memory: memoryview, mode: int) -> memoryview:
            descriptor = os.open(folder / "bytes", mode | flags)
            if mode & os.O_CREAT:
                os.posix_fallocate(descriptor, 0, size)
            with ThreadPoolExecutor(8) as pool:
                starts = range(0, size, step)
                list(pool.map(lambda at: call(descriptor, [memory[at : at + step]], at), starts))
            os.close(descriptor)
            return memory

        return Contender(
            lambda: move(os.pwritev, data, os.O_WRONLY | os.O_CREAT),
            lambda: move(os.preadv, pages(size), os.O_RDONLY),
        )

    return prepare


CONTENDERS = {
    "fsio": with_fsio,
    "tensorflow": with_tensorflow,
    "safetensors": with_safetensors,
    "h5py": with_h5py,
    "torch": with_torch,
    "npz": with_npz,
    "orbax": with_orbax,
    "raw cached": raw_bytes(0),
    "raw direct": raw_bytes(os.O_DIRECT),
}
