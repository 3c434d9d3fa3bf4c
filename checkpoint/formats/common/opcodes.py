"""The opcodes of pickle that only spell a value, by how their arguments are laid out."""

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


CONSTANTS = {op.NONE: None, op.NEWTRUE: True, op.NEWFALSE: False, op.EMPTY_TUPLE: ()}
EMPTY: dict[bytes, type] = {op.EMPTY_LIST: list, op.EMPTY_DICT: dict, op.EMPTY_SET: set}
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
TUPLES = {op.TUPLE1: 1, op.TUPLE2: 2, op.TUPLE3: 3}
EXTENSIONS = {op.EXT1: 1, op.EXT2: 2, op.EXT4: 4}
