"""Every format that fsio writes keeps the guarantees, and is read by its own library."""

import json
import os
import shutil
import threading
import zipfile
import zlib

import h5py
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import fsio
from fsio import checkpoint
from fsio.checkpoint.formats.common import npy, zips
from tests.support.bundles import flip
from tests.support.crashes import interrupted
from tests.support.depth import trials
from tests.support.formats import SINGLE_FILES, WRITTEN, read_with_own_library, small_tree
from tests.support.trees import FIXED_WIDTH, assert_same, fingerprint, random_array

every_way = pytest.mark.parametrize(("name", "options"), WRITTEN.values(), ids=WRITTEN)
every_file = pytest.mark.parametrize("name", SINGLE_FILES)


@every_way
def test_every_type_comes_back(tmp_path, name, options):
    tree = {
        "types": {
            dtype.name: [random_array(dtype, shape) for shape in [(), (0, 2), (3, 1)]]
            for dtype in FIXED_WIDTH
            if not dtype.held_as
        },
        "quantized": np.zeros(3, [("qint16", "i2")]),
        "strings": [
            np.array([[b"", b"\xff\0a"], [b"\0", b"x" * 300]], object),
            np.array([b"plain", b"\xfe"], object),
            np.array([b"x" * 100_000, *[b""] * 100], object),
            np.empty((0, 3), object),
            np.array(["é", "bc"]),
            *("", b"\0", "text", 2**80),
        ],
        "layouts": [np.arange(6).reshape(2, 3).T, np.arange(5, dtype=">i4")[::2]],
        "others": (None, {}, [], 1.5, 2j, True, np.datetime64("2020-01-02")),
    }
    metadata = {"format": "pt", "nested": {"a": [1, None]}, "fsio.crc32c": "x", "odd": "\ud800"}
    checkpoint.save(tmp_path / name, tree, metadata=metadata, **options)
    assert_same(checkpoint.load(tmp_path / name), tree)
    assert_same(checkpoint.load(tmp_path, mmap=True), tree)
    with checkpoint.open(tmp_path / name) as reader:
        assert reader.metadata == metadata
    report = checkpoint.verify(tmp_path / name, finite=False)
    assert (report.findings, report.unchecked) == ([], [])


@every_way
@pytest.mark.parametrize("tree", [{}, None, 3, np.ones(2), "text"], ids=repr)
def test_a_tree_may_be_one_leaf_or_none(tmp_path, name, options, tree):
    checkpoint.save(tmp_path / name, tree, **options)
    assert_same(checkpoint.load(tmp_path / name), tree)


_LEAVES = hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
_KEYS = st.text(st.sampled_from("ab/.%\\ é\n"), max_size=3)
_TREES = st.recursive(
    _LEAVES | st.binary(max_size=4) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=4),
    max_leaves=6,
)


@every_way
@settings(max_examples=40)
@given(tree=_TREES)
def test_any_tree_comes_back_or_names_two_leaves_alike(name, options, tree):
    uri = f"memory:///any-tree/{name}"
    try:
        checkpoint.save(uri, tree, **options)
    except fsio.InvalidArgumentError as error:
        assert "both be named" in str(error)
        return
    loaded = checkpoint.load(uri)
    fsio.rmtree("memory:///any-tree")
    assert_same(loaded, tree)


@pytest.mark.parametrize(("name", "options"), list(WRITTEN.values())[:-1], ids=list(WRITTEN)[:-1])
def test_the_formats_own_library_reads_it(tmp_path, name, options):
    tied = np.arange(3_000_001, dtype=np.float32)
    flat = {"odd": np.arange(3, dtype=np.uint8), "a/b": tied, "a/c": np.eye(3), "again": tied}
    flat |= {"flag": np.array(True), "empty": np.zeros((2, 0), np.float16)}
    checkpoint.save(tmp_path / name, flat, **options)
    theirs = read_with_own_library(tmp_path / name)
    assert_same({name: theirs.pop(name) for name in flat}, flat)
    assert not theirs


