"""A tensor that fsio cannot read is no damage, and keeps no other from being read."""

import io
import subprocess
import sys
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest
from h5py import h5d, h5s, h5t

import fsio
from fsio import checkpoint
from fsio.checkpoint.formats.common import sstable
from fsio.checkpoint.formats.common.sstable import build_table
from fsio.checkpoint.schema.protos.v1_pb2 import SavedTensorSlices
from fsio.checkpoint.tools import statistics
from tests.support.bundles import edit_index, flip
from tests.support.formats import npy_file, safetensors_file
from tests.support.trees import assert_same
from tests.support.v1 import v1_file

GOOD = np.float32([1, 2])


def hdf5(add):
    def build(folder):
        with h5py.File(folder / "m.h5", "w") as file:
            file["good"] = GOOD
            add(file)
        return folder / "m.h5"

    return build


def typed(stored, count=3):
    return hdf5(lambda file: h5d.create(file.id, b"odd", stored, h5s.create_simple((count,))))


def blosc(file):
    dataset = file.create_dataset("odd", (4,), "f4", compression=32001, allow_unknown_filter=True)
    dataset.id.write_direct_chunk((0,), b"packed")


def safetensors(dtype):
    def build(folder):
        header = {
            "good": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
            "odd": {"dtype": dtype, "shape": [4], "data_offsets": [8, 11]},
        }
        (folder / "m.safetensors").write_bytes(safetensors_file(header, GOOD.tobytes() + b"abc"))
        return folder / "m.safetensors"

    return build


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(content, compression=zipfile.ZIP_STORED, encrypted=False):
    def build(folder):
        with zipfile.ZipFile(folder / "m.npz", "w") as archive:
            archive.writestr("odd.npy", content, compression)
            archive.writestr("good.npy", saved(GOOD))
        if encrypted:
            data = bytearray((folder / "m.npz").read_bytes())
            data[6] = data[data.index(b"PK\1\2") + 8] = 1
            (folder / "m.npz").write_bytes(data)
        return folder / "m.npz"

    return build


def bundle(code):
    def build(folder):
        checkpoint.save(folder / "m", {"good": GOOD, "odd": GOOD + 1})
        edit_index(folder / "m", lambda _, entries: setattr(entries[b"odd"], "dtype", code))
        return folder / "m"

    return build


def v1(code):
    def build(folder):
        content = v1_file({"good": ((2,), {None: GOOD}), "odd": ((1,), {None: [1]})})
        (_, listing), *rest = [record for block in sstable.parse(content) for record in block]
        listing = SavedTensorSlices.FromString(listing)
        listing.meta.tensor[1].type = code
        (folder / "m").write_bytes(build_table([(b"", listing.SerializeToString()), *rest]))
        return folder / "m"

    return build


CASES = {
    "references": (typed(h5t.STD_REF_OBJ), "references"),
    "no references": (typed(h5t.STD_REF_OBJ, 0), "references"),
    "endless references": (typed(h5t.STD_REF_OBJ, 2**40), "references"),
    "ragged": (typed(h5t.vlen_create(h5t.STD_I32LE)), "sequences"),
    "times": (typed(h5t.UNIX_D32LE), "times"),
    "blosc": (hdf5(blosc), "filter 32001"),
    "hard cycle": (hdf5(lambda file: file.update(odd=file["/"])), "cycle"),
    "soft cycle": (hdf5(lambda file: file.update(odd=h5py.SoftLink("odd"))), "cycle"),
    "six bits": (safetensors("F6_E2M3"), "F6_E2M3"),
    "future dtype": (safetensors("float6"), "float6"),
    "sub-array": (npz(npy_file(("<f4", (2,)), (1,), bytes(8))), "sub-array"),
    "no width": (npz(saved(np.empty(3, "V0"))), "no width"),
    "float8": (npz(saved(np.ones(3, ml_dtypes.float8_e5m2))), "f1"),
    "long header": (npz(saved(np.ones(1, "u1," * 900)), zipfile.ZIP_DEFLATED), "header"),
    "bzip2": (npz(saved(GOOD), zipfile.ZIP_BZIP2), "method 12"),
    "lzma": (npz(saved(GOOD), zipfile.ZIP_LZMA), "method 14"),
    "encrypted": (npz(bytes(40), encrypted=True), "encrypted"),
    "bundle resource": (bundle(20), "resource"),
    "bundle future dtype": (bundle(77), "77"),
    "v1 variant": (v1(21), "variant"),
    "v1 future dtype": (v1(77), "77"),
}


