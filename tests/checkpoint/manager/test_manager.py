import contextlib
import logging
import math
import os
import shutil
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fsio
from fsio import checkpoint
from fsio.checkpoint import Manager
from fsio.checkpoint.formats.state_file import read_state
from fsio.checkpoint.manager.retention import Retention, Sieve
from tests.support.runs import data_files, fill, flip_a_bit, tree_of


def test_a_run_resumes_from_its_newest_step(any_uri):
    assert fill(f"{any_uri}/run", [0, 9, 10], keep_last=2) == [9, 10]

    step, tree = Manager(f"{any_uri}/run").restore()

    assert step == tree["step"] == 10
    np.testing.assert_array_equal(tree["w"], tree_of(10)["w"])
    assert Manager(f"{any_uri}/run").restore(9)[1]["step"] == 9
    assert checkpoint.load(f"{any_uri}/run")["step"] == 10
    assert len(fsio.listdir(f"{any_uri}/run")) == 5


def test_a_run_with_no_step_is_not_found_and_is_not_created(tmp_path):
    with Manager(tmp_path / "run") as manager:
        assert manager.steps() == []
        with pytest.raises(fsio.NotFoundError):
            manager.restore()
        with pytest.raises(fsio.NotFoundError):
            manager.restore(3)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last": 2}, [6, 7]),
        ({"keep_every": 3}, [3, 6, 7]),
        ({"keep_last": 2, "keep_every": 4}, [4, 6, 7]),
        ({"keep_best": 2, "minimize": "loss"}, [2, 5, 7]),
        ({"keep_best": 1, "maximize": "loss"}, [6, 7]),
        ({"save_every": 2}, [2, 4, 6]),
    ],
)
@pytest.mark.parametrize("restarts", [False, True])
def test_retention(tmp_path, options, kept, restarts):
    losses = {1: 5.0, 2: np.float32(1), 3: math.nan, 5: 2, 6: math.inf, 7: 9.0}
    metrics = {step: {"loss": losses[step]} if step in losses else {} for step in range(8)}
    for steps in [[step] for step in range(1, 8)] if restarts else [range(1, 8)]:
        found = fill(tmp_path, steps, metrics, **options)
    assert found == kept
    assert len(os.listdir(tmp_path)) == 2 * len(kept) + 1


@settings(max_examples=100)
@given(
    losses=st.dictionaries(st.integers(0, 30), st.floats(), min_size=1),
    last=st.integers(1, 4),
    best=st.integers(1, 4),
)
def test_pruning_as_it_goes_keeps_what_pruning_at_the_end_would(losses, last, best):
    sieve = Sieve(Retention(keep_last=last, keep_every=7, keep_best=best, minimize="loss"))
    kept, steps = set(), sorted(losses)
    for step in steps:
        sieve.add(step, {"loss": losses[step]})
        kept = (kept | {step}) - sieve.take_expired()
    ranked = sorted((n for n in reversed(steps) if not math.isnan(losses[n])), key=losses.get)
    assert kept == {*steps[-last:], *ranked[:best], *(n for n in steps if n % 7 == 0)}


def test_the_best_step_is_known_after_a_restart(tmp_path):
    fill(tmp_path, [1, 2, 3], {1: {"a": 0.1}, 2: {"a": 0.9}, 3: {"a": math.nan}})
    assert Manager(tmp_path, keep_best=1, maximize="a").best_step() == 2
    assert Manager(tmp_path, keep_best=1, maximize="b").best_step() is None


def test_a_misspelt_metric_is_warned_of(tmp_path, caplog):
    fill(tmp_path, [1, 2], {1: {"loss": 1}, 2: {"loss": 2}}, keep_best=1, minimize="los")
    assert caplog.text.count("'los'") == 1


@pytest.mark.parametrize(
    "options",
    [
        {"keep_last": 0},
        {"keep_last": True},
        {"keep_every": 1.5},
        {"save_every": -1},
        {"keep_best": 1},
        {"minimize": "loss"},
        {"keep_best": 1, "minimize": "a", "maximize": "b"},
        {"name": "../up"},
        {"group": object()},
    ],
)
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(fsio.InvalidArgumentError):
        Manager(tmp_path, **options)


@pytest.mark.parametrize(
    "arguments",
    [(-1, {}), ("1", {}), (1, {"f": print}), (1, {}, {"a": "b"}), (1, {}, {"a": np.ones(2)})],
)
def test_a_bad_save_is_refused_at_once(tmp_path, arguments):
    with pytest.raises(fsio.InvalidArgumentError):
        Manager(tmp_path).save(*arguments)


def test_force_saves_a_step_that_is_not_due(tmp_path):
    with Manager(tmp_path, save_every=10) as manager:
        assert not manager.save(3, tree_of(3))
        assert manager.save(np.int32(4), tree_of(4), force=True)
        assert manager.steps() == [4]