@every_file
def test_strings_and_bfloat16_are_legible_to_other_tools(tmp_path, name):
    tree = small_tree()
    checkpoint.save(tmp_path / name, tree, metadata={"format": "pt"})
    if name.endswith(".safetensors"):
        theirs = dict(safetensors.deserialize((tmp_path / name).read_bytes()))
        assert (theirs["half"]["dtype"], theirs["half"]["data"]) == ("BF16", tree["half"].tobytes())
        assert safetensors.safe_open(tmp_path / name, "numpy").metadata()["format"] == "pt"
    else:
        theirs = read_with_own_library(tmp_path / name)
        assert theirs["half"].tobytes() == tree["half"].tobytes()
        assert theirs["é/0"][()] == b"text"


@every_way
def test_large_tensors_on_every_scheme(any_uri, name, options):
    tree = {"w": np.arange(2_500_000, dtype=np.float32).reshape(1000, -1), "step": 3}
    checkpoint.save(f"{any_uri}/{name}", tree, **options)
    assert_same(checkpoint.load(f"{any_uri}/{name}"), tree)


@every_file
def test_a_slice_fetches_only_its_chunks(memory_uri, name):
    weights = np.arange(2_500_000, dtype=np.float32).reshape(1000, -1)
    checkpoint.save(f"{memory_uri}/{name}", {"w": weights})
    before = fsio.metrics()["memory"]["bytes_read"]
    with checkpoint.open(f"{memory_uri}/{name}") as reader:
        assert_same(reader.read("w", np.s_[500:502]), weights[500:502])
    assert fsio.metrics()["memory"]["bytes_read"] - before < 1_200_000


@every_file
def test_tied_tensors_stream_from_another_file(tmp_path, name):
    tied = np.arange(2_300_001, dtype=np.float32)
    tree = {"a": tied, "b": tied, "c": tied}
    checkpoint.save(tmp_path / "source", tree)
    checkpoint.convert(tmp_path / "source", tmp_path / name)
    assert_same(checkpoint.load(tmp_path / name), tree)


def test_names_that_are_no_hdf5_paths(tmp_path):
    names = ["w", "w/Adam", "w%2FAdam", "", ".", "/a", "a//b", "b/", "nul\0", "x/" * 300 + "y"]
    tree = {name: np.array(i) for i, name in enumerate(names)}
    checkpoint.save(tmp_path / "m.h5", tree)
    assert_same(checkpoint.load(tmp_path / "m.h5"), tree)
    assert sorted(read_with_own_library(tmp_path / "m.h5").values()) == list(range(len(names)))


