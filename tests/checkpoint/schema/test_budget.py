"""What fsio wrote is admitted, and what a file makes it allocate is counted first."""

import contextlib
import functools
import tracemalloc

import cramjam
import h5py
import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint import Policy
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common import sstable, varints
from fsio.checkpoint.formats.common.format import Contents
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.transfer.checksums import crc32c, mask
from fsio.checkpoint.transfer.sources import ArraySource
from tests.support.formats import WRITTEN

MIB = 1 << 20
every_format = pytest.mark.parametrize(("name", "options"), WRITTEN.values(), ids=WRITTEN)


def nested(depth, leaf):
    return functools.reduce(lambda inner, _: {"k": inner}, range(depth), leaf)


def forge(uri, structure, tensors):
    sources = {id(a): ArraySource(dtypes.from_numpy(a.dtype), a) for a in tensors.values()}
    named = {name: sources[id(array)] for name, array in tensors.items()}
    contents = Contents(named, Manifest(structure))
    registry.for_saving(str(uri)).write(registry.destination(str(uri), False), contents, None)


@contextlib.contextmanager
def refused_within(nbytes, field="max_total_bytes"):
    tracemalloc.start()
    try:
        with pytest.raises(fsio.Error, match=field):
            yield
        assert tracemalloc.get_traced_memory()[1] < nbytes
    finally:
        tracemalloc.stop()


@every_format
@pytest.mark.parametrize(
    "make",
    [
        lambda: np.full(6000, "é", "U4000"),
        lambda: [np.full(2, b"", "S20000000") for _ in range(3)],
        lambda: np.full(1_200_000, "", "U1"),
        lambda: nested(200, 2**100_000),
        lambda: {10**4299: 1, "n" * 16_384: 2},
    ],
    ids=["wide", "wide-in-sum", "empty", "deep", "long"],
)
@pytest.mark.deep("empty")
def test_the_default_policy_admits_what_was_saved(tmp_path, name, options, make):
    tree = {"k": make()}
    tree = tree["k"] if isinstance(tree["k"], dict) else tree
    metadata = nested(200, 10**4299)
    if name.endswith(".pt") and not isinstance(tree.get("k"), np.ndarray | list):
        tree = nested(200, 2**2000)  # torch would refuse a longer int.
    checkpoint.save(tmp_path / name, tree, metadata=metadata, **options)
    checkpoint.convert(tmp_path / name, tmp_path / "converted")
    np.testing.assert_equal(checkpoint.load(tmp_path / "converted"), tree)
    assert checkpoint.verify(tmp_path / name).ok


@pytest.mark.parametrize("format", ["tf-bundle", "tf-object"])
@pytest.mark.parametrize("dtype", ["f8", ">f8", "M8[s]", "U2"])
def test_thousands_of_ties_count_once(tmp_path, format, dtype):
    checkpoint.save(tmp_path / "m", [np.zeros(50_000, dtype)] * 3000, format=format)
    policy = Policy(max_total_bytes=8 * MIB)
    loaded = checkpoint.load(tmp_path / "m", policy=policy)
    assert all(leaf is loaded[0] for leaf in loaded) and loaded[0].dtype == dtype
    assert checkpoint.verify(tmp_path / "m", policy).ok
    with pytest.raises(fsio.ResourceExhaustedError, match="copies of its tied"):
        checkpoint.convert(tmp_path / "m", tmp_path / "m.npz", policy=policy)


@pytest.mark.parametrize(
    ("tree", "metadata"),
    [
        ({10**4300: 1}, None),
        (1, {"n": [-(10**4300)]}),
        ({"n" * 16_385: [None]}, None),
        ({float("nan"): None, float("nan"): []}, None),
        (np.empty((0, 2**60), np.uint8), None),
    ],
    ids=["key", "metadata", "path", "nan", "shape"],
)
def test_what_could_not_be_loaded_is_not_saved(tmp_path, tree, metadata):
    checkpoint.save(tmp_path / "m", "old")
    with pytest.raises(fsio.InvalidArgumentError):
        checkpoint.save(tmp_path / "m", tree, metadata=metadata, overwrite=True)
    assert checkpoint.load(tmp_path / "m") == "old"


def test_a_rename_cannot_make_a_name_too_long_to_load(tmp_path):
    checkpoint.save(tmp_path / "m", {"a": 1})
    with pytest.raises(fsio.InvalidArgumentError, match="longer than"):
        checkpoint.convert(tmp_path / "m", tmp_path / "n", rename={"a": "a" * 20_000})


@every_format
def test_a_limit_of_exactly_the_arrays_size_admits_them(tmp_path, name, options):
    checkpoint.save(tmp_path / name, [np.ones(10) for _ in range(20)], **options)
    assert len(checkpoint.load(tmp_path / name, policy=Policy(max_total_bytes=1600))) == 20
    with pytest.raises(fsio.ResourceExhaustedError):
        checkpoint.load(tmp_path / name, policy=Policy(max_total_bytes=1599))


