import json

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.tools.copying import copy
from fsio.checkpoint.transfer.files import FileSet
from tests.support.msgpacks import Raw, chunked, extension, pack

W = np.arange(60, dtype="f4").reshape(3, 4, 5)
TREE = {
    "params": {"w": W, "same size": W.reshape(5, 4, 3), "none": np.ones((0, 2), "i2")},
    "step": 7,
    "rest": [None, True, -1.5, 2j, "é", "", b"\0", np.float16(3), {}, {4: np.array(1)}, (1,)],
}


def written(folder, content, name="m.msgpack"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else pack(content))
    return folder / name


@pytest.mark.parametrize("name", ["m.msgpack", "checkpoint_100", "m.ckpt", "m.npz"])
def test_a_file_loads_as_its_tree_whatever_its_name(tmp_path, name):
    path = written(tmp_path, TREE, name)
    assert repr(checkpoint.load(path)) == repr(TREE) == repr(checkpoint.load(tmp_path))


def test_the_tools_work(tmp_path):
    path = written(tmp_path, TREE)
    assert checkpoint.verify(path).ok
    checkpoint.convert(path, tmp_path / "m.safetensors")
    copy(path, tmp_path / "n.msgpack")
    checkpoint.remove(path)
    assert sorted(fsio.listdir(tmp_path)) == ["m.safetensors", "n.msgpack"]
    for name in fsio.listdir(tmp_path):
        assert repr(checkpoint.load(tmp_path / name)) == repr(TREE)


def test_a_hub_folder_means_safetensors_before_flax(tmp_path):
    written(tmp_path, {"flax": 1}, "flax_model.msgpack")
    written(tmp_path, {"tokens": 1}, "vocab.msgpack")
    (tmp_path / "config.json").write_text("{}")
    assert checkpoint.load(tmp_path) == {"flax": 1}
    checkpoint.save(tmp_path / "model.safetensors", {"safe": 1})
    assert checkpoint.load(tmp_path) == {"safe": 1}


def test_a_hub_set_is_one_tree(tmp_path):
    first, second = (f"flax_model-0000{number}-of-00002.msgpack" for number in (1, 2))
    written(tmp_path, {"net": {"a": W}}, first)
    written(tmp_path, {"net": {"b": -W}, "c": W}, second)
    index = json.dumps({"weight_map": {"net/a": first, "net/b": second, "c": second}})
    written(tmp_path, index.encode(), "flax_model.msgpack.index.json")
    copy(tmp_path / "flax_model.msgpack", tmp_path / "sub/m.msgpack")
    for folder in (tmp_path, tmp_path / "sub"):
        found = checkpoint.load(folder)
        assert repr(found["net"]) == repr({"a": W, "b": -W}) and found.keys() == {"net", "c"}
    written(tmp_path, {"net": {"a": W, "b": W}}, first)
    with pytest.raises(fsio.DataLossError, match="duplicate"):
        checkpoint.load(tmp_path)
    checkpoint.remove(tmp_path)
    assert fsio.listdir(tmp_path) == ["sub"]


@pytest.mark.parametrize("length", [1, 7, 20, 59])
def test_chunks_make_one_array(tmp_path, length):
    with checkpoint.open(written(tmp_path, {"w": chunked(W, length)})) as reader:
        np.testing.assert_array_equal(reader.read("w"), W, strict=True)
        np.testing.assert_array_equal(reader.read("w", np.s_[1:, ::2, 3]), W[1:, ::2, 3])


def test_opening_steps_over_the_arrays(tmp_path, monkeypatch):
    path = written(tmp_path, {f"w{n}": np.zeros(1 << 20, "u1") for n in range(8)})
    sizes, read = [], FileSet.read
    monkeypatch.setattr(FileSet, "read", lambda *call: sizes.append(call[-1]) or read(*call))
    with checkpoint.open(path) as reader:
        assert len(reader.tensors) == 8 and sum(sizes) < 1 << 18


@pytest.mark.parametrize("odd", [extension(9, b"abc"), np.array(["text"])])
def test_what_is_unknown_keeps_nothing_else_from_loading(tmp_path, odd):
    path = written(tmp_path, {"odd": odd, "n": 1})
    assert checkpoint.load(path, select="n") == {"n": 1}
    with pytest.raises(fsio.UnimplementedError, match="odd"):
        checkpoint.load(path)


def test_every_cut_is_damage(tmp_path):
    content = pack(TREE)
    for size in range(0, len(content), 7):
        with pytest.raises(fsio.DataLossError):
            checkpoint.load(written(tmp_path, content[:size]))


HOSTILE = {
    "spare bytes": (pack({"a": 1}) + b"\0", fsio.DataLossError),
    "a key twice": (b"\x82\xa1a\1\xa1a\2", fsio.DataLossError),
    "a list as a key": (b"\x81\x90\1", fsio.DataLossError),
    "a huge count": (b"\xdd\xff\xff\xff\xff", fsio.DataLossError),
    "a huge shape": ([extension(1, pack([[2**40], "int8", b"a"]))], fsio.DataLossError),
    "a lost chunk": (chunked(W, 7) | {"chunks": {"0": W[0, 0]}}, fsio.DataLossError),
    "deep nesting": (b"\x91" * 10**5 + b"\0", fsio.ResourceExhaustedError),
    "tiny values": (b"\xdd\0\x40\0\0" + bytes(1 << 22), fsio.ResourceExhaustedError),
    "long names": ({"k" * 16_000: [Raw(b"\0")] * 20_000}, fsio.ResourceExhaustedError),
    "one name twice": ({"a/b": 1, "a": {"b": 2}}, fsio.UnimplementedError),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_hostile_files_are_refused(tmp_path, case):
    content, error = HOSTILE[case]
    with pytest.raises(error, match=r"m\.msgpack"):
        checkpoint.open(written(tmp_path, content))
