"""A run's history is unambiguous, and a manager changes only what is its own."""

import contextlib
import errno
import itertools
import math
import os

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint import Manager
from fsio.checkpoint.formats import state_file
from fsio.plugins.local import LocalFileSystem
from tests.support.crashes import FaultyDisk, PowerCut, interrupted
from tests.support.runs import data_files, fill, flip_a_bit, on_ranks, tree_of


def go_back(folder, base, steps, **options):
    with Manager(folder, **options) as manager:
        manager.restore(base)
        for step in steps:
            manager.save(step, tree_of(-step), {"loss": 9})
        return manager.steps()


def values(folder):
    return [checkpoint.load(step.uri)["step"] for step in checkpoint.list_steps(folder)]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("incremental", [False, True])
def test_going_back_twice_keeps_both_abandoned_histories(any_uri, incremental):
    fill(any_uri, [2, 4, 6], incremental=incremental)

    assert go_back(any_uri, 2, [3, 4], keep_last=2, incremental=incremental) == [3, 4]
    assert go_back(any_uri, 3, [7], keep_last=1, incremental=incremental) == [7]

    assert Manager(any_uri).restore()[1]["step"] == checkpoint.load(any_uri)["step"] == -7
    assert values(f"{any_uri}/ckpt-abandoned-1") == [4, 6]
    assert values(f"{any_uri}/ckpt-abandoned-2") == [-4]
    with pytest.raises(fsio.NotFoundError, match="ckpt-abandoned-1"):
        Manager(any_uri).restore(6)


def test_a_group_goes_back_and_forgets_its_best(tmp_path):
    fill(tmp_path, [2, 4], {2: {"loss": 5}, 4: {"loss": 1}})
    best = {"keep_best": 1, "minimize": "loss"}
    assert on_ranks(2, lambda group: go_back(tmp_path, 2, [3], group=group, **best)) == [[2, 3]] * 2
    assert Manager(tmp_path, **best).best_step() == 2
    assert values(tmp_path / "ckpt-abandoned-1") == [4]


def test_a_group_replaces_a_step_on_request(tmp_path):
    def replace(group):
        with Manager(tmp_path, group=group) as manager:
            manager.save(2, tree_of(-2), overwrite=True)

    fill(tmp_path, [2, 4])
    assert on_ranks(2, replace) == [None] * 2
    assert values(tmp_path) == [-2, 4]


@pytest.mark.parametrize("base", [None, 2])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_killed_at_any_call_goes_on_with_room_for_one_step(tmp_path, ranks, base):
    def resume(group):
        with Manager(run, keep_last=1, group=group) as manager:
            step, _ = manager.restore(base if fsio.exists(run / "ckpt-2.index") else None)
            manager.save(step + 1, large)

    def room():
        return 250_000 - sum(file.stat().st_size for file in run.glob("ckpt-?.*"))

    large, disk = {"w": np.ones(12_500)}, FaultyDisk()
    fsio.register("file", lambda: disk)
    try:
        for calls in itertools.count():
            with Manager(run := tmp_path / str(calls)) as manager:
                manager.save(2, large)
            disk.calls_left = calls
            with contextlib.suppress(PowerCut), Manager(run, keep_last=1) as manager:
                manager.save(3, large)
            was_killed = disk.calls_left == 0
            disk.reboot()
            disk.room = room
            assert on_ranks(ranks, resume) == [None] * ranks
            disk.reboot()
            if not was_killed:
                break
    finally:
        fsio.register("file", LocalFileSystem)


def test_a_kill_while_going_back_leaves_one_history_or_the_other(memory_uri):
    run, seen = f"{memory_uri}/run", set()
    fill(run, [2, 4, 6])
    for _ in interrupted(memory_uri, lambda uri: go_back(f"{uri}run", 2, [4])):
        seen.add(history := tuple(values(run)))
        assert checkpoint.load(run)["step"] == history[-1]
        fill(run, [8])
        assert values(run) == [*history, 8]
        assert values(f"{run}/ckpt-abandoned-1") == ([] if 6 in history else [4, 6])
        fsio.rmtree(run)
        fill(run, [2, 4, 6])
    assert seen == {(2, 4, 6), (2,), (2, -4)}


