"""Lists the newest version of an OCDBT database, TensorStore's B+tree of keys and values.

The manifest and each node are a magic number, their length, a version, a compression method, a body
and a CRC32C. A body stores its entries a column at a time, and each key or path as what it adds to
the one before.
"""

import itertools
import os
import struct
from typing import NamedTuple

from fsio.checkpoint.formats.common import varints
from fsio.checkpoint.formats.orbax.folders import MANIFEST, Folder, Value
from fsio.checkpoint.schema.checksums import CRC32C
from fsio.checkpoint.transfer import zstd
from fsio.errors import DataLossError, UnimplementedError

_MANIFEST_MAGIC, _NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
_HEADER = struct.Struct("<4sQBB")
_NO_ROOT = 2**64 - 1
_FARTHEST = 2**56
_BYTES_PER_ENTRY = 256


class _Node(NamedTuple):
    place: Value
    height: int
    base: bytes
    """What the paths in it start with."""
    prefix: bytes
    """What the keys in it start with."""


class _Body:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._position = 0

    def take(self, size: int) -> bytes:
        if self._position + size > len(self._content):
            raise DataLossError("it ends early")
        self._position += size
        return self._content[self._position - size : self._position]

    def number(self) -> int:
        value, self._position = varints.decode(self._content, self._position)
        return value

    def column(self, count: int) -> list[int]:
        values, size = varints.decode_all(memoryview(self._content)[self._position :], count)
        self._position += size
        return list(values.tolist())


def read(folder: Folder) -> dict[str, Value]:
    """Returns where each key's value is. Small values come with their nodes."""
    return _Database(folder).read()


