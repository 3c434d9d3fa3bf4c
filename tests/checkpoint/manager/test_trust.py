"""A manager acts on what is in the folder now, and gives up no step for one that is unproven."""

import os

import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint import Manager
from fsio.checkpoint.access.saving import Prepared
from tests.support.runs import data_files, fill, flip_a_bit, on_ranks, tree_of

BEST = {"keep_best": 1, "minimize": "loss"}


def link_best(folder, step):
    for end in (".index", ".data-00000-of-00001"):
        (folder / f"best{end}").symlink_to(f"ckpt-{step}{end}")


def test_no_room_is_made_on_the_word_of_a_damaged_step(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise fsio.UnavailableError("the disk has gone")

    fill(tmp_path, [1, 2])
    flip_a_bit(data_files(tmp_path, 2)[0])
    monkeypatch.setattr(Prepared, "write", fail)
    with pytest.raises(fsio.UnavailableError):
        fill(tmp_path, [3], keep_last=1)
    assert Manager(tmp_path).restore()[0] == 1


def test_a_step_that_was_passed_over_does_not_come_back(any_uri):
    fill(any_uri, [10, 20])
    content = fsio.read_bytes(file := data_files(any_uri, 20)[0])
    fsio.remove(file)
    with Manager(any_uri, keep_last=1) as manager:
        assert manager.restore()[0] == 10
        manager.save(11, tree_of(11))
    fsio.write_bytes(file, content)
    assert Manager(any_uri).restore()[0] == checkpoint.load(any_uri)["step"] == 11


def test_a_damaged_best_step_gives_way_to_the_next(tmp_path):
    fill(tmp_path, [1, 2, 3], {1: {"loss": 2}, 2: {"loss": 1}, 3: {"loss": 5}})
    flip_a_bit(data_files(tmp_path, 2)[0])
    with Manager(tmp_path, **BEST) as manager:
        with pytest.raises(fsio.DataLossError):
            manager.restore(manager.best_step())
        manager.save(4, tree_of(4), {"loss": 9})
        assert (manager.steps(), manager.best_step()) == ([1, 4], 1)


def test_a_step_that_another_manager_replaced_is_read_again(tmp_path):
    with Manager(tmp_path, keep_last=2, **BEST) as first:
        first.save(1, tree_of(1), {"loss": 5})
        first.save(2, tree_of(2), {"loss": 9})
        first.wait()
        with Manager(tmp_path) as second:
            second.restore(1)
            second.save(2, tree_of(-2), {"loss": 1})
        for step in (3, 4):
            first.save(step, tree_of(step), {"loss": 9})
        assert first.steps() == [2, 3, 4]


def test_a_link_follows_its_step_out_of_the_run(tmp_path):
    fill(tmp_path, [1, 2])
    link_best(tmp_path, 2)
    with Manager(tmp_path) as manager:
        manager.restore(1)
        manager.save(2, tree_of(-2))
    assert checkpoint.load(tmp_path / "best")["step"] == 2


def test_a_new_link_counts_at_once_in_a_crowded_folder(tmp_path):
    for number in range(1000):
        (tmp_path / f"{number}.png").touch()
    with Manager(tmp_path, keep_last=1) as manager:
        for step in (1, 2, 3):
            manager.save(step, tree_of(step))
        manager.wait()
        link_best(tmp_path, 3)
        manager.save(4, tree_of(4))
    assert checkpoint.load(tmp_path / "best")["step"] == 3


def test_the_folder_does_not_hide_that_its_newest_step_is_lost(tmp_path, caplog):
    fill(tmp_path, [1, 2])
    os.remove(tmp_path / "ckpt-2.index")
    assert not checkpoint.verify(tmp_path).ok
    checkpoint.remove(tmp_path / "ckpt-2")
    assert checkpoint.load(tmp_path)["step"] == 1
    assert "Passing over step 2" in caplog.text


def test_ranks_restore_one_step(tmp_path):
    fill(tmp_path, [1, 2])
    results = on_ranks(2, lambda group: Manager(tmp_path, group=group).restore(1 + group.rank))
    assert set(map(type, results)) == {fsio.InvalidArgumentError}


def test_samples_make_no_run_and_a_staged_state_file_is_cleared(tmp_path):
    (tmp_path / "step_100").mkdir()
    (tmp_path / "step_100/sample.png").touch()
    (staged := tmp_path / "checkpoint.fsio-tmp-0123456789ab").touch()
    with pytest.raises(fsio.NotFoundError):
        Manager(tmp_path).restore()
    fill(tmp_path, [1])
    assert not staged.exists()
