"""A torch file that fsio wrote gives its tree exactly, and only if torch would agree."""

import hashlib
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.formats.common import zip_writer
from fsio.checkpoint.formats.torch import pickler, seal
from tests.support.formats import small_tree
from tests.support.trees import assert_same


def test_python_values_are_plain_in_the_pickle(tmp_path):
    text = "long" * 100
    tree = {"a": [True, -1, 2**63, -(2**2000), 0.5, 1j, b"\xff", "\ud800"], 3: (text, text, None)}
    checkpoint.save(tmp_path / "m.pt", tree)
    with zipfile.ZipFile(tmp_path / "m.pt") as archive:
        assert archive.testzip() is None
        assert_same(pickle.loads(archive.read("archive/data.pkl")), tree)
    assert_same(checkpoint.load(tmp_path / "m.pt"), tree)


def test_the_pickle_of_a_tree_never_changes(tmp_path):
    """Or else the files of earlier releases would be taken for forgeries."""
    more = [np.ones(2, np.uint16), np.ones((1, 2), ml_dtypes.float4_e2m1fn), b"b", 1j, "x" * 65]
    many = [np.ones(i % 3, np.int8) for i in range(300)]
    checkpoint.save(tmp_path / "m.pt", [small_tree(), more, many, many[-1], {1.5: 2**70, None: -1}])
    with zipfile.ZipFile(tmp_path / "m.pt") as archive:
        assert (
            hashlib.sha256(archive.read("archive/data.pkl")).hexdigest()[:16] == "a3eb32d95ac2d122"
        )


@pytest.mark.parametrize("shape", [(2, 3), (0, 2), (2, 4), (3, 1_000_000)])
def test_float4_comes_back_packed_or_not(tmp_path, shape):
    codes = (np.arange(np.prod(shape)) % 13).astype(np.uint8).reshape(shape)
    checkpoint.save(tmp_path / "m.pt", codes.view(ml_dtypes.float4_e2m1fn))
    assert_same(checkpoint.load(tmp_path / "m.pt"), codes.view(ml_dtypes.float4_e2m1fn))


@pytest.mark.parametrize("leaf", [2**3000, {2**3000: 1}, {"\ud83d\ude00": None}], ids="abc")
def test_what_torch_would_refuse_is_refused_by_path(tmp_path, leaf):
    with pytest.raises(fsio.InvalidArgumentError, match="outer/1"):
        checkpoint.save(tmp_path / "m.pt", {"outer": [0, leaf]})
    assert not list(tmp_path.iterdir())


def test_ckpt_stays_a_bundles_prefix(tmp_path):
    checkpoint.save(tmp_path / "m.ckpt", 1)
    assert (tmp_path / "m.ckpt.index").exists()


@pytest.mark.parametrize(
    "forge",
    [
        lambda records: records | {"archive/data.pkl": pickler.dumps({"w": 0, "step": 2})},
        lambda records: {k: v.replace(b"Double", b"Doubld") for k, v in records.items()},
        lambda records: records | {"archive/byteorder": b"big"},
        lambda records: records | {"archive/constants.pkl": b""},
    ],
)
def test_a_seal_cannot_hide_what_torch_would_load(tmp_path, monkeypatch, forge):
    records = seal.records
    with monkeypatch.context() as patch:
        patch.setattr(seal, "records", lambda *arguments: forge(records(*arguments)))
        checkpoint.save(tmp_path / "m.pt", {"w": np.ones(2), "step": 1})
    with pytest.raises(fsio.DataLossError, match="forged"):
        checkpoint.open(tmp_path / "m.pt")


@pytest.mark.parametrize(
    "change",
    [
        {"tensors": None},
        {"tensors": [["int64", [2]]]},
        {"tensors": [["float64", [2**62] * 1000]]},
        {"tensors": [["float64", [2]]] * 9},
        {"values": [["int64", 7]]},
        {"values": [["float64", 8]]},
        {"values": [["string", 8]]},
        {"values": [["int64", -1]]},
        {"names": []},
        {"names": {"w": 0}},
        {"names": {"w": -1, "step": 0}},
        {"names": {"w": 5, "step": "x"}},
        {"names": {"w": 0, "step": -1, "more": 0}},
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_seal_that_does_not_fit_is_damage(tmp_path, monkeypatch, change):
    publish = zip_writer.publish
    monkeypatch.setattr(
        zip_writer, "publish", lambda to, items, old, *rest: publish(to, items, old | change, *rest)
    )
    checkpoint.save(tmp_path / "m.pt", {"w": np.ones(2), "step": 1})
    with pytest.raises(fsio.DataLossError):
        checkpoint.load(tmp_path / "m.pt")
