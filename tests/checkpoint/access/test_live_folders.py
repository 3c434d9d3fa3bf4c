"""Whatever a writer does between two looks, a reader gives an answer that was true at some time."""

import pytest

import fsio
from fsio import checkpoint
from fsio.cli import main
from tests.support.films import Film

WAYS = {
    "bundle": ("m", {}, "m.index"),
    "file": ("m.npz", {}, None),
    "set": ("m.safetensors", {"max_shard_size": 8}, "m.safetensors.index.json"),
}


def pair(number):
    return {"a": number, "b": number}


def or_none(read, *arguments):
    def attempt():
        try:
            return read(*arguments)
        except fsio.NotFoundError:
            return None

    return attempt


def value(uri):
    (number,) = set(checkpoint.load(uri).values())
    return number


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


def manager(run):
    return checkpoint.Manager(run, keep_last=1, keep_best=1, maximize="score")


READERS = {
    "load": (value, {None, 1, 2}),
    "restore": (lambda run: manager(run).restore()[0], {None, 1, 2}),
    "best": (lambda run: manager(run).best_step(), {None, 1, 2}),
    "list": (lambda run: max((s.number for s in checkpoint.list_steps(run)), default=0), {0, 1, 2}),
    "verify": (lambda run: checkpoint.verify(run).ok, {None, True}),
    "fsio verify": (lambda run: main(["verify", str(run)]), {2, 0}),
    "fsio inspect": (lambda run: main(["inspect", str(run)]), {2, 0}),
}


@pytest.mark.parametrize(("reader", "answers"), READERS.values(), ids=READERS)
@pytest.mark.deep("verify", "fsio verify", "fsio inspect")
def test_a_run_that_keeps_one_step(tmp_path, reader, answers):
    def train(root):
        with manager(f"{root}run") as writer:
            for number in 1, 2:
                writer.save(number, pair(number), metrics={"score": number})

    film = Film(tmp_path, train)
    read = or_none(reader, film.screen / "run")
    assert set(film.stills(read)) == answers
    assert not film.surprises(read)
