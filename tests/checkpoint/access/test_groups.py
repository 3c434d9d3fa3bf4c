import functools
import itertools
import os
import resource
import tempfile

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fsio
from fsio import checkpoint, store
from fsio.checkpoint import Manager, Shard
from tests.support.runs import data_files, flip_a_bit, on_ranks

WHOLE = np.arange(70, dtype=np.float32).reshape(10, 7)


def part_of(whole, group, axis=0):
    edges = np.linspace(0, whole.shape[axis], group.size + 1).astype(int)
    start, stop = edges[group.rank : group.rank + 2]
    offset = [start * (i == axis) for i in range(whole.ndim)]
    return Shard(whole.take(range(start, stop), axis), offset, whole.shape)


def save_on(size, uri, tree, **options):
    return on_ranks(size, lambda group: checkpoint.save(uri, tree(group), group=group, **options))


def all_raised(outcomes, kind, text=""):
    return all(isinstance(outcome, kind) and text in str(outcome) for outcome in outcomes)


def test_four_ranks_save_and_three_or_one_restore(any_uri):
    def tree(group):
        return {"w": part_of(WHOLE, group), "step": 3, "name": "run", "none": None}

    def restore(group):
        into = tree(group) | {"w": part_of(np.zeros_like(WHOLE), group, axis=1), "step": 0}
        checkpoint.load(f"{any_uri}/a", into=into)
        return into["w"].array

    assert save_on(4, f"{any_uri}/a", tree, metadata={"a": 1}) == [None] * 4

    np.testing.assert_equal(np.hstack(on_ranks(3, restore)), WHOLE)
    expected = {"w": WHOLE, "step": 3, "name": "run", "none": None}
    np.testing.assert_equal(checkpoint.load(f"{any_uri}/a"), expected)
    count = "00004" if store.capabilities_at(f"{any_uri}/a").conditional_writes else "*"
    assert len(fsio.glob(f"{any_uri}/a.data-0000[0-3]-of-{count}")) == 4


@settings(max_examples=30)
@given(st.data())
def test_any_grid_of_shards_restores_any_box(data):
    shape = data.draw(st.lists(st.integers(0, 5), max_size=3))
    whole = np.arange(np.prod(shape, dtype=int), dtype=np.float16).reshape(shape)

    def edges(count):
        inner = (
            data.draw(st.lists(st.integers(0, n), min_size=count, max_size=count)) for n in shape
        )
        return [sorted(cuts) for cuts in inner]

    def shard(array, box):
        return Shard(array[(*[slice(*span) for span in box], ...)], [a for a, _ in box], shape)

    spans = ([(0, cut), (cut, size)] for (cut,), size in zip(edges(1), shape, strict=True))
    grid, wanted = list(itertools.product(*spans)), edges(2)
    with tempfile.TemporaryDirectory() as folder:
        ranks = len(grid) + 1  # So that one piece is held twice.
        outcomes = save_on(ranks, f"{folder}/a", lambda g: shard(whole, grid[g.rank % len(grid)]))
        assert outcomes == [None] * ranks
        loaded = checkpoint.load(f"{folder}/a", like=shard(np.zeros_like(whole), wanted))
    np.testing.assert_array_equal(loaded.array, shard(whole, wanted).array, strict=True)


def test_replicated_data_is_written_once_and_spread_over_the_ranks(tmp_path):
    def tree(group):
        layers = [np.full(10_000, i, np.float64) for i in range(8)]
        return {"layers": layers, "tied": layers[0]}

    save_on(4, tmp_path / "ckpt-1", tree)

    sizes = [os.path.getsize(file) for file in data_files(tmp_path, 1)]
    assert len(sizes) == 4
    assert 160_000 <= min(sizes) <= max(sizes) < 170_000
    loaded = checkpoint.load(tmp_path / "ckpt-1")
    np.testing.assert_equal(loaded, tree(None))
    assert loaded["tied"] is loaded["layers"][0]


def test_tied_shards_load_under_a_policy_that_allows_no_overlap(tmp_path):
    whole = np.arange(20_000.0)
    save_on(2, tmp_path / "a", lambda group: [part_of(whole, group)] * 2)
    loaded = checkpoint.load(tmp_path / "a", policy=checkpoint.Policy(free_bytes=0))
    np.testing.assert_equal(loaded, [whole, whole])


def test_a_rank_reads_only_what_it_needs(memory_uri):
    whole = np.zeros((16, 1 << 18), np.float32)
    save_on(4, f"{memory_uri}/a", lambda group: part_of(whole, group))
    before = fsio.metrics()["memory"]["bytes_read"]

    checkpoint.load(f"{memory_uri}/a", into=Shard(whole[3:6], (3, 0), whole.shape))

    assert fsio.metrics()["memory"]["bytes_read"] - before < whole[3:6].nbytes + 4096