@pytest.mark.parametrize(
    ("name", "tree", "mention"),
    [
        ("m.safetensors", {"__metadata__": 1}, "__metadata__"),
        ("m.npz", {"a\0b": 1}, "a\\x00b"),
        ("m.h5", {"deep": np.zeros((1,) * 33)}, "deep"),
        *[(name, {"\ud800": 1}, "Unicode") for name in SINGLE_FILES],
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(tmp_path, name, tree, mention):
    with pytest.raises(fsio.InvalidArgumentError) as caught:
        checkpoint.save(tmp_path / name, tree)
    assert mention in str(caught.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.deep
def test_more_members_than_a_plain_zip_can_count(tmp_path):
    checkpoint.save(tmp_path / "m.npz", [np.ones(1, np.uint8)] * 66_000)
    with zipfile.ZipFile(tmp_path / "m.npz") as archive:
        assert len(archive.namelist()) == 66_000
    with checkpoint.open(tmp_path / "m.npz") as reader:
        assert reader.read("65999") == 1


def test_members_and_offsets_beyond_4_gib(tmp_path):
    """The file is sparse, so its headers are placed by hand."""
    members = []
    with open(tmp_path / "m.npz", "wb") as file:
        for name, count in [("huge.npy", 5 << 30), ("after.npy", 3)]:
            header = npy.build_header("|u1", (count,))
            size, crc = len(header) + count, zlib.crc32(header + bytes(3))
            members.append(zips.Member(name, file.tell(), size, size, crc))
            file.write(zips.local_header(members[-1], npy.ALIGNMENT) + header)
            file.seek(count, os.SEEK_CUR)
        file.write(zips.build_directory(members, file.tell()))
    with np.load(tmp_path / "m.npz") as theirs, checkpoint.open(tmp_path / "m.npz") as ours:
        assert theirs.zip.getinfo("huge.npy").file_size == members[0].size
        assert ours.tensors["huge"].shape == (5 << 30,)
        assert theirs["after"].tolist() == ours.read("after").tolist() == [0, 0, 0]


@every_way
def test_overwriting_needs_leave_and_leaves_nothing_behind(tmp_path, name, options):
    checkpoint.save(tmp_path / name, small_tree(), **options)
    count = len(list(tmp_path.iterdir()))
    with pytest.raises(fsio.AlreadyExistsError, match="overwrite=True"):
        checkpoint.save(tmp_path / name, {"other": 1}, **options)
    checkpoint.save(tmp_path / name, small_tree(), overwrite=True, **options)
    assert len(list(tmp_path.iterdir())) == count
    (tmp_path / "folder" / name).mkdir(parents=True)
    with pytest.raises(fsio.InvalidArgumentError, match="directory"):
        checkpoint.save(tmp_path / "folder" / name, 1, overwrite=True, **options)


_SHARDED, _BUNDLE = {"max_shard_size": 8}, {"format": "tf-bundle"}


@pytest.mark.parametrize("after_effect", [False, True])
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        *[(name, {}, {}) for name in SINGLE_FILES],
        ("m.safetensors", _SHARDED, _SHARDED),
        ("m.safetensors", _SHARDED, {}),
        ("m.safetensors", {}, _SHARDED),
        ("m.safetensors", _SHARDED, _BUNDLE),
        ("m.npz", {}, _BUNDLE),
        ("m.npz", _BUNDLE, {}),
        ("m", _BUNDLE, {"format": "npz"}),
        ("m", {"format": "npz"}, _BUNDLE),
        ("m", _BUNDLE, {"format": "safetensors", **_SHARDED}),
    ],
    ids=str,
)
def test_a_power_cut_leaves_old_or_new(memory_uri, name, before, after, after_effect):
    old, new = {"a": 1, "b": 2}, {"a": 3, "b": 4}

    def save(folder):
        checkpoint.save(folder + name, new, overwrite=True, **after)

    checkpoint.save(f"{memory_uri}/{name}", old, **before)
    for returned in interrupted(memory_uri, save, after_effect=after_effect):
        assert checkpoint.load(f"{memory_uri}/{name}") in ([new] if returned else [old, new])
        checkpoint.save(f"{memory_uri}/{name}", old, overwrite=True, **before)
        assert checkpoint.load(f"{memory_uri}/{name}") == old


def test_racing_sharded_writers_never_mix(tmp_path):
    uri = tmp_path / "m.safetensors"
    failures = []

    def work(number):
        for _ in range(15):
            try:
                checkpoint.save(uri, [number] * 3, overwrite=True, max_shard_size=8)
                assert len(set(checkpoint.load(uri))) == 1
            except fsio.AbortedError:
                pass
            except Exception as error:
                failures.append(error)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures
    assert len(set(checkpoint.load(uri))) == 1


def test_shards_have_the_usual_names_and_sizes(tmp_path):
    tree = {
        name: np.zeros(size, np.uint8) for name, size in zip("abcd", [60, 40, 150, 1], strict=True)
    }
    checkpoint.save(tmp_path / "model.safetensors", tree, max_shard_size=100)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 251
    assert list(index["weight_map"].values()) == [
        f"model-0000{number}-of-00003.safetensors" for number in (1, 1, 2, 3)
    ]
    with pytest.raises(fsio.InvalidArgumentError, match="max_shard_size"):
        checkpoint.save(tmp_path / "model.npz", tree, max_shard_size=100)


def test_shards_of_two_saves_are_not_mixed(tmp_path):
    for step in (1, 2):
        checkpoint.save(tmp_path / f"{step}/m.safetensors", [step, step], max_shard_size=8)
    shutil.copy(tmp_path / "2/m-00002-of-00002.safetensors", tmp_path / "1")
    with pytest.raises(fsio.DataLossError, match="different saves"):
        checkpoint.load(tmp_path / "1")


@every_way
def test_a_flipped_bit_is_an_error_or_harmless(memory_uri, name, options):
    tree = small_tree()
    checkpoint.save(f"{memory_uri}/{name}", tree, metadata={"k": "v"}, **options)
    for file in fsio.glob(f"{memory_uri}/*"):
        content = fsio.read_bytes(file)
        step = 1 + len(content) // trials(250)
        for offset in {*range(0, len(content), step), *range(len(content))[-64:]}:
            damaged = bytearray(content)
            damaged[offset] ^= 1 << offset % 8
            fsio.write_bytes(file, damaged)
            try:
                loaded = checkpoint.load(f"{memory_uri}/{name}")
            except fsio.Error:
                continue
            assert fingerprint(loaded) == fingerprint(tree), (file, offset)
        fsio.write_bytes(file, content)


@every_file
def test_a_flip_in_a_large_tensor_is_named(tmp_path, name):
    checkpoint.save(tmp_path / name, {"big": np.zeros(3 << 20, np.uint8), "fine": np.ones(3)})
    flip(tmp_path / name, 2 << 20)
    with pytest.raises(fsio.DataLossError, match="'big'"):
        checkpoint.load(tmp_path / name)
    assert [finding.tensor for finding in checkpoint.verify(tmp_path / name).findings] == ["big"]


@every_file
def test_a_file_cut_anywhere_is_never_wrong(memory_uri, name):
    uri = f"{memory_uri}/{name}"
    checkpoint.save(uri, {"w": np.arange(5.0)})
    content = fsio.read_bytes(uri)
    for size in {*range(0, len(content), 97), *range(len(content) - 20, len(content))}:
        fsio.write_bytes(uri, content[:size])
        with pytest.raises(fsio.DataLossError):
            checkpoint.load(uri)


def _edit_safetensors(path, value):
    tensors = safetensors.numpy.load_file(path)
    notes = safetensors.safe_open(path, "numpy").metadata()
    safetensors.numpy.save_file(tensors | {"a/w": value}, path, notes)


def _edit_in_place(path, value):
    with h5py.File(path, "r+") as file:
        file["a/w"][...] = value


def _edit_copy(path, value):
    with h5py.File(path) as old, h5py.File(path.with_name("copy"), "w") as new:
        new.attrs.update(old.attrs)
        old.copy("b", new)
        new["a/w"] = value
    path.with_name("copy").replace(path)


def _edit_npz(path, value):
    np.savez_compressed(path, **read_with_own_library(path) | {"a/w": value})


def _append_to_npz(path, value):
    with zipfile.ZipFile(path, "a") as archive:
        del archive.filelist[0], archive.NameToInfo["a/w.npy"]
        with archive.open("a/w.npy", "w") as member:
            np.save(member, value)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("m.safetensors", _edit_safetensors),
        ("m.h5", _edit_in_place),
        ("m.h5", _edit_copy),
        ("m.npz", _edit_npz),
        ("m.npz", _append_to_npz),
    ],
)
def test_a_file_that_its_library_edited_is_ordinary(tmp_path, name, edit):
    checkpoint.save(tmp_path / name, {"a": {"w": np.array([2, 4])}, "b": 5}, metadata={"k": [1]})
    edit(tmp_path / name, np.array([3, 4]))  # One bit differs.
    assert_same(
        dict(sorted(checkpoint.load(tmp_path / name).items())),
        {"a/w": np.array([3, 4]), "b": np.array(5)},
    )
    with checkpoint.open(tmp_path / name) as reader:
        assert reader.metadata == ({} if name.endswith(".npz") else {"k": [1]})


