"""A seal whose checksums are right, but whose table is not what h5py finds."""

import h5py
import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.formats.hdf5 import write as hdf5_write
from fsio.checkpoint.schema import dtypes
from tests.support.formats import small_tree


def add_dataset(file):
    file["hidden"] = np.full(2, np.nan)


def swap_datasets(file):
    file.move("a", "spare")
    file.move("b", "a")
    file.move("spare", "b")


def change_text(file):
    file["path"][()] = "../../secret"


def forge(path, edit, monkeypatch):
    """Edits the file just before it is sealed."""
    monkeypatch.setattr(hdf5_write, "_add_scaffold", lambda file, *_: edit(file))
    checkpoint.save(path, {"a": np.ones(2), "b": np.zeros(2), "path": "words.txt"})


@pytest.mark.parametrize("edit", [add_dataset, swap_datasets, change_text])
def test_verify_finds_what_the_seal_hides(tmp_path, monkeypatch, edit):
    forge(tmp_path / "m.h5", edit, monkeypatch)
    [finding] = checkpoint.verify(tmp_path / "m.h5").findings
    assert "forged" in str(finding)


def test_verify_refuses_a_hidden_external_link(tmp_path, monkeypatch):
    link = h5py.ExternalLink("other.h5", "/")
    forge(tmp_path / "m.h5", lambda file: file.update(link=link), monkeypatch)
    with pytest.raises(fsio.PermissionDeniedError, match="external link"):
        checkpoint.verify(tmp_path / "m.h5")


def test_a_true_seal_passes_for_every_type_and_name(tmp_path):
    fixed = [dtype for dtype in dtypes.BY_NAME.values() if dtype.code and dtype.itemsize]
    tree = {f"{d.name}/{n}": np.zeros(n, d.numpy) for d in fixed for n in (0, 3)}
    tree |= {"w": 1, "w/Adam": 2, "/": b"a\0b", "tree": small_tree()}
    checkpoint.save(tmp_path / "m.h5", tree)
    assert checkpoint.verify(tmp_path / "m.h5", finite=False).findings == []
