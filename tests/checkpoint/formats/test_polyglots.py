"""A file in which another reader finds a pickle that fsio did not is never called safe."""

import contextlib
import io
import json
import os
import pickle
import struct

import h5py
import numpy as np
import pytest

from fsio import checkpoint
from tests.support.torch_files import archive, spelt, tar_file

HIDDEN = b"cos\ngetcwd\n)R."


def imports(content, pickles=1):
    """What Python's own unpickler asks for, which it does not get."""
    found = []

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            found.append(f"{module}.{name}")
            raise pickle.UnpicklingError

    file = io.BytesIO(content)
    with contextlib.suppress(pickle.UnpicklingError, ValueError):
        for _ in range(pickles):
            Spy(file).load()
    return found


def kinds(folder, content):
    (folder / "model.bin").write_bytes(content)
    return [finding.kind for finding in checkpoint.verify(folder / "model.bin").findings]


def framed(content):
    return b"\x80\4\x95" + struct.pack("<Q", len(content)) + content


def test_an_opcode_may_not_straddle_a_frame(tmp_path):
    content = framed(b"\x8c\4ab") + b"cdC%c" % len(HIDDEN) + HIDDEN + b"."
    assert imports(content) == ["os.getcwd"]
    assert kinds(tmp_path, archive({"data.pkl": content})) == ["damage"]


def test_a_frame_may_not_hold_the_next_pickles(tmp_path):
    values = 0x1950A86A20F9469CFC6C, 1001, {}, {}, []
    content = framed(b".".join(map(spelt, values)) + b".") + HIDDEN
    assert imports(content, 2) == ["os.getcwd"]
    assert kinds(tmp_path, content) == ["damage"]


@pytest.mark.parametrize(
    "content",
    [b"cargparse\nNamespace\n(N}Vx\nNstb.", b"ctorch.nn.modules.linear\nIdentity\n)R)R."],
    ids=["a class is changed", "a result is called"],
)
def test_harmless_names_may_only_be_called(tmp_path, content):
    assert kinds(tmp_path, archive({"data.pkl": content})) == ["unsafe"]


@pytest.mark.parametrize("name", ["code/__torch__.py", "CODE/__torch__.py", "code/__torch__.PY"])
def test_torchscript_is_found_in_any_case(tmp_path, name):
    members = {"data.pkl": b"c__torch__\nM\n)\x81.", "constants.pkl": b")."}
    code = b"class M(Module):\n  def %s(self): pass"
    assert kinds(tmp_path, archive(members | {name: code % b"forward"})) == []
    assert kinds(tmp_path, archive(members | {name: code % b"__setstate__"})) == ["unsafe"]


def hdf5_after(start):
    with h5py.File(buffer := io.BytesIO(), "w", userblock_size=512) as file:
        file["w"] = np.ones(3)
    return start + buffer.getvalue()[len(start) :]


def safetensors_of(data, header_size):
    entry = {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}
    header = json.dumps({"V" * 40: entry}).encode().ljust(header_size - 1) + b"\n"
    return struct.pack("<Q", header_size) + header + data


@pytest.mark.parametrize(
    "content",
    [
        hdf5_after(b"N0" + HIDDEN),
        hdf5_after(b"Vos\nVgetcwd\n\x93)R."),
        safetensors_of(HIDDEN, 0x2055),
        safetensors_of(b"N0" * 600 + HIDDEN, 0x2055),
    ],
    ids=["by lines", "by the stack", "beyond a header", "far in"],
)
def test_a_sound_file_may_be_a_pickle_too(tmp_path, content):
    assert imports(content) == ["os.getcwd"]
    assert kinds(tmp_path, content) == ["unsafe"]


def test_a_sound_file_may_be_a_tar_archive_too(tmp_path):
    assert kinds(tmp_path, hdf5_after(tar_file()[:512])) == ["unsafe"]


def test_no_size_of_header_is_a_pickle_by_chance(tmp_path):
    data = np.random.default_rng(0).bytes(4096)
    for size in range(0x2000, 0x2100):
        assert kinds(tmp_path, safetensors_of(data, size)) == []


@pytest.mark.parametrize("data", [bytes([128]) * 4096, b"\n" + b"\x88" * 4096, b"cat\ndog\n"])
def test_values_that_spell_opcodes_are_out_of_torchs_reach(tmp_path, data):
    np.savez(zipped := io.BytesIO(), image=np.frombuffer(data, np.uint8))
    contents = [zipped.getvalue()]
    header = json.dumps(
        {"w": {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}}
    )
    contents += [struct.pack("<Q", n) + header.encode().ljust(n) + data for n in b"Pp"]
    for content in contents:
        assert imports(content) == kinds(tmp_path, content) == []


def test_the_pickle_may_follow_torchs_magic_number(tmp_path):
    content = hdf5_after(b"N0" + pickle.dumps(0x1950A86A20F9469CFC6C, 0) + HIDDEN)
    assert imports(content, 2) == ["os.getcwd"]
    assert kinds(tmp_path, content) == ["unsafe"]


def test_a_bundle_does_not_speak_for_a_file_of_its_name(tmp_path):
    checkpoint.save(tmp_path / "last.ckpt", 1)
    (tmp_path / "last.ckpt").write_bytes(HIDDEN)
    assert not checkpoint.verify(tmp_path / "last.ckpt").ok


def test_no_pickle_is_copied_into_a_converted_folder(tmp_path):
    checkpoint.save(tmp_path / "old/pytorch_model.bin", {"w": np.ones(1)})
    for name in "tokenizer.model", "extra.safetensors", "NOTES":
        (tmp_path / "old" / name).write_bytes(HIDDEN)
    (tmp_path / "old/vocab.txt").write_text("cat\ndog\n")
    checkpoint.convert(tmp_path / "old", f"{tmp_path}/new/")
    assert sorted(os.listdir(tmp_path / "new")) == ["model.safetensors", "vocab.txt"]
