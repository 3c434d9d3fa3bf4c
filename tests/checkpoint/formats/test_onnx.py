"""ONNX models built by hand."""

import struct

import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.tools.copying import copy, move
from tests.support.interchange import external_floats, onnx_file, proto

TWO = struct.pack("<2f", 1, 2)
W = proto((1, 2), (2, 1), (8, "w"), (9, TWO))


@pytest.fixture(params=["disk", "memory", "relative"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    top = {"disk": f"{tmp_path}/", "memory": f"memory://{tmp_path.name}/", "relative": ""}
    folder = top[request.param]
    constant = proto((4, "Constant"), (5, proto((5, external_floats("", 2, "constant")))))
    model = onnx_file(external_floats("w", 2, "./data/w.bin"), nodes=[constant])
    fsio.makedirs(folder + "data")
    for name, content in {"m.onnx": model, "data/w.bin": TWO, "constant": TWO}.items():
        fsio.write_bytes(folder + name, content)
    return folder


def test_external_data_goes_with_its_model(folder):
    move(folder + "m.onnx", folder + "new/n.onnx")
    assert checkpoint.load(folder + "new")["w"].tolist() == [1, 2]
    assert fsio.read_bytes(folder + "new/constant") == TWO
    assert not any(fsio.exists(folder + name) for name in ("m.onnx", "constant", "data/w.bin"))


def test_shared_data_stays_until_its_last_model_goes(folder):
    copy(folder + "m.onnx", folder + "n.onnx")
    checkpoint.remove(folder + "m.onnx")
    assert checkpoint.load(folder + "n.onnx")["w"].tolist() == [1, 2]
    checkpoint.remove(folder + "n.onnx")
    assert not fsio.exists(folder + "constant")


def test_a_model_cannot_have_other_files_replaced_or_deleted(folder):
    fsio.mkdir(folder + "new")
    for name in ("constant", "new/constant"):
        fsio.write_bytes(folder + name, b"somebody's notes")
    with pytest.raises(fsio.AlreadyExistsError):
        copy(folder + "m.onnx", folder + "new/m.onnx", overwrite=True)
    checkpoint.remove(folder + "m.onnx")
    assert fsio.exists(folder + "constant")


def test_values_may_come_one_at_a_time(tmp_path):
    floats = proto((1, 2), (2, 1)) + b"\x25" + TWO[:4] + proto((8, "f")) + b"\x25" + TWO[4:]
    integers = proto((1, 2), (2, 7), (7, 2**64 - 1), (7, 300), (8, "i"))
    (tmp_path / "model").write_bytes(onnx_file(floats, integers))
    loaded = checkpoint.load(tmp_path / "model")
    assert {name: a.tolist() for name, a in loaded.items()} == {"f": [1, 2], "i": [-1, 300]}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (onnx_file(W)[:-9], "cut short"),
        (onnx_file(W, W), "duplicate"),
        (onnx_file(proto((1, 3), (2, 1), (8, "w"), (9, TWO))), "match"),
        (onnx_file(proto((1, 2**50), (2, 7), (8, "w"), (7, b"\1"))), "match"),
        (onnx_file(proto((1, b"\1" * 9999), (2, 1), (8, "w"))), "max_rank"),
        (onnx_file(proto((2, 99), (8, "w"))), "type 99"),
        (onnx_file(external_floats("w", 2, "../w")), "inside"),
        (onnx_file(external_floats("w", 2, "/w")), "inside"),
        (onnx_file(external_floats("w", 2, "w", offset="-1")), "place"),
        (onnx_file(external_floats("w", 2, "w")), "missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsound_models_are_refused(tmp_path, content, said):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(fsio.Error, match=said) as caught:
        checkpoint.load(tmp_path / "m.onnx")
    assert str(tmp_path) in str(caught.value)


def test_a_flood_of_tiny_fields_is_refused_but_small_tensors_are_not(tmp_path):
    tight = checkpoint.Policy(free_bytes=100_000)
    tiny = [proto((1, 2), (2, 1), (4, TWO), (8, f"const{n}")) for n in range(1000)]
    (tmp_path / "m.onnx").write_bytes(onnx_file(*tiny))
    assert len(checkpoint.open(tmp_path / "m.onnx", tight).tensors) == 1000
    (tmp_path / "m.onnx").write_bytes(onnx_file() + b"\x72\0" * 500)
    with pytest.raises(fsio.ResourceExhaustedError, match="tiny fields"):
        checkpoint.open(tmp_path / "m.onnx", tight)
