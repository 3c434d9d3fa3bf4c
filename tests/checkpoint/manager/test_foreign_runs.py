"""Other tools' runs are listed, and are neither resumed nor changed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.manager.listing import describe_folder

WEIGHTS = {"w": np.ones(3, np.float32)}
HISTORY = [
    {"step": 20, "loss": 2.0},
    {"step": 100, "loss": 1.0},
    {"step": 100, "eval_loss": 1.5, "eval_runtime": 9.0, "note": "x"},
]


def put(uri, content):
    fsio.makedirs(uri.rpartition("/")[0])
    fsio.write_bytes(uri, content if isinstance(content, bytes) else json.dumps(content).encode())


def trainer_run(folder):
    for name in ["checkpoint-100", "checkpoint-20", "tmp-checkpoint-120"]:
        checkpoint.save(f"{folder}/{name}/model.safetensors", WEIGHTS)
        checkpoint.save(f"{folder}/{name}/optimizer.pt", {"state": {0: WEIGHTS}})
        put(f"{folder}/{name}/trainer_state.json", {"log_history": HISTORY})
    put(f"{folder}/runs/Jan02_10-00-00_host/events.out.tfevents.1", b"")


def lightning_run(folder):
    for version, name, step in [
        (2, "epoch=0-step=20-val_loss=0.50", 20),
        (10, "epoch=4-step=100", 100),
        (10, "last", 100),
    ]:
        uri = f"{folder}/lightning_logs/version_{version}/checkpoints/{name}.ckpt"
        checkpoint.save(uri, {"global_step": step, "state_dict": WEIGHTS}, format="torch")


RUNS = pytest.mark.parametrize("make", [trainer_run, lightning_run])


def numbers(folder):
    return [step.number for step in checkpoint.list_steps(folder)]


@RUNS
def test_steps_are_listed_on_every_scheme(any_uri, make):
    make(any_uri)
    steps = checkpoint.list_steps(any_uri)
    assert [(step.number, step.problem) for step in steps] == [(20, None), (100, None)]
    assert checkpoint.verify(steps[-1].uri)
    assert [item.uri for item in describe_folder(any_uri) if item.latest] == [steps[-1].uri]
    assert checkpoint.list_steps(any_uri, name="ckpt") == []


@RUNS
def test_a_manager_neither_resumes_nor_deletes_them(tmp_path, make):
    make(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with checkpoint.Manager(tmp_path, keep_last=1) as manager:
        assert manager.steps() == []
        for step in (None, 100):
            with pytest.raises(fsio.FailedPreconditionError):
                manager.restore(step)
        for step in (20, 100, 200):
            manager.save(step, WEIGHTS)
    assert {path: path.read_bytes() for path in before} == before
    assert numbers(tmp_path) == [200]


def test_a_trainers_step_has_its_metrics_size_and_checkpoints(tmp_path):
    trainer_run(tmp_path)
    step, folder = checkpoint.list_steps(tmp_path)[-1], tmp_path / "checkpoint-100"
    assert step.metrics == {"loss": 1.0, "eval_loss": 1.5}
    assert step.nbytes == sum(path.stat().st_size for path in folder.iterdir())
    found = [item.uri for item in describe_folder(folder)]
    assert found == [f"{folder}/model.safetensors", f"{folder}/optimizer.pt"]
    assert list(checkpoint.load(folder)) == ["w"]


def test_a_damaged_step_is_not_the_latest(tmp_path):
    trainer_run(tmp_path)
    cut = tmp_path / "checkpoint-100/optimizer.pt"
    cut.write_bytes(cut.read_bytes()[:-30])
    (tmp_path / "checkpoint-20/trainer_state.json").write_text("[" * 100_000)
    older, newer = describe_folder(tmp_path)
    assert (older.latest, older.problem, older.metrics) == (True, None, {})
    assert "optimizer.pt" in newer.problem


def test_lightning_is_found_from_each_of_its_folders(tmp_path):
    lightning_run(tmp_path)
    logs = tmp_path / "lightning_logs"
    assert numbers(logs) == [20, 100]
    assert checkpoint.list_steps(logs / "version_2")[0].metrics == {"epoch": 0, "val_loss": 0.5}
    inner = logs / "version_10/checkpoints"
    assert [step.uri for step in checkpoint.list_steps(inner)] == [f"{inner}/epoch=4-step=100.ckpt"]
    (inner / "epoch=4-step=100.ckpt").unlink()
    assert numbers(inner) == [100]


def test_numbered_folders_of_other_things_are_no_steps(tmp_path):
    put(f"{tmp_path}/2024/notes.txt", b"text")
    put(f"{tmp_path}/checkpoint-3/sample.png", b"image")
    checkpoint.save(tmp_path / "fold_1/model.safetensors", WEIGHTS)
    checkpoint.save(tmp_path / "weights.ckpt", WEIGHTS, format="torch")
    assert checkpoint.list_steps(tmp_path) == []


def test_a_metric_in_a_name_is_no_step_number(tmp_path):
    for name, step in [("loss_step=0.50", 7), ("loss_step=2.5e-03-step=9", 9)]:
        checkpoint.save(tmp_path / f"{name}.ckpt", {"global_step": step}, format="torch")
    found = {step.number: step.metrics for step in checkpoint.list_steps(tmp_path)}
    assert found == {7: {"loss_step": 0.5}, 9: {"loss_step": 0.0025}}


def test_the_sharded_parts_of_a_trainers_step_are_no_steps(tmp_path):
    names = ["optimizer_0", "pytorch_model_fsdp_0"]
    for name in names:
        shutil.copytree(Path(__file__).parents[2] / "fixtures/dcp", tmp_path / name)
    found = [(item.uri, item.step) for item in describe_folder(tmp_path)]
    assert found == [(f"{tmp_path}/{name}", None) for name in names]