def test_an_edited_shard_makes_an_ordinary_set(tmp_path):
    checkpoint.save(tmp_path / "m.safetensors", {"b": 5, "a": {"w": 2}}, max_shard_size=8)
    _edit_safetensors(tmp_path / "m-00002-of-00002.safetensors", np.array(3))
    assert_same(checkpoint.load(tmp_path), {"b": np.array(5), "a/w": np.array(3)})
    assert checkpoint.verify(tmp_path).unchecked == ["a/w"]


def test_an_edited_hdf5_file_keeps_its_strings_and_bfloat16(tmp_path):
    tree = small_tree()
    checkpoint.save(tmp_path / "m.h5", tree)
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        file.attrs["note"] = "edited"
    loaded = checkpoint.load(tmp_path / "m.h5")
    assert_same([loaded["half"], loaded["words"]], [tree["half"], tree["words"]])
    assert loaded["é/0"][()] == b"text"


def test_a_sealed_file_held_as_data_seals_nothing(tmp_path):
    checkpoint.save(tmp_path / "inner.h5", {"x": 1})
    content = np.fromfile(tmp_path / "inner.h5", np.uint8)
    np.savez(tmp_path / "outer.npz", held=content)
    with h5py.File(tmp_path / "outer.h5", "w") as file:
        file["held"] = content
    for name in ("outer.npz", "outer.h5"):
        assert_same(checkpoint.load(tmp_path / name), {"held": content})
