"""The real commit on stores with no conditions: any order of calls, crashes and late requests."""

import contextlib
import dataclasses
import functools
import itertools
import random
import threading

import pytest

import fsio
from fsio import checkpoint, store
from fsio.checkpoint.formats.common import claims
from fsio.checkpoint.manager import background
from fsio.checkpoint.tools import copying
from fsio.conformance.races import SHAPES, number_in, state
from fsio.plugin import Capabilities, WriteOptions
from fsio.plugins.memory import MemoryFileSystem
from tests.support import races
from tests.support.crashes import interrupted
from tests.support.depth import trials

each_shape = pytest.mark.parametrize("shape", ["bundle", "shards"])


class Lax(MemoryFileSystem):
    """It checks a condition, and then writes. `pause(call, path)` runs before each step."""

    def __init__(self, renames):
        self.capabilities = Capabilities(directories=True, atomic_rename=renames)
        self.pause = lambda call, path: None
        for name in ("list", "open", "rename", "stat"):
            setattr(self, name, self._pausing(name, getattr(self, name)))

    def _pausing(self, name, method):
        return lambda path, *rest: (self.pause(name, path), method(path, *rest))[1]

    def put(self, path, data, options):
        self.pause("check", path)
        self.upload(path, options).abort()
        self.pause("put", path)
        super().put(path, data, WriteOptions())

    def delete(self, paths):
        failures = {}
        for path in paths:
            self.pause("delete", path)
            failures |= super().delete([path])
        return failures


@pytest.fixture(params=[True, False], ids=["renames", "puts"])
def lax(request, memory_uri):
    filesystem = Lax(request.param)
    filesystem.uri = memory_uri.replace("memory", "lax")
    fsio.register("lax", lambda: filesystem)
    return filesystem


@pytest.fixture
def lapse(monkeypatch):
    """Makes every claim look old from then on."""
    return lambda: monkeypatch.setattr(claims, "LIFE_NS", -(10**18))


def saver(folder, shape):
    name, options = SHAPES[shape]
    uri = f"{folder}/{name}"
    return uri, lambda number: checkpoint.save(uri, state(number), overwrite=True, **options)


def shuffled(lax, jobs, dice):
    """Runs the jobs one call at a time, in a random order. Yields those that have returned."""
    turns = [threading.Semaphore(0) for _ in jobs]
    paused, own, alive, returned = threading.Semaphore(0), threading.local(), [], []

    def pause(*_):
        if hasattr(own, "turn"):
            paused.release()
            own.turn.acquire()

    def run(i):
        own.turn = turns[i]
        own.turn.acquire()
        try:
            with contextlib.suppress(fsio.AbortedError):
                jobs[i]()
                returned.append(i)
        finally:
            alive.remove(i)
            paused.release()

    lax.pause = pause
    for i in range(len(jobs)):
        alive.append(i)
        threading.Thread(target=run, args=[i], daemon=True).start()
    while alive:
        i = dice.choice(alive)
        for _ in range(dice.choice([1, 2, 5, 15])):
            if i in alive:
                turns[i].release()
                paused.acquire()
                yield returned


@each_shape
@pytest.mark.parametrize("is_slow", [False, True])
def test_after_any_call_of_three_writers_it_is_whole(lax, shape, is_slow, lapse):
    if is_slow:
        lapse()
    uri, save = saver(lax.uri, shape)
    for seed in range(trials(1)):
        save(3)
        count = len(fsio.listdir(lax.uri))
        jobs = [lambda number=number: save(number) for number in range(3)]
        for returned in shuffled(lax, jobs, random.Random(seed)):
            assert number_in(uri) != 3 or not returned
        assert number_in(uri) in returned
        save(3)
        assert len(fsio.listdir(lax.uri)) == count


@each_shape
def test_a_dead_writers_files_go_once_its_claim_has_lapsed(lax, shape, lapse):
    uri, save = saver(lax.uri, shape)
    save(0)
    count = len(fsio.listdir(lax.uri))
    lapse()
    for returned in interrupted(lax.uri, lambda root: saver(f"{root}.", shape)[1](1)):
        assert number_in(uri) in ([1] if returned else [0, 1])
        if not lax.capabilities.atomic_rename and fsio.glob(f"{lax.uri}/*-head"):
            checkpoint.remove(uri)
        save(0)
        assert len(fsio.listdir(lax.uri)) == count


