"""A copy of a folder that is changing either fails or loads."""

import os
import tempfile

import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.tools.copying import copy_folder
from tests.support.films import Film
from tests.support.live_runs import newest_sound, pair, rotating_trainer, train, value


def copying(film, place, is_sound):
    def attempt():
        try:
            copy_folder(str(film.screen / "run"), copy := tempfile.mkdtemp(dir=place))
        except (fsio.AbortedError, fsio.NotFoundError):
            return "failed"
        return is_sound(copy)

    return attempt


@pytest.mark.parametrize("way", ["overwrite", "step"])
def test_a_copy_of_a_folder_that_succeeds_loads(tmp_path, way):
    def save(root, number):
        if way == "step":
            train(root, [number], keep_last=2)
        else:
            checkpoint.save(f"{root}run/m", pair(number), overwrite=True)

    film = Film(tmp_path, lambda root: save(root, 2), lambda root: save(root, 1))
    copy_is_sound = copying(film, tmp_path, lambda copy: value(copy) in (1, 2))
    assert set(film.stills(copy_is_sound)) == {True}
    assert film.surprises(copy_is_sound) == {"failed"}


@pytest.mark.deep
def test_a_copy_of_a_rotating_run_that_succeeds_has_a_step(tmp_path):
    film = rotating_trainer(tmp_path)
    copy_is_sound = copying(film, tmp_path, lambda copy: bool(newest_sound(copy)))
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
