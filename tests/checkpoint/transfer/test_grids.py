"""Grids of chunks: HDF5's against h5py, and others made by hand."""

import dataclasses
import tracemalloc
import zlib

import h5py
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import fsio
from fsio import checkpoint
from fsio.checkpoint.schema import boxes, dtypes
from fsio.checkpoint.schema.blocks import BlockType
from fsio.checkpoint.schema.checksums import CRC32
from fsio.checkpoint.schema.grid import CHUNK, Grid
from fsio.checkpoint.schema.table import Range, TensorInfo, View
from fsio.checkpoint.transfer.codecs import ZLIB
from tests.support.bundles import flip
from tests.support.forms import problem, sliced, streamed


def stored_form(path):
    with checkpoint.open(path) as reader:
        return reader.table.tensors["t"]


@settings(max_examples=120, deadline=None, derandomize=True)
@given(st.data())
def test_any_slice_of_any_chunked_dataset(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("grid") / "a.h5"
    shape = data.draw(st.lists(st.integers(1, 23), min_size=1, max_size=3).map(tuple))
    dtype = np.dtype(data.draw(st.sampled_from(["u1", ">i2", "<f4", ">c16", "i1,>u2"])))
    values = np.random.default_rng(0).integers(0, 120, shape).astype(dtype)
    with h5py.File(path, "w", libver=data.draw(st.sampled_from(["earliest", "latest"]))) as file:
        dataset = file.create_dataset(
            "t",
            shape,
            dtype,
            chunks=tuple(data.draw(st.integers(1, size)) for size in shape),
            maxshape=[data.draw(st.sampled_from([size, 40, None])) for size in shape],
            compression=data.draw(st.sampled_from([None, "gzip"])),
            shuffle=data.draw(st.booleans()),
            fletcher32=data.draw(st.booleans()),
            fillvalue=values.flat[0],
        )
        written = data.draw(st.sampled_from([..., np.s_[:2], np.s_[-1:], np.s_[..., -1:]]))
        dataset[written] = values[written]
        values = dataset[...]
    index = data.draw(basic_indices(shape))
    with checkpoint.open(path) as reader:
        np.testing.assert_array_equal(reader.read("t", index), values[index])
        np.testing.assert_array_equal(reader.read("t"), values)


@pytest.mark.parametrize("length", [1, 2, 3, 721, 1_000_001])
@pytest.mark.parametrize("byte", [0, 0xFF, None])
def test_fletcher32_is_that_of_hdf5_before_or_after_other_filters(tmp_path, length, byte):
    noise = np.random.default_rng(0).integers(0, 256, length, np.uint8)
    values = noise if byte is None else np.full(length, byte, np.uint8)
    first = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    first.set_fletcher32()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("t", data=values, chunks=length, fletcher32=True)
        options = {"chunks": length, "shuffle": True, "compression": "gzip", "dcpl": first}
        file.create_dataset("first", data=values.astype("i8"), **options)
    grid = stored_form(tmp_path / "a.h5")
    for found in checkpoint.load(tmp_path / "a.h5").values():
        np.testing.assert_array_equal(found, values)
    content = bytearray((tmp_path / "a.h5").read_bytes())
    content[grid.chunks["offset"][0] + length - 1] ^= 4
    (tmp_path / "a.h5").write_bytes(content)
    with pytest.raises(fsio.DataLossError, match=r"'t' is damaged.*checksum"):
        checkpoint.load(tmp_path / "a.h5")
    assert [finding.tensor for finding in checkpoint.verify(tmp_path / "a.h5").findings] == ["t"]


@pytest.mark.parametrize("chunks", [(900, 500), (1000, 1100)], ids=str)
def test_part_of_a_large_raw_chunk_is_read_alone(tmp_path, chunks):
    values = np.arange(1_100_000, dtype=np.int32).reshape(1000, 1100)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("t", data=values, chunks=chunks)
    grid = stored_form(tmp_path / "a.h5")
    found, requests = sliced(grid, np.s_[950])
    np.testing.assert_array_equal(found, values[950])
    assert sum(requests) == values[950].nbytes
    np.testing.assert_array_equal(streamed([grid])[0][0], values)


@pytest.mark.parametrize("chunks", [(2101, 2001), (1500, 3001)], ids=str)
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_huge_chunks_are_decoded_as_streams(tmp_path, chunks, compression):
    options = {"shuffle": True, "fletcher32": True, "compression": compression, "fillvalue": 3}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("t", (2200, 3001), ">i4", chunks=chunks, **options)
        dataset[:1400] = np.resize(np.arange(997), (1400, 3001))
        values = dataset[...]
    grid = stored_form(tmp_path / "a.h5")
    np.testing.assert_array_equal(streamed([grid])[0][0], values)
    flip(tmp_path / "a.h5", grid.chunks["offset"][-1] + grid.chunks["size"][-1] - 1)
    [finding] = checkpoint.verify(tmp_path / "a.h5").findings
    assert (finding.tensor, finding.message) == ("t", "its checksum does not match")


VALUES = np.arange(70 * 50, dtype=np.int16).reshape(70, 50)


@pytest.fixture
def grid(tmp_path):
    """Deflated chunks with checksums, cut at the edges, in two files."""
    contents, chunks = [b"", b""], []
    for number, box in enumerate(boxes.tiles(VALUES.shape, (16, 16))):
        data, file = zlib.compress(boxes.view(VALUES, box).tobytes()), number % 2
        chunks.append((number, file, len(contents[file]), len(data), zlib.crc32(data)))
        contents[file] += data
    for name, content in zip("ab", contents, strict=True):
        (tmp_path / name).write_bytes(content)
    place = [str(tmp_path / name) for name in "ab"], np.array(chunks, CHUNK)
    options = {"codecs": [ZLIB], "checksum": CRC32, "cuts_edges": True}
    return Grid(dtypes.BY_NAME["int16"], VALUES.shape, (16, 16), *place, **options)


def test_neighbours_share_a_request_and_a_slice_decodes_only_its_chunks(tmp_path, grid):
    assert problem(grid, *tmp_path.iterdir()) is None
    found, requests = sliced(grid)
    np.testing.assert_array_equal(found, VALUES)
    assert len(requests) == 2
    grid.chunks["crc"][~np.isin(grid.chunks["number"], [0, 3, 16, 19])] ^= 1
    np.testing.assert_array_equal(sliced(grid, np.s_[::69, ::49])[0], VALUES[::69, ::49])
    with pytest.raises(fsio.DataLossError, match="checksum"):
        sliced(grid, np.s_[16, 0])


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("number", 18), ("number", 20), ("file", 2), ("file", -1)],
        *[("offset", -1), ("offset", 2**63 - 1), ("size", -1), ("size", 2**63 - 1)],
    ],
)
def test_an_impossible_chunk_is_found_before_any_is_read(tmp_path, grid, field, value):
    grid.chunks[field][-1] = value
    assert isinstance(problem(grid, *tmp_path.iterdir()), fsio.DataLossError)


