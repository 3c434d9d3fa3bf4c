"""The GGUF, ONNX and DCP parsers as functions of bytes, with inputs to start from."""

import functools
import struct
from pathlib import Path

from fsio.checkpoint.tools import removal
from tests.fuzz.parsers import _FOLDER, _folder, use
from tests.support.interchange import Q8_BLOCK, external_floats, gguf_file, onnx_file, proto

_FIXTURES = Path(__file__).parents[1] / "fixtures"


def gguf(data):
    use("m.gguf", {"m.gguf": data})


def _gguf():
    keys = {"a": struct.pack("<IIQQ", 9, 8, 1, 1) + b"x", "split.count": struct.pack("<IH", 2, 0)}
    return gguf_file([("w", (2,), 0, 0), ("q", (1, 32), 8, 32)], bytes(32) + Q8_BLOCK, keys)


def onnx(data):
    files = {"m.onnx": data, "d": bytes(8)}
    with _folder(files):
        removal.files_of(f"{_FOLDER}/m.onnx")
    use("m.onnx", files)


def _onnx():
    raw = proto((1, 2), (2, 22), (8, "r"), (9, b"\1")), proto((2, 1), (8, "w"), (9, bytes(4)))
    typed = proto((1, 2), (2, 7), (7, b"\1\x81\1"), (8, "i")), proto((2, 8), (6, "x"), (8, "s"))
    node = proto((5, proto((5, external_floats("", 2, "d")))))
    parts = proto((1, 1), (2, 1), (8, "v"), (9, bytes(4))), proto((1, 1), (2, 7), (7, 1))
    sparse = proto((7, proto((15, proto((1, parts[0]), (2, parts[1]), (3, 2))))))
    model = onnx_file(*raw, *typed, external_floats("e", 1, "d", offset="4"), nodes=[node])
    return model + sparse + proto((14, proto((1, "k"), (2, "v"))))


@functools.cache
def _dcp():
    return {file.name: file.read_bytes() for file in (_FIXTURES / "dcp").iterdir()}


def dcp_metadata(data):
    use("", _dcp() | {".metadata": data})


def dcp_data(data):
    use("", _dcp() | {"__0_0.distcp": data})


def targets():
    dcp = {dcp_metadata: [_dcp()[".metadata"]], dcp_data: [_dcp()["__0_0.distcp"]]}
    return {"gguf": {gguf: [_gguf()]}, "onnx": {onnx: [_onnx()]}, "dcp": dcp}
