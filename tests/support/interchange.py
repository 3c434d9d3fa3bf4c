"""GGUF and ONNX files, built without their libraries."""

import struct

from fsio.checkpoint.formats.common import varints

Q8_BLOCK = struct.pack("<e32b", 0.5, *range(32))


def gguf_file(tensors=(), data=b"", keys=None):
    """Each tensor is a name, a shape, a type and an offset. Each key has its type and value."""

    def text(name):
        return struct.pack("<Q", len(name)) + name.encode()

    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys or {}))
    header += b"".join(text(key) + value for key, value in (keys or {}).items())
    for name, shape, *rest in tensors:
        header += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], *rest)
    return header + bytes(-len(header) % 32) + data


def proto(*fields):
    """Each field is its number, and an int, text or bytes."""
    parts = []
    for number, value in fields:
        if isinstance(value, int):
            parts += [varints.encode(number << 3), varints.encode(value)]
        else:
            value = value.encode() if isinstance(value, str) else value
            parts += [varints.encode(number << 3 | 2), varints.encode(len(value)), value]
    return b"".join(parts)


def onnx_file(*initializers, nodes=()):
    graph = proto(*((1, node) for node in nodes), *((5, tensor) for tensor in initializers))
    return proto((1, 10), (2, "tests"), (7, graph), (8, proto((2, 21))))


def external_floats(name, count, location, **more):
    entries = ((13, proto((1, k), (2, v))) for k, v in {"location": location, **more}.items())
    return proto((1, count), (2, 1), (8, name), *entries, (14, 1))
