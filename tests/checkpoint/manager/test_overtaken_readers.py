"""A reader that a run overtakes at look after look either catches up or gives up."""

import itertools
import math
import shutil

import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.manager import foreign_runs, listing, steps
from fsio.cli import main
from fsio.cli.records import verdicts
from tests.support.live_runs import (
    manager,
    newest,
    pair,
    train,
    trainer_step,
)

READERS = {"list": newest, "best": lambda run: manager(run).best_step()}


def saving(writer, first):
    """Returns a function that saves the next step."""
    numbers = itertools.count(first)

    def save():
        writer.save(number := next(numbers), pair(number), metrics={"score": number})
        writer.wait()

    return save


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


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_a_reader_that_is_always_overtaken_gives_no_part_of_the_answer(
    tmp_path, monkeypatch, reader
):
    options = {"keep_every": 1000, "maximize": "score"}
    with checkpoint.Manager(tmp_path, keep_last=1, keep_best=1, **options) as writer:
        save = saving(writer, first=1000)
        save(), save()
        overtaking(monkeypatch, steps, "list_folder", save)
        with pytest.raises(fsio.AbortedError):
            reader(tmp_path)


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_a_reader_catches_up_with_a_run_that_always_prunes_its_oldest_step(
    tmp_path, monkeypatch, reader
):
    with manager(tmp_path, keep_last=3) as writer:
        save = saving(writer, first=1)
        save(), save(), save()
        overtaking(monkeypatch, steps, "list_folder", save)
        assert reader(tmp_path) == 4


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
