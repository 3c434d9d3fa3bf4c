"""Saves a torch file durably, with fsio and with `torch.save` and a sync.

python -m benchmarks.torch_saving [FOLDER]
"""

import os
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.harness import race, report
from fsio import checkpoint

JOBS = {"500 MiB": (125, (1024, 1024)), "10,000 small tensors": (10_000, (32, 32))}


def save_with_torch(path: Path, state: object) -> None:
    with path.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


def run(job: str, path: Path, count: int, shape: tuple[int, ...]) -> None:
    state = {f"layers.{i}.weight": torch.rand(shape) for i in range(count)}
    contenders = {
        "fsio": lambda: checkpoint.save(path, state),
        "torch.save": lambda: save_with_torch(path, state),
    }
    report(f"save {job}", race(contenders, before=lambda _: path.unlink(missing_ok=True)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        for job, size in JOBS.items():
            run(job, Path(folder, "model.pt"), *size)
