"""`framework=` on each of the other tools' formats."""

import ml_dtypes
import numpy as np
import pytest

import fsio
from fsio import checkpoint
from tests.support import orbax
from tests.support.interchange import Q8_BLOCK, gguf_file, onnx_file, proto
from tests.support.msgpacks import chunked, pack

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")

LARGE = (np.arange(600_000) % 128).astype(ml_dtypes.bfloat16)  # Over a MiB, and at an odd offset.
FILES = {
    "m.gguf": gguf_file(
        [("q", (32,), 8, 0), ("w", LARGE.shape, 30, 64)], Q8_BLOCK.ljust(64) + LARGE.tobytes()
    ),
    "m.onnx": onnx_file(
        proto((1, LARGE.size), (2, 16), (8, "w"), (9, LARGE.tobytes())),
        proto((1, 2), (2, 1), (8, "bb"), (9, np.ones(2, "f4").tobytes())),
    ),
    "m.msgpack": pack({"w": LARGE, "b": LARGE[:3], "c": chunked(LARGE[:9], 4), "step": 3}),
}


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("name", [*FILES, "dcp", "dcp_zstd", "orbax/ocdbt", "orbax/zarr3"])
def test_arrays_come_as_the_frameworks(tmp_path, request, name, framework):
    uri = request.config.rootpath / "tests/fixtures" / name
    if name in FILES:
        fsio.write_bytes(uri := tmp_path / name, FILES[name])
    plain, theirs = checkpoint.load(uri), checkpoint.load(uri, framework=framework)
    for ours, leaf in zip(jax.tree.leaves(plain), jax.tree.leaves(theirs), strict=True):
        if not isinstance(ours, np.ndarray):
            assert leaf == ours
            continue
        kind = {"torch": torch.Tensor, "jax": jax.Array if ours.itemsize < 8 else np.ndarray}
        assert isinstance(leaf, kind[framework])
        assert str(leaf.dtype).removeprefix("torch.") == ours.dtype.name
        assert leaf.tolist() == ours.tolist()
    if "w" in theirs:
        assert theirs["w"].tolist() == (orbax.W if "orbax" in name else LARGE).tolist()
