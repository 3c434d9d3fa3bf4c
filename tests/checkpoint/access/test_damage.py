"""Damage to a bundle is an error, never a value."""

import random
from pathlib import Path

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from tests.support import bundles
from tests.support.depth import trials
from tests.support.trees import assert_same

TREE = {
    "weights": np.random.default_rng(0).random((20, 10)),
    "odd": np.arange(3, dtype=np.int8),
    "words": np.array([b"one", b"", b"three" * 40], object),
    "nested": [1, 2.5, "text", None],
}


@pytest.fixture
def prefix(tmp_path):
    checkpoint.save(tmp_path / "model", TREE, metadata={"run": 1})
    return tmp_path / "model"


def test_flips_and_truncations(prefix):
    chance = random.Random(0)
    files = {path: path.read_bytes() for path in sorted(prefix.parent.iterdir())}
    harmless = 0
    for trial in range(trials(250)):
        path, content = chance.choice(list(files.items()))
        at = chance.randrange(len(content))
        if trial % 4:
            bundles.flip(path, at, chance.randrange(8))
        else:
            path.write_bytes(content[:at])
        try:
            loaded = checkpoint.load(prefix, mmap=trial % 3 == 0)
        except fsio.DataLossError:
            assert not checkpoint.verify(prefix)
        else:
            assert_same(loaded, TREE)
            harmless += 1
        path.write_bytes(content)
    assert harmless < trials(13)  # Only padding has no checksum.


def test_verify_names_each_damaged_tensor_and_goes_on(tmp_path):
    tree = {
        name: np.zeros(size, np.uint8)
        for name, size in zip("abcde", [9, 9, 9, 5 << 20, 9], strict=True)
    }
    checkpoint.save(tmp_path / "model", tree)
    assert checkpoint.verify(tmp_path / "model")
    data = bundles.data_file(tmp_path / "model")
    bundles.flip(data, 10)
    bundles.flip(data, 3 << 20)
    data.write_bytes(data.read_bytes()[:-1])
    report = checkpoint.verify(tmp_path / "model")
    assert sorted(finding.tensor for finding in report.findings) == ["b", "d", "e"]


def test_a_missing_shard_is_damage_and_not_absence(prefix):
    bundles.data_file(prefix).unlink()
    with pytest.raises(fsio.DataLossError, match=r"data-00000-of-00001.*missing"):
        checkpoint.open(prefix)


def test_a_damaged_checkpoint_can_be_overwritten(prefix):
    Path(f"{prefix}.index").write_bytes(b"")
    checkpoint.save(prefix, 5, overwrite=True)
    assert checkpoint.load(prefix) == 5


def test_a_newer_format_is_refused_clearly(prefix):
    def advance(header, entries):
        header.manifest = header.manifest.replace(b'"version":1', b'"version":2')

    bundles.edit_index(prefix, advance)
    with pytest.raises(fsio.UnimplementedError, match=r"version 2.*upgrade"):
        checkpoint.load(prefix)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("offset", -8),
        ("offset", 2**62),
        ("size", 8),
        ("shard_id", 1),
        ("chunk_size", 4096),
        ("dtype", 1),
    ],
)
def test_a_lying_entry_is_refused_at_open(prefix, field, value):
    bundles.edit_index(prefix, lambda _, entries: setattr(entries[b"weights"], field, value))
    with pytest.raises(fsio.DataLossError, match="'weights'"):
        checkpoint.open(prefix)


def test_a_tree_that_disagrees_with_the_tensors_is_damage(prefix):
    bundles.edit_index(prefix, lambda _, entries: entries.pop(b"odd"))
    with pytest.raises(fsio.DataLossError, match="'odd'"):
        checkpoint.load(prefix)
