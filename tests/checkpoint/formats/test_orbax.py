import json
import os

import numpy as np
import pytest

import fsio
from fsio import checkpoint, directories
from fsio.checkpoint.tools.copying import copy
from tests.support.orbax import (
    TREE,
    W,
    aggregated,
    database,
    fixture,
    inside,
    leaf,
    numbers,
    zarray,
)


def both_trees():
    """As Orbax wrote while `_METADATA` left small leaves to the msgpack file."""
    facts = json.loads(fixture("ocdbt")["_METADATA"])
    for name, entry in facts["tree_metadata"].items():
        entry["value_metadata"]["skip_deserialize"] = name != "('w',)"
    return aggregated() | {"_METADATA": json.dumps(facts).encode()}


KINDS = {
    "ocdbt": fixture("ocdbt"),
    "zarr3": fixture("zarr3"),
    "aggregated": aggregated(),
    "both trees": both_trees(),
    "aggregated ocdbt": database(leaf({k: v for k, v in aggregated().items() if "/" in k})),
    "step": inside("default", fixture("ocdbt")) | {"_CHECKPOINT_METADATA": b"{}"},
    "old step": inside("default", aggregated()),
}


def written(folder, files):
    for path, content in files.items():
        fsio.makedirs(os.path.dirname(f"{folder}/{path}"))
        fsio.write_bytes(f"{folder}/{path}", content)
    return folder


def assert_whole(found):
    assert repr(found) == repr(TREE) and found["w"].tobytes() == W.tobytes()


@pytest.mark.parametrize("kind", KINDS)
def test_every_tool_works(tmp_path, kind):
    folder = written(tmp_path / "checkpoint", KINDS[kind] | {"notes/1": b"mine"})
    assert_whole(checkpoint.load(f"{folder}/"))
    assert checkpoint.verify(folder).ok
    with checkpoint.open(folder) as reader:
        assert reader.format == "orbax"
        np.testing.assert_array_equal(reader.read("w", np.s_[15:25, ::7]), W[15:25, ::7])
    checkpoint.convert(folder, tmp_path / "m.safetensors")
    copy(folder, tmp_path / "copy")
    with pytest.raises(fsio.FailedPreconditionError, match="one step"):
        copy(folder, tmp_path / "copy", overwrite=True)
    checkpoint.remove(folder)
    assert os.listdir(folder) == ["notes"]
    for name in ("m.safetensors", "copy"):
        assert_whole(checkpoint.load(tmp_path / name))


@pytest.mark.parametrize("kind", ["ocdbt", "old step"])
def test_in_a_bucket(s3_uri, kind):
    copy(written(f"{s3_uri}/1", KINDS[kind]), f"{s3_uri}/2")
    checkpoint.remove(f"{s3_uri}/1")
    assert_whole(checkpoint.load(f"{s3_uri}/2"))
    assert not fsio.exists(f"{s3_uri}/1")


def test_an_old_step_has_its_items_and_a_run_has_nothing_to_resume(tmp_path):
    files = inside("params", aggregated()) | inside("config", {"metadata": b'{"rate": 0.5}'})
    found = checkpoint.load(written(tmp_path / "run1/ckpt_75", files))
    assert found["config"] == {"rate": 0.5}
    assert_whole(found["params"])
    for resume in (checkpoint.load, lambda run: checkpoint.Manager(run).restore()):
        with pytest.raises(fsio.FailedPreconditionError):
            resume(tmp_path / "run1")


