"""A format from outside `formats/` needs one line in the registry, and nothing else."""

import json
import zlib

import numpy as np
import pytest

import fsio
from fsio import checkpoint, uris
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.format import FolderFormat
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.checksums import CRC32
from fsio.checkpoint.schema.table import Range, Table
from fsio.checkpoint.tools import copying
from fsio.cli import main
from tests.support.trees import assert_same

TREE = {"dense/bias": np.arange(3, dtype=np.int32), "dense/kernel": np.eye(2), "step": np.array(7)}


class Toy(FolderFormat):
    """`toy.json` lists the tensors, and each has a file of raw bytes under `arrays/`."""

    name = "toy"
    head_end = "/toy.json"

    def owns(self, path):
        return path.startswith("arrays/")

    def read_table(self, uri, files, policy):
        head = uris.join(uri, "toy.json")
        tensors = {}
        for name, (dtype, shape, size, crc) in json.loads(files.read_index(head, policy)).items():
            file = uris.safe_join(uri, f"arrays/{name}")
            tensors[name] = Range(
                dtypes.BY_NAME[dtype], tuple(shape), file, 0, size, crc, checksum=CRC32
            )
        return Table(tensors, [head, *(stored.file for stored in tensors.values())])


@pytest.fixture
def toy(any_uri, monkeypatch):
    monkeypatch.setattr(registry, "FORMATS", [*registry.FORMATS, Toy()])
    fsio.makedirs(f"{any_uri}/toy/arrays/dense")
    for name, array in TREE.items():
        fsio.write_bytes(f"{any_uri}/toy/arrays/{name}", array.tobytes())
    listed = {n: (a.dtype.name, a.shape, a.nbytes, zlib.crc32(a)) for n, a in TREE.items()}
    fsio.write_bytes(f"{any_uri}/toy/toy.json", json.dumps(listed).encode())
    return f"{any_uri}/toy"


def test_it_loads_verifies_and_converts(toy, tmp_path, capsys):
    for spelling in (toy, f"{toy}/", f"{toy}/toy.json"):
        assert_same(checkpoint.load(spelling), TREE)
    assert main(["inspect", toy]) == 0
    assert "kernel" in capsys.readouterr().out
    report = checkpoint.verify(toy)
    assert (report.ok, report.format, report.unchecked) == (True, "toy", [])
    checkpoint.convert(toy, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as archive:
        assert_same(dict(archive), TREE)
    fsio.write_bytes(f"{toy}/arrays/step", bytes(8))
    assert [finding.tensor for finding in checkpoint.verify(toy).findings] == ["step"]


def test_it_is_copied_moved_and_removed_without_its_bystanders(toy, tmp_path):
    fsio.write_bytes(f"{toy}/notes.txt", b"mine")
    copying.copy(toy, tmp_path / "a/copy")
    with pytest.raises(fsio.AlreadyExistsError):
        copying.copy(toy, tmp_path / "a/copy")
    with pytest.raises(fsio.FailedPreconditionError, match="one step"):
        copying.copy(toy, tmp_path / "a/copy", overwrite=True)
    copying.move(tmp_path / "a/copy", tmp_path / "a/moved")
    assert fsio.listdir(tmp_path / "a") == ["moved"]
    assert fsio.listdir(tmp_path / "a/moved") == ["arrays", "toy.json"]
    assert_same(checkpoint.load(tmp_path / "a/moved"), TREE)
    checkpoint.remove(toy)
    assert fsio.listdir(toy) == ["notes.txt"]


def test_it_is_damaged_without_its_head(toy):
    fsio.remove(f"{toy}/toy.json")
    with pytest.raises(fsio.DataLossError, match=r"toy\.json file is missing"):
        checkpoint.load(toy)


def test_the_folder_above_it_is_not_taken_for_empty(toy, any_uri):
    with pytest.raises(fsio.FailedPreconditionError, match="'toy/'"):
        checkpoint.load(any_uri)


def test_a_folder_copy_never_merges_two_of_them(toy, tmp_path):
    copying.copy_folder(toy, str(tmp_path / "backup"))
    fsio.write_bytes(f"{toy}/arrays/step", bytes(8))
    with pytest.raises(fsio.FailedPreconditionError, match="one step"):
        copying.copy_folder(toy, str(tmp_path / "backup"), overwrite=True)
    assert_same(checkpoint.load(tmp_path / "backup"), TREE)


def test_a_dry_run_takes_its_folder_as_a_target(toy, monkeypatch):
    monkeypatch.setattr(Toy, "is_written", True)
    assert checkpoint.convert(toy, toy, format="toy", overwrite=True, dry_run=True).target == toy
    with pytest.raises(fsio.AlreadyExistsError):
        checkpoint.convert(toy, toy, format="toy", dry_run=True)
