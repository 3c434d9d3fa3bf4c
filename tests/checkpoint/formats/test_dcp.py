"""The folder of four ranks that scripts/make_dcp_fixture.py made."""

import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.manager.listing import describe_folder
from fsio.checkpoint.tools.copying import move
from tests.support.depth import trials
from tests.support.torch_files import archive, spelt

WHOLE = np.arange(35).reshape(5, 7)
EXPECTED = {
    "model": {"tiles": WHOLE, "columns": WHOLE, "short": WHOLE[0, :3]},
    "groups": [{"lr": 0.5, "betas": (0.9, 0.99)}],
    "step": 7,
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parents[2] / "fixtures/dcp", tmp_path / "saved")


@pytest.mark.parametrize("name", ["", ".metadata", "__1_0.distcp"])
def test_slices_are_joined(folder, name):
    np.testing.assert_equal(checkpoint.load(folder / name), EXPECTED)
    with checkpoint.open(folder / name) as reader:
        np.testing.assert_equal(reader.read("model/tiles", np.s_[2:4, 1::2]), WHOLE[2:4, 1::2])


def test_it_converts_and_moves_without_its_neighbours(folder, tmp_path):
    (folder / "notes.txt").write_text("mine")
    checkpoint.convert(folder, tmp_path / "m.safetensors")
    np.testing.assert_equal(checkpoint.load(tmp_path / "m.safetensors")["model"], EXPECTED["model"])
    move(folder, moved := f"memory://{tmp_path.name}/dcp")
    np.testing.assert_equal(checkpoint.load(moved), EXPECTED)
    assert fsio.listdir(folder) == ["notes.txt"]


def test_no_flip_in_a_data_file_gives_a_wrong_value(folder):
    chance, file, refused = random.Random(0), folder / "__0_0.distcp", 0
    original = file.read_bytes()
    for _ in range(trials(50)):
        content = bytearray(original)
        content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
        file.write_bytes(content)
        try:
            np.testing.assert_equal(checkpoint.load(folder), EXPECTED)
        except fsio.Error:
            refused += 1
    assert refused > trials(5)


@pytest.mark.parametrize(
    ("file", "change", "said"),
    [
        (".metadata", lambda old: old.replace(b"__1_0.distcp", b"../_0.distcp"), "inside"),
        (".metadata", lambda old: old.replace(b"__1_0.distcp", b"__9_0.distcp"), "missing"),
        (".metadata", lambda old: old.replace(b"__1_0.distcp", b"__0_0.distcp"), "overlap"),
        (".metadata", lambda old: pickle.dumps([1]), "not a distributed"),
        (".metadata", lambda old: old[:-9], "cut short"),
        ("__2_0.distcp", lambda old: old[:-9], "cut short"),
        ("__2_0.distcp", lambda old: b"version https://git-lfs", "LFS"),
    ],
)
def test_unsound_folders_are_refused(folder, file, change, said):
    (folder / file).write_bytes(change((folder / file).read_bytes()))
    with pytest.raises(fsio.Error, match=said):
        checkpoint.load(folder)


def test_a_foreign_name_in_the_metadata_is_a_finding(folder):
    assert checkpoint.verify(folder).ok
    head = folder / ".metadata"
    head.write_bytes(b"cshutil\nwhich\n0" + head.read_bytes())
    assert "shutil.which" in str(checkpoint.verify(folder).findings)


def test_data_files_are_no_checkpoints_and_no_fresh_start(folder):
    assert describe_folder(folder) == []
    (folder / ".metadata").unlink()
    for path in folder, folder / "__0_0.distcp":
        with pytest.raises(fsio.DataLossError, match=r"\.metadata file is missing"):
            checkpoint.load(path)
    (folder / "notes.txt").write_text("mine")
    checkpoint.remove(folder)
    assert fsio.listdir(folder) == ["notes.txt"]


def test_a_move_takes_data_files_of_any_name(folder, tmp_path):
    head = folder / ".metadata"
    head.write_bytes(head.read_bytes().replace(b"__1_0.distcp", b"rank-1.shard"))
    (folder / "__1_0.distcp").rename(folder / "rank-1.shard")
    move(folder, tmp_path / "moved")
    np.testing.assert_equal(checkpoint.load(tmp_path / "moved"), EXPECTED)


@pytest.fixture(params=["dcp_apart", "dcp_zstd"])
def apart(request, tmp_path):
    return shutil.copytree(Path(__file__).parents[2] / "fixtures" / request.param, tmp_path / "a")