@pytest.mark.parametrize("kind", ["ocdbt", "zarr3", "aggregated", "step"])
def test_no_lost_or_cut_file_gives_wrong_values(kind, tmp_path):
    folder, refused = written(tmp_path, KINDS[kind]), 0
    for path, content in KINDS[kind].items():
        for damage in (lambda file: os.truncate(file, file.stat().st_size // 2), os.remove):
            damage(folder / path)
            try:
                assert_whole(checkpoint.load(folder))
            except (fsio.DataLossError, fsio.FailedPreconditionError):
                refused += 1
        (folder / path).write_bytes(content)
    assert refused >= 8


def test_only_ocdbt_can_be_read_without_a_listing(tmp_path, monkeypatch):
    def refuse(uri):
        raise fsio.PermissionDeniedError("no listing", uri)

    monkeypatch.setattr(directories, "descendants", refuse)
    assert_whole(checkpoint.load(written(tmp_path / "a", KINDS["ocdbt"])))
    with pytest.raises(fsio.PermissionDeniedError):
        checkpoint.load(written(tmp_path / "b", KINDS["zarr3"]))


def test_a_slice_needs_only_its_chunks(tmp_path):
    with checkpoint.open(written(tmp_path, aggregated() | {"w/0.0": b"damaged"})) as reader:
        np.testing.assert_array_equal(reader.read("w", np.s_[20:]), W[20:])
        with pytest.raises(fsio.DataLossError, match="'w'"):
            reader.read("w")


def test_a_writer_with_a_fill_value_may_leave_zeros_out(tmp_path):
    files = aggregated(fill_value=0)
    del files["w/0.0"]
    assert_whole(checkpoint.load(written(tmp_path, files)))


@pytest.mark.parametrize("odd", [{"compressor": {"id": "blosc"}}, {"order": "F"}, {"dtype": "|O"}])
def test_what_is_unknown_keeps_nothing_else_from_loading(tmp_path, odd):
    assert checkpoint.load(written(tmp_path, aggregated(**odd)), select="n") == {"n": 7}
    with pytest.raises(fsio.UnimplementedError, match="'w'"):
        checkpoint.load(tmp_path)


def test_an_unfinished_save_is_refused(tmp_path):
    with pytest.raises(fsio.DataLossError, match="finish"):
        checkpoint.load(written(tmp_path / "5.orbax-checkpoint-tmp-0", fixture("ocdbt")))


LOSS, OUTSIDE, LIMIT = fsio.DataLossError, fsio.InvalidArgumentError, fsio.ResourceExhaustedError
HOSTILE = {
    "a node outside": (lambda: database(leaf({"a": b""}), path=b"../secret"), OUTSIDE),
    "an array outside": (lambda: {"checkpoint": b"\x81\xa1w\xb2PLACEHOLDER://../w"}, OUTSIDE),
    "a wrong height": (lambda: database(leaf({"a": b""}), height=1), LOSS),
    "a compressed bomb": (lambda: database(bytes(80 << 20), compressed=True), LIMIT),
    "countless keys": (lambda: database(numbers(0, 0, 2**40)), LIMIT),
    "countless chunks": (lambda: aggregated(shape=[2**20] * 2, chunks=[1, 1], fill_value=0), LIMIT),
    "a huge shape": (lambda: aggregated(shape=[2**70, 1]), LOSS),
    "empty chunks": (lambda: aggregated() | {"w/.zarray": zarray(chunks=[0, 1])}, LOSS),
    "a malformed tree": (lambda: {"_METADATA": b'{"tree_metadata": {"a": 1}}'}, LOSS),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_hostile_folders_are_refused(tmp_path, case):
    build, error = HOSTILE[case]
    with pytest.raises(error):
        checkpoint.open(written(tmp_path, build()))


@pytest.mark.parametrize(("rows", "padding"), [(1 << 22, 0), (1 << 27, 1 << 20)])
def test_a_zstd_bomb_is_refused(tmp_path, rows, padding):
    files = aggregated(shape=[rows, 40], chunks=[rows // 2, 40], compressor={"id": "zstd"})
    files["w/0.0"] += bytes(padding)
    with pytest.raises(fsio.ResourceExhaustedError, match="max_expansion"):
        checkpoint.load(written(tmp_path, files))


@pytest.mark.parametrize("kind", ["ocdbt", "zarr3"])
def test_a_folder_that_has_lost_its_tree_is_damaged(tmp_path, kind):
    files = {path: content for path, content in KINDS[kind].items() if "METADATA" not in path}
    with pytest.raises(fsio.DataLossError, match="_METADATA file is missing"):
        checkpoint.load(written(tmp_path, files | {"_sharding": b"{}"}))
    written(tmp_path, {"notes/0": b"mine"})
    checkpoint.remove(tmp_path)
    assert set(os.listdir(tmp_path)) - {"a"} == {"notes"}  # Only the tree knew of `a/b`.


def test_another_programs_database_is_not_removed(tmp_path):
    with pytest.raises(fsio.DataLossError):
        checkpoint.remove(written(tmp_path, {"manifest.ocdbt": b"theirs"}))
    assert os.listdir(tmp_path) == ["manifest.ocdbt"]