def test_only_the_steps_of_this_run_are_deleted(tmp_path):
    for name in ("ckpt-best", "ckpt-007", "other-1", "ckpt-2", "ckpt-1.5"):
        checkpoint.save(tmp_path / name, tree_of(0))
    (tmp_path / "ckpt-3").mkdir()
    (tmp_path / "ckpt-4.txt").write_text("notes")
    before = set(os.listdir(tmp_path))

    fill(tmp_path, [4, 5], keep_last=1)

    assert fill(tmp_path, [6], keep_last=1) == [2, 6]
    assert before <= set(os.listdir(tmp_path))


def test_what_a_killed_save_left_is_collected_once_it_is_old(tmp_path):
    fill(tmp_path, [1, 2, 9])
    os.remove(tmp_path / "ckpt-2.index")
    os.remove(tmp_path / "ckpt-9.index")

    assert fill(tmp_path, [3], keep_last=1) == [3]
    assert not data_files(tmp_path, 2)
    assert data_files(tmp_path / "ckpt-abandoned-1", 9)
    assert fill(tmp_path, [9], keep_last=1) == [9]
    assert len(os.listdir(tmp_path)) == 4


def test_a_sound_step_is_replaced_only_on_request(tmp_path):
    with Manager(tmp_path) as manager:
        manager.save(1, tree_of(1))
        with pytest.raises(fsio.AlreadyExistsError):
            manager.save(1, tree_of(2))
        manager.save(1, tree_of(3), overwrite=True)
        assert manager.restore()[1]["step"] == 3


@pytest.mark.parametrize(
    "state", [None, b"", b"model_checkp", b'model_checkpoint_path: "/old/ckpt-1"']
)
def test_steps_are_found_by_listing_in_a_moved_folder(tmp_path, state):
    fill(tmp_path / "old", [1, 2])
    moved = shutil.move(tmp_path / "old", tmp_path / "new")
    os.remove(moved / "checkpoint")
    if state:
        (moved / "checkpoint").write_bytes(state)

    assert Manager(moved).restore()[0] == 2
    assert fill(moved, [3], keep_last=2) == [2, 3]
    assert checkpoint.load(moved)["step"] == 3


def test_load_finds_a_step_that_the_state_file_missed(tmp_path):
    fill(tmp_path, [9])
    stale = (tmp_path / "checkpoint").read_bytes()
    fill(tmp_path, [10])
    (tmp_path / "checkpoint").write_bytes(stale)
    assert checkpoint.load(tmp_path)["step"] == 10


def test_a_run_keeps_its_own_name(tmp_path):
    fill(tmp_path, [1], name='mödel "a"')
    assert fill(tmp_path, [2], keep_last=1, name='mödel "a"') == [2]
    assert (tmp_path / 'mödel "a"-2.index').exists()
    assert checkpoint.load(tmp_path)["step"] == 2


def test_list_steps_tells_times_sizes_metrics_and_damage(tmp_path):
    started = time.time()
    fill(tmp_path, [1, 2], {1: {"loss": np.float32(0.5), "tokens": 2**60}, 2: {}})
    os.remove(*data_files(tmp_path, 2))

    first, second = checkpoint.list_steps(tmp_path)

    assert (first.number, first.metrics) == (1, {"loss": 0.5, "tokens": 2**60})
    assert started <= first.time <= time.time()
    assert first.nbytes == sum(file.stat().st_size for file in tmp_path.glob("ckpt-1.*"))
    assert first.problem is None
    assert "missing" in second.problem
    assert checkpoint.list_steps(tmp_path / "absent") == []
    assert checkpoint.list_steps(tmp_path / "checkpoint") == []


