"""The opcodes of pickle, by how their arguments are laid out."""

import codecs
import pickle as op
import struct
from collections.abc import Callable


def _text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _old_string(data: bytes) -> str | bytes:
    """Python 2 had one type for text and bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _signed(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def unsigned(data: bytes) -> int:
    return int.from_bytes(data, "little")


BARE: dict[int, Callable[[], object]] = {
    ord(op.NONE): type(None),
    ord(op.NEWTRUE): lambda: True,
    ord(op.NEWFALSE): bool,
    ord(op.EMPTY_TUPLE): tuple,
    ord(op.EMPTY_LIST): list,
    ord(op.EMPTY_DICT): dict,
}
FIXED: dict[bytes, tuple[int, Callable[[bytes], object]]] = {
    op.BININT: (4, _signed),
    op.BININT2: (2, unsigned),
    op.BINFLOAT: (8, lambda data: struct.unpack(">d", data)[0]),
}
COUNTED: dict[bytes, tuple[int, Callable[[bytes], object]]] = {
    op.SHORT_BINUNICODE: (1, _text),
    op.BINUNICODE: (4, _text),
    op.BINUNICODE8: (8, _text),
    op.SHORT_BINSTRING: (1, _old_string),
    op.BINSTRING: (4, _old_string),
    op.SHORT_BINBYTES: (1, bytes),
    op.BINBYTES: (4, bytes),
    op.BINBYTES8: (8, bytes),
    op.BYTEARRAY8: (8, bytes),
    op.LONG1: (1, _signed),
    op.LONG4: (4, _signed),
}
LINES: dict[bytes, Callable[[bytes], object]] = {
    op.INT: lambda line: line == b"01" if line in (b"00", b"01") else int(line, 0),
    op.LONG: lambda line: int(line.removesuffix(b"L"), 0),
    op.FLOAT: float,
    op.UNICODE: lambda line: line.decode("raw-unicode-escape"),
    op.STRING: lambda line: _old_string(codecs.escape_decode(line[1:-1])[0]),
}
TUPLES = {ord(op.TUPLE1): 1, ord(op.TUPLE2): 2, ord(op.TUPLE3): 3}
ON_CONTAINERS = {op.TUPLE, op.LIST, op.DICT, op.FROZENSET}
ON_CONTAINERS |= {op.APPEND, op.APPENDS, op.SETITEM, op.SETITEMS, op.ADDITEMS}
EXTENSIONS = {op.EXT1: 1, op.EXT2: 2, op.EXT4: 4}
