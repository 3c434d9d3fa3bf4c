"""Cached loads of PyTorch, GGUF, ONNX and DCP against their own libraries and ztensor.

Run `python -m benchmarks.interchange [torch] [gguf] [onnx] [dcp]`.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

from benchmarks.disk_peers import copy_with_ztensor
from benchmarks.harness import race, report
from fsio import checkpoint

SIZES = {"500 MiB": (125, (1024, 1024)), "10,000 small tensors": (10_000, (4, 256))}


def _gguf(folder, arrays, kind="F32"):
    import gguf

    path, kind = folder / "model.gguf", gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path, "llama")
    for name, array in arrays.items():
        writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    def load():  # It maps the file, so what it does not decode is copied.
        decoded = (gguf.dequantize(t.data, kind) for t in gguf.GGUFReader(path).tensors)
        return [array if array.flags.writeable else np.array(array) for array in decoded]

    return path, {"gguf": load}


def _onnx(folder, arrays):
    import onnx

    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], tensors))
    onnx.save(model, path := folder / "model.onnx")
    return path, {
        "onnx": lambda: [onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer],
        "ztensor": lambda: copy_with_ztensor(str(path)),
    }


def _dcp(folder, arrays, in_place=False):
    """DCP only fills tensors that exist. So either both sides make them, or neither does."""
    import torch
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is")
    state = {name: torch.from_numpy(array) for name, array in arrays.items()}
    dcp.save(state, checkpoint_id=folder)

    def load():
        target = state if in_place else {name: torch.empty_like(t) for name, t in state.items()}
        dcp.load(target, checkpoint_id=folder)
        return target

    ours = {"fsio": lambda: checkpoint.load(folder, into=state)} if in_place else {}
    return folder, {"dcp": load, **ours}


def _torch(folder, arrays):
    import torch

    torch.save({n: torch.from_numpy(array) for n, array in arrays.items()}, path := folder / "m.pt")
    return path, {
        "torch": lambda: torch.load(path, weights_only=True),
        "ztensor": lambda: copy_with_ztensor(str(path)),
    }


JOBS = {
    "torch": _torch,
    "gguf": _gguf,
    "gguf Q4_0": lambda folder, arrays: _gguf(folder, arrays, "Q4_0"),
    "onnx": _onnx,
    "dcp": _dcp,
    "dcp in place": lambda folder, arrays: _dcp(folder, arrays, in_place=True),
}


def _measure(job, size, count, shape):
    chance = np.random.default_rng(0)
    arrays = {f"layer.{i}.weight": chance.random(shape, np.float32) for i in range(count)}
    with tempfile.TemporaryDirectory() as folder:
        path, others = JOBS[job](Path(folder), arrays)
        contenders = {"fsio": lambda: checkpoint.load(path), **others}
        report(f"Load {job}, {size}", race(contenders, rounds=3))


def main():
    for job in JOBS:
        if job.split()[0] in (sys.argv[1:] or JOBS):
            for size, (count, shape) in SIZES.items():
                _measure(job, size, count, shape)


if __name__ == "__main__":
    main()
