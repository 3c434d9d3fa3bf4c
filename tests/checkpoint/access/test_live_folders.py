"""Whatever a writer does between two looks, a reader gives an answer that was true at some time."""

import math
from pathlib import Path

import pytest

import fsio
from fsio import checkpoint
from fsio.cli import main
from tests.support.films import Film
from tests.support.live_runs import (
    manager,
    newest,
    newest_sound,
    pair,
    rotating_trainer,
    train,
    value,
)

WAYS = {
    "bundle": ("m", {}, "m.index"),
    "file": ("m.npz", {}, None),
    "set": ("m.safetensors", {"max_shard_size": 8}, "m.safetensors.index.json"),
}


def or_none(read, *arguments):
    def attempt():
        try:
            return read(*arguments)
        except fsio.NotFoundError:
            return None

    return attempt


@pytest.mark.parametrize(("name", "options", "head"), WAYS.values(), ids=WAYS)
@pytest.mark.deep("set")
def test_a_checkpoint_that_comes_changes_and_goes(tmp_path, name, options, head):
    def write(root):
        for number in 1, 2:
            checkpoint.save(f"{root}run/{name}", pair(number), overwrite=True, **options)
        checkpoint.remove(f"{root}run/{name}")

    film = Film(tmp_path, write)
    for spelling in {name, head or name, ""}:
        read = or_none(value, film.screen / "run" / spelling)
        assert set(film.stills(read)) == {None, 1, 2}
        assert not film.surprises(read), spelling


def command(*words):
    return lambda run: main([*words, str(run)])


READERS = {
    "load": (value, {None, 1, 2}),
    "restore": (lambda run: manager(run).restore()[0], {None, 1, 2}),
    "best": (lambda run: manager(run).best_step(), {None, 1, 2}),
    "list": (newest, {0, 1, 2}),
    "verify": (lambda run: checkpoint.verify(run).ok, {None, True}),
    "command": (command("verify"), {2, 0}),
    "stats": (command("inspect", "--stats"), {2, 0}),
}


@pytest.mark.parametrize(("reader", "answers"), READERS.values(), ids=READERS)
@pytest.mark.deep("verify", "command", "stats")
def test_a_run_that_keeps_one_step(tmp_path, reader, answers):
    film = Film(tmp_path, train)
    read = or_none(reader, film.screen / "run")
    assert set(film.stills(read)) == answers
    assert not film.surprises(read)


@pytest.mark.deep
def test_the_last_steps_of_a_run_are_averaged(tmp_path, memory_uri):
    def mean(run):
        checkpoint.average(run, f"{memory_uri}/mean.npz", last=2, overwrite=True)
        return value(f"{memory_uri}/mean.npz")

    def train_on(root, numbers):
        train(root, numbers, keep_last=2, tree=lambda number: pair(float(number)))

    film = Film(tmp_path, lambda root: train_on(root, [3]), lambda root: train_on(root, [1, 2]))
    read = or_none(mean, film.screen / "run")
    assert set(film.stills(read)) == {1.5, 2.5}
    assert not film.surprises(read)


@pytest.mark.deep
def test_a_sound_neighbour_does_not_stand_in_for_the_live_step(tmp_path):
    def start(root):
        checkpoint.save(f"{root}run/first.npz", pair(0))
        train(root, [1], tree=lambda _: pair(math.nan))

    film = Film(tmp_path, lambda root: train(root, [2], tree=lambda _: pair(math.nan)), start)
    read = or_none(command("verify"), film.screen / "run")
    assert set(film.stills(read)) == {1}
    assert not film.surprises(read)


@pytest.mark.parametrize(
    "reader",
    [command("verify"), lambda run: any(step.problem for step in checkpoint.list_steps(run))],
    ids=["command", "list"],
)
@pytest.mark.deep
def test_going_back_is_no_damage(tmp_path, reader):
    def go_back(root):
        with manager(f"{root}run", 3) as writer:
            writer.restore(step=1)
            writer.save(2, pair(2), metrics={"score": 2})
            writer.save(5, pair(5), metrics={"score": 5})

    film = Film(tmp_path, go_back, lambda root: train(root, [1, 5], keep_last=3))
    read = or_none(reader, film.screen / "run")
    assert set(film.stills(read)) == {0}
    assert not film.surprises(read)


@pytest.mark.parametrize(
    ("step", "inside"), [("checkpoint-{}", "/model.safetensors"), ("epoch=0-step={}.ckpt", "")]
)
def test_another_tools_run_that_keeps_one_step(tmp_path, step, inside):
    def save(root, number):
        uri = f"{root}run/{step.format(number)}{inside}"
        checkpoint.save(uri, pair(number), format=None if inside else "torch")

    def rotate(root):
        save(root, 2)
        (fsio.rmtree if inside else fsio.remove)(f"{root}run/{step.format(1)}")

    def resume(run):
        with pytest.raises(fsio.FailedPreconditionError):
            manager(run).restore()

    film = Film(tmp_path, rotate, lambda root: save(root, 1))
    for reader, answers in (newest, {1, 2}), (resume, {None}), (command("verify"), {0}):
        read = or_none(reader, film.screen / "run")
        assert set(film.stills(read)) == answers
        assert not film.surprises(read)


def mean_of_last(run):
    checkpoint.average(run, mean := run.parent.parent / "mean.npz", last=1, overwrite=True)
    return value(mean)


@pytest.mark.parametrize(
    ("reader", "answers"),
    [(newest_sound, {1, 2}), (mean_of_last, {1, 2}), (command("inspect", "--stats"), {0})],
    ids=["list", "average", "stats"],
)
@pytest.mark.deep("average", "stats")
def test_a_half_deleted_step_does_not_hide_its_successor(tmp_path, reader, answers):
    film = rotating_trainer(tmp_path)
    read = or_none(reader, film.screen / "run")
    assert set(film.stills(read)) == answers
    assert not film.surprises(read)


@pytest.mark.parametrize(("empty", "count"), [("job{}/0", 16), ("{}", 46)])
def test_empty_numbered_folders_do_not_hide_a_checkpoint(tmp_path, empty, count):
    for number in range(count):
        Path(tmp_path, empty.format(number)).mkdir(parents=True)
    checkpoint.save(tmp_path / "zoo/model.pt", pair(1))
    with pytest.raises(fsio.FailedPreconditionError, match="zoo/model"):
        manager(tmp_path).restore()


def test_a_huge_count_of_last_steps_is_refused(tmp_path):
    train(f"{tmp_path}/")
    with pytest.raises(fsio.InvalidArgumentError, match="it has 1 steps"):
        checkpoint.average(tmp_path / "run", tmp_path / "mean.npz", last=10**12)
