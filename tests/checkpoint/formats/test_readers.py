"""Files from each format's own library load as that library loads them."""

import json
import os
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import fsio
from fsio import checkpoint
from tests.support.bundles import flip
from tests.support.formats import safetensors_file
from tests.support.trees import assert_same
from tests.support.v1 import v1_file

GRID = np.arange(700 * 601, dtype=np.float32).reshape(700, 601)


def native(array):
    return array.astype(array.dtype.newbyteorder("="))


def bytes_read():
    return fsio.metrics()["memory"]["bytes_read"]


def assert_loads(path, expected):
    """Whole, streamed and in slices."""
    assert_same(dict(sorted(checkpoint.load(path).items())), dict(sorted(expected.items())))
    with checkpoint.open(path) as reader:
        for name, source in reader.sources(expected).items():
            array = expected[name]
            assert_same(source.read_all(), array)
            if array.ndim:
                assert_same(reader.read(name, np.s_[..., 1::3]), array[..., 1::3])


NUMPY_ARRAYS = {
    "plain": GRID,
    "fortran": np.asfortranarray(GRID),
    "big-endian": GRID.astype(">f8"),
    "both": np.asfortranarray(GRID[:3, :4].astype(">c8")),
    "scalar": np.array(True),
    "empty": np.zeros((0, 3), np.int16),
    "dates": np.array(["2020-01-02"], ">M8[D]"),
    "records": np.ones(3, [(f"field{i}", "<i2") for i in range(60)]),
    "void": np.frombuffer(b"abcd", "V2"),
}
NUMPY_STRINGS = {"bytes": np.array([b"a", b"\xffbc"]), "text": np.array([["é"], [""]], ">U2")}
AS_OBJECTS = {
    "bytes": np.array([b"a", b"\xffbc"], object),
    "text": np.array([["é".encode()], [b""]], object),
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    save(tmp_path / "m.npz", **NUMPY_ARRAYS, **NUMPY_STRINGS)
    assert_loads(tmp_path / "m.npz", {n: native(a) for n, a in NUMPY_ARRAYS.items()} | AS_OBJECTS)
    assert checkpoint.verify(tmp_path / "m.npz").unchecked == []


@pytest.mark.parametrize("name", NUMPY_ARRAYS)
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy(tmp_path, name, version):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, NUMPY_ARRAYS[name], version)
    assert_loads(tmp_path / "a.npy", {"value": native(NUMPY_ARRAYS[name])})


def test_a_type_that_tensorflow_lacks_is_not_converted(tmp_path):
    np.savez(tmp_path / "m.npz", **NUMPY_ARRAYS)
    with pytest.raises(fsio.InvalidArgumentError, match="'dates'"):
        checkpoint.convert(tmp_path / "m.npz", tmp_path / "bundle")


