"""`memory://`: a tree of real directories that lasts as long as the process."""

import itertools
import os
import posixpath
import threading
import time
from collections.abc import Iterator, Sequence

from fsio.errors import (
    AbortedError,
    AlreadyExistsError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    IsDirectoryError,
    NotDirectoryError,
    NotFoundError,
)
from fsio.plugin import (
    MIB,
    Bytes,
    Capabilities,
    Entry,
    FileSystem,
    Reader,
    Stat,
    Tuning,
    Upload,
    WriteOptions,
)

_versions = itertools.count()
_lock = threading.RLock()


class _File:
    """Content only ever grows in place, so a reader pins it by remembering the size."""

    def __init__(self, content: bytearray) -> None:
        self.content = content
        self.touch()

    def touch(self) -> None:
        self.stat = Stat(len(self.content), False, time.time_ns(), str(next(_versions)))


class _Directory(dict[str, "_File | _Directory"]):
    stat = Stat(0, is_dir=True)


# Not on the instance, which is built anew after a fork.
_root = _Directory()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class MemoryFileSystem(FileSystem):
    """Behaves as a local disk does. A forked child starts with a copy of the content."""

    capabilities = Capabilities(
        directories=True, atomic_rename=True, append=True, conditional_writes=True
    )
    tuning = Tuning(concurrency=2, read_gap=16 * 1024, part_size=MIB)

    def stat(self, path: str) -> Stat:
        return _lookup(_names(path)).stat

    def list(self, path: str, prefix: str = "") -> Iterator[Entry]:
        with _lock:
            children = tuple(_directory(_names(path)).items())
        for name, child in children:
            if name.startswith(prefix):
                yield Entry(name, child.stat.is_dir, stat=child.stat)

    def open(self, path: str) -> Reader:
        return _MemoryReader(_file(path))

    def upload(self, path: str, options: WriteOptions) -> Upload:
        _writable_slot(path, options)
        return _MemoryUpload(path, options)

    def delete(self, paths: Sequence[str]) -> dict[str, Error]:
        failures = {}
        for path in paths:
            try:
                with _lock:
                    _file(path)
                    parent, name = _slot(path)
                    del parent[name]
            except Error as error:
                failures[path] = error
        return failures

    def mkdir(self, path: str) -> None:
        with _lock:
            if not _names(path):
                raise AlreadyExistsError("the name is taken")
            parent, name = _slot(path)
            if name in parent:
                raise AlreadyExistsError("the name is taken")
            parent[name] = _Directory()

    def rmdir(self, path: str) -> None:
        with _lock:
            if _directory(_names(path)):
                raise FailedPreconditionError("the directory is not empty")
            parent, name = _slot(path)
            del parent[name]

    def rename(self, source: str, target: str, overwrite: bool) -> None:
        with _lock:
            moved = _lookup(_names(source))
            (old_parent, old_name), (parent, name) = _slot(source), _slot(target)
            replaced = parent.get(name)
            if replaced is not None and not overwrite:
                raise AlreadyExistsError("the target exists")
            if replaced is moved:
                return
            if _names(target)[: len(_names(source))] == _names(source):
                raise InvalidArgumentError("a directory cannot be moved into itself")
            if replaced is not None and isinstance(moved, _File):
                _file(target)
            elif replaced is not None:
                self.rmdir(target)
            parent[name] = old_parent.pop(old_name)

    def append(self, path: str, data: Bytes) -> None:
        with _lock:
            parent, name = _writable_slot(path, WriteOptions())
            parent.setdefault(name, _File(bytearray()))
            file = _file(path)
            file.content += data
            file.touch()


class _MemoryReader(Reader):
    def __init__(self, file: _File) -> None:
        self._file = file
        self.stat = file.stat

    def readinto(self, offset: int, buffer: memoryview) -> int:
        count = max(0, min(len(buffer), self.stat.size - offset))
        with _lock, memoryview(self._file.content) as content:
            buffer[:count] = content[offset : offset + count]
        return count


class _MemoryUpload(Upload):
    def __init__(self, path: str, options: WriteOptions) -> None:
        self._path = path
        self._options = options
        self._parts: dict[int, bytes] = {}

    def write(self, index: int, offset: int, data: Sequence[Bytes]) -> None:
        self._parts[index] = b"".join(data)

    def commit(self) -> None:
        content = bytearray().join(part for _, part in sorted(self._parts.items()))
        with _lock:
            parent, name = _writable_slot(self._path, self._options)
            parent[name] = _File(content)
        self._parts.clear()

    def abort(self) -> None:
        self._parts.clear()


def _names(path: str) -> list[str]:
    return [name for name in posixpath.normpath(f"/{path}").split("/") if name]


def _lookup(names: list[str]) -> _File | _Directory:
    node: _File | _Directory | None = _root
    for name in names:
        if not isinstance(node, _Directory):
            raise NotDirectoryError("a parent of this path is a file")
        node = node.get(name)
        if node is None:
            break
    if node is None:
        raise NotFoundError("no such file or directory")
    return node


def _directory(names: list[str]) -> _Directory:
    node = _lookup(names)
    if not isinstance(node, _Directory):
        raise NotDirectoryError("this, or a parent of it, is a file")
    return node


def _file(path: str) -> _File:
    node = _lookup(_names(path))
    if not isinstance(node, _File):
        raise IsDirectoryError("this is a directory, and a file is needed")
    return node


def _slot(path: str) -> tuple[_Directory, str]:
    """Returns the parent directory of `path`, and its name there."""
    names = _names(path)
    if not names:
        raise IsDirectoryError("this is the root directory")
    return _directory(names[:-1]), names[-1]


def _writable_slot(path: str, options: WriteOptions) -> tuple[_Directory, str]:
    parent, name = _slot(path)
    old = parent.get(name)
    if isinstance(old, _Directory) or path.endswith("/"):
        raise IsDirectoryError("this is a directory, and a file is needed")
    if options.create_only and old is not None:
        raise AlreadyExistsError("this file already exists")
    if options.if_version is not None and (old is None or old.stat.version != options.if_version):
        raise AbortedError("another writer changed this file first")
    return parent, name
