"""PyTorch's files, sound and hostile, with no torch."""

import argparse
import contextlib
import itertools
import json
import os
import pickle
import pickletools
import random
import struct
import zipfile

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.tools import copying
from fsio.checkpoint.transfer.files import FileSet
from tests.support.depth import trials
from tests.support.torch_files import FIXTURES, archive, members_of, spelt, tar_file, tensor

GRID = [[0, 1, 2], [3, 4, 5]]
BOTH = pytest.mark.parametrize("path", [FIXTURES / "zip.pt", FIXTURES / "legacy.pt"], ids=str)


def written(folder, content, name="m.pt"):
    (folder / name).write_bytes(content)
    return folder / name


def check_tree(tree):
    assert tree["w"].tolist() == GRID and tree["tied"] is tree["w"]
    assert tree["column"].tolist() == [1, 4]
    assert (tree["step"], type(tree["step"]), tree["names"]) == (7, int, ["a", "b"])
    assert tree["numpy"][0].tolist() == [0, 1, 2] and tree["numpy"][1] == 1.5
    assert type(tree["numpy"][1]) is np.float32
    options = tree["options"]
    assert type(options) is argparse.Namespace
    assert options.rate == 0.5 and options.mask.tolist() == [True, False]


@BOTH
def test_a_file_loads_as_its_tree(path, any_uri):
    fsio.write_bytes(f"{any_uri}/last.ckpt", path.read_bytes())
    check_tree(checkpoint.load(f"{any_uri}/last.ckpt"))
    with checkpoint.open(f"{any_uri}/last.ckpt") as reader:
        assert list(reader.tensors) == ["w", "tied", "column", "options/mask", "numpy/0"]
        assert (reader.format, reader.foreign) == ("torch", ["argparse.Namespace"])
        assert reader.read("w", np.s_[1, 1:]).tolist() == [4, 5]


@BOTH
def test_python_values_are_selected_restored_and_converted(path, tmp_path):
    assert checkpoint.load(path, select=["step", "names"]) == {"step": 7, "names": ["a", "b"]}
    state = {"w": np.zeros((2, 3), np.float32), "step": 0}
    checkpoint.load(path, into=state, select=["w", "step"])
    assert (state["w"].tolist(), state["step"]) == (GRID, 7)
    check_tree(checkpoint.load(path, like=checkpoint.load(path)))
    checkpoint.convert(path, tmp_path / "converted")
    check_tree(checkpoint.load(tmp_path / "converted"))
    checkpoint.save(tmp_path / "later", checkpoint.load(path) | {"step": 8})
    assert list(checkpoint.diff(path, tmp_path / "later").changed) == ["step"]


def test_rules_reach_python_values():
    policy = checkpoint.Policy(rules=[checkpoint.Rule("step", max=3)])
    with pytest.raises(checkpoint.RuleError):
        checkpoint.load(FIXTURES / "zip.pt", policy=policy)


def test_rare_tensors(tmp_path):
    tree = checkpoint.load(FIXTURES / "rare.pt")
    assert [tree[name].tolist() for name in ("quantized", "coo", "csr")] == [GRID] * 3
    assert (tree["conjugate"][0], tree["wide"].dtype, tree[1, "key"]) == (-1j, np.uint32, {1, 2})
    assert tree["module"]["0.running_var"].tolist() == [1]
    assert checkpoint.verify(FIXTURES / "rare.pt").findings == []
    checkpoint.convert(FIXTURES / "rare.pt", tmp_path / "m.safetensors")
    assert checkpoint.load(tmp_path / "m.safetensors")["csr"].tolist() == GRID


def test_the_oldest_files_are_tar_archives(tmp_path):
    assert checkpoint.load(written(tmp_path, tar_file()))["w"].tolist() == [[1, 3], [2, 4]]


def test_an_archive_that_was_deflated_afresh(tmp_path):
    check_tree(checkpoint.load(written(tmp_path, archive(members_of("zip.pt"), 8))))
    data = np.arange(3_000_000).astype(np.uint8)
    members = {"data.pkl": tensor(data.size, 1, (1000,), (2999,)) + b".", "data/0": data.tobytes()}
    assert (checkpoint.load(written(tmp_path, archive(members, 8))) == data[1::2999][:1000]).all()


def test_a_big_endian_archive(tmp_path):
    members = members_of("zip.pt") | {"byteorder": b"big", "data/0": struct.pack(">6f", *range(6))}
    check_tree(checkpoint.load(written(tmp_path, archive(members))))


def test_headers_that_a_listing_skipped_are_checked_before_a_read(tmp_path):
    content = (FIXTURES / "many.pt").read_bytes()
    with checkpoint.open(written(tmp_path, content)) as reader:
        assert [reader.read(f"t{i}")[0] for i in range(40)] == list(range(40))
    path = written(tmp_path, content.replace(b"data/17", b"data/18", 1))
    with checkpoint.open(path) as reader, pytest.raises(fsio.DataLossError):
        reader.read("t17")