def test_an_archive_from_another_archiver(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
        archive.writestr("notes.txt", "hello")
        archive.writestr("folder/", "")
        archive.writestr("__MACOSX/folder/._é.npy", "junk")
        with archive.open("folder/é.npy", "w", force_zip64=True) as member:
            np.save(member, GRID)
        archive.comment = b"a long comment " * 100
    assert_loads(tmp_path / "m.npz", {"notes.txt": np.array(b"hello", object), "folder/é": GRID})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archives_checksums_are_verified(tmp_path, save):
    save(tmp_path / "m.npz", w=GRID)
    flip(tmp_path / "m.npz", 100_000)
    with pytest.raises(fsio.DataLossError, match="'w'"):
        checkpoint.load(tmp_path / "m.npz")


def test_zeros_under_deflate_are_honest(tmp_path):
    zeros = np.zeros(100 << 20, np.uint8)
    np.savez_compressed(tmp_path / "m.npz", zeros=zeros)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("zeros", data=zeros, chunks=(10 << 20,), compression="gzip")
    for name in ("m.npz", "m.h5"):
        policy = checkpoint.Policy(free_bytes=0)
        assert checkpoint.load(tmp_path / name, policy=policy)["zeros"].shape == zeros.shape


def test_safetensors(tmp_path):
    arrays = {
        "w": GRID,
        "h": np.ones(3, ml_dtypes.bfloat16),
        "s": np.array(3),
        "e": np.ones((0, 1)),
    }
    safetensors.numpy.save_file(arrays, tmp_path / "named.oddly", {"format": "pt"})
    assert_loads(tmp_path / "named.oddly", arrays)
    with checkpoint.open(tmp_path) as reader:
        assert (reader.format, reader.metadata) == ("safetensors", {"format": "pt"})


def test_safetensors_microscaling_types(tmp_path):
    header = {
        "values": {"dtype": "F4", "shape": [2, 2], "data_offsets": [0, 2]},
        "scales": {"dtype": "F8_E8M0", "shape": [1], "data_offsets": [2, 3]},
    }
    content = safetensors_file(header, bytes([0x21, 0xF7, 128]))
    assert len(safetensors.deserialize(content)) == 2
    (tmp_path / "m.safetensors").write_bytes(content)
    loaded = checkpoint.load(tmp_path / "m.safetensors")
    assert loaded["values"].astype(float).tolist() == [[0.5, 1], [6, -6]]
    assert loaded["scales"].astype(float).tolist() == [2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_sharded_set(tmp_path, encoding):
    arrays = {"b": GRID, "a": np.ones(2)}
    for name, array in arrays.items():
        safetensors.numpy.save_file({name: array}, tmp_path / f"part-{name}.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"part-{name}.safetensors" for name in arrays}}
    path = tmp_path / "m.safetensors.index.json"
    path.write_text(json.dumps(index, indent=2), encoding, newline="\r\n")
    for spelling in (path, tmp_path, tmp_path / "m.safetensors"):
        assert_loads(spelling, arrays)


HDF5_STORAGE = {
    "contiguous": {},
    "chunked": {"chunks": (64, 100)},
    "gzip": {"compression": "gzip"},
    "shuffled": {"compression": "gzip", "shuffle": True, "chunks": (300, 7)},
    "lzf": {"compression": "lzf", "shuffle": True},
    "fletcher32": {"fletcher32": True},
    "resizable": {"maxshape": (None, None)},
}


@pytest.mark.parametrize("storage", HDF5_STORAGE.values(), ids=HDF5_STORAGE)
@pytest.mark.parametrize("layout", [{}, {"libver": "latest"}, {"userblock_size": 1024}], ids=str)
def test_hdf5_storage(tmp_path, storage, layout):
    with h5py.File(tmp_path / "m.h5", "w", **layout) as file:
        file.create_dataset("a/little", data=GRID, **storage)
        file.create_dataset("a/big", data=GRID[:310, :101].astype(">i4"), **storage)
    assert_loads(tmp_path / "m.h5", {"a/little": GRID, "a/big": GRID[:310, :101].astype("i4")})


@pytest.mark.parametrize("storage", ["gzip", "fletcher32"])
def test_hdf5_checksums_are_verified(tmp_path, storage):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        dataset = file.create_dataset("w", data=GRID, **HDF5_STORAGE[storage])
        offset = dataset.id.get_chunk_info(1).byte_offset
    flip(tmp_path / "m.h5", offset + 100)
    assert [finding.tensor for finding in checkpoint.verify(tmp_path / "m.h5").findings] == ["w"]
    with pytest.raises(fsio.DataLossError):
        checkpoint.load(tmp_path / "m.h5")


def test_hdf5_types_and_links(tmp_path):
    plain = {"flag": np.array(True), "z": np.array([1j], "c8"), "é": np.ones((2, 0), "f2")}
    plain |= {
        "records": np.ones(2, [("a", "i1"), ("b", "f8")]),
        "void": np.frombuffer(b"abc", "V3"),
    }
    with h5py.File(tmp_path / "m.h5", "w", track_order=True) as file:
        file.update(plain)
        file["text"], file["bytes"] = np.array([["é"], [""]], object), NUMPY_STRINGS["bytes"]
        file.create_dataset("unwritten", (3,), "i4", fillvalue=7)
        file.create_dataset("holes", (4,), "i4", fillvalue=7, chunks=(2,))[0] = 1
        file.create_dataset("enum", data=[1], dtype=h5py.enum_dtype({"x": 1}, "u1"))
        file.create_dataset("half", data=np.ones(2, ml_dtypes.bfloat16)).attrs["dtype"] = "bfloat16"
        file["group/hard"], file["group/soft"] = file["z"], h5py.SoftLink("/flag")
        file["dangling"], file["type"] = h5py.SoftLink("nowhere"), np.dtype("f4")
    expected = {
        "unwritten": np.int32([7, 7, 7]),
        "holes": np.int32([1, 7, 7, 7]),
        "enum": np.uint8([1]),
        "half": np.ones(2, ml_dtypes.bfloat16),
        "group/hard": plain["z"],
        "group/soft": plain["flag"],
    }
    assert_loads(tmp_path / "m.h5", plain | AS_OBJECTS | expected)


def test_hdf5_references_do_not_hide_the_tensors(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["w"] = np.ones(2)
        file["pointer"] = file["w"].ref
    assert list(checkpoint.load(tmp_path / "m.h5", select="w")) == ["w"]
    with pytest.raises(fsio.UnimplementedError, match="'pointer'"):
        checkpoint.load(tmp_path / "m.h5")


@settings(max_examples=40)
@given(data=st.data())
def test_any_slice_of_any_chunking(tmp_path_factory, data):
    shape = data.draw(hnp.array_shapes(max_dims=3, max_side=9))
    chunks = tuple(data.draw(st.integers(1, size)) for size in shape)
    index = data.draw(hnp.basic_indices(shape))
    array = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    path = tmp_path_factory.mktemp("chunks") / "m.h5"
    with h5py.File(path, "w") as file:
        compression = data.draw(st.sampled_from([None, "gzip", "lzf"]))
        file.create_dataset("w", data=array, chunks=chunks, compression=compression)
    with checkpoint.open(path) as reader:
        assert_same(reader.read("w", index), np.asarray(array[index]))


def test_hdf5_in_a_forked_child(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["w"] = "text"
    checkpoint.load(tmp_path / "m.h5")
    if (child := os.fork()) == 0:
        try:
            os._exit(int(checkpoint.load(tmp_path / "m.h5")["w"] != b"text"))
        finally:
            os._exit(1)
    assert checkpoint.load(tmp_path / "m.h5")["w"] == b"text"
    assert os.waitpid(child, 0)[1] == 0


def test_a_failed_request_is_not_taken_for_damage(tmp_path, s3_uri, proxy_for, quick_retries):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.update({f"group{i}/w": GRID for i in range(3)})
    fsio.copy(tmp_path / "m.h5", f"{s3_uri}/m.h5")
    proxy = proxy_for(s3_uri)
    checkpoint.open(f"{s3_uri}/m.h5").close()
    for allowed in range(len(proxy.requests)):
        proxy.reset()
        proxy.fault = lambda request, allowed=allowed: (
            403 if len(proxy.requests) > allowed else None
        )
        with pytest.raises(fsio.PermissionDeniedError):
            checkpoint.open(f"{s3_uri}/m.h5")


def keras_archive(folder, compression):
    with h5py.File(folder / "weights", "w") as file:
        file["layers/dense/vars/0"] = GRID
    with zipfile.ZipFile(folder / "m.keras", "w", compression) as archive:
        archive.writestr("config.json", "{}")
        archive.write(folder / "weights", "model.weights.h5")
    return folder / "m.keras"


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_keras_archive(tmp_path, compression):
    path = keras_archive(tmp_path, compression)
    assert_loads(path, {"layers/dense/vars/0": GRID})
    flip(path, 100_000)
    with pytest.raises(fsio.DataLossError):
        checkpoint.load(path)


def test_converting_hdf5_keeps_attributes_and_empty_groups(tmp_path):
    attributes = {"text": "é", "names": [b"a", b"bc"], "fixed": np.array([b"x"]), "n": np.int8(3)}
    attributes |= {"none": np.zeros(0), "flag": True, "nothing": h5py.Empty("f4")}
    holders = ["/", "empty/inner", "layer", "layer/w"]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["layer/w"], file["dropped/w"] = np.ones(2), np.ones(2)
        file.create_group("empty/inner")
        for holder in holders:
            file[holder].attrs.update(attributes)
    checkpoint.convert(tmp_path / "a.h5", tmp_path / "b.h5", select="layer/*", cast="float16")
    checkpoint.convert(tmp_path / "b.h5", tmp_path / "c.h5")
    with h5py.File(tmp_path / "a.h5") as old, h5py.File(tmp_path / "c.h5") as new:
        assert list(new) == ["empty", "layer"]
        assert new["layer/w"].dtype == np.float16
        for holder in holders:
            assert_same(dict(new[holder].attrs), dict(old[holder].attrs))


def test_v1_slices_across_shards(tmp_path):
    for shard, rows in enumerate([(0, 1), (1, 2)]):
        values = GRID[rows[0] : sum(rows), :2].ravel()
        content = v1_file({"w": ((3, 2), {rows: values}), f"s{shard}": ((), {None: [shard]})})
        (tmp_path / f"m-0000{shard}-of-00002").write_bytes(content)
    expected = {"w": GRID[:3, :2], "s0": np.array(0, "f4"), "s1": np.array(1, "f4")}
    for spelling in ("", "m", "m-00001-of-00002", "m-?????-of-00002", "m.meta"):
        assert_loads(tmp_path / spelling, expected)
    (tmp_path / "m-00000-of-00002").unlink()
    with pytest.raises(fsio.DataLossError, match="00000-of-00002: this shard is missing"):
        checkpoint.load(tmp_path / "m")


def test_v1_list_of_tensors_is_verified_before_a_read(tmp_path):
    content = v1_file({"first": (GRID.shape, {None: GRID.ravel()}), "last": ((), {None: [1]})})
    (tmp_path / "m").write_bytes(content)
    flip(tmp_path / "m", content.index(b"first"))
    with pytest.raises(fsio.DataLossError, match="checksum"):
        checkpoint.load(tmp_path / "m", select="last")


@pytest.mark.parametrize("name", ["m.npz", "m.h5", "m.safetensors", "m.keras", "m.ckpt"])
def test_opening_reads_only_metadata(tmp_path, memory_uri, name):
    arrays = {f"w{i}": GRID for i in range(4)}
    np.savez(tmp_path / "m.npz", **arrays)
    safetensors.numpy.save_file(arrays, tmp_path / "m.safetensors")
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.update(arrays)
    keras_archive(tmp_path, zipfile.ZIP_STORED)
    (tmp_path / "m.ckpt").write_bytes(v1_file({"w": (GRID.shape, {None: GRID.ravel()})}))
    fsio.copy(tmp_path / name, f"{memory_uri}/{name}")
    before = bytes_read()
    with checkpoint.open(f"{memory_uri}/{name}") as reader:
        assert {info.shape for info in reader.tensors.values()} == {GRID.shape}
    assert bytes_read() - before < GRID.nbytes / 8


def test_hdf5_after_a_large_user_block(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w", userblock_size=1 << 20) as file:
        file["w"] = GRID
    assert_loads(tmp_path / "m.h5", {"w": GRID})


@pytest.mark.parametrize("chunks", [(1, 1), (3, 4), (700, 200)])
def test_hdf5_chunks_written_out_of_order(tmp_path, chunks):
    grid = GRID[: 7 * chunks[0], : 9 * chunks[1]]
    with h5py.File(tmp_path / "m.h5", "w", rdcc_nbytes=0) as file:
        dataset = file.create_dataset("w", grid.shape, grid.dtype, chunks=chunks)
        dataset[:, 2 * chunks[1] :] = grid[:, 2 * chunks[1] :]
        dataset[...] = grid
    assert_loads(tmp_path / "m.h5", {"w": grid})


@pytest.mark.parametrize("name", ["w", "wx", "wxy", "wxyz"])
def test_v1_arrays_are_aligned_and_the_callers_own(tmp_path, name):
    values = GRID.reshape(-1)[:100_000]
    tensors = {"a": ((1,), {None: [5]}), name: (values.shape, {None: values})}
    (tmp_path / "m.ckpt").write_bytes(v1_file(tensors))
    with checkpoint.open(tmp_path / "m.ckpt") as reader:
        for _ in range(2):
            array = reader.read(name)
            assert array.flags.aligned
            assert_same(array, values)
            array[:] = 0
        assert reader.read("a") == 5
