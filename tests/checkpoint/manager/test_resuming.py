"""`NotFoundError` means that nothing is there."""

import os

import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint import Manager
from fsio.checkpoint.manager.listing import describe_folder
from tests.support.crashes import interrupted
from tests.support.runs import fill


def remove(folder, *patterns):
    for pattern in patterns:
        for file in folder.glob(pattern):
            file.unlink()


def dangle(folder, pattern):
    for file in list(folder.glob(pattern)):
        file.unlink()
        file.symlink_to("nowhere")


LOSSES = {
    "index": lambda folder: remove(folder, "ckpt-5.index"),
    "index and state file": lambda folder: remove(folder, "ckpt-5.index", "checkpoint"),
    "every file": lambda folder: remove(folder, "ckpt-5.*"),
    "dangling index": lambda folder: dangle(folder, "ckpt-5.index"),
    "dangling files": lambda folder: dangle(folder, "ckpt-5.*"),
}


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("step", [None, 5])
def test_a_lost_step_is_damage(tmp_path, lose, step):
    fill(tmp_path, [5])
    lose(tmp_path)
    with pytest.raises(fsio.DataLossError, match="ckpt-5"):
        Manager(tmp_path).restore(step)


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_a_lost_step_is_reported_and_can_be_saved_again(tmp_path, caplog, lose):
    fill(tmp_path, [4, 5])
    lose(tmp_path)

    assert Manager(tmp_path).restore()[0] == 4

    assert "Passing over step 5" in caplog.text
    assert [bool(step.problem) for step in checkpoint.list_steps(tmp_path)] == [False, True]
    shown = [(item.step, bool(item.problem), item.latest) for item in describe_folder(tmp_path)]
    assert shown == [(4, False, True), (5, True, False)]
    assert fill(tmp_path, [5], keep_last=2) == [4, 5]


@pytest.mark.parametrize(
    "content", [b"", bytes(70), b"model_checkpoint_pa", b'model_checkpoint_path: "a', b"\xfe\x01"]
)
def test_a_ruined_state_file_is_not_an_empty_folder(tmp_path, content):
    (tmp_path / "checkpoint").write_bytes(content)
    with pytest.raises((fsio.DataLossError, fsio.FailedPreconditionError), match="remove it"):
        Manager(tmp_path).restore()


@pytest.mark.deep("gcs")
def test_a_first_save_that_was_killed_is_nothing_yet(any_uri):
    found = set()
    for _ in interrupted(any_uri, lambda uri: fill(f"{uri}run", [5]), after_effect=True):
        try:
            found.add(Manager(f"{any_uri}/run").restore()[0])
        except fsio.NotFoundError:
            found.add(None)
        if fsio.exists(f"{any_uri}/run"):
            fsio.rmtree(f"{any_uri}/run")
    assert found == {None, 5}


@pytest.mark.parametrize("step", [None, 500])
@pytest.mark.parametrize("path", ["checkpoint-500/model.safetensors", "weights-500", "500.npz"])
def test_other_checkpoints_are_not_an_empty_folder(tmp_path, path, step):
    checkpoint.save(tmp_path / path, [1])
    with pytest.raises(fsio.FailedPreconditionError, match="500"):
        Manager(tmp_path).restore(step)


def test_a_missing_bucket_is_not_an_empty_one(s3_uri):
    for call in (Manager.restore, Manager.steps, lambda manager: manager.save(1, [1])):
        with pytest.raises(fsio.FailedPreconditionError, match="bucket"):
            call(Manager("s3://never-made/run"))


def test_a_forgotten_name_does_not_start_a_run_afresh(tmp_path):
    fill(tmp_path, [1], name="gan")
    with pytest.raises(fsio.FailedPreconditionError, match="name='gan'"):
        Manager(tmp_path).restore()
    with pytest.raises(fsio.NotFoundError):
        Manager(tmp_path, name="ckpt").restore()
    assert [step.number for step in checkpoint.list_steps(tmp_path)] == [1]


def test_a_step_that_was_removed_on_purpose_is_absent(tmp_path):
    fill(tmp_path, [1, 2])
    checkpoint.remove(tmp_path / "ckpt-1")
    with pytest.raises(fsio.NotFoundError):
        Manager(tmp_path).restore(1)
    assert len(checkpoint.list_steps(tmp_path)) == 1
    assert len(os.listdir(tmp_path)) == 3