def test_a_thousand_flips_give_no_wrong_value():
    content, chance = (FIXTURES / "zip.pt").read_bytes(), random.Random(0)
    refused = 0
    for bit in chance.sample(range(8 * len(content)), 1000):
        flipped = bytearray(content)
        flipped[bit // 8] ^= 1 << bit % 8
        fsio.write_bytes("memory://flipped.pt", bytes(flipped))
        try:
            tree = checkpoint.load("memory://flipped.pt")
        except fsio.Error:
            refused += 1
        else:
            check_tree(tree)
    fsio.remove("memory://flipped.pt")
    assert refused > 400


def test_verify_checks_the_members_that_no_tensor_needs(tmp_path):
    content = archive(members_of("zip.pt") | {"extra/notes": b"written"})
    report = checkpoint.verify(written(tmp_path, content.replace(b"written", b"wrotten")))
    assert [finding.kind for finding in report.findings] == ["damage"]


@pytest.mark.parametrize(
    "name",
    [
        "os mkdir",
        "__builtin__ eval",
        "torch load",
        "torch.storage _load_from_bytes",
        "torch.nn.modules.module warnings.sys.exit",
        "a_new_package Thing",
    ],
)
def test_any_name_not_known_to_be_harmless_is_a_finding(tmp_path, name):
    call = b"c" + name.replace(" ", "\n").encode() + b"\n" + spelt((str(tmp_path / "x"),)) + b"R"
    path = written(tmp_path, archive({"data.pkl": call + b"0" + spelt(1) + b"."}))
    assert checkpoint.load(path) == 1 and os.listdir(tmp_path) == ["m.pt"]
    [finding] = checkpoint.verify(path).findings
    assert finding.kind == "unsafe" and name.split()[1] in finding.message


@pytest.mark.parametrize(
    "tree", [{"l/0": 1, "l": [2]}, {"s": {3, 4}, "s/1": 5}, {0: (1,), "0": [2, []]}], ids=str
)
def test_a_member_of_a_list_may_have_another_leafs_path(tmp_path, tree):
    path = written(tmp_path, archive({"data.pkl": pickle.dumps(tree)}))
    checkpoint.convert(path, tmp_path / "converted")
    assert checkpoint.load(path) == checkpoint.load(tmp_path / "converted") == tree


def test_an_object_may_know_its_owner(tmp_path):
    content = b"cmy\nNode\n)\x81q\0}" + spelt("parent").replace(b"q\0", b"") + b"h\0sb."
    node = checkpoint.load(written(tmp_path, archive({"data.pkl": content})))
    assert (node.state["parent"].name, node.state["parent"].state) == ("my.Node", None)


class Options(argparse.Namespace):
    pass


def test_each_part_of_a_configuration_may_lead_to_all_of_it(tmp_path):
    root = Options()
    root.parts = [Options(parent=root, value=i) for i in range(300)]
    parts = checkpoint.load(written(tmp_path, archive({"data.pkl": pickle.dumps(root.parts[:])})))
    assert [part.name for part in parts] == [f"{__name__}.Options"] * 300
    assert parts[0].state["parent"].state["parts"][299].state["value"] == 299


def test_another_programs_bin_file_is_no_damaged_checkpoint(tmp_path):
    written(tmp_path, bytes(range(256)), "weights.bin")
    for action in (checkpoint.load, checkpoint.remove):
        with pytest.raises(fsio.InvalidArgumentError, match="not a checkpoint"):
            action(tmp_path)
    checkpoint.save(tmp_path / "ours", 1)
    assert checkpoint.load(tmp_path) == 1


def _doubled(pair, start):
    for _ in range(60):
        start = pair(start)
    return pickle.dumps(start, 2)


ONE = {"data/0": b"\1"}
SOUND = {"data.pkl": tensor(1, 0, (1,), (1,)) + b"."} | ONE
HOSTILE = {
    "lists that double": {"data.pkl": _doubled(lambda x: [x, x], [])},
    "dicts that double": {"data.pkl": _doubled(lambda x: {"a": x, "b": x}, 1)},
    "objects that double": {"data.pkl": b"cm\nC\nq\0Nq\1" + b"h\0h\1h\1\x86Rq\1" * 60 + b"."},
    "a long list many times": {"data.pkl": pickle.dumps([[0] * 9999] * 9999, 2)},
    "a long key many times": {"data.pkl": pickle.dumps([{"k" * 9999: [[]] * 99}] * 9999, 2)},
    "a node for each byte": {"data.pkl": b"(" + b"]" * 100_000 + b"l."},
    "a cycle": {"data.pkl": b"]q\0h\0a."},
    "deep nesting": {"data.pkl": b")" + b"\x85" * 50_000 + b"."},
    "an expanded view": {"data.pkl": tensor(1, 0, (2**20, 2**20), (0, 0)) + b"."} | ONE,
    "a view beyond its storage": {"data.pkl": tensor(1, 0, (2,), (1,)) + b"."} | ONE,
    "a negative step": {"data.pkl": tensor(1, 0, (2,), (-1,)) + b"."} | ONE,
    "a short storage": {"data.pkl": tensor(2, 0, (2,), (1,)) + b"."} | ONE,
    "a missing storage": {"data.pkl": SOUND["data.pkl"]},
    "a name twice": [*SOUND.items(), ("data.pkl", b"N.")],
    "a name in two cases": SOUND | {"DATA.pkl": b"N."},
    "a pickle that inflates": {"data.pkl": b"N0" * 5_000_000 + b"N."},
}


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_archives_are_refused(tmp_path, name):
    with pytest.raises((fsio.DataLossError, fsio.ResourceExhaustedError)):
        checkpoint.load(written(tmp_path, archive(HOSTILE[name], zipfile.ZIP_DEFLATED)))


def test_archives_with_two_faces_are_refused(tmp_path):
    sound = archive(SOUND)
    assert checkpoint.load(written(tmp_path, sound)).tolist() == [1]
    np.save(tmp_path / "a.npy", 1)
    for content in (
        sound + sound,
        sound[:8] + b"\x08" + sound[9:],
        sound.replace(b"data/0", b"data/1", 1),
        archive({"a.npy": (tmp_path / "a.npy").read_bytes()} | SOUND),
    ):
        with pytest.raises(fsio.DataLossError):
            checkpoint.load(written(tmp_path, content))


@pytest.mark.parametrize("name", ["zip.pt", "rare.pt"])
def test_shuffled_opcodes_give_a_tree_or_a_typed_error(name):
    members, chance, uri = members_of(name), random.Random(150), "memory://shuffled.pt"
    data = members["data.pkl"]
    starts = [at for _, _, at in pickletools.genops(data)]
    steps = [data[start:stop] for start, stop in itertools.pairwise([*starts, None])]
    odd = [spelt(value) for value in (None, -1, 0, 2**62, 2**99, 0.5, "a", b"b", [], {}, ())]
    loaded = 0
    for _ in range(trials(40)):
        mutant = list(steps)
        for at in chance.sample(range(len(steps)), chance.choice([1, 1, 2])):
            value = chance.choice([*odd, b"h%c" % chance.randrange(200), b"2"])
            mutant[at] = chance.choice([chance.choice(steps), steps[at] + b"0" + value])
        fsio.write_bytes(uri, archive(members | {"data.pkl": b"".join(mutant)}))
        with contextlib.suppress(fsio.Error):
            checkpoint.verify(uri)
            checkpoint.load(uri)
            loaded += 1
            checkpoint.convert(uri, f"{uri}.safetensors", overwrite=True)
            fsio.remove(f"{uri}.safetensors")
    fsio.remove(uri)
    assert loaded


@BOTH
def test_a_cut_file_is_damaged(path, tmp_path):
    content = path.read_bytes()
    for size in range(0, len(content), 41):
        with pytest.raises(fsio.DataLossError):
            checkpoint.load(written(tmp_path, content[:size]))


def test_a_hub_folder_with_a_sharded_set(tmp_path):
    hub, first, second = tmp_path / "hub", *(f"pytorch_model-0000{n}-of-00002.bin" for n in "12")
    hub.mkdir()
    written(hub, (FIXTURES / "legacy.pt").read_bytes(), first)
    written(hub, (FIXTURES / "many.pt").read_bytes(), second)
    written(hub, archive({"data.pkl": b"N."}), "training_args.bin")
    index = {"weight_map": {"w": first, "t3": second}}
    written(hub, json.dumps(index).encode(), "pytorch_model.bin.index.json")
    for path in (hub, hub / "pytorch_model.bin", hub / "pytorch_model.bin.index.json"):
        check_tree(tree := checkpoint.load(path))
        assert tree["t39"].tolist() == [39, 39]
    assert checkpoint.verify(hub).format == "torch"
    copying.copy(hub, tmp_path / "copy.bin")
    checkpoint.remove(hub)
    assert os.listdir(hub) == ["training_args.bin"]
    check_tree(checkpoint.load(tmp_path / "copy.bin"))
    (tmp_path / "copy-00002-of-00002.bin").unlink()
    with pytest.raises(fsio.DataLossError):
        checkpoint.load(tmp_path / "copy.bin")


def test_the_records_at_an_archives_end_take_one_read(monkeypatch):
    path, ends, readinto = FIXTURES / "many.pt", [], FileSet.readinto
    with zipfile.ZipFile(path) as file:
        last_header = file.infolist()[-1].header_offset

    def noting(files, uri, offset, buffer):
        ends.append(offset + len(buffer))
        readinto(files, uri, offset, buffer)

    monkeypatch.setattr(FileSet, "readinto", noting)
    checkpoint.open(path).close()
    assert [end for end in ends if end > last_header] == [path.stat().st_size]