class _Database:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._values: dict[str, Value] = {}
        self._files: dict[bytes, str] = {}
        self._stored = self._decoded = self._parsed = 0

    def read(self) -> dict[str, Value]:
        folder, seen = self._folder, set()
        file = folder.use(MANIFEST)
        manifest = folder.files.read_index(file, folder.policy)
        try:
            level = self._root(self._body(manifest, _MANIFEST_MAGIC))
        except DataLossError as error:
            raise _damaged(error, file) from None
        while nodes := level:
            level = []
            for node, content in zip(nodes, folder.fetch([n.place for n in nodes]), strict=True):
                try:
                    if node.place in seen:
                        raise DataLossError("a node has two parents")
                    seen.add(node.place)
                    level += self._visit(node, self._body(content, _NODE_MAGIC))
                except DataLossError as error:
                    raise _damaged(error, node.place.file) from None
        return self._values

    def _charge(self, decoded: int, parsed: int = 0) -> None:
        policy = self._folder.policy
        self._decoded += decoded
        self._parsed += decoded + parsed
        if self._decoded > policy.max_header_bytes:
            raise policy.exceeded("max_header_bytes", f"an index of {self._decoded:,} bytes")
        policy.check_expansion(self._parsed, self._stored, "its index")
        policy.check_metadata(self._parsed, "its index")

    def _body(self, content: bytes, magic: bytes) -> _Body:
        crc = int.from_bytes(content[-4:], "little")
        if len(content) < _HEADER.size + 4 or CRC32C.update(memoryview(content)[:-4], 0) != crc:
            raise DataLossError("its checksum does not match")
        *start, version, compression = _HEADER.unpack_from(content)
        if start != [magic, len(content)]:
            raise DataLossError("its header is wrong")
        if version or compression > 1:
            raise UnimplementedError("this is a newer kind of OCDBT; upgrade fsio-checkpoint")
        self._stored += len(content)
        body, pieces = content[_HEADER.size : -4], []
        for piece in zstd.frame(iter([body])) if compression else [body]:
            self._charge(len(piece))
            pieces.append(piece)
        return _Body(b"".join(pieces))

    def _root(self, body: _Body) -> list[_Node]:
        body.take(16)  # The database's identifier.
        if body.number():
            raise UnimplementedError("fsio does not read OCDBT with numbered manifests")
        body.number(), body.number(), body.take(1)  # Limits for writers.
        if body.number():
            body.take(4)  # The level of compression.
        paths, count = self._paths(body, b""), self._count(body)
        if not count:
            return []
        body.column(count)  # The generations, which rise.
        height = body.take(count)[-1]
        file, offset, size = ([body.number() for _ in range(count)][-1] for _ in range(3))
        if offset == _NO_ROOT:
            return []
        return [_Node(self._place(paths, file, offset, size), height, paths[file][0], b"")]

    def _count(self, body: _Body) -> int:
        self._charge(0, (count := body.number()) * _BYTES_PER_ENTRY)
        return count

    def _lengths(self, body: _Body, count: int) -> list[tuple[int, int]]:
        """Returns how much of the one before each name keeps, and how much it adds."""
        kept = [0, *body.column(count - 1)] if count else []
        return list(zip(kept, body.column(count), strict=True))

    def _names(self, body: _Body, lengths: list[tuple[int, int]], prefix: bytes) -> list[bytes]:
        self._charge(0, 2 * (sum(map(sum, lengths)) + len(prefix) * len(lengths)))
        names, name = [], b""
        for kept, added in lengths:
            if kept > len(name):
                raise DataLossError("a name shares more than there is")
            name = name[:kept] + body.take(added)
            names.append(prefix + name)
        return names

    def _paths(self, body: _Body, base: bytes) -> list[tuple[bytes, bytes]]:
        """Returns each path, after the part of it that its own nodes inherit."""
        lengths = self._lengths(body, self._count(body))
        bases = body.column(len(lengths))
        paths = self._names(body, lengths, base)
        return [(path[: len(base) + n], path) for n, path in zip(bases, paths, strict=True)]

    def _place(self, paths: list[tuple[bytes, bytes]], file: int, offset: int, size: int) -> Value:
        if file >= len(paths) or offset + size > _FARTHEST:
            raise DataLossError("an entry lies in no file")
        if (path := paths[file][1]) not in self._files:
            self._files[path] = self._folder.use(os.fsdecode(path))
        return Value(self._files[path], offset, size)

    def _visit(self, node: _Node, body: _Body) -> list[_Node]:
        """Notes a leaf's values, or returns another node's children."""
        if body.take(1)[0] != node.height:
            raise DataLossError("a node is not at its height")
        paths, count = self._paths(body, node.base), self._count(body)
        lengths = self._lengths(body, count)
        shared = body.column(count) if node.height else []
        keys = self._names(body, lengths, node.prefix)
        if not node.height:
            self._note(node, body, paths, keys)
            return []
        places = zip(body.column(count), body.column(count), body.column(count), strict=True)
        start, height = len(node.prefix), node.height - 1
        return [
            _Node(self._place(paths, *place), height, paths[place[0]][0], key[: start + length])
            for place, key, length in zip(places, keys, shared, strict=True)
        ]

    def _note(
        self, node: _Node, body: _Body, paths: list[tuple[bytes, bytes]], keys: list[bytes]
    ) -> None:
        sizes, are_apart = body.column(len(keys)), body.column(len(keys))
        apart = list(itertools.compress(sizes, are_apart))
        places = zip(body.column(len(apart)), body.column(len(apart)), apart, strict=True)
        values, count = self._values, len(self._values) + len(keys)
        for key, size, is_apart in zip(keys, sizes, are_apart, strict=True):
            values[key.decode(errors="surrogateescape")] = (
                self._place(paths, *next(places))
                if is_apart
                else Value(node.place.file, 0, size, body.take(size))
            )
        if len(values) < count:
            raise DataLossError("a key occurs twice")


def _damaged(error: DataLossError, file: str) -> DataLossError:
    return DataLossError(f"this OCDBT index is damaged: {error.message}; copy it again", file)
