"""Whatever a writer does between two looks, a reader gives an answer that was true at some time."""

import itertools
import math
import os
import shutil
import tempfile
from pathlib import Path

import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.manager import foreign_runs, listing, steps
from fsio.checkpoint.tools.copying import copy_folder
from fsio.cli import main
from fsio.cli.records import verdicts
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


def manager(run, keep_last=1):
    return checkpoint.Manager(run, keep_last=keep_last, keep_best=1, maximize="score")


def train(root, numbers=(1, 2), keep_last=1, tree=pair):
    with manager(f"{root}run", keep_last) as writer:
        for number in numbers:
            writer.save(number, tree(number), metrics={"score": number})


def newest(run):
    return max((step.number for step in checkpoint.list_steps(run)), default=0)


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


@pytest.mark.parametrize("way", ["overwrite", "step"])
def test_a_copy_of_a_folder_that_succeeds_loads(tmp_path, way):
    def save(root, number):
        if way == "step":
            train(root, [number], keep_last=2)
        else:
            checkpoint.save(f"{root}run/m", pair(number), overwrite=True)

    def copy_is_sound():
        try:
            copy_folder(str(film.screen / "run"), copy := tempfile.mkdtemp(dir=tmp_path))
        except (fsio.AbortedError, fsio.NotFoundError):
            return "failed"
        return value(copy) in (1, 2)

    film = Film(tmp_path, lambda root: save(root, 2), lambda root: save(root, 1))
    assert set(film.stills(copy_is_sound)) == {True}
    assert film.surprises(copy_is_sound) == {"failed"}


def trainer_step(root, number):
    step = f"{root}run/checkpoint-{number}"
    checkpoint.save(f"{step}/model.safetensors", pair(float(number)))
    fsio.write_bytes(f"{step}/config.json", b"{}")
    fsio.write_bytes(f"{step}/trainer_state.json", b"{}")


def rotating_trainer(tmp_path):
    """Its next step comes at once, and the last one goes file by file, the weights first."""

    def rotate(root):
        fsio.rename(f"{root}aside/run/checkpoint-2", f"{root}run/checkpoint-2")
        for name in "model.safetensors", "trainer_state.json", "config.json":
            fsio.remove(f"{root}run/checkpoint-1/{name}")
        fsio.rmdir(f"{root}run/checkpoint-1")

    return Film(
        tmp_path, rotate, lambda root: (trainer_step(root, 1), trainer_step(f"{root}aside/", 2))
    )


def newest_sound(run):
    return max((step.number for step in checkpoint.list_steps(run) if not step.problem), default=0)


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


@pytest.mark.deep
def test_a_copy_of_a_rotating_run_that_succeeds_has_a_step(tmp_path):
    def copy_is_sound():
        try:
            copy_folder(str(film.screen / "run"), copy := tempfile.mkdtemp(dir=tmp_path))
        except (fsio.AbortedError, fsio.NotFoundError):
            return "failed"
        return bool(newest_sound(copy))

    film = rotating_trainer(tmp_path)
    assert set(film.stills(copy_is_sound)) == {True}
    assert film.surprises(copy_is_sound) == {"failed"}


@pytest.mark.parametrize(
    ("name", "fails"), [("m.npz", True), ("new.pt", True), ("log.txt", False), ("7.npy", False)]
)
def test_only_a_save_fails_a_copy(tmp_path, name, fails):
    checkpoint.save(tmp_path / "run/m.npz", pair(1))
    (tmp_path / "run/log.txt").touch()

    def copy():
        def meddle(*_):
            (tmp_path / "run" / name).write_bytes(b"half")

        copy_folder(str(tmp_path / "run"), str(tmp_path / "copy"), progress=meddle)

    if fails:
        with pytest.raises(fsio.AbortedError, match=name):
            copy()
    else:
        copy()
        assert value(tmp_path / "copy") == 1


@pytest.mark.parametrize("target", ["bak", "../run/bak", "{}/run/bak", "file://{}/link/bak"])
def test_a_copy_inside_its_source_is_no_save(tmp_path, monkeypatch, target):
    checkpoint.save(tmp_path / "run/m", pair(1))
    os.symlink("run", tmp_path / "link")
    monkeypatch.chdir(tmp_path / "run")
    copy_folder(".", target.format(tmp_path))
    assert value("bak/m") == 1


@pytest.mark.parametrize("target", ["../run", "../link", "file://{}/run"])
def test_a_folder_is_not_copied_onto_itself(tmp_path, monkeypatch, target):
    checkpoint.save(tmp_path / "run/m", pair(1))
    os.symlink("run", tmp_path / "link")
    monkeypatch.chdir(tmp_path / "run")
    with pytest.raises(fsio.InvalidArgumentError, match="into itself"):
        copy_folder(".", target.format(tmp_path), overwrite=True)


def overtaking(monkeypatch, module, name, write):
    """Has `write` called after each call of a function, but for its own calls."""
    real = getattr(module, name)

    def overtaken(*arguments):
        found = real(*arguments)
        with monkeypatch.context() as patch:
            patch.setattr(module, name, real)
            write()
        return found

    monkeypatch.setattr(module, name, overtaken)