DAMAGE = {
    "data": lambda folder, step: flip_a_bit(*data_files(folder, step)),
    "index": lambda folder, step: flip_a_bit(f"{folder}/ckpt-{step}.index"),
    "empty index": lambda folder, step: fsio.write_bytes(f"{folder}/ckpt-{step}.index", b""),
    "no shard": lambda folder, step: fsio.remove(*data_files(folder, step)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("restarts", [False, True])
def test_restore_passes_over_damage_and_the_step_can_be_saved_again(
    tmp_path, caplog, damage, restarts
):
    fill(tmp_path, [1, 2])
    damage(tmp_path, 2)
    manager, into = Manager(tmp_path), tree_of(0)

    with caplog.at_level(logging.WARNING, "fsio"):
        assert manager.restore(into=into) == (1, into)

    assert "step 2" in caplog.text
    np.testing.assert_array_equal(into["w"], tree_of(1)["w"])
    with pytest.raises(fsio.DataLossError):
        manager.restore(2)
    manager = Manager(tmp_path) if restarts else manager
    manager.save(2, tree_of(2))
    assert manager.restore()[0] == 2


def test_damaged_steps_do_not_push_sound_ones_out(tmp_path):
    fill(tmp_path, [1, 3, 4])
    for step in (3, 4):
        DAMAGE["data"](tmp_path, step)
    with Manager(tmp_path, keep_last=2) as manager:
        manager.restore()
        manager.save(2, tree_of(2))
        assert manager.steps() == [1, 2]
        assert read_state(f"{tmp_path}/checkpoint").model_checkpoint_path == "ckpt-2"
        manager.save(5, tree_of(5))
        manager.save(6, tree_of(6))
        assert manager.steps() == [5, 6]


def test_a_run_with_only_damaged_steps_is_not_an_empty_one(tmp_path):
    fill(tmp_path, [1, 2])
    for step in (1, 2):
        DAMAGE["data"](tmp_path, step)
    with pytest.raises(fsio.DataLossError, match="every step"):
        Manager(tmp_path).restore()


def test_a_mismatch_is_no_reason_to_fall_back(tmp_path):
    with Manager(tmp_path) as manager:
        manager.save(1, {"old": np.ones(2)})
        manager.save(2, {"new": np.ones(2)})
        with pytest.raises(fsio.InvalidArgumentError):
            manager.restore(like={"old": np.ones(2)})
        with pytest.raises(fsio.InvalidArgumentError, match="no tensor matches"):
            manager.restore(select="old")


@pytest.mark.parametrize(
    ("status", "error"), [(403, fsio.PermissionDeniedError), (503, fsio.UnavailableError)]
)
@pytest.mark.parametrize("target", ["ckpt-2.index", "ckpt-2.data", "list-type"])
def test_a_failed_request_is_raised(s3_uri, proxy_for, quick_retries, status, error, target):
    fill(s3_uri, [1, 2])
    proxy_for(s3_uri).fault = lambda request: status if target in request.target else None
    with pytest.raises(error):
        Manager(s3_uri).restore()


def test_restore_follows_a_run_that_deletes_the_step_it_chose(s3_uri, proxy_for):
    fill(s3_uri, [1])
    proxy = proxy_for(s3_uri)

    def move_on(request):
        if "ckpt-1.index" in request.target:
            proxy.reset()
            fill(s3_uri, [2], keep_last=1)

    proxy.lock = contextlib.nullcontext()
    proxy.fault = move_on
    assert Manager(s3_uri).restore()[0] == 2


@pytest.mark.parametrize(
    "next_call",
    [Manager.wait, Manager.close, Manager.steps, Manager.restore, lambda m: m.save(4, {})],
)
def test_a_failed_save_is_raised_once_by_the_next_call(s3_uri, proxy_for, next_call):
    fill(s3_uri, [1])
    proxy_for(s3_uri).fault = lambda request: 403 if "ckpt-2." in request.target else None
    manager = Manager(s3_uri, keep_last=1)
    manager.save(2, tree_of(2))

    with pytest.raises(fsio.PermissionDeniedError):
        next_call(manager)

    assert manager.steps() == [1]


def test_a_step_that_cannot_be_deleted_goes_next_time(s3_uri, proxy_for, caplog):
    proxy = proxy_for(s3_uri)
    proxy.fault = lambda request: 403 if request.method in ("DELETE", "POST") else None
    assert fill(s3_uri, [1, 2], keep_last=1) == [1, 2]
    assert "not tidied" in caplog.text
    proxy.reset()
    assert fill(s3_uri, [3], keep_last=1) == [3]


def test_the_state_file_on_gcs_is_written_once_a_second_at_most(gcs_uri, proxy_for):
    writes = []

    def note(request):
        if request.method == "POST" and request.target.count("%2Fcheckpoint"):
            writes.append(time.monotonic())

    proxy_for(gcs_uri).fault = note
    assert fill(gcs_uri, range(6), keep_last=1) == [5]

    assert 2 <= len(writes) < 6
    assert min(np.diff(writes)) >= 1
    assert fsio.read_bytes(f"{gcs_uri}/checkpoint").startswith(b'model_checkpoint_path: "ckpt-5"')


@pytest.mark.parametrize("options", [{"keep_every": 1}, {"keep_best": 99, "minimize": "loss"}])
def test_the_requests_of_a_save_do_not_grow_with_the_run(memory_uri, options):
    def requests(step):
        before = fsio.metrics()["memory"]["requests"]
        manager.save(step, tree_of(step), {"loss": 1})
        manager.wait()
        return fsio.metrics()["memory"]["requests"] - before

    manager = Manager(memory_uri, **options)
    assert len({requests(step) for step in range(30)}) <= 2


def test_a_selection_that_misses_a_named_step_is_not_a_missing_step(tmp_path):
    fill(tmp_path, [1])
    with pytest.raises(fsio.InvalidArgumentError, match="nothing"):
        Manager(tmp_path).restore(1, select="nothing")


def test_a_graph_alone_is_not_an_unfinished_save(tmp_path):
    (tmp_path / "ckpt-0.meta").write_bytes(b"graph")
    assert fill(tmp_path, [1, 2], keep_last=1) == [2]
    assert (tmp_path / "ckpt-0.meta").exists()


def test_an_incremental_step_without_tensors_still_claims_its_shard(tmp_path):
    with Manager(tmp_path, incremental=True) as manager:
        manager.save(1, {"nothing": None})
    assert (tmp_path / "ckpt-1.data-00000-of-00001").exists()
