"""Each writable format, as its own library reads and edits it."""

import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors
import safetensors.numpy

SINGLE_FILES = ["model.safetensors", "model.h5", "model.npz", "model.pt"]
WRITTEN = {
    "safetensors": ("model.safetensors", {}),
    "sharded": ("model.safetensors", {"max_shard_size": 40}),
    "hdf5": ("model.h5", {}),
    "npz": ("model.npz", {}),
    "torch": ("model.pt", {}),
    "tf-object": ("model", {"format": "tf-object"}),
}
"""A file name and the options of `save`, for each way to write besides a plain bundle."""


def small_tree():
    """A little of everything that a format must carry."""
    import ml_dtypes

    return {
        "dense": {"kernel": np.arange(12, dtype=np.float32).reshape(3, 4), "bias": np.ones(3)},
        "half": np.array([1.5, -2], ml_dtypes.bfloat16),
        "words": np.array([b"ab", b"c\0"], object),
        "é": ["text", 7, None, (np.zeros((0, 2), np.int8), np.True_)],
    }


def read_with_own_library(path):
    """Returns `{name: array}` without fsio. Safetensors must hold only numpy's own types."""
    path = Path(path)
    if path.suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    if path.suffix == ".pt":
        return _read_with_torch(path)
    if path.suffix in (".h5", ".hdf5"):
        found = {}
        with h5py.File(path) as file:
            file.visititems(
                lambda name, item: found.update({name: item[...]} if hasattr(item, "shape") else {})
            )
        return found
    if path.exists():
        return safetensors.numpy.load_file(path)
    places = json.loads(Path(f"{path}.index.json").read_text())["weight_map"]
    return {n: safetensors.numpy.load_file(path.parent / shard)[n] for n, shard in places.items()}


def _read_with_torch(path):
    import ml_dtypes

    torch = pytest.importorskip("torch")

    def arrays(node, name):
        if isinstance(node, dict | list | tuple):
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                yield from arrays(child, f"{name}/{key}")
        elif getattr(node, "dtype", None) is torch.bfloat16:
            yield name[1:], node.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        elif node is not None:
            yield name[1:], np.asarray(node.encode() if isinstance(node, str) else node)

    return dict(arrays(torch.load(path, weights_only=True), ""))


def safetensors_file(header, data=b""):
    """The bytes of a file with any header at all."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def npy_file(descr, shape, data=b""):
    """The bytes of an array with any header at all."""
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + data
