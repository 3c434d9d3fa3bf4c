"""What a path may be, on load and on save."""

import os

import pytest

import fsio
from fsio import checkpoint


@pytest.fixture
def run(tmp_path):
    for step in (1, 2):
        checkpoint.save(tmp_path / "run" / f"ckpt-{step}", {"step": step})
    return tmp_path / "run"


@pytest.mark.parametrize("suffix", ["", ".index", ".meta", ".data-00000-of-00001"])
def test_any_file_of_a_bundle_opens_it(run, suffix):
    assert checkpoint.load(f"{run}/ckpt-1{suffix}") == {"step": 1}
    assert checkpoint.load(f"file://{run}/ckpt-1{suffix}") == {"step": 1}


def test_a_bare_relative_name_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in (1, 2):
        checkpoint.save("checkpoint", step, overwrite=True)
    assert checkpoint.load("checkpoint") == checkpoint.load(".") == 2
    assert sorted(os.listdir()) == ["checkpoint.data-00000-of-00002", "checkpoint.index"]


def test_an_ambiguous_folder_lists_the_choices(run):
    with pytest.raises(fsio.InvalidArgumentError, match="'ckpt-1', 'ckpt-2'"):
        checkpoint.load(run)
    checkpoint.remove(run / "ckpt-2")
    assert checkpoint.load(run) == checkpoint.load(f"{run}/") == {"step": 1}


@pytest.mark.parametrize(
    "path", ["ckpt-1", "./ckpt-1", "/old/home/ckpt-1", r"C:\\runs\\ckpt-1", "../other/ckpt-1"]
)
@pytest.mark.parametrize("dress", ["{}\n", "\ufeff# moved\r\n{}\r\nfuture: 1\r\n"])
def test_a_stale_state_file_resolves_inside_its_folder(run, path, dress):
    checkpoint.save(run.parent / "other" / "ckpt-1", {"step": "outside"})
    (run / "checkpoint").write_bytes(dress.format(f'model_checkpoint_path: "{path}"').encode())
    assert checkpoint.load(run) == checkpoint.load(run / "checkpoint") == {"step": 1}


@pytest.mark.parametrize("name", ["model.pkl", "model.KERAS", "model.index", "folder", "new/"])
def test_a_wrong_target_is_refused_with_the_choices(tmp_path, name):
    (tmp_path / "folder").mkdir()
    with pytest.raises(fsio.InvalidArgumentError, match="prefix"):
        checkpoint.save(f"{tmp_path}/{name}", {}, overwrite=True)
    assert os.listdir(tmp_path) == ["folder"]


def test_save_overwrite_and_remove_leave_neighbours_alone(any_uri):
    checkpoint.save(f"{any_uri}/deep/step_10", 10)
    checkpoint.save(f"{any_uri}/deep/step_1", 1)
    with pytest.raises(fsio.AlreadyExistsError, match="overwrite=True"):
        checkpoint.save(f"{any_uri}/deep/step_1", 2)
    checkpoint.save(f"{any_uri}/deep/step_1", 3, overwrite=True)
    assert checkpoint.load(f"{any_uri}/deep/step_1") == 3
    checkpoint.remove(f"{any_uri}/deep/step_1")
    with pytest.raises(fsio.NotFoundError):
        checkpoint.load(f"{any_uri}/deep/step_1")
    left = sorted(fsio.listdir(f"{any_uri}/deep"))
    assert [name.partition("-of-")[0] for name in left] == ["step_10.data-00000", "step_10.index"]
