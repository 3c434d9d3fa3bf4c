"""One leaf for the global generators, with a row for each rank."""

import contextlib
import random
import threading

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint import Manager, RandomState
from tests.support.formats import WRITTEN
from tests.support.runs import on_ranks


@pytest.fixture(autouse=True)
def generators_put_back():
    states = random.getstate(), np.random.get_state()
    yield
    random.setstate(states[0])
    np.random.set_state(states[1])


def seed(number):
    random.seed(number)
    np.random.seed(number)


def draw():
    return random.gauss(), np.random.normal()


def first_draw(number):
    return random.Random(number).gauss(), np.random.RandomState(number).normal()


@pytest.mark.parametrize(("name", "options"), [("model", {}), *WRITTEN.values()])
def test_into_sets_the_generators(tmp_path, name, options):
    state = {"random": RandomState()}
    for _ in range(2):
        draw()
        checkpoint.save(tmp_path / name, state, overwrite=True, **options)
        expected = draw()
        checkpoint.load(tmp_path / name, into=state)
        assert draw() == expected
    with checkpoint.open(tmp_path / name) as reader:
        assert [info.nbytes for info in reader.tensors.values()] == [16 * 1024]


def test_what_an_object_draws_as_it_loads_is_undone(tmp_path):
    class Shuffler:
        def state_dict(self):
            return {"epoch": 1}

        def load_state_dict(self, state):
            draw()

    seed(5)
    checkpoint.save(tmp_path / "m", [RandomState(), Shuffler()])
    checkpoint.load(tmp_path / "m", into=[RandomState(), Shuffler()])
    assert draw() == first_draw(5)


def test_an_object_may_restore_one_of_its_own(tmp_path):
    class Loop:
        def state_dict(self):
            return {"random": RandomState()}

        def load_state_dict(self, state):
            state["random"].restore()

    seed(6)
    checkpoint.save(tmp_path / "m", Loop())
    draw()
    checkpoint.load(tmp_path / "m", into=Loop())
    assert draw() == first_draw(6)


def test_each_rank_may_give_it_a_name_of_its_own(tmp_path):
    def save(group):
        checkpoint.save(tmp_path / "m", {group.rank: RandomState()}, group=group)

    seed(7)
    assert on_ranks(2, save) == [None, None]
    draw()
    checkpoint.load(tmp_path / "m", into={1: RandomState()})
    assert draw() == first_draw(7)


def test_any_other_load_changes_nothing_until_asked(tmp_path):
    seed(1)
    saving = checkpoint.save_async(tmp_path / "a", RandomState())
    seed(2)
    saving.result()
    assert checkpoint.verify(tmp_path / "a").findings == []
    checkpoint.save(tmp_path / "b", checkpoint.load(tmp_path / "a"))
    loaded = checkpoint.load(tmp_path / "b", like=RandomState())
    assert draw() == first_draw(2)
    loaded.restore()
    assert draw() == first_draw(1)
    with pytest.raises(fsio.InvalidArgumentError, match="into="):
        RandomState().restore()


@pytest.fixture
def two_ranks(tmp_path):
    """The ranks are threads, so each seeds the generators, and holds them until its first round."""
    lock = threading.Lock()

    def save(group):
        held, gather = contextlib.ExitStack(), group.all_gather

        class Seeded(dict):
            def values(self):
                held.enter_context(lock)
                seed(10 + group.rank)
                return super().values()

        class Releasing:
            rank, size = group.rank, group.size

            def all_gather(self, data):
                held.close()
                return gather(data)

        with Manager(tmp_path, group=Releasing()) as manager:
            manager.save(1, Seeded(random=RandomState()))

    assert on_ranks(2, save) == [None, None]
    return checkpoint.list_steps(tmp_path)[0].uri


def test_each_rank_gets_its_own_and_a_new_one_keeps_its_seed(two_ranks, monkeypatch, caplog):
    checkpoint.load(two_ranks, into={"random": RandomState(rank=1)})
    assert draw() == first_draw(11)
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank, expected in enumerate([10, 11, 99]):
        monkeypatch.setenv("RANK", str(rank))
        seed(99)
        checkpoint.load(two_ranks, into={"random": RandomState()})
        assert draw() == first_draw(expected)
    assert "saved by 2 ranks" in caplog.text and "no rank 2" in caplog.text


def test_a_manager_tells_the_rank(two_ranks, tmp_path):
    def restore(group):
        tree = {"random": RandomState()}
        Manager(tmp_path, group=group).restore(**{"into" if group.rank else "like": tree})

    assert on_ranks(2, restore) == [None, None]
    assert draw() == first_draw(11)


def test_a_rank_that_saves_alone_finds_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    seed(3)
    checkpoint.save(tmp_path / "m", RandomState())
    draw()
    checkpoint.load(tmp_path / "m", into=RandomState())
    assert draw() == first_draw(3)


def test_a_malformed_one_sets_nothing(tmp_path):
    forged = RandomState()
    forged.rows = np.zeros((1, 16 * 1024), np.uint8)
    checkpoint.save(tmp_path / "m", forged)
    seed(4)
    with pytest.raises(fsio.DataLossError, match="malformed"):
        checkpoint.load(tmp_path / "m", into=RandomState())
    assert draw() == first_draw(4)
