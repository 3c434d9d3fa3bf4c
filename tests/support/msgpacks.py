"""msgpack as Flax writes it, built by hand."""

import struct

import numpy as np


class Raw(bytes):
    """Bytes that are msgpack already."""


def extension(code, payload):
    return Raw(struct.pack(">BIB", 0xC9, len(payload), code) + payload)


def pack(value):
    match value:
        case Raw():
            return value
        case np.ndarray() | np.generic():
            payload = pack([list(value.shape), value.dtype.name, value.tobytes()])
            return extension(1 if isinstance(value, np.ndarray) else 3, payload)
        case None | bool():
            return {None: b"\xc0", False: b"\xc2", True: b"\xc3"}[value]
        case int():
            return bytes([value]) if 0 <= value < 128 else struct.pack(">Bq", 0xD3, value)
        case float():
            return struct.pack(">Bd", 0xCB, value)
        case complex():
            return extension(2, pack([value.real, value.imag]))
        case str():
            return _head(len(value.encode()), 0xA0, 0xDB) + value.encode()
        case bytes():
            return struct.pack(">BI", 0xC6, len(value)) + value
        case tuple():
            return extension(4, pack(list(value)))
        case list():
            return _head(len(value), 0x90, 0xDD) + b"".join(map(pack, value))
    return _head(len(value), 0x80, 0xDF) + b"".join(pack(k) + pack(v) for k, v in value.items())


def _head(count, short, long):
    return bytes([short + count]) if count < 16 else struct.pack(">BI", long, count)


def chunked(array, length):
    flat = array.reshape(-1)
    return {
        "__msgpack_chunked_array__": True,
        "shape": {str(axis): size for axis, size in enumerate(array.shape)},
        "chunks": {str(at // length): flat[at : at + length] for at in range(0, flat.size, length)},
    }
