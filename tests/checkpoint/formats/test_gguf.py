"""GGUF files built by hand."""

import struct

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from tests.support.interchange import Q8_BLOCK, gguf_file

F32, Q8_0 = 0, 8


def test_blocks_stream_through_the_tools(tmp_path):
    count = 40_000  # More than one read of blocks.
    (path := tmp_path / "m.gguf").write_bytes(
        gguf_file([("q", (count, 32), Q8_0, 0)], Q8_BLOCK * count)
    )
    checkpoint.convert(path, tmp_path / "m.npz")
    expected = np.tile(np.arange(32, dtype=np.float32) / 2, (count, 1))
    np.testing.assert_array_equal(np.load(tmp_path / "m.npz")["q"], expected, strict=True)


def test_an_unknown_type_spares_the_other_tensors(tmp_path):
    tensors = [("new", (4,), 99, 0), ("w", (1,), F32, 0)]
    (path := tmp_path / "m.gguf").write_bytes(gguf_file(tensors, struct.pack("<f", 2)))
    with checkpoint.open(path) as reader:
        assert reader.read("w") == 2
        with pytest.raises(fsio.UnimplementedError, match="type 99"):
            reader.read("new")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "cut short"),
        (b"GGUF" + struct.pack("<IQQ", 9, 0, 0), "version 9"),
        (gguf_file(keys={"a": struct.pack("<IIQ", 9, 8, 2**40)}), "cut short"),
        (gguf_file(keys={"a": b"\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 5000}), "max_depth"),
        (gguf_file(keys={"general.alignment": struct.pack("<II", 4, 0)}), "alignment"),
        (gguf_file(keys={"split.count": struct.pack("<IH", 2, 3)}), "split"),
        (gguf_file([("w", (1,), F32, 0)] * 2, bytes(4)), "duplicate"),
        (gguf_file([("w", (2**50, 32), Q8_0, 0)], Q8_BLOCK), "cut short"),
        (gguf_file([("w", (2, 16), Q8_0, 0)], Q8_BLOCK), "cannot make up"),
        (gguf_file([(name, (999,), F32, 0) for name in "ab"], bytes(3996)), "overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsound_files_are_refused(tmp_path, content, said):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(fsio.Error, match=said):
        checkpoint.load(tmp_path / "m.gguf")
