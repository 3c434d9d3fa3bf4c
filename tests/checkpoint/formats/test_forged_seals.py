"""A seal whose checksums are right, but which is not what the format's own library finds."""

import json
import struct
import subprocess
import sys

import h5py
import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.formats.common import npy, relabeling, seals
from fsio.checkpoint.formats.hdf5 import seal, skeleton
from fsio.checkpoint.formats.hdf5 import write as hdf5_write
from fsio.checkpoint.formats.npz import write as npz_write
from fsio.checkpoint.formats.safetensors import write as safetensors_write
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.trees import leaves
from tests.support.formats import small_tree


def add_dataset(file):
    file["hidden"] = np.full(2, np.nan)


def swap_datasets(file):
    file.move("a", "spare")
    file.move("b", "a")
    file.move("spare", "b")


def change_text(file):
    file["path"][()] = "../../secret"


def change_type(file):
    file["spare"] = np.ones(2).view(np.int64)
    del file["a"]
    file.move("spare", "a")


def remove_dataset(file):
    del file["b"]


TREE = {"a": np.ones(2), "b": np.zeros(2), "path": "words.txt"}


def forge(path, edit, monkeypatch):
    """Edits the file just before it is sealed."""
    checkpoint.save(path.with_stem("true"), TREE)
    monkeypatch.setattr(hdf5_write, "_add_scaffold", lambda file, *_: edit(file))
    checkpoint.convert(path.with_stem("true"), path)


def assert_refused(path):
    assert not checkpoint.verify(path).ok
    for use in (
        checkpoint.load,
        checkpoint.open,
        lambda uri: checkpoint.convert(uri, path.with_name("copy")),
        lambda uri: checkpoint.diff(uri, uri),
    ):
        with pytest.raises(fsio.DataLossError, match=r"forged|record of types"):
            use(path)


@pytest.mark.parametrize(
    "edit", [add_dataset, swap_datasets, change_text, change_type, remove_dataset]
)
def test_a_file_that_differs_from_its_seal_is_refused(tmp_path, monkeypatch, edit):
    forge(tmp_path / "m.h5", edit, monkeypatch)
    assert_refused(tmp_path / "m.h5")


def swap_places(tensors):
    tensors["a"], tensors["b"] = tensors["b"], tensors["a"]


def relabel_as(*label):
    return lambda tensors: tensors["a"].__setitem__(2, label)


@pytest.mark.parametrize(
    "edit", [swap_places, relabel_as("int64", [2]), relabel_as("float64", [2, 1])]
)
def test_a_seal_that_differs_from_its_file_is_refused(tmp_path, edit):
    path = tmp_path / "m.h5"
    checkpoint.save(path, TREE)
    content = path.read_bytes()
    record_size, sums_size, _ = struct.unpack("<3Q", content[-44:-20])
    start = len(content) - 44 - sums_size - record_size
    record, sums = json.loads(content[start:][:record_size]), content[start + record_size : -44]
    edit(record["tensors"])
    if edit is swap_places:
        sums = sums[4:8] + sums[:4] + sums[8:]
    path.write_bytes(content[:start] + seals.Block(record, sums_size).encode(sums, start))
    assert_refused(path)


def test_the_seals_own_copy_of_a_string_must_be_true(tmp_path, monkeypatch):
    encode = relabeling.string_bytes
    monkeypatch.setattr(relabeling, "string_bytes", lambda _: encode(np.array(b"other.txt", "O")))
    checkpoint.save(tmp_path / "m.h5", TREE)
    assert_refused(tmp_path / "m.h5")


