import os
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fsio
from fsio import checkpoint
from fsio.checkpoint import Manager, Shard
from fsio.checkpoint.formats.bundle import incremental
from tests.support.runs import data_files, flip_a_bit, on_ranks


def model(step):
    """Twenty layers, each with a twentieth of its bytes trained."""
    dice = np.random.default_rng(0)
    return {
        "layers": [
            {"frozen": dice.random(3800), "lora": dice.random(200) + step} for _ in range(20)
        ],
        "step": step,
        "name": "model",
    }


def save(folder, step, tree, **options):
    """Saves from a new manager, as after a restart, and returns the bytes that were sent."""

    def written():
        return sum(totals["bytes_written"] for totals in fsio.metrics().values())

    before = written()
    with Manager(folder, incremental=True, **options) as manager:
        manager.save(step, tree)
    return written() - before


def test_unchanged_tensors_are_not_written_again(bucket_uri):
    full, *later = (save(bucket_uri, step, model(step), keep_last=1) for step in range(3))

    assert max(later) < 0.065 * full
    np.testing.assert_equal(Manager(bucket_uri).restore(), (2, model(2)))


def test_a_sound_object_is_shared_without_being_downloaded(s3_uri, proxy_for):
    full = save(s3_uri, 1, model(1))
    proxy = proxy_for(s3_uri)
    save(s3_uri, 2, model(2))
    save(s3_uri, 3, model(3))
    assert proxy.downloaded < 0.05 * full


def test_on_disk_steps_share_by_hard_links_and_survive_each_other(tmp_path):
    for step in range(3):
        save(tmp_path, step, model(step))
    assert os.stat(data_files(tmp_path, 2)[0]).st_nlink == 3

    for gone in (0, 2):
        checkpoint.remove(tmp_path / f"ckpt-{gone}")

    np.testing.assert_equal(checkpoint.load(tmp_path / "ckpt-1"), model(1))


def test_a_file_that_is_mostly_stale_is_left_behind(tmp_path):
    sent = [
        save(tmp_path, n, {"frozen": np.ones(30_000), "w": np.full(70_000, n)}) for n in range(3)
    ]
    assert sent[1] > 800_000 > 570_000 > sent[2]
    assert checkpoint.list_steps(tmp_path)[2].nbytes < 810_000


def test_a_change_that_keeps_the_crc_is_seen(tmp_path):
    before = np.zeros(4096, np.uint8)
    after = before.copy()
    after[:5] = list(bytes.fromhex("f176ec0501"))  # CRC32C's own polynomial.
    crc32c = checkpoint.transfer.checksums.crc32c
    assert crc32c(before, 0) == crc32c(after, 0)

    save(tmp_path, 1, before)
    save(tmp_path, 2, after)

    np.testing.assert_equal(checkpoint.load(tmp_path), after)


def damage_in_place(file):
    stat = os.stat(file)
    with open(file, "r+b") as opened:
        opened.seek(100)
        opened.write(b"rot")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("store", "damage"),
    [
        ("file", damage_in_place),
        ("file", fsio.remove),
        ("file", lambda file: os.truncate(file, 500_000)),
        ("memory", flip_a_bit),
        ("s3", flip_a_bit),
        ("gcs", flip_a_bit),
    ],
)
def test_a_damaged_file_is_not_carried_forward(request, caplog, store, damage):
    folder, tree = request.getfixturevalue(f"{store}_uri"), {"w": np.arange(100_000)}
    save(folder, 1, tree)
    save(folder, 2, tree)
    damage(data_files(folder, 2)[0])

    save(folder, 3, tree)

    assert "damaged" in caplog.text
    np.testing.assert_equal(Manager(folder).restore(3), (3, tree))


def test_a_step_can_follow_a_damaged_index_or_a_full_save(tmp_path):
    with Manager(tmp_path) as manager:
        manager.save(1, model(1))
    save(tmp_path, 2, model(2))
    flip_a_bit(f"{tmp_path}/ckpt-2.index")
    save(tmp_path, 3, model(3))
    save(tmp_path, 4, {})
    np.testing.assert_equal(Manager(tmp_path).restore(3), (3, model(3)))
    assert Manager(tmp_path).restore() == (4, {})


def test_a_step_can_replace_the_one_that_it_shares_with(tmp_path):
    with Manager(tmp_path, incremental=True) as manager:
        manager.save(1, model(1))
        manager.save(1, model(2), overwrite=True)
        np.testing.assert_equal(manager.restore(), (1, model(2)))


CHOICES = [np.zeros(600), np.ones(600), np.zeros((2, 300)), np.zeros(600, np.int64), np.zeros(0)]


@settings(max_examples=25)
@given(
    st.lists(
        st.dictionaries(st.sampled_from("abcd"), st.tuples(st.integers(0, 4), st.booleans())),
        min_size=2,
        max_size=5,
    )
)
def test_every_step_comes_back_with_its_own_values_and_ties(history):
    with tempfile.TemporaryDirectory() as folder:
        for step, choices in enumerate(history):
            tree = {k: CHOICES[i] if tie else CHOICES[i].copy() for k, (i, tie) in choices.items()}
            save(folder, step, tree, keep_last=1)
            loaded = checkpoint.load(folder)
            assert loaded.keys() == tree.keys()
            for name, array in tree.items():
                np.testing.assert_array_equal(loaded[name], array, strict=True)
                for other in tree if array.size else ():
                    assert (loaded[name] is loaded[other]) == (array is tree[other])


def test_each_rank_of_a_group_shares_its_own_files(tmp_path):
    frozen = np.random.default_rng(0).random((3, 50_000))

    def train(group):
        part = Shard(frozen[group.rank : group.rank + 1], (group.rank, 0), frozen.shape)
        with Manager(tmp_path, incremental=True, group=group) as manager:
            for step in range(3):
                manager.save(step, {"frozen": part, "head": np.full(100, step)})

    assert on_ranks(3, train) == [None] * 3
    assert [os.stat(file).st_nlink for file in data_files(tmp_path, 2)] == [3, 3, 3, 1]
    np.testing.assert_equal(checkpoint.load(tmp_path), {"frozen": frozen, "head": np.full(100, 2)})


def test_an_array_that_changed_during_one_save_does_not_spoil_the_next(tmp_path, monkeypatch):
    def swap_in_the_average(*arguments, hashed=incremental.fingerprints):
        monkeypatch.undo()
        found, weights[:] = hashed(*arguments), 1
        return found

    weights = np.zeros(1000)
    monkeypatch.setattr(incremental, "fingerprints", swap_in_the_average)
    with Manager(tmp_path, incremental=True) as manager:
        manager.save(1, weights, copy=False)
    save(tmp_path, 2, np.zeros(1000))
    assert not checkpoint.load(tmp_path).any()