@pytest.mark.parametrize(("build", "reason"), CASES.values(), ids=CASES)
def test_it_fails_alone(tmp_path, build, reason):
    path = build(tmp_path)
    assert_same(checkpoint.load(path, select="good"), {"good": GOOD})
    checkpoint.convert(path, tmp_path / "rest.safetensors", select="good")
    assert checkpoint.diff(path, tmp_path / "rest.safetensors").removed == ["odd"]

    report = checkpoint.verify(path)
    assert (report.ok, report.tensors, list(report.unreadable)) == (True, 2, ["odd"])
    assert "odd" in report.unchecked

    with checkpoint.open(path) as reader:
        assert sorted(reader.tensors) == ["good", "odd"]
        assert list(statistics.of_tensors(reader)) == ["good"]
        for attempt in [
            lambda: checkpoint.load(path),
            lambda: reader.read("odd"),
            lambda: reader.read("odd", (None, ...)),
            lambda: checkpoint.diff(path, path),
            lambda: checkpoint.convert(path, tmp_path / "all.npz"),
        ]:
            with pytest.raises(fsio.UnimplementedError, match=f"tensor 'odd' .*{reason}"):
                attempt()


def test_it_does_not_pass_a_rule_for_its_values(tmp_path):
    policy = checkpoint.Policy(rules=[checkpoint.Rule("*", max=5)])
    findings = checkpoint.verify(hdf5(blosc)(tmp_path), policy).findings
    assert [(finding.tensor, finding.kind) for finding in findings] == [("odd", "rule")]


@pytest.mark.parametrize("field", [b"NUMPY", b"PK\1\2"])
def test_damage_does_not_pass_for_it(tmp_path, field):
    """The flip makes a later version of an array's header, or another method of compression."""
    path = npz(saved(GOOD))(tmp_path)
    flip(path, path.read_bytes().index(field) + (5 if field == b"NUMPY" else 10))
    assert [finding.kind for finding in checkpoint.verify(path).findings] == ["damage"]
    with pytest.raises(fsio.DataLossError):
        checkpoint.load(path)


def test_the_command_says_what_it_did_not_read(tmp_path):
    command = [sys.executable, "-m", "fsio", "verify", safetensors("F6_E2M3")(tmp_path)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "1 not read" in printed
    assert "Not read: odd: fsio lacks its dtype F6_E2M3" in printed


@pytest.mark.filterwarnings("ignore:Stored array in format 3")
@pytest.mark.parametrize("name", ["m/s", "größe", "速度", "a\\b", 'it\'s "x"', ("title", "t")])
def test_any_name_for_a_field_is_read(tmp_path, name):
    array = np.array([(1.5, [2, 3])], [(name, "f4"), ("n", "i2", (2,))])
    np.savez(tmp_path / "m.npz", w=array)
    loaded = checkpoint.load(tmp_path / "m.npz")["w"]
    assert (loaded.dtype, loaded.tobytes()) == (array.dtype, array.tobytes())


def test_a_header_from_python_2_is_read(tmp_path):
    (tmp_path / "m.npy").write_bytes(saved(GOOD).replace(b"(2,), } ", b"(2L,), }"))
    assert_same(checkpoint.load(tmp_path / "m.npy"), {"value": GOOD})


@pytest.mark.parametrize("fields", [700, 1000, 3000])
def test_a_record_with_a_long_header_is_no_damage(tmp_path, fields):
    np.savez(
        tmp_path / "m.npz", w=np.ones(2), x=np.zeros(1, [(f"f{i}", "f4") for i in range(fields)])
    )
    assert checkpoint.load(tmp_path / "m.npz", select="w")["w"].tolist() == [1, 1]
