"""What only resembles a checkpoint's file, or lies behind a link, is left alone."""

import os
import shutil
import stat
from pathlib import Path

import pytest
import safetensors.numpy

import fsio
from fsio import checkpoint
from fsio.checkpoint.tools import copying
from tests.checkpoint.formats.test_replacing import contents, pair
from tests.support.interchange import external_floats, onnx_file

SET = {"format": "safetensors", "max_shard_size": 8}


@pytest.mark.parametrize(("kept", "other"), [("m", "m.safetensors"), ("m.safetensors", "m")])
def test_sets_that_name_their_shards_alike_keep_their_own(tmp_path, kept, other):
    checkpoint.save(tmp_path / kept, pair(1), **SET)
    before = contents(tmp_path)
    for act in (checkpoint.load, checkpoint.remove):
        with pytest.raises(fsio.NotFoundError):
            act(tmp_path / other)
    for number in (2, 3):
        checkpoint.save(tmp_path / other, pair(number), overwrite=True, **SET)
    assert checkpoint.load(tmp_path / other) == pair(3)
    checkpoint.remove(tmp_path / other)
    assert contents(tmp_path) == before


def test_a_sharded_data_set_is_no_old_checkpoint(tmp_path):
    for name in ("train-00000-of-00002", "train-00001-of-00002", "train.meta"):
        (tmp_path / name).write_bytes(b"records" * 30)
    with pytest.raises(fsio.NotFoundError):
        checkpoint.remove(tmp_path / "train")
    checkpoint.save(tmp_path / "train", pair(1), overwrite=True)
    checkpoint.remove(tmp_path / "train")
    assert len(list(tmp_path.glob("train-*"))) == 2


@pytest.mark.parametrize(
    ("name", "options", "index"),
    [("m", {}, "m.index"), ("m.safetensors", SET, "m.safetensors.index.json")],
)
def test_data_that_lost_its_index_goes_only_with_leave(tmp_path, name, options, index):
    checkpoint.save(tmp_path / name, pair(1), **options)
    (tmp_path / index).unlink()
    before = contents(tmp_path)
    checkpoint.save(tmp_path / name, pair(2), **options)
    assert before.items() <= contents(tmp_path).items()
    assert checkpoint.load(tmp_path / name) == pair(2)


def test_a_move_leaves_what_it_did_not_copy(tmp_path):
    checkpoint.save(hidden := tmp_path / "m.safetensors", pair(1), **SET)
    safetensors.numpy.save_file({}, hidden)
    copying.move(hidden, tmp_path / "new.safetensors")
    assert checkpoint.load(hidden) == pair(1)


def test_a_copied_folder_is_not_written_through_a_link(tmp_path):
    checkpoint.save(tmp_path / "old/step100/m.npz", pair(100))
    checkpoint.save(tmp_path / "new/best/m.npz", pair(200))
    (tmp_path / "old/best").symlink_to("step100")
    with pytest.raises(fsio.FailedPreconditionError, match="best: this is a link"):
        copying.copy_folder(str(tmp_path / "new"), str(tmp_path / "old"), overwrite=True)
    assert checkpoint.load(tmp_path / "old/step100") == pair(100)


@pytest.mark.parametrize("path", ["", "/", "/checkpoint"])
@pytest.mark.parametrize(
    "act", [copying.copy, checkpoint.convert, lambda s, _: checkpoint.remove(s)]
)
def test_a_linked_subfolder_gives_nothing_away(tmp_path, act, path):
    checkpoint.save(tmp_path / "private/m", pair(1))
    (stranger := tmp_path / "stranger").mkdir()
    (stranger / "checkpoint").write_text('model_checkpoint_path: "inner/m"')
    (stranger / "inner").symlink_to("../private")
    with pytest.raises(fsio.PermissionDeniedError, match="outside its folder"):
        act(f"{stranger}{path}", tmp_path / "public")
    assert checkpoint.load(tmp_path / "private/m") == pair(1)


def test_a_copied_graph_is_as_private_as_what_it_replaces(tmp_path):
    checkpoint.save(tmp_path / "a/m", pair(1))
    (tmp_path / "a/m.meta").write_text("graph")
    checkpoint.save(tmp_path / "b/m", pair(2))
    for file in (tmp_path / "b").iterdir():
        file.chmod(0o600)
    copying.copy(tmp_path / "a/m", tmp_path / "b/m", overwrite=True)
    assert stat.S_IMODE((tmp_path / "b/m.meta").stat().st_mode) == 0o600


def test_a_pipe_named_as_a_state_file_hangs_nothing(tmp_path):
    os.mkfifo(tmp_path / "checkpoint")
    with pytest.raises(fsio.Error):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize("slash", ["", "/"])
def test_a_link_to_a_folder_takes_nothing_with_it(tmp_path, slash):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/dcp", tmp_path / "step")
    checkpoint.save(tmp_path / "hub/model.safetensors", pair(1))
    before = contents(tmp_path / "step"), contents(tmp_path / "hub")
    for link, target in {"latest": "step", "moved": "step", "best": "hub"}.items():
        (tmp_path / link).symlink_to(target)

    checkpoint.remove(f"{tmp_path}/latest{slash}")
    copying.move(f"{tmp_path}/moved{slash}", tmp_path / "copy")
    with pytest.raises(fsio.InvalidArgumentError, match="link"):
        checkpoint.remove(f"{tmp_path}/best{slash}")

    assert sorted(os.listdir(tmp_path)) == ["best", "copy", "hub", "step"]
    assert (contents(tmp_path / "step"), contents(tmp_path / "hub")) == before


def test_an_overwrite_spares_external_data_that_another_model_needs(tmp_path):
    (tmp_path / "w.bin").write_bytes(bytes(8))
    for name in "a.onnx", "b.onnx":
        (tmp_path / name).write_bytes(onnx_file(external_floats("w", 2, "w.bin")))
    checkpoint.save(tmp_path / "a.onnx", 1, "tf-bundle", overwrite=True)
    assert checkpoint.load(tmp_path / "b.onnx")["w"].tolist() == [0, 0]


@pytest.mark.parametrize("name", ["samples.npz", "tokens.pt", "train_data.h5"])
def test_data_that_is_left_in_a_folder_goes_only_by_its_own_name(tmp_path, name):
    checkpoint.save(tmp_path / name, pair(1))
    with pytest.raises(fsio.InvalidArgumentError, match=name):
        checkpoint.remove(tmp_path)
    checkpoint.remove(tmp_path / name)
    assert os.listdir(tmp_path) == []


def test_a_trainers_step_without_weights_is_not_its_optimizer(tmp_path):
    checkpoint.save(tmp_path / "optimizer.pt", pair(1))
    (tmp_path / "trainer_state.json").write_text("{}")
    for act in (checkpoint.load, checkpoint.remove):
        with pytest.raises(fsio.DataLossError, match="no weights"):
            act(tmp_path)