@pytest.mark.parametrize("reader", ["list", "best"])
def test_a_reader_that_is_always_overtaken_gives_no_part_of_the_answer(
    tmp_path, monkeypatch, reader
):
    def save():
        writer.save(number := next(numbers), pair(number), metrics={"score": number})
        writer.wait()

    numbers, options = itertools.count(1000), {"keep_every": 1000, "maximize": "score"}
    with checkpoint.Manager(tmp_path, keep_last=1, keep_best=1, **options) as writer:
        save(), save()
        overtaking(monkeypatch, steps, "list_folder", save)
        with pytest.raises(fsio.AbortedError):
            READERS[reader][0](tmp_path)


@pytest.mark.parametrize("reader", ["list", "best"])
def test_a_reader_catches_up_with_a_run_that_always_prunes_its_oldest_step(
    tmp_path, monkeypatch, reader
):
    def save():
        writer.save(number := next(numbers), pair(number), metrics={"score": number})
        writer.wait()

    numbers = itertools.count(1)
    with manager(tmp_path, keep_last=3) as writer:
        save(), save(), save()
        overtaking(monkeypatch, steps, "list_folder", save)
        assert READERS[reader][0](tmp_path) == 4


def test_a_reader_catches_up_with_another_tools_long_run(tmp_path, monkeypatch):
    def rotate():
        trainer_step(f"{tmp_path}/", number := next(numbers))
        fsio.rmtree(tmp_path / f"run/checkpoint-{number - 5}")

    def read_late(*arguments):
        rotate()
        return read(*arguments)

    numbers, read = itertools.count(6), foreign_runs._describe_all
    for number in range(1, 6):
        trainer_step(f"{tmp_path}/", number)
    monkeypatch.setattr(foreign_runs, "_describe_all", read_late)
    assert [step.number for step in checkpoint.list_steps(tmp_path / "run")] == [2, 3, 4, 5, 6]


def test_verify_ends_when_it_has_judged_a_newer_step(tmp_path, monkeypatch, capsys):
    def save_two():
        train(f"{tmp_path}/", [next(numbers), next(numbers)], keep_last=3)

    numbers = itertools.count(1)
    save_two()
    overtaking(monkeypatch, verdicts, "checkpoints_under", save_two)
    assert main(["verify", str(tmp_path / "run")]) == 0
    assert "ckpt-4" in capsys.readouterr().out


@pytest.mark.parametrize(("saves", "says"), [(3, "NaN"), (100, "keep changing")])
def test_verify_ends_on_the_live_step_or_gives_up(tmp_path, monkeypatch, capsys, saves, says):
    def save():
        if (number := next(numbers)) <= saves:
            train(f"{tmp_path}/", [number], tree=lambda _: pair(math.nan))
            checkpoint.save(tmp_path / f"run/export-{number}.npz", pair(0))

    numbers = itertools.count(1)
    save()
    overtaking(monkeypatch, verdicts, "checkpoints_under", save)
    assert main(["verify", str(tmp_path / "run")])
    assert says in "".join(capsys.readouterr())


@pytest.mark.parametrize("layout", ["checkpoint-{}", "no-run/{}th"])
def test_verify_does_not_end_on_part_of_a_step(tmp_path, monkeypatch, capsys, layout):
    def save(number):
        step = tmp_path / layout.format(number)
        checkpoint.save(step / "adapter.safetensors", pair(0))
        checkpoint.save(step / "model.safetensors", pair(math.nan))
        (step / "trainer_state.json").write_text(f'{{"global_step": {number}}}')
        shutil.rmtree(tmp_path / layout.format(number - 1), ignore_errors=True)

    def overtaken(series, place, *arguments):
        for number, part in ((1, "adapter"), (2, "model")):
            if place.endswith(f"{layout.format(number)}/{part}.safetensors"):
                save(number + 1)
        return verify(series, place, *arguments)

    save(1)
    verify = verdicts.Series.verify
    monkeypatch.setattr(verdicts.Series, "verify", overtaken)
    assert main(["verify", str(tmp_path)]) == 1
    assert "NaN" in capsys.readouterr().out


def test_verify_does_not_end_on_a_step_that_is_half_written(tmp_path, monkeypatch, capsys):
    def advance():
        number = next(numbers)
        checkpoint.save(tmp_path / f"checkpoint-{number}/model.safetensors", pair(math.nan))
        (tmp_path / f"checkpoint-{number}/trainer_state.json").write_text("{}")
        checkpoint.save(tmp_path / f"checkpoint-{number + 1}/adapter.safetensors", pair(0))
        shutil.rmtree(tmp_path / f"checkpoint-{number - 1}", ignore_errors=True)

    numbers, turns = itertools.count(1), iter([advance] * 3)
    advance()
    overtaking(monkeypatch, verdicts, "checkpoints_under", lambda: next(turns, int)())
    assert main(["verify", str(tmp_path)]) == 1
    assert "NaN" in capsys.readouterr().out


def test_verify_looks_again_if_the_only_listed_step_was_emptied(tmp_path, monkeypatch):
    (tmp_path / "first").mkdir()
    turns = iter([lambda: checkpoint.save(tmp_path / "second/model.npz", pair(0))])
    overtaking(monkeypatch, listing, "list_steps", lambda: next(turns, int)())
    assert [*listing.checkpoints_under(str(tmp_path))] == [f"{tmp_path}/second/model.npz"]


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