@pytest.mark.parametrize("name", ["m.npz", "m.safetensors"])
@pytest.mark.parametrize(
    ("array", "label"),
    [
        (np.ones(4, np.float32), ("int32", (4,))),
        (np.ones(4, np.float32), ("qint32", (4,))),
        (np.ones(4, np.float32), ("float32", (2, 2))),
        (np.ones(4, np.float16), ("bfloat16", (4,))),
        (np.ones(4, np.float64), ("complex128", (2,))),
        (np.ones(4, np.int8), ("qint8", (2, 2))),
        (np.ones(4, np.uint8), ("float8_e5m2", (4,))),
        (np.ones(4, np.int16), ("string", (1,))),
    ],
)
def test_a_label_must_be_one_that_fsio_would_write(tmp_path, monkeypatch, name, array, label):
    plain, entries = npz_write._array, safetensors_write._notes
    monkeypatch.setattr(npz_write, "_array", lambda source: plain(source)._replace(label=label))
    labels = {"fsio.types": json.dumps({"a": label})}
    monkeypatch.setattr(safetensors_write, "_notes", lambda *given: entries(*given) | labels)
    checkpoint.save(tmp_path / name, {"a": array})
    assert_refused(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "description"),
    [
        (b"10", "bigint"),
        (b"a\0", {"kind": "array", "dtype": "|S2"}),
        (b"a\0", {"kind": "array", "dtype": "<U2"}),
    ],
)
def test_a_leafs_description_cannot_change_its_value(tmp_path, monkeypatch, content, description):
    forged = description, dtypes.STRING, np.array(content, object)
    monkeypatch.setattr(leaves, "encode", lambda _: forged)
    checkpoint.save(tmp_path / "m.npz", {"a": content})
    with pytest.raises(fsio.DataLossError, match="stored tree"):
        checkpoint.load(tmp_path / "m.npz")


def test_a_label_cannot_undo_column_major_order(tmp_path, monkeypatch):
    build = npy.build_header
    monkeypatch.setattr(npy, "build_header", lambda *of: build(*of).replace(b"False", b"True "))
    checkpoint.save(tmp_path / "m.npz", {"a": np.eye(2, 3, dtype=dtypes.BY_NAME["bfloat16"].numpy)})
    assert_refused(tmp_path / "m.npz")


def test_a_file_as_fsio_built_it_needs_no_libhdf5(tmp_path):
    checkpoint.save(tmp_path / "m.h5", small_tree(), metadata={"note": "é", "loss": 0.1})
    checkpoint.convert(tmp_path / "m.h5", tmp_path / "copy.h5")
    program = (
        "import sys; sys.modules['h5py'] = None; from fsio import checkpoint; "
        f"checkpoint.save('memory://m.h5', checkpoint.load({str(tmp_path / 'copy.h5')!r}))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_seal_cannot_ask_for_a_skeleton_much_larger_than_the_file():
    tensors = {f"{n}/{'a/' * 150}a": Range(dtypes.ALL[0], (), "", 0, 4) for n in range(99)}
    with pytest.raises(OverflowError):
        skeleton.build(tensors, {}, {}, most_bytes=100_000)


def test_verify_refuses_a_hidden_external_link(tmp_path, monkeypatch):
    link = h5py.ExternalLink("other.h5", "/")
    forge(tmp_path / "m.h5", lambda file: file.update(link=link), monkeypatch)
    with pytest.raises(fsio.PermissionDeniedError, match="external link"):
        checkpoint.verify(tmp_path / "m.h5")


@pytest.mark.parametrize("is_surveyed", [False, True])
def test_a_true_seal_passes_for_every_type_and_name(tmp_path, monkeypatch, is_surveyed):
    fixed = [dtype for dtype in dtypes.BY_NAME.values() if dtype.itemsize]
    tree = {f"{d.name}/{n}": np.zeros(n, d.numpy) for d in fixed for n in (0, 3)}
    tree |= {"w": 1, "w/Adam": 2, "/": b"a\0b", "tree": small_tree()}
    checkpoint.save(tmp_path / "m.h5", tree)
    if is_surveyed:
        monkeypatch.setattr(seal, "_has_own_skeleton", lambda *_: False)
    assert checkpoint.verify(tmp_path / "m.h5", finite=False).findings == []