@pytest.mark.parametrize(
    "change",
    [
        *({"chunk_shape": shape} for shape in [(16,), (0, 16), (16, 8), (2**40, 2**40)]),
        *({"codecs": codecs} for codecs in [[], [ZLIB, ZLIB]]),
        {"files": ["absent", "too"]},
    ],
)
def test_an_impossible_grid_is_found_before_it_is_read(tmp_path, grid, change):
    found = problem(dataclasses.replace(grid, **change), *tmp_path.iterdir())
    assert isinstance(found, fsio.DataLossError)


def test_what_chunks_hold_beyond_the_edge_is_budgeted(tmp_path, grid):
    bomb = dataclasses.replace(grid, chunk_shape=(10**6,) * 2, chunks=grid.chunks[:1])
    bomb.cuts_edges = False
    with pytest.raises(fsio.ResourceExhaustedError, match="max_expansion"):
        problem(bomb, *tmp_path.iterdir())


def test_a_block_type_loads_as_floats_and_lists_as_it_is_stored(tmp_path):
    blocks = np.zeros(40_000, [("scale", "<f2"), ("steps", "i1", 32)])
    blocks["scale"] = np.arange(40_000) % 7
    blocks["steps"] = np.random.default_rng(0).integers(-128, 128, (40_000, 32))
    blocks.tofile(tmp_path / "q")

    def decode(rows):
        parsed = rows.view(blocks.dtype)[:, 0]
        return parsed["steps"] * parsed["scale"].astype("f4")[:, None]

    kind = BlockType("Q8_0", dtypes.BY_NAME["float32"], 32, 34, decode)
    place = Range(kind.dtype, (2000, 640), str(tmp_path / "q"), 0, blocks.nbytes)
    view, values = View.of_blocks(place, kind), decode(blocks.view("u1").reshape(-1, 34))
    assert problem(view, tmp_path / "q") is None
    found, requests = sliced(view, np.s_[-1, 5::9])
    np.testing.assert_array_equal(found, values.reshape(2000, 640)[-1, 5::9])
    assert sum(requests) < blocks.nbytes / 4
    np.testing.assert_array_equal(streamed([view])[0][0].reshape(-1, 32), values)
    info = TensorInfo(view.dtype, view.shape, view.nbytes, kind)
    assert (info.dtype, info.stored_type, info.stored_nbytes) == ("f4", "Q8_0", blocks.nbytes)


