"""The Trainer's mirror, driven with folders that are made here."""

import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import fsio
from tests.support.crashes import interrupted

pytest.importorskip("transformers")
CheckpointCallback = pytest.importorskip("fsio.integrations.transformers").CheckpointCallback


def files_of(text):
    return {"model.safetensors": text, "optimizer_0/.metadata": "", "trainer_state.json": text * 2}


def save(mirror, output, step, text=None, best=None):
    for name, content in files_of(text or str(step)).items():
        (path := output / f"checkpoint-{step}" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    args = SimpleNamespace(output_dir=output, world_size=1)
    mirror.on_save(args, SimpleNamespace(global_step=step, best_global_step=best), None)


def latest(uri, folder):
    path = CheckpointCallback(uri).download_latest(folder)
    files = [file for file in Path(path).rglob("*") if file.is_file()]
    return os.path.basename(path), {str(f.relative_to(path)): f.read_text() for f in files}


@pytest.fixture(params=["file", "s3"])
def uri(request):
    return request.getfixturevalue(f"{request.param}_uri") + "/mirror"


def test_steps_that_are_deleted_or_rewritten_meanwhile(uri, tmp_path, monkeypatch):
    gate, listdir, mirror = threading.Event(), fsio.listdir, CheckpointCallback(uri)
    monkeypatch.setattr(fsio, "listdir", lambda uri: gate.wait(60) and listdir(uri))
    save(mirror, tmp_path, 9)
    save(mirror, tmp_path, 10, "early")
    save(mirror, tmp_path, 10, "late")
    shutil.rmtree(tmp_path / "checkpoint-9")
    gate.set()
    mirror.wait()
    assert fsio.listdir(uri) == ["checkpoint-10", "checkpoint-9"]
    assert fsio.read_bytes(f"{uri}/checkpoint-9/model.safetensors") == b"9"
    assert latest(uri, tmp_path / "new") == ("checkpoint-10", files_of("late"))


@pytest.mark.parametrize(("saved", "mirrored"), [(4, [4]), (5, [5]), (None, [])])
def test_a_save_on_sigterm_is_sent_and_an_older_runs_step_is_not(tmp_path, saved, mirrored):
    def write(step):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        (folder / "trainer_state.json").write_text("{}")

    mirror = CheckpointCallback(uri := tmp_path / "mirror")
    args = SimpleNamespace(output_dir=tmp_path, world_size=1, enable_jit_checkpoint=True)
    write(5 if saved is None else 0)
    mirror.on_train_begin(args, SimpleNamespace(global_step=0), None)
    if saved:
        write(saved)
    mirror.on_train_end(args, SimpleNamespace(global_step=5), None)
    assert [path.name for path in uri.glob("*")] == [f"checkpoint-{n}" for n in mirrored]


def test_the_newest_sound_step_and_the_best(uri, tmp_path):
    mirror, new = CheckpointCallback(uri, keep_last=3), tmp_path / "new"
    assert mirror.download_latest(new) is None
    fsio.makedirs(f"{uri}/checkpoint-0")
    fsio.write_bytes(f"{uri}/checkpoint-0/theirs", b"")
    for step in range(1, 7):
        save(mirror, tmp_path, step, best=1)
    mirror.wait()
    assert fsio.listdir(uri) == [f"checkpoint-{step}" for step in (0, 1, 4, 5, 6)]
    fsio.write_bytes(f"{uri}/checkpoint-6/model.safetensors", b"7")
    fsio.remove(f"{uri}/checkpoint-5/trainer_state.json")
    (new / "checkpoint-4").mkdir()
    (new / "checkpoint-4" / "half-written").touch()
    assert latest(uri, new) == ("checkpoint-4", files_of("4"))
    assert sorted(path.name for path in new.glob("*-[0-9]")) == ["checkpoint-1", "checkpoint-4"]
    for step in (1, 4):
        fsio.write_bytes(
            f"{uri}/checkpoint-{step}/fsio.json", b'{"files": {"../x": ""}, "best": 1}'
        )
    with pytest.raises(fsio.DataLossError):
        mirror.download_latest(new)


@pytest.mark.parametrize("step", [1, 2])
def test_a_power_cut_leaves_the_old_step_or_the_new(step, memory_uri, tmp_path):
    old, new = ("checkpoint-1", files_of("old")), (f"checkpoint-{step}", files_of("new"))
    uri = f"{memory_uri}/run"

    def replace(folder):
        save(mirror := CheckpointCallback(uri, keep_last=1), tmp_path, 1, "old")
        mirror.wait()
        save(mirror := CheckpointCallback(f"{folder}run", keep_last=1), tmp_path, step, "new")
        mirror.wait()

    for returned in interrupted(memory_uri, replace):
        assert latest(uri, tmp_path / "new") in ([new] if returned else [old, new])
        names = fsio.listdir(uri)
        fsio.rmtree(uri)
    assert names == [f"checkpoint-{step}"]


def test_failures_are_not_answers(s3_uri, proxy_for, tmp_path):
    with pytest.raises(fsio.FailedPreconditionError):
        CheckpointCallback("s3://no-such-bucket/run").download_latest(tmp_path)
    mirror, proxy = CheckpointCallback(s3_uri, keep_last=1), proxy_for(s3_uri)
    save(mirror, tmp_path, 1)
    mirror.wait()
    proxy.fault = lambda request: 403 if "trainer_state" in request.target else None
    save(mirror, tmp_path, 2)
    with pytest.raises(fsio.PermissionDeniedError):
        mirror.on_train_end(None, None, None)
    with pytest.raises(fsio.PermissionDeniedError):
        mirror.download_latest(tmp_path / "new")
    assert fsio.listdir(s3_uri) == ["checkpoint-1"]