APART = EXPECTED | {
    "seed": {f"rank_{rank}": rank for rank in range(4)},
    "noise": {f"rank_{rank}": np.full(3, rank) for rank in range(4)},
    "turned": WHOLE.T,
    "pair": (WHOLE.T[1:], "text"),
}


@pytest.mark.parametrize("name", ["", "__2.metadata", "__1_0.distcp"])
def test_ranks_that_saved_apart_are_joined_and_keep_what_differs(apart, name):
    np.testing.assert_equal(checkpoint.load(apart / name), APART)
    with checkpoint.open(apart / name) as reader:
        np.testing.assert_equal(reader.read("turned", np.s_[2:4, 1::2]), WHOLE.T[2:4, 1::2])


def test_such_a_folder_goes_through_every_tool(apart, tmp_path):
    assert checkpoint.verify(apart).ok
    checkpoint.convert(apart, tmp_path / "m.npz")
    move(apart, tmp_path / "moved")
    assert not apart.exists()
    np.testing.assert_equal(checkpoint.load(tmp_path / "moved"), APART)
    np.testing.assert_equal(checkpoint.load(tmp_path / "m.npz"), APART)


@pytest.mark.parametrize("name", ["__0.metadata", "__1.metadata", "__3.metadata", "__3_0.distcp"])
def test_a_rank_that_is_lost_is_damage(apart, name):
    (apart / name).unlink()
    with pytest.raises(fsio.DataLossError, match="missing"):
        checkpoint.load(apart)


@pytest.mark.parametrize("apart", ["dcp_zstd"], indirect=True)
def test_no_flip_in_a_compressed_slice_gives_a_wrong_value(apart):
    chance, file, refused = random.Random(0), apart / "__0_0.distcp", 0
    original = file.read_bytes()
    for _ in range(40):
        content = bytearray(original)
        content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
        file.write_bytes(content)
        try:
            np.testing.assert_equal(checkpoint.load(apart, "model/tiles")["model"]["tiles"], WHOLE)
        except fsio.Error:
            refused += 1
    assert refused > 5


def _instance(name, state):
    return b"ctorch.distributed.checkpoint.metadata\n%s\n)\x81%sb" % (name, state)


def _fields(**fields):
    return b"(" + b"".join(spelt(key) + value for key, value in fields.items()) + b"d"


def _place(file, **more):
    facts = {"relative_path": file, "offset": 0, "length": len(ITEMS[file]), **more}
    return _instance(b"_StorageInfo", spelt(facts) + b"q\xfe")


ITEMS = {
    "good.distcp": archive({"data.pkl": b"Vos.getcwd\n0N."}),
    "evil.distcp": archive({"data.pkl": b"cos\ngetcwd\n)R."}),
    "script.distcp": archive({"data.pkl": b"N.", "constants.pkl": b")."}),
    "bare.distcp": archive({"version": b"3", "data.pkl": b"N."}).replace(b"PK", b"N.", 1),
}
INDEX = _instance(b"MetadataIndex", spelt({"fqn": "v"}))
GOOD, EVIL = _place("good.distcp"), _place("evil.distcp")
PLACES = {
    "sound": INDEX + GOOD,
    "changed after it is built": INDEX + EVIL + b"h\xfeVrelative_path\nVgood.distcp\ns0",
    "listed twice": INDEX + b"q\xfd" + GOOD + INDEX + GOOD + b"h\xfd" + EVIL,
    "packed twice": INDEX + _place("good.distcp", transform_descriptors=["stream.zstd/1"] * 2),
    "torchscript": INDEX + _place("script.distcp"),
    "no archive to torch": INDEX + _place("bare.distcp"),
}


@pytest.mark.parametrize("name", PLACES)
def test_a_value_that_torch_would_find_elsewhere_is_not_safe(tmp_path, name):
    values = _fields(v=_instance(b"BytesStorageMetadata", b"}"))
    state = _fields(state_dict_metadata=values, storage_data=b"(" + PLACES[name] + b"d")
    for file, content in (ITEMS | {".metadata": _instance(b"Metadata", state) + b"."}).items():
        (tmp_path / file).write_bytes(content)
    assert checkpoint.verify(tmp_path).ok == (name == "sound")


def test_the_metadata_that_torch_falls_back_on_is_checked_too(folder):
    (folder / "__0.metadata").write_bytes(b"cos\ngetcwd\n0" + (folder / ".metadata").read_bytes())
    assert [finding.kind for finding in checkpoint.verify(folder).findings] == ["unsafe"]
