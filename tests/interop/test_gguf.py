"""GGUF files that the `gguf` package writes and decodes."""

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.tools.copying import copy

gguf = pytest.importorskip("gguf")
DECODED = [kind for kind in gguf.quants._type_traits if kind.name != "BF16"]


def write(path, tensors, describe=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    describe(writer)
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("kind", DECODED, ids=lambda kind: kind.name)
def test_random_blocks_decode_to_the_same_bits(tmp_path, kind):
    _, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (3, 100, 4 * size), np.uint8)
    write(path := tmp_path / "m.gguf", {"w": (blocks, kind)})
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, kind)
    with checkpoint.open(path) as reader:
        info = reader.tensors["w"]
        assert (info.stored_type, info.stored_nbytes) == (kind.name, blocks.size)
        found, is_number = reader.read("w"), ~np.isnan(expected)
        np.testing.assert_array_equal(found, expected, strict=True)
        assert found[is_number].tobytes() == expected[is_number].tobytes()
        part = np.s_[1, 5::7, 3:70]
        np.testing.assert_array_equal(reader.read("w", part), expected[part])


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_plain_types_and_metadata(tmp_path, order):
    arrays = {
        t: np.arange(6).astype(t).reshape(2, 3) for t in ["f2", "f4", "f8", "i1", "i2", "i4", "i8"]
    }
    metadata = {"tokens": ["a", "é", ""], "nested": [[1, 2], [3]], "scores": [0.5], "on": [True]}

    def describe(writer):
        writer.add_custom_alignment(128)
        for key, value in metadata.items():
            writer.add_array(key, value)

    tensors = {name: (array.copy(), None) for name, array in arrays.items()}
    write(path := tmp_path / "m.gguf", tensors, describe, endianess=order)
    np.testing.assert_equal(checkpoint.load(path), arrays)
    with checkpoint.open(path) as reader:
        assert metadata.items() <= reader.metadata.items()


def test_a_split_is_one_checkpoint(tmp_path):
    arrays = {f"w{i}": np.full(3, i, np.float32) for i in range(5)}
    write(tmp_path / "m.gguf", {n: (a, None) for n, a in arrays.items()}, split_max_tensors=2)
    for name in ("", "m.gguf", "m-00001-of-00003.gguf", "m-00003-of-00003.gguf"):
        np.testing.assert_equal(checkpoint.load(tmp_path / name), arrays)
    checkpoint.save(tmp_path / "n.gguf", {"old": 1}, format="npz")
    copy(tmp_path / "m.gguf", tmp_path / "n.gguf", overwrite=True)
    with pytest.raises(fsio.FailedPreconditionError, match="one step"):
        copy(tmp_path / "m.gguf", tmp_path / "n.gguf", overwrite=True)
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    with pytest.raises(fsio.DataLossError, match="missing"):
        checkpoint.load(tmp_path / "m.gguf")
    checkpoint.remove(tmp_path / "m-00001-of-00003.gguf")
    assert sorted(fsio.listdir(tmp_path)) == [f"n-0000{i}-of-00003.gguf" for i in (1, 2, 3)]
    np.testing.assert_equal(checkpoint.load(tmp_path / "n.gguf"), arrays)
