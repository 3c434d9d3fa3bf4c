"""The memory that a save and a load take beyond the tensors themselves, at 1 and 10 GiB."""

import multiprocessing
import re
import tempfile
from pathlib import Path

import numpy as np

from fsio import checkpoint

MIB = 1 << 20


def resident(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def extra_to_save(path: str, gib: int, transposed: bool) -> float:
    arrays = (np.full((4096, 512 + i % 2 * 512), i, np.float32) for i in range(gib * 1024 // 12))
    tree = {f"w{i}": array.T if transposed else array for i, array in enumerate(arrays)}
    before = resident("VmRSS")
    checkpoint.save(path, tree, overwrite=True)
    return resident("VmHWM") - before


def extra_to_load(path: str) -> float:
    before = resident("VmRSS")
    tree = checkpoint.load(path)
    return resident("VmHWM") - before - sum(array.nbytes for array in tree.values()) / MIB


def in_new_process(function, *arguments) -> float:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    for gib in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/model"
            plain = in_new_process(extra_to_save, path, gib, False)
            transposed = in_new_process(extra_to_save, path, gib, True)
            load = in_new_process(extra_to_load, path)
        print(
            f"| {gib} GiB | save +{plain:.0f} MiB | transposed save +{transposed:.0f} MiB "
            f"| load +{load:.0f} MiB |"
        )


if __name__ == "__main__":
    main()
