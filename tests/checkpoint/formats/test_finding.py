"""Which checkpoint a path means, what is not one, and what `remove` deletes."""

import gzip
import json
import pickle

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.manager.listing import describe_folder
from tests.support.formats import SINGLE_FILES, WRITTEN, small_tree
from tests.support.v1 import v1_file

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
HTML = b"\xef\xbb\xbf\r\n<!DOCTYPE html><html><body>" + b"Not found. " * 200
V1 = v1_file({"w": ((1,), {None: [1]})})
every_way = pytest.mark.parametrize(("name", "options"), WRITTEN.values(), ids=WRITTEN)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("name", SINGLE_FILES)
@pytest.mark.parametrize("renamed", ["model", "model.bin", "MODEL.NPZ", "model.h5", "checkpoint"])
def test_the_content_decides_the_format(tmp_path, name, renamed):
    checkpoint.save(tmp_path / name, {"step": 3})
    (tmp_path / name).rename(tmp_path / renamed)
    assert checkpoint.load(tmp_path / renamed) == checkpoint.load(tmp_path) == {"step": 3}


@every_way
@pytest.mark.parametrize(("content", "kind"), [(LFS, "Git LFS pointer"), (HTML, "HTML page")])
def test_any_file_may_be_a_failed_download(tmp_path, name, options, content, kind):
    checkpoint.save(tmp_path / name, small_tree(), **options)
    for file in list(tmp_path.iterdir()):
        original = file.read_bytes()
        file.write_bytes(content)
        for spelling in (tmp_path / name, tmp_path):
            with pytest.raises(fsio.DataLossError, match=kind) as caught:
                checkpoint.load(spelling)
            assert caught.value.uri == str(file)
        file.write_bytes(original)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("m.safetensors", b"", "empty"),
        ("m.h5", b"<?xml version='1.0'?><Error>", "XML"),
        ("m.pkl", pickle.dumps({"w": 1}), "pickle"),
        ("m.npz", pickle.dumps({"w": 1}, 0), "pickle"),
        ("m.tgz", gzip.compress(b"x"), "unpack"),
        ("m.gguf", b"GGUF\3\0\0\0", "cut short"),
        ("m.ckpt", V1[:-9], "cut short"),
        ("m.weights.json", b'{"weight_map": {"/a": ["m_00000.weights.h5"]}}', "Keras"),
        ("config.json", b'{"a": 1}', "not a checkpoint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(fsio.Error) as caught:
        checkpoint.load(tmp_path / name)
    assert said in caught.value.message


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 8}])
def test_a_hub_snapshot_of_links(tmp_path, options):
    checkpoint.save(tmp_path / "blobs/model.safetensors", [1, 2], **options)
    checkpoint.save(tmp_path / "blobs/tf_model.h5", [3])
    for other in ("config.json", "pytorch_model.bin", "rust_model.ot", "README.md"):
        (tmp_path / "blobs" / other).write_text("{}")
    (tmp_path / "snapshot").mkdir()
    for number, name in enumerate(names(tmp_path / "blobs")):
        (tmp_path / "blobs" / name).rename(tmp_path / f"blobs/{number}")
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{number}")
    assert checkpoint.load(tmp_path / "snapshot") == [1, 2]


def test_a_folder_of_several_lists_them(tmp_path):
    checkpoint.save(tmp_path / "ckpt-10", 10)
    checkpoint.save(tmp_path / "ckpt-9", 9)
    checkpoint.save(tmp_path / "m.safetensors", [1, 2], max_shard_size=8)
    (tmp_path / "old-00000-of-00001").write_bytes(V1)
    with pytest.raises(
        fsio.InvalidArgumentError, match=r"'ckpt-9', 'ckpt-10', 'm\.safetensors', 'old'"
    ):
        checkpoint.load(tmp_path)
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/gone/old-?????-of-00001"')
    assert list(checkpoint.load(tmp_path)) == ["w"]
    assert [(item.uri, item.latest) for item in describe_folder(tmp_path)] == [
        (str(tmp_path / name), name == "old")
        for name in ("ckpt-9", "ckpt-10", "m.safetensors", "old")
    ]


def test_a_missing_shard_or_index_is_named(tmp_path):
    checkpoint.save(tmp_path / "m.safetensors", [1, 2], max_shard_size=8)
    (tmp_path / "m-00002-of-00002.safetensors").unlink()
    with pytest.raises(
        fsio.DataLossError, match=r"00002-of-00002\.safetensors: this shard is miss"
    ):
        checkpoint.load(tmp_path)
    (tmp_path / "m.safetensors.index.json").unlink()
    with pytest.raises(fsio.DataLossError, match=r"index\.json"):
        checkpoint.load(tmp_path)
    checkpoint.remove(tmp_path / "m.safetensors")
    assert names(tmp_path) == []