def test_a_look_at_an_old_step_or_an_edit_of_it_abandons_nothing(tmp_path):
    fill(tmp_path, [2, 4])
    before = contents(tmp_path)
    assert go_back(tmp_path, 2, [], keep_last=1) == [2, 4]
    assert contents(tmp_path) == before

    with Manager(tmp_path) as manager:
        manager.restore(2)
        manager.save(2, tree_of(-2), overwrite=True)
        manager.restore()
        manager.save(5, tree_of(5))
    assert values(tmp_path) == [-2, 4, 5]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_save_below_the_newest_is_refused_at_once(tmp_path, overwrite):
    fill(tmp_path, [2, 4])
    before = contents(tmp_path)
    with pytest.raises(fsio.FailedPreconditionError, match=r"restore\(step="):
        Manager(tmp_path).save(3, tree_of(3), overwrite=overwrite)
    assert contents(tmp_path) == before


def test_a_run_goes_on_below_steps_that_were_removed(tmp_path):
    with Manager(tmp_path, keep_last=2) as manager:
        for step in (2, 4):
            manager.save(step, tree_of(step))
        manager.wait()
        checkpoint.remove(tmp_path / "ckpt-4")
        manager.save(3, tree_of(3))
    assert values(tmp_path) == [2, 3]


@pytest.mark.parametrize("value", [math.inf, np.full(2, np.nan)])
def test_odd_values_are_no_damage(tmp_path, value):
    with Manager(tmp_path) as manager:
        manager.save(1, {"best": value})
        with pytest.raises(fsio.AlreadyExistsError):
            manager.save(1, {})


@pytest.mark.parametrize("names", [("best", None), (None, "best"), ("a", "a-1"), ("a-1", "a")])
def test_two_managers_share_a_folder(tmp_path, names):
    first, second = names
    fill(tmp_path, [1, 2], name=first)
    before = contents(tmp_path)

    assert fill(tmp_path, [1, 7], name=second, keep_last=1) == [7]

    assert before.items() <= contents(tmp_path).items()
    assert [Manager(tmp_path, name=name).restore()[0] for name in names] == [2, 7]


def link_to_another_runs(path):
    fill(path.parent.parent / "other", [9])
    path.symlink_to("../other/checkpoint")


NAMESAKES = {
    "notes": lambda path: path.write_text("the best run so far"),
    "checkpoint": lambda path: checkpoint.save(path, [1], format="npz"),
    "folder": lambda path: checkpoint.save(path / "a", [1]),
    "link": link_to_another_runs,
    "dangling link": lambda path: path.symlink_to("../nowhere"),
}


@pytest.mark.parametrize("make", NAMESAKES.values(), ids=NAMESAKES)
def test_something_else_called_checkpoint_is_left_alone(tmp_path, caplog, make):
    (run := tmp_path / "run").mkdir()
    make(run / "checkpoint")
    before, inode = contents(tmp_path), os.lstat(run / "checkpoint").st_ino

    assert fill(run, [1, 2], keep_last=1) == [2]

    assert {f: c for f, c in contents(tmp_path).items() if "ckpt-2" not in f.name} == before
    assert os.lstat(run / "checkpoint").st_ino == inode
    assert Manager(run).restore()[0] == 2
    assert caplog.text.count("no state file") == 1


def test_retention_spares_links_and_what_they_lead_to(tmp_path):
    fill(tmp_path / "other", [1])
    fill(run := tmp_path / "run", [2, 3])
    for file in (tmp_path / "other").glob("ckpt-1.*"):
        (run / file.name).symlink_to(file)
    (run / "best.index").symlink_to("ckpt-2.index")
    assert fill(run, [4], keep_last=1) == [1, 2, 4]
    assert values(run) == [1, 2, 4]


def test_the_state_file_keeps_its_mode(tmp_path):
    fill(tmp_path, [1])
    (tmp_path / "checkpoint").chmod(0o640)
    fill(tmp_path, [2])
    assert (tmp_path / "checkpoint").stat().st_mode & 0o777 == 0o640


