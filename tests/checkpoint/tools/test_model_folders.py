import pickle

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import fsio
from fsio import checkpoint

WEIGHTS = {"a.weight": np.ones((8, 4), np.float32), "b.weight": np.zeros((8, 4), np.float32)}
INERT = ["LICENSE", "README.md", "config.json", "spiece.model", "unet/config.json", "vocab.txt"]


def write(folder, files):
    for name, content in files.items():
        fsio.makedirs(f"{folder}/{name}".rpartition("/")[0])
        fsio.write_bytes(f"{folder}/{name}", content)


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_weights_become_safetensors_and_only_inert_files_come_along(any_uri, tmp_path):
    model, out = f"{any_uri}/model", tmp_path / "out"
    for name in "pytorch_model.bin", "unet/diffusion_pytorch_model.fp16.bin", "optimizer.pt":
        checkpoint.save(f"{model}/{name}", WEIGHTS)
    runnable = dict.fromkeys(["args.pkl", "tokenizer.model", "noname"], pickle.dumps({}))
    write(model, dict.fromkeys(INERT, b"{}") | runnable | {"modeling.py": b"", ".git/HEAD": b""})
    done = checkpoint.convert(model, f"{out}/")
    weights = ["model.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors"]
    assert names(out) == sorted(INERT + weights) and done.copied == INERT
    assert done.left_behind == sorted([*runnable, "modeling.py", "optimizer.pt"])
    for name in weights:
        assert safetensors.safe_open(out / name, "np").metadata()["format"] == "pt"
        np.testing.assert_equal(safetensors.numpy.load_file(out / name), WEIGHTS)


def test_safetensors_win_over_a_pickle_and_are_sharded_anew(tmp_path):
    checkpoint.save(tmp_path / "m/pytorch_model.bin", {"stale": np.ones(1)})
    checkpoint.save(tmp_path / "m/model.safetensors", WEIGHTS | {"c": 1}, max_shard_size=1)
    checkpoint.convert(tmp_path / "m", f"{tmp_path}/out/", exclude="c", max_shard_size=128)
    shards = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert names(tmp_path / "out") == [*shards, "model.safetensors.index.json"]
    np.testing.assert_equal(checkpoint.load(tmp_path / "out"), WEIGHTS)


def test_nothing_is_written_unless_all_can_be(tmp_path):
    model, out = tmp_path / "model", tmp_path / "out"
    checkpoint.save(model / "best.pt", WEIGHTS)
    write(tmp_path, {"model/config.json": b"new", "out/config.json": b"old", "secret": b"key"})
    with pytest.raises(fsio.AlreadyExistsError, match="config"):
        checkpoint.convert(model, out)
    (model / "vocab.txt").symlink_to(tmp_path / "secret")
    with pytest.raises(fsio.PermissionDeniedError, match="vocab"):
        checkpoint.convert(model, out, overwrite=True)
    (model / "vocab.txt").unlink()
    write(model, {"vocab.txt": b"version https://git-lfs.github.com/spec/v1"})
    with pytest.raises(fsio.DataLossError, match="git lfs pull"):
        checkpoint.convert(model, out, overwrite=True)
    (model / "vocab.txt").unlink()
    with pytest.raises(fsio.InvalidArgumentError, match="outside"):
        checkpoint.convert(model, model)
    checkpoint.convert(model, out, overwrite=True, dry_run=True)
    assert names(out) == ["config.json"] and (out / "config.json").read_text() == "old"
    checkpoint.convert(model, out, overwrite=True)
    assert names(out) == ["config.json", "model.safetensors"]


def test_weights_under_another_frameworks_names_are_refused(tmp_path):
    checkpoint.save(tmp_path / "model/tf_model.h5", WEIGHTS)
    with pytest.raises(fsio.InvalidArgumentError, match="hdf5"):
        checkpoint.convert(tmp_path / "model", f"{tmp_path}/out/")


def test_a_pattern_need_match_in_only_one_of_several_models(tmp_path):
    checkpoint.save(tmp_path / "m/unet/model.bin", WEIGHTS)
    checkpoint.save(tmp_path / "m/vae/model.bin", {"c": np.ones(2), "d": np.ones(2)})
    source, out = tmp_path / "m", f"{tmp_path}/out/"
    with pytest.raises(fsio.InvalidArgumentError, match="typo"):
        checkpoint.convert(source, out, exclude=["a", "typo"])
    checkpoint.convert(source, out, exclude="a", rename={"^c": "x"}, cast={"d": "float16"})
    assert list(safetensors.numpy.load_file(f"{out}unet/model.safetensors")) == ["b.weight"]
    vae = safetensors.numpy.load_file(f"{out}vae/model.safetensors")
    assert {name: array.dtype for name, array in vae.items()} == {"x": "f8", "d": "f2"}