CALLS = {
    "load": checkpoint.load,
    "verify": checkpoint.verify,
    "diff": lambda uri, policy: checkpoint.diff(uri, uri, policy=policy),
    "convert": lambda uri, policy: checkpoint.convert(uri, f"{uri}-out", policy=policy),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@every_call
@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.npz", "m.h5"])
def test_wide_strings_are_summed(tmp_path, call, name):
    items = [{"kind": "array", "dtype": f"<U{500_000 + i}"} for i in range(50)]
    tensors = dict.fromkeys(map(str, range(50)), np.array([b"a"], object))
    forge(tmp_path / name, {"kind": "list", "items": items}, tensors)
    with refused_within(16 * MIB):
        call(tmp_path / name, policy=Policy(max_total_bytes=5 * MIB))


def test_byte_swapped_copies_of_one_tensor_are_summed(tmp_path):
    items = [{"kind": "array", "dtype": f">m8[{i + 1}s]"} for i in range(100)]
    tensors = dict.fromkeys(map(str, range(100)), np.arange(100_000))
    forge(tmp_path / "m", {"kind": "list", "items": items}, tensors)
    with refused_within(8 * MIB):
        checkpoint.load(tmp_path / "m", policy=Policy(max_total_bytes=4 * MIB))


@every_call
@pytest.mark.parametrize("name", ["m", "m.npz", "m.npy", "m.h5"])
def test_each_string_counts_as_an_object(tmp_path, call, name):
    strings, path = np.full(300_000, b"ab"), tmp_path / name
    if name == "m.h5":
        with h5py.File(path, "w") as file:
            file["a"] = strings
    else:
        {"m": checkpoint.save, "m.npz": np.savez_compressed, "m.npy": np.save}[name](path, strings)
    with refused_within(8 * MIB):
        call(path, policy=Policy(max_total_bytes=4 * MIB))


@every_call
def test_the_paths_of_a_stored_tree_are_not_all_held(tmp_path, call):
    inner = {"kind": "list", "items": ["none"] * 10_000 + ["array"] * 10_000}
    forge(tmp_path / "m", {"kind": "dict", "keys": ["k" * 16_000], "items": [inner]}, {})
    tracemalloc.start()
    try:
        with contextlib.suppress(fsio.DataLossError):
            assert not call(tmp_path / "m", policy=None)
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()


@every_format
def test_a_manifest_is_counted_before_it_is_parsed(tmp_path, name, options):
    checkpoint.save(tmp_path / name, [1], metadata={"m": [{}] * 200_000}, **options)
    with refused_within(8 * MIB):
        checkpoint.load(tmp_path / name, policy=Policy(max_total_bytes=MIB, free_bytes=MIB))


def test_wide_strings_load_once_converted_without_the_tensors_that_paid_for_them(tmp_path):
    items = [{"kind": "array", "dtype": "|S80000000"}, "array"]
    tensors = {"0": np.array([b"a"], object), "1": np.ones(10_000)}
    forge(tmp_path / "m", {"kind": "list", "items": items}, tensors)
    checkpoint.convert(tmp_path / "m", tmp_path / "n", select="0")
    assert checkpoint.load(tmp_path / "n")[0].tolist() == [b"a"]


def test_a_compressed_index_is_counted_before_it_is_unpacked(tmp_path):
    content = bytearray()

    def add(block, compression):
        handle = varints.encode(len(content)) + varints.encode(len(block))
        block += bytes([compression])
        content.extend(block + mask(crc32c(block, 0)).to_bytes(4, "little"))
        return handle

    records = b"\0\x40\0" + b"k" * 64 + b"\x40\0\0" * 700_000
    data = add(bytes(cramjam.snappy.compress_raw(records + bytes(4))), 1)
    handles = add(bytes(4), 0) + add(bytes([0, 1, len(data)]) + b"z" + data + bytes(4), 0)
    (tmp_path / "m.index").write_bytes(content + handles.ljust(40, b"\0") + sstable.MAGIC)
    with refused_within(8 * MIB):
        checkpoint.load(tmp_path / "m", policy=Policy(max_total_bytes=MIB))


def test_text_whose_size_no_header_gives_is_counted_as_it_is_read(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("a", data=["x" * 100_000] * 20, dtype=h5py.string_dtype())
    with pytest.raises(fsio.ResourceExhaustedError, match="max_total_bytes"):
        checkpoint.load(tmp_path / "m.h5", policy=Policy(max_total_bytes=MIB))


@pytest.mark.parametrize("kinds", [1, 1000])
def test_the_types_of_records_are_shared_or_counted(tmp_path, kinds):
    types = [np.dtype([(f"{n}_{i}", [("a", "b")]) for i in range(200)]) for n in range(kinds)]
    np.savez_compressed(
        uri := tmp_path / "m.npz", *(np.zeros(0, t) for t in types * (300 // kinds or 1))
    )
    policy = Policy(max_total_bytes=MIB, free_bytes=MIB)
    if kinds == 1:
        assert len({id(a.base.dtype) for a in checkpoint.load(uri, policy=policy).values()}) == 1
    else:
        with refused_within(16 * MIB):
            checkpoint.load(uri, policy=policy)


def test_convert_does_not_untie_a_small_file_into_a_full_disk(tmp_path):
    checkpoint.save(tmp_path / "m", [np.ones(MIB, "f4")] * 20_000)
    with pytest.raises(fsio.ResourceExhaustedError, match="max_expansion"):
        checkpoint.convert(tmp_path / "m", tmp_path / "m.npz", dry_run=True)
