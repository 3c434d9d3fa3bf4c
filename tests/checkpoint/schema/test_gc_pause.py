"""A pause leaves the collector as the program wants it."""

import gc
import itertools
import os

import pytest

from fsio.checkpoint.schema import gc_pause


@pytest.fixture(autouse=True)
def usual():
    threshold = gc.get_threshold()
    yield threshold
    gc.set_threshold(*threshold)
    gc.enable()


def test_nothing_is_collected_in_a_pause():
    with gc_pause.paused():
        before = gc.get_stats()
        made = [[] for _ in range(20_000)]
        assert made and gc.get_stats() == before


@pytest.mark.parametrize("order", sorted(set(itertools.permutations([0, 0, 1, 1, 2, 2]))))
def test_pauses_may_overlap_in_any_order(usual, order):
    def pause():
        with gc_pause.paused():
            yield

    pauses = [pause() for _ in range(3)]
    for turn in order:
        next(pauses[turn], None)
    assert gc.isenabled() and gc.get_threshold() == usual


def test_what_the_program_sets_meanwhile_stays():
    with pytest.raises(KeyError), gc_pause.paused():
        gc.disable()
        gc.set_threshold(123)
        raise KeyError
    assert not gc.isenabled() and gc.get_threshold()[0] == 123


def test_a_forked_child_collects(usual):
    with gc_pause.paused():
        if not (child := os.fork()):
            os._exit(gc.get_threshold() != usual)
    assert os.waitpid(child, 0)[1] == 0