@every_way
@pytest.mark.parametrize(
    "damage", [None, b"", b"\x01" * 100, LFS], ids=["none", "empty", "junk", "lfs"]
)
@pytest.mark.parametrize("by_folder", [False, True])
def test_remove_takes_the_checkpoint_and_nothing_else(tmp_path, name, options, damage, by_folder):
    checkpoint.save(tmp_path / name, small_tree(), **options)
    for file in tmp_path.iterdir() if damage is not None else []:
        file.write_bytes(damage)
    bystanders = sorted([f"{name}.bak", f"{name}-notes", "config.json"])
    for bystander in bystanders:
        (tmp_path / bystander).write_text("keep")
    checkpoint.remove(tmp_path if by_folder else tmp_path / name)
    assert names(tmp_path) == bystanders
    with pytest.raises(fsio.NotFoundError):
        checkpoint.remove(tmp_path / name)


@pytest.mark.parametrize("spelling", ["m", "m.meta", "m-00001-of-00002", "m-?????-of-00002", ""])
def test_remove_v1_shards(tmp_path, spelling):
    for name in ("m-00000-of-00002", "m-00001-of-00002", "m.meta", "m-notes"):
        (tmp_path / name).write_bytes(V1 if "00001-" in name else b"damaged")
    checkpoint.remove(tmp_path / spelling)
    assert names(tmp_path) == ["m-notes"]


def test_remove_a_v1_file_that_was_cut(tmp_path):
    (tmp_path / "m.ckpt-7").write_bytes(V1[:-1])
    checkpoint.remove(tmp_path / "m.ckpt-7")
    assert names(tmp_path) == []


def test_remove_refuses_a_file_that_is_no_checkpoint(tmp_path):
    (tmp_path / "notes.txt").write_text("keep")
    (tmp_path / "graph.meta").write_text("keep")
    for name in ("notes.txt", "graph.meta", "graph", ""):
        with pytest.raises(fsio.Error):
            checkpoint.remove(tmp_path / name)
    assert names(tmp_path) == ["graph.meta", "notes.txt"]


def test_a_hostile_index_cannot_have_other_files_removed(tmp_path):
    (tmp_path / "model").mkdir()
    victims = ["../a-00001-of-00001.safetensors", "thesis.tex"]
    for victim in victims:
        (tmp_path / "model" / victim).write_text("keep")
    index = tmp_path / "model/m.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict(zip("ab", victims, strict=True))}))
    checkpoint.remove(index)
    assert not index.exists()
    assert all((tmp_path / "model" / victim).exists() for victim in victims)


def test_samples_beside_a_checkpoint_are_passed_over(tmp_path):
    checkpoint.save(tmp_path / "net", {"step": 3})
    np.save(tmp_path / "x.npy", np.ones(2))
    np.savez(tmp_path / "inputs.npz", x=np.ones(2))
    assert checkpoint.load(tmp_path) == {"step": 3}
    checkpoint.remove(tmp_path)
    assert names(tmp_path) == ["inputs.npz", "x.npy"]


@pytest.mark.parametrize(("name", "save"), [("weights.npz", np.savez), ("b.npz", checkpoint.save)])
def test_an_archive_of_weights_is_not_a_sample(tmp_path, name, save):
    checkpoint.save(tmp_path / "net", {"step": 3})
    save(tmp_path / name, np.ones(2))
    with pytest.raises(fsio.InvalidArgumentError, match="several checkpoints"):
        checkpoint.load(tmp_path)


def test_a_note_called_checkpoint_is_no_state_file(tmp_path):
    (note := tmp_path / "checkpoint").write_text("the best one so far\n")
    with pytest.raises(fsio.DataLossError):
        checkpoint.load(tmp_path)
    checkpoint.save(tmp_path / "model", 1)
    assert checkpoint.load(tmp_path) == 1
    with pytest.raises(fsio.DataLossError):
        checkpoint.remove(note)


@pytest.mark.parametrize("stated", [None, ".", "/gone/weights/"])
def test_a_prefix_may_be_a_folder_with_its_slash(tmp_path, stated):
    checkpoint.save(tmp_path / "x", 1)
    for file in list(tmp_path.iterdir()):
        file.rename(tmp_path / file.name[1:])
    if stated:
        (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{stated}"')
    assert checkpoint.load(tmp_path) == checkpoint.load(f"{tmp_path}/") == 1
    (tmp_path / ".index").unlink()
    with pytest.raises(fsio.DataLossError, match="index"):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("pytorch_model.bin.index.json", {}),
        ("m.fsio-tmp-1.pt", {}),
        (".safetensors", {"format": "safetensors", "max_shard_size": 8}),
        *((n, {"format": "safetensors", "max_shard_size": 8}) for n in ("m.bin", "m.json", "m\n")),
        *((n, {"format": "torch"}) for n in ("saved_model.pb", "_METADATA", "m-00000-of-00002")),
    ],
)
def test_a_name_that_would_not_load_as_saved_is_refused(tmp_path, name, options):
    with pytest.raises(fsio.InvalidArgumentError):
        checkpoint.save(tmp_path / name, [1, 2], **options)
    assert names(tmp_path) == []