def test_packed_float4_is_sliced_by_its_checksums(tmp_path):
    codes = np.random.default_rng(0).integers(0, 16, (2500, 2002), np.uint8)
    path = tmp_path / "a.safetensors"
    checkpoint.save(path, {"t": codes.view(ml_dtypes.float4_e2m1fn)})
    np.testing.assert_array_equal(checkpoint.load(path)["t"].view("u1"), codes)
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    with checkpoint.open(path) as reader:
        assert reader.tensors["t"].stored_nbytes == codes.size // 2
        found = reader.read("t", np.s_[1000:1100, 1::3])
        np.testing.assert_array_equal(found.view("u1"), codes[1000:1100, 1::3])
        with pytest.raises(fsio.DataLossError, match="'t' is damaged"):
            reader.read("t", -1)


def in_one_huge_chunk(path, values, **filters):
    with h5py.File(path, "w") as file:
        file.create_dataset("t", data=values, maxshape=(None, 3000), chunks=(4000, 3000), **filters)
    return path


@pytest.mark.parametrize("more", [{}, {"shuffle": True, "fletcher32": True}])
def test_a_chunk_far_larger_than_its_tensor_is_never_held(tmp_path, more):
    values = np.arange(600, dtype=">f4").reshape(200, 3)
    path = in_one_huge_chunk(tmp_path / "a.h5", values, compression="gzip", **more)
    with checkpoint.open(path, checkpoint.Policy(max_total_bytes=1 << 20)) as reader:
        tracemalloc.start()
        try:
            whole, part = reader.read("t"), reader.read("t", np.s_[5::7, 1:])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    np.testing.assert_array_equal(whole, values)
    np.testing.assert_array_equal(part, values[5::7, 1:])
    assert peak < 16 << 20
    [(_, _, offset, size, _)] = stored_form(path).chunks.tolist()
    content = bytearray(path.read_bytes())
    content[offset + size - 1] ^= 1
    path.write_bytes(content)
    with pytest.raises(fsio.DataLossError, match="'t' is damaged"):
        checkpoint.load(path)


def test_a_chunk_that_must_be_held_counts_against_the_total(tmp_path):
    path = in_one_huge_chunk(tmp_path / "a.h5", np.ones((2, 2), "f4"), compression="lzf")
    with pytest.raises(fsio.ResourceExhaustedError, match="a chunk of 48,000,000 bytes"):
        checkpoint.load(path, policy=checkpoint.Policy(max_total_bytes=1 << 20, free_bytes=1 << 20))