def test_ranks_may_hold_different_keys(tmp_path):
    save_on(3, tmp_path / "a", lambda group: {"rng": {group.rank: group.rank + 10}, "step": 1})
    assert checkpoint.load(tmp_path / "a") == {"rng": {0: 10, 1: 11, 2: 12}, "step": 1}


REFUSED = {
    "holes": lambda group: {"w": Shard(np.ones(1), [group.rank], [4])},
    "overlap": lambda group: {"w": Shard(np.ones(2), [group.rank], [4])},
    "float32": lambda group: {"w": np.ones(2, "f4" if group.rank == 2 else "f8")},
    "checkpoint.Shard": lambda group: {"w": np.ones(group.rank + 1)},
    "differs between ranks 0 and 2": lambda group: {"w": np.full(3, group.rank // 2)},
    "'name' differs": lambda group: {"name": f"rank {group.rank}"},
    "disagree": lambda group: {"w": [1] * (group.rank + 1)},
    "both be named": lambda group: {"a/b": 1} if group.rank else {"a": {"b": 1}},
    "cannot be stored exactly": lambda group: {"w": print if group.rank == 1 else 1},
    "cannot be empty": lambda group: {"" if group.rank == 1 else "w": 1},
    "in pieces": lambda group: {"w": part_of(np.array([b"a"] * 3, object), group)},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_not_come_back_is_refused_on_every_rank(tmp_path, cause):
    assert all_raised(save_on(3, tmp_path / "a", REFUSED[cause]), fsio.InvalidArgumentError, cause)
    assert not os.listdir(tmp_path)


def test_a_group_saves_only_bundles(tmp_path):
    outcomes = save_on(2, tmp_path / "a.npz", lambda group: [1])
    assert all_raised(outcomes, fsio.InvalidArgumentError, "bundle")


def test_a_part_cannot_be_saved_without_its_group(tmp_path):
    with pytest.raises(fsio.InvalidArgumentError, match="group="):
        checkpoint.save(tmp_path / "a", Shard(np.ones(2), [0], [4]))


@pytest.mark.parametrize("arguments", [([3], [4]), ([-1], [4]), ([0, 0], [4, 4]), ([0.5], [4])])
def test_a_shard_must_lie_inside_its_tensor(arguments):
    with pytest.raises(fsio.InvalidArgumentError):
        Shard(np.ones(2), *arguments)


def test_every_rank_hears_that_the_checkpoint_exists(tmp_path):
    checkpoint.save(tmp_path / "a", [1])
    assert all_raised(save_on(3, tmp_path / "a", lambda group: [2]), fsio.AlreadyExistsError)


def test_ranks_that_do_not_share_a_disk_commit_nothing(tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()

    def save(group):
        checkpoint.save(tmp_path / str(group.rank) / "a", part_of(WHOLE, group), group=group)

    assert all_raised(on_ranks(2, save), fsio.FailedPreconditionError, "shared")
    assert not list(tmp_path.glob("*/*.index"))


@pytest.mark.parametrize("target", ["a.data-00000", "a.data-00002", "a.index"])
def test_a_failed_write_raises_everywhere_and_leaves_the_old(s3_uri, proxy_for, target):
    checkpoint.save(f"{s3_uri}/a", "old")
    proxy_for(s3_uri).fault = lambda r: 403 if r.method == "PUT" and target in r.target else None

    outcomes = save_on(3, f"{s3_uri}/a", lambda group: part_of(WHOLE, group), overwrite=True)

    assert all_raised(outcomes, fsio.PermissionDeniedError)
    assert checkpoint.load(f"{s3_uri}/a") == "old"


def test_a_taken_name_makes_every_rank_start_again(tmp_path):
    def save(group):
        def squat(data):
            if group.rank == 0 and data.startswith(b"+[2,"):
                (tmp_path / "a.data-00001-of-00002").touch()
            return gather(data)

        gather, group.all_gather = group.all_gather, squat
        checkpoint.save(tmp_path / "a", part_of(WHOLE, group), group=group)

    assert on_ranks(2, save) == [None, None]
    np.testing.assert_equal(checkpoint.load(tmp_path / "a"), WHOLE)
    assert [name[-5:] for name in sorted(os.listdir(tmp_path))] == ["00003", "00003", "index"]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_in_any_round_leaves_the_old_or_the_new(tmp_path, victim):
    def save(group, fatal_round):
        def gather_or_die(data):
            if (group.rank, group.rounds) == (victim, fatal_round):
                group.barrier.abort()
            return gather(data)

        gather, group.all_gather = group.all_gather, gather_or_die
        checkpoint.save(tmp_path / "a", part_of(WHOLE, group), overwrite=True, group=group)

    found = []
    for fatal_round in itertools.count():
        checkpoint.save(tmp_path / "a", -WHOLE, overwrite=True)
        outcomes = on_ranks(3, functools.partial(save, fatal_round=fatal_round))
        if outcomes == [None] * 3:
            break
        assert all_raised(outcomes, fsio.AbortedError)
        found.append(checkpoint.load(tmp_path / "a")[0, 1])
    assert found[:-1] == [-1] * (fatal_round - 1)
    assert abs(found[-1]) == 1


def test_a_group_saves_in_the_background(tmp_path):
    def save(group):
        part = part_of(WHOLE, group)
        manager = Manager(tmp_path, group=group)
        manager.save(1, part)
        part.array[...] = 0
        manager.wait()

    assert on_ranks(2, save) == [None] * 2
    np.testing.assert_equal(checkpoint.load(tmp_path), WHOLE)


def train(folder, steps, **options):
    def on_rank(group):
        with Manager(folder, group=group, **options) as manager:
            for step in steps:
                manager.save(step, {"w": part_of(WHOLE + step, group)}, {"loss": step})
            return manager.steps()

    return on_rank


def test_a_managers_group_keeps_one_set_of_steps(any_uri):
    outcomes = on_ranks(3, train(any_uri, [1, 2, 3], keep_best=1, minimize="loss"))
    assert outcomes == [[1, 3]] * 3


def test_all_ranks_fall_back_when_one_meets_damage(tmp_path):
    on_ranks(2, train(tmp_path, [1, 2]))
    flip_a_bit(data_files(tmp_path, 2)[1])

    def resume(group):
        with Manager(tmp_path, group=group) as manager:
            step, tree = manager.restore(into={"w": part_of(WHOLE, group)})
            found = tree["w"].array.copy()
            manager.save(2, tree)
            return step, found

    steps, parts = zip(*on_ranks(2, resume), strict=True)

    assert steps == (1, 1)
    np.testing.assert_equal(np.vstack(parts), WHOLE + 1)
    assert checkpoint.verify(tmp_path / "ckpt-2")


def test_a_managers_ranks_all_raise_at_the_same_call_and_can_go_on(tmp_path):
    def on_rank(group):
        manager = Manager(tmp_path, group=group)
        with pytest.raises(fsio.NotFoundError):
            manager.restore()
        with pytest.raises(fsio.InvalidArgumentError):
            manager.save(1, [print if group.rank else 1])
        manager.save(1, [group.rank])
        with pytest.raises(fsio.InvalidArgumentError, match="differs"):
            manager.save(2, [2])
        manager.save(2, [2])
        with pytest.raises(fsio.AlreadyExistsError):
            manager.save(2, [2])
        return manager.restore()

    assert on_ranks(2, on_rank) == [(2, [2])] * 2


@pytest.mark.parametrize("dtype", [">f4", "M8[s]"])
def test_shards_keep_a_dtype_that_only_the_tree_records(tmp_path, dtype):
    whole = WHOLE.astype(int).astype(dtype)
    assert save_on(2, tmp_path / "a", lambda group: part_of(whole, group)) == [None] * 2
    np.testing.assert_array_equal(checkpoint.load(tmp_path / "a"), whole, strict=True)


def test_mmap_loads_more_shards_than_there_are_descriptors(tmp_path):
    whole = np.arange(100)
    assert save_on(100, tmp_path / "a", lambda group: part_of(whole, group)) == [None] * 100
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 70, limits[1]))
    try:
        loaded = checkpoint.load(tmp_path / "a", mmap=True)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_equal(loaded, whole)


def test_a_rank_restores_the_tree_that_it_saved(tmp_path):
    def tree(group, value):
        return {"w": np.full(2, value), "own": {group.rank: {"seen": value * (1 + group.rank)}}}

    save_on(3, tmp_path / "a", lambda group: tree(group, 5))

    found = on_ranks(3, lambda group: checkpoint.load(tmp_path / "a", into=tree(group, 0))["own"])
    assert found == [{0: {"seen": 5}}, {1: {"seen": 10}}, {2: {"seen": 15}}]
    for own in ({}, {0: {"seen": 0}, 1: {"seen": 0}}):
        with pytest.raises(fsio.InvalidArgumentError, match="extra in the checkpoint: 'own/2"):
            checkpoint.load(tmp_path / "a", into={"w": np.zeros(2, int), "own": own})


def test_an_object_gets_back_only_its_own_ranks_keys(tmp_path):
    class Positions:
        def __init__(self, group, at):
            self.by_rank = {"epoch": 1, group.rank: [at] * at}

        def state_dict(self):
            return self.by_rank

        def load_state_dict(self, state):
            self.by_rank = state

    save_on(2, tmp_path / "a", lambda group: Positions(group, group.rank + 1))
    found = on_ranks(2, lambda group: checkpoint.load(tmp_path / "a", into=Positions(group, 0)))
    assert [own.by_rank for own in found] == [{"epoch": 1, 0: [1]}, {"epoch": 1, 1: [2, 2]}]
