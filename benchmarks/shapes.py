"""Models and unusual shapes on the local disk, each beside the peers that can hold it.

Loads are cached. `huge` runs only when it is named.

Usage: python -m benchmarks.shapes [JOB...]
"""

import functools
import os
import sys
import tempfile
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from benchmarks.disk import each_file, evict, noise, time_cached, time_saves, warm
from benchmarks.disk_peers import CONTENDERS, Contender
from benchmarks.harness import race, report
from fsio import checkpoint


def save_and_load(job: str, tensors: dict, peers: dict, root: Path, rounds: int = 5) -> None:
    makers = {"fsio": CONTENDERS["fsio"], **peers}
    contenders = {name: make(tensors, root / name) for name, make in makers.items()}
    report(f"{job}, save", time_saves(contenders, root, rounds))
    report(f"{job}, load", time_cached({n: c.load for n, c in contenders.items()}, root, rounds))


def named(*names: str) -> dict:
    return {name: CONTENDERS[name] for name in names}


def scalar(root: Path) -> None:
    peers = named("safetensors", "npz", "h5py")
    save_and_load("one scalar", {"step": np.array(7)}, peers, root, rounds=25)


def resnet50() -> dict[str, np.ndarray]:
    """320 tensors and 98 MiB."""
    kernels, inputs = [(64, 3, 7, 7)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        kernels.append((4 * width, inputs, 1, 1))
        for _ in range(blocks):
            kernels += (width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)
            inputs = 4 * width
    state = {"fc.weight": noise(1000, 2048), "fc.bias": noise(1000)}
    for i, shape in enumerate(kernels):
        state |= {f"conv{i}.weight": noise(*shape), f"bn{i}.num_batches_tracked": np.array(i)}
        state |= {f"bn{i}.{part}": noise(shape[0]) for part in ("weight", "bias", "mean", "var")}
    return state


def bert() -> dict[str, np.ndarray]:
    """199 tensors and 418 MiB."""
    layer = [(768, 768)] * 4 + [(3072, 768), (768, 3072), (768,), (768,)]
    state = {f"embedding{rows}": noise(rows, 768) for rows in (30522, 512, 2)}
    for i, shape in enumerate([(768,), *layer * 12, (768, 768)]):
        state |= {f"part{i}.weight": noise(*shape), f"part{i}.bias": noise(shape[0])}
    return state


def models(root: Path) -> None:
    """From and to torch's tensors."""
    import safetensors.torch
    import torch

    def with_fsio(state: dict, folder: Path) -> Contender:
        load = functools.partial(checkpoint.load, folder / "model", framework="torch")
        return Contender(lambda: checkpoint.save(folder / "model", state), load)

    def with_safetensors(state: dict, folder: Path) -> Contender:
        path = folder / "model.safetensors"
        return Contender(
            lambda: safetensors.torch.save_file(state, path),
            lambda: {name: t.clone() for name, t in safetensors.torch.load_file(path).items()},
        )

    def with_pread(state: dict, folder: Path) -> Contender:
        path = folder / "model.safetensors"
        load = functools.partial(safetensors.torch.load_file, path, backend="pread")
        return with_safetensors(state, folder)._replace(load=load)

    def with_torch(state: dict, folder: Path) -> Contender:
        path = folder / "model.pt"
        return Contender(lambda: torch.save(state, path), lambda: torch.load(path))

    makers = {"fsio": with_fsio, "safetensors": with_safetensors, "torch": with_torch}
    makers["safetensors, pread"] = with_pread
    for job, make in {
        "100 tensors of 16 KiB": lambda: {f"w{i}": noise(64, 64) for i in range(100)},
        "ResNet-50": resnet50,
        "BERT": bert,
    }.items():
        state = {name: torch.from_numpy(array) for name, array in make().items()}
        save_and_load(job, state, makers, root, rounds=3 if make is bert else 9)


def tiny(root: Path) -> None:
    tensors = {f"t{i}": row.copy() for i, row in enumerate(noise(100_000, 4))}
    save_and_load("100,000 tensors of 16 bytes", tensors, named("safetensors"), root, rounds=3)


def strings(root: Path) -> None:
    def with_tensorflow(tensors: dict, folder: Path) -> Contender:
        """TensorFlow cannot share numpy's strings, so converting them is part of the job."""
        prepare = functools.partial(CONTENDERS["tensorflow"], tensors, folder)
        load = prepare().load
        return Contender(lambda: prepare().save(), lambda: [tensor.numpy() for tensor in load()])

    words = np.array([b"word-%d" % (i * 7919) for i in range(1_000_000)], object)
    peers = {"tensorflow": with_tensorflow}
    save_and_load("a million strings", {"words": words}, peers, root)


def transposed(root: Path) -> None:
    tensors = {f"w{i}": noise(4096, 4096 + i).T for i in range(4)}
    save_and_load("256 MiB, transposed", tensors, named("h5py", "npz", "torch"), root)


def bfloat16(root: Path) -> None:
    tensors = {f"w{i}": noise(2048, 4096 + i).astype(ml_dtypes.bfloat16) for i in range(16)}
    save_and_load(
        "256 MiB of bfloat16",
        tensors,
        named("safetensors", "safetensors, pread", "tensorflow"),
        root,
    )


def deep(root: Path) -> None:
    def grow(depth: int):
        return {side: grow(depth - 1) for side in "ab"} if depth else np.zeros(64, np.float32)

    def with_torch(tree: dict, folder: Path) -> Contender:
        import torch
        from torch.utils._pytree import tree_map

        state, path = tree_map(torch.from_numpy, tree), folder / "model.pt"
        return Contender(lambda: torch.save(state, path), lambda: torch.load(path))

    save_and_load("a tree 13 deep, 8,192 leaves", grow(13), {"torch": with_torch}, root)


def huge(root: Path) -> None:
    tensor = np.resize(noise(1 << 20), 2 << 30)
    save_and_load("one 8 GiB tensor", {"table": tensor}, named("h5py"), root, rounds=1)


def slices(root: Path) -> None:
    table = noise(16_384, 4096)
    checkpoint.save(root / "model", {"table": table})
    safetensors.numpy.save_file({"table": table}, root / "model.safetensors")
    with h5py.File(root / "model.h5", "w") as file:
        file["table"] = table

    def with_fsio(index):
        with checkpoint.open(root / "model") as reader:
            return reader.read("table", index)

    def with_safetensors(index):
        with safetensors.safe_open(root / "model.safetensors", "np") as file:
            return file.get_slice("table")[index]

    def with_h5py(index):
        with h5py.File(root / "model.h5") as file:
            return file["table"][index]

    each_file(root, os.fsync)
    each_file(root, evict)
    warm(root)
    readers = {"fsio": with_fsio, "safetensors": with_safetensors, "h5py": with_h5py}
    for job, index in {"rows": np.s_[4000:8096], "columns": np.s_[:, 1024:2048]}.items():
        seconds = race({name: functools.partial(read, index) for name, read in readers.items()})
        report(f"a quarter of the {job} of 256 MiB", seconds)


JOBS = {
    job.__name__: job
    for job in (scalar, models, tiny, strings, transposed, bfloat16, deep, slices, huge)
}


def main(names: list[str] | None = None) -> None:
    for name in names or [name for name in JOBS if name != "huge"]:
        with tempfile.TemporaryDirectory() as root:
            JOBS[name](Path(root))


if __name__ == "__main__":
    main(sys.argv[1:])
