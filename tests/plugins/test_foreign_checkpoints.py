"""Other tools' checkpoints on object stores."""

import struct
from pathlib import Path

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.tools.copying import copy
from fsio.cli import main
from tests.support import orbax
from tests.support.interchange import external_floats, gguf_file, onnx_file, proto
from tests.support.msgpacks import pack

W = np.arange(8, dtype="f4")
FIXTURES = Path(__file__).parents[1] / "fixtures"


def raw_floats(name, array):
    return proto((1, array.size), (2, 1), (8, name), (9, array.tobytes()))


def dcp(name):
    return {f"m/{file.name}": file.read_bytes() for file in (FIXTURES / name).iterdir()}


def gguf_part(number, name):
    keys = {"split.no": struct.pack("<IH", 2, number), "split.count": struct.pack("<IH", 2, 2)}
    return gguf_file([(name, (8,), 0, 0)], W.tobytes(), keys)


CASES = {
    "gguf": ("m.gguf", {"m.gguf": gguf_file([("w", (8,), 0, 0)], W.tobytes())}, "w", W),
    "gguf split": (
        "m.gguf",
        {f"m-0000{n + 1}-of-00002.gguf": gguf_part(n, name) for n, name in enumerate("vw")},
        "w",
        W,
    ),
    "onnx": (
        "m.onnx",
        {
            "m.onnx": onnx_file(raw_floats("v", W), external_floats("w", 8, "m.onnx.data")),
            "m.onnx.data": W.tobytes(),
        },
        "w",
        W,
    ),
    "flax": ("m.msgpack", {"m.msgpack": pack({"w": W, "step": 3})}, "w", W),
    "dcp": ("m", dcp("dcp"), "model/tiles", np.arange(35).reshape(5, 7)),
    "dcp apart": ("m", dcp("dcp_zstd"), "model/tiles", np.arange(35).reshape(5, 7)),
    "orbax": ("m", orbax.inside("m", orbax.fixture("ocdbt")), "w", orbax.W),
    "orbax zarr": ("m", orbax.inside("m", orbax.fixture("zarr3")), "w", orbax.W),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.deep("s3")
def test_every_tool_works(bucket_uri, tmp_path, capsys, case):
    name, files, tensor, expected = CASES[case]
    for path, content in files.items():
        fsio.write_bytes(f"{bucket_uri}/a/{path}", content)
    first, second, third = (f"{bucket_uri}/{folder}/{name}" for folder in "abc")
    assert main(["inspect", first, "--flat"]) == 0 and tensor in capsys.readouterr().out
    assert checkpoint.verify(first).ok
    copy(first, second)
    checkpoint.convert(second, tmp_path / "out.safetensors")
    assert main(["diff", second, str(tmp_path / "out.safetensors")]) == 0
    checkpoint.remove(first)
    assert fsio.listdir(bucket_uri) == ["b"]
    assert main(["cp", "-r", second, third]) == main(["rm", "-r", second]) == 0
    assert fsio.listdir(bucket_uri) == ["c"]
    with checkpoint.open(third) as reader:
        np.testing.assert_array_equal(reader.read(tensor), expected)


@pytest.mark.parametrize("name", ["m.onnx", "m.msgpack"])
def test_opening_repeated_layers_takes_few_round_trips(gcs_uri, proxy_for, monkeypatch, name):
    sizes = {"query": 100_000, "bias": 300, "key": 100_000, "up_projection": 150_000}
    arrays = {f"{n}.{k}": np.full(size, n, "f4") for n in range(40) for k, size in sizes.items()}
    content = (
        onnx_file(*map(raw_floats, arrays, arrays.values())) if "onnx" in name else pack(arrays)
    )
    fsio.write_bytes(uri := f"{gcs_uri}/{name}", content)
    proxy, trips, for_each = proxy_for(gcs_uri), [], fsio.parallel.for_each
    monkeypatch.setattr(fsio.parallel, "for_each", lambda *a: (trips.append(a[1]), for_each(*a)))
    with checkpoint.open(uri) as reader:
        assert {k: t.shape for k, t in reader.tensors.items()} == {
            k: array.shape for k, array in arrays.items()
        }
        assert len(proxy.requests) - sum(map(len, trips)) + len(trips) < 25  # For 120 large arrays.
        assert proxy.downloaded < len(content) / 4
        assert reader.read("39.key").tolist() == [39] * 100_000