@each_shape
@pytest.mark.parametrize("lax", [False], indirect=True)
def test_a_head_that_lands_twice_still_has_its_data(lax, shape, lapse, quick_retries):
    uri, save = saver(lax.uri, shape)
    put, delayed = lax.put, []

    def delay_the_head(path, data, options):
        if path.endswith((".index", ".json")) and not delayed:
            delayed.append(lambda: put(path, data, options))
            raise fsio.DeadlineExceededError("no reply")
        put(path, data, options)

    lax.put = delay_the_head
    save(1)
    save(2)
    delayed[0]()
    assert number_in(uri) == 1
    lapse()
    save(3)
    assert len({name.partition("-of-")[2] for name in fsio.listdir(lax.uri)}) == 2


@each_shape
def test_a_save_that_fails_takes_its_files_along(lax, shape):
    _, save = saver(lax.uri, shape)
    save(1)
    before = fsio.listdir(lax.uri)

    def fill_the_disk(call, path):
        if call == "put" and path.endswith("-head"):
            raise fsio.ResourceExhaustedError("the disk is full")

    lax.pause = fill_the_disk
    with pytest.raises(fsio.ResourceExhaustedError):
        save(2)
    assert fsio.listdir(lax.uri) == before


@each_shape
@pytest.mark.parametrize("rival", ["conditional", "single file"])
def test_another_kind_of_writer_may_come_at_any_call(lax, memory_uri, shape, rival):
    """Such as `gs://` beside a gcsfuse mount of the same bucket."""
    options = SHAPES[shape][1] or {"format": "tf-bundle"}
    uri, calls = f"{lax.uri}/m.safetensors", 0

    def interrupt(*_):
        if next(counter) == calls:
            theirs = options if rival == "conditional" else {}
            checkpoint.save(f"{memory_uri}/m.safetensors", state(2), overwrite=True, **theirs)

    while True:
        lax.pause, counter = interrupt, itertools.count(calls + 1)
        checkpoint.save(uri, state(0), overwrite=True, **options)
        counter = itertools.count()
        with contextlib.suppress(fsio.AbortedError):
            checkpoint.save(uri, state(1), overwrite=True, **options)
        lax.pause = lambda *_: None
        assert number_in(uri) in (1, 2)
        if next(counter) <= calls:
            break
        calls += 1


@pytest.mark.parametrize("has_conditions", [False, True])
def test_two_managers_spare_each_others_steps(lax, has_conditions, monkeypatch):
    monkeypatch.setattr(background, "_start_thread", lambda _: False)  # So that it takes turns.
    lax.capabilities = dataclasses.replace(lax.capabilities, conditional_writes=has_conditions)

    def save(run, step):
        with contextlib.suppress(fsio.FailedPreconditionError):  # It is below the other's.
            with checkpoint.Manager(run) as manager:
                manager.save(step, state(step))
            saved.append(step)

    for seed in range(20):
        run, saved = f"{lax.uri}/{seed}", []
        jobs = [functools.partial(save, run, step) for step in (1, 2)]
        for _ in shuffled(lax, jobs, random.Random(seed)):
            pass
        assert saved
        assert [number_in(f"{run}/ckpt-{step}") for step in saved] == saved


def test_groups_and_runs_race(lax):
    assert sum(races.run(10, [lax.uri] * 2).values()) == 10


def test_a_copy_gets_the_usual_names_back(lax, tmp_path):
    checkpoint.save(f"{lax.uri}/model", state(1))
    copying.copy(f"{lax.uri}/model", tmp_path / "model")
    assert fsio.listdir(tmp_path) == ["model.data-00000-of-00001", "model.index"]
    assert number_in(tmp_path / "model") == 1


def test_an_index_too_large_to_read_is_replaced_unread(tmp_path):
    checkpoint.save(tmp_path / "model", state(1))
    with open(tmp_path / "model.index", "ab") as index:
        index.truncate(1 << 40)
    checkpoint.save(tmp_path / "model", state(2), overwrite=True)
    assert number_in(tmp_path / "model") == 2
    assert len(store.entries(str(tmp_path))) == 2