def test_a_long_run_is_seldom_listed_and_is_pruned_at_every_save(memory_uri, monkeypatch):
    listings, entries = [], fsio.store.entries

    def note(folder, prefix=""):
        listings.append(folder)
        return entries(folder, prefix)

    with Manager(memory_uri, keep_last=2, keep_every=2) as manager:
        for step in range(0, 800, 2):
            manager.save(step, [step])
        manager.wait()
        monkeypatch.setattr(fsio.store, "entries", note)
        for step in range(800, 824):
            manager.save(step, [step])
            manager.wait()
            files = [entry.name for entry in entries(memory_uri, f"ckpt-{step - 2}.")]
            assert len(files) == (0 if step % 2 else 2)
    assert len(listings) <= 5
    state = fsio.read_bytes(f"{memory_uri}/checkpoint")
    assert state.startswith(b'model_checkpoint_path: "ckpt-823"')
    assert state.count(b"all_model_checkpoint_paths") <= 100


@pytest.mark.parametrize("damage", [".index", ".data-00000-of-00001"])
@pytest.mark.parametrize(
    ("rules", "number", "left"),
    [({}, 2, [1, 2]), ({"keep_last": 1}, 3, [3]), ({}, 3, None), ({"keep_every": 2}, 3, None)],
)
def test_a_full_disk_gives_up_a_damaged_step_that_would_go_anyway(
    tmp_path, damage, rules, number, left
):
    large, disk = {"w": np.ones(12_500)}, FaultyDisk()
    with Manager(tmp_path) as manager:
        manager.save(1, large)
        manager.save(2, large)
    (os.remove if damage == ".index" else flip_a_bit)(f"{tmp_path}/ckpt-2{damage}")
    disk.room = lambda: 250_000 - sum(file.stat().st_size for file in tmp_path.iterdir())
    fsio.register("file", lambda: disk)
    try:
        with Manager(tmp_path, **rules) as manager:
            assert manager.restore()[0] == 1
            manager.save(number, large)
            if left:
                assert manager.steps() == left
            else:
                with pytest.raises(fsio.ResourceExhaustedError):
                    manager.wait()
                assert (tmp_path / "ckpt-2.data-00000-of-00001").stat().st_size == 100_000
    finally:
        fsio.register("file", LocalFileSystem)


def test_losing_the_race_for_the_state_file_does_not_stop_retention(tmp_path, monkeypatch, caplog):
    def write_second(*arguments, write=state_file.write_state):
        monkeypatch.undo()
        fill(tmp_path, [7], name="other")
        return write(*arguments)

    monkeypatch.setattr(state_file, "write_state", write_second)
    assert fill(tmp_path, [1, 2], keep_last=1) == [2]
    assert (checkpoint.load(tmp_path)["step"], caplog.text) == (7, "")


def test_damage_shows_among_many_steps_that_are_alike(tmp_path):
    fill(tmp_path, range(24), [{"loss": n} for n in range(24)])
    os.truncate(*data_files(tmp_path, 20), 4000)
    os.remove(*data_files(tmp_path, 21))
    flip_a_bit(f"{tmp_path}/ckpt-22.index")
    found = checkpoint.list_steps(tmp_path)
    assert [step.number for step in found if step.problem] == [20, 21, 22]
    assert found[23].metrics == {"loss": 23}
    assert found[23].nbytes == sum(file.stat().st_size for file in tmp_path.glob("ckpt-23.*"))


@pytest.mark.parametrize("name", ["a.fsio-tmp-", "\udcff"])
def test_a_name_whose_steps_would_be_lost_is_refused(tmp_path, name):
    with pytest.raises(fsio.InvalidArgumentError, match="plain file name"):
        Manager(tmp_path, name=name)


def test_a_mount_that_cannot_sync_is_saved_to(tmp_path, monkeypatch):
    def fsync(_):
        raise OSError(code, os.strerror(code))

    code = errno.EINVAL
    monkeypatch.setattr(os, "fsync", fsync)
    assert fill(tmp_path, [1]) == [1]
    code = errno.EIO
    with pytest.raises(fsio.UnknownError):
        fill(tmp_path, [2])
