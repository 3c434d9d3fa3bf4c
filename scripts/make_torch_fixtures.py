"""Writes the small PyTorch files that tests read without torch, and that the fuzzer starts from."""

import argparse
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "torch"


def main():
    grid = torch.arange(6.0).reshape(2, 3)
    tree = {
        "w": grid,
        "tied": grid,
        "column": grid[:, 1],
        "step": 7,
        "names": ["a", "b"],
        "options": argparse.Namespace(rate=0.5, mask=torch.tensor([True, False])),
        "numpy": (np.arange(3, dtype=">i2"), np.float32(1.5)),
    }
    rare = {
        "quantized": torch.quantize_per_channel(
            grid, torch.tensor([0.5, 0.25]), torch.tensor([1, 2]), 0, torch.qint8
        ),
        "coo": grid.to_sparse(),
        "csr": grid.to_sparse_csr(),
        "conjugate": torch.tensor([1j]).conj(),
        "wide": torch.tensor([3], dtype=torch.uint32),
        "module": torch.nn.Sequential(torch.nn.BatchNorm1d(1)),
        (1, "key"): {1, 2},
    }
    FOLDER.mkdir(exist_ok=True)
    torch.save(tree, FOLDER / "zip.pt")
    torch.save(rare, FOLDER / "rare.pt")
    torch.save(tree, FOLDER / "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save({f"t{i}": torch.full((2,), i) for i in range(40)}, FOLDER / "many.pt")


if __name__ == "__main__":
    main()
