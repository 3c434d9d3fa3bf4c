"""HDF5's rarer types and layouts load as h5py gives them."""

import h5py
import numpy as np
import pytest
from h5py import h5d, h5s, h5t
from hypothesis import given, settings
from hypothesis import strategies as st

import fsio
from fsio import checkpoint

TEXT = h5py.string_dtype()
ENUM = h5py.enum_dtype({"off": 0, "on": 7}, ">i2")
PADDED = np.dtype(
    {"names": ["a", "b"], "formats": ["i1", ">f8"], "offsets": [2, 8], "itemsize": 24}
)
TYPES = {
    "fixed text": [("name", "S8"), ("score", "f4")],
    "text": [("score", ">f4"), ("name", TEXT), ("more", [("x", "i2", (2,)), ("y", TEXT, (2,))])],
    "reordered": {"names": ["late", "early"], "formats": ["i4", "f4"], "offsets": [4, 0]},
    "padded": PADDED,
    "nested": [("inner", PADDED, (2,)), ("state", ENUM), ("flag", "?"), ("z", "c8")],
    "odd names": [("m/s", "f4"), ("größe", "i2"), ("it's \\", "u1")],
    "many fields": [(f"field number {i}", "u1") for i in range(600)],
    "sub-array": (">f4", (2, 3)),
    "sub-array of records": (PADDED, (2,)),
    "sub-array of text": ("S3", (2,)),
    "enum": ENUM,
    "long double": np.longdouble,
}


def fields(array):
    if array.dtype.names is None:
        return [array]
    return [inner for name in array.dtype.names for inner in fields(array[name])]


def assert_as_h5py(path):
    with h5py.File(path) as file:
        expected = file["w"][...]
    with checkpoint.open(path) as reader:
        assert reader.tensors["w"].shape == expected.shape
        for index in [..., np.s_[..., 1::2]][: 1 + expected.ndim]:
            found = reader.read("w", index)
            if expected.dtype.kind != "S":
                assert found.dtype == expected.dtype.newbyteorder("=")
            for ours, theirs in zip(fields(found), fields(expected[index]), strict=True):
                assert ours.tolist() == theirs.tolist()
    report = checkpoint.verify(path)
    assert (report.findings, report.unreadable) == ([], {})
    assert checkpoint.diff(path, path).identical == ["w"]


@pytest.mark.parametrize("dtype", TYPES.values(), ids=TYPES)
@pytest.mark.parametrize(
    ("shape", "storage"), [((), {}), ((3, 5), {}), ((3, 5), {"chunks": (2, 2), "compression": 1})]
)
def test_types(tmp_path, dtype, shape, storage):
    values = np.zeros(shape, dtype)
    for field in fields(values):
        numbers = np.arange(1, field.size + 1).reshape(field.shape)
        field[...] = numbers.astype("S3") if field.dtype.kind in "OS" else numbers
    with h5py.File(tmp_path / "m.h5", "w", libver="latest") as file:
        dataset = file.create_dataset("w", shape, np.dtype(dtype), **storage)
        dataset.id.write(h5s.ALL, h5s.ALL, values, h5t.py_create(np.dtype(dtype)))
    assert_as_h5py(tmp_path / "m.h5")


def odd_numbers():
    narrow, wide, short = h5t.STD_I16BE.copy(), h5t.STD_U32LE.copy(), h5t.IEEE_F32LE.copy()
    narrow.set_precision(11)
    narrow.set_offset(3)
    wide.set_precision(24)
    short.set_fields(15, 7, 8, 0, 7)
    short.set_size(2)
    return [narrow, wide, short, h5t.STD_B8LE]


@pytest.mark.parametrize("stored", odd_numbers())
def test_numbers_of_odd_widths(tmp_path, stored):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        h5d.create(file.id, b"w", stored, h5s.create_simple((4,)))
        file["w"][...] = [1, 2, 3, 100]
    assert checkpoint.load(tmp_path / "m.h5")["w"].tolist() == [1, 2, 3, 100]
    assert_as_h5py(tmp_path / "m.h5")


def test_a_dataset_with_no_dataspace_is_empty(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["w"] = h5py.Empty("f4")
    assert checkpoint.load(tmp_path / "m.h5")["w"].shape == (0,)


def test_records_differ_by_their_fields_and_not_their_padding(tmp_path):
    for name, padding, last in [("a", 0, 1), ("b", 255, 1), ("c", 0, 2)]:
        values = np.full(2 * PADDED.itemsize, padding, "u1").view(PADDED)
        values["a"], values["b"] = [1, last], np.nan
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["w"] = values
            file["t"] = np.array([(np.nan, str(last))], [("x", "f4"), ("y", TEXT)])
    assert checkpoint.diff(tmp_path / "a.h5", tmp_path / "b.h5").equal
    changed = checkpoint.diff(tmp_path / "a.h5", tmp_path / "c.h5").changed
    assert {name: change.differing for name, change in changed.items()} == {"t": 1, "w": 1}


@settings(max_examples=60, deadline=None)
@given(data=st.data())
def test_every_kind_of_chunk_index(tmp_path_factory, data):
    """Which one libhdf5 uses depends on the axes that may grow."""
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    options = {
        "chunks": tuple(data.draw(st.integers(1, size)) for size in shape),
        "maxshape": tuple(data.draw(st.sampled_from([size, size + 4, None])) for size in shape),
        "compression": data.draw(st.sampled_from([None, "gzip"])),
    }
    path = tmp_path_factory.mktemp("index") / "m.h5"
    with h5py.File(path, "w", libver="latest") as file:
        file.create_dataset("w", data=np.arange(np.prod(shape)).reshape(shape), **options)
    assert_as_h5py(path)


def test_a_resizable_last_axis(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w", libver="latest") as file:
        values = np.arange(36).reshape(6, 6)
        file.create_dataset("w", data=values, chunks=(2, 2), maxshape=(6, None))
    assert_as_h5py(tmp_path / "m.h5")


@pytest.mark.parametrize("pattern", ["part%d.h5", "v2-%03d.weights.h5"])
def test_the_parts_of_a_family_are_not_called_damaged(tmp_path, pattern):
    with h5py.File(tmp_path / pattern, "w", driver="family", memb_size=4096) as file:
        file["w"] = np.arange(6000.0)
    for number in 0, 11:
        with pytest.raises(fsio.UnimplementedError, match="h5repart"):
            checkpoint.verify(tmp_path / (pattern % number))
