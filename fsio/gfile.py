"""A stand-in for `tf.io.gfile`, with the same signatures and results and `fsio.Error`s.

It differs where TensorFlow loses data or hides a failure; docs/filesystems.md lists each case.
"""

import contextlib
import io
import logging
import os
import posixpath
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

from fsio import directories, moving, patterns, registry, store, streams, uris
from fsio.authors import Authors, is_cut_short, watch_exits
from fsio.characters import CharacterReader
from fsio.errors import (
    AlreadyExistsError,
    Error,
    InvalidArgumentError,
    NotDirectoryError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    UnimplementedError,
    redacted,
)

__all__ = [
    "FileStatistics",
    "GFile",
    "copy",
    "exists",
    "get_registered_schemes",
    "glob",
    "isdir",
    "join",
    "listdir",
    "makedirs",
    "mkdir",
    "remove",
    "rename",
    "rmtree",
    "stat",
    "walk",
]

Path = str | bytes | os.PathLike[str]

_log = logging.getLogger("fsio")


class FileStatistics(NamedTuple):
    """What `stat` returns."""

    length: int
    is_directory: bool
    mtime_nsec: int


class GFile:
    """A file that is opened by its first read or write. Sizes and positions count bytes.

    What is written shows at `flush` or `close`. An exception inside `with` drops the rest.
    """

    def __init__(self, name: Path, mode: str = "r", encoding: str = "utf-8") -> None:
        self.name = name
        self.mode = mode
        self.closed = False
        self._uri = _uri(name)
        self._encoding = encoding
        self._is_binary = "b" in mode
        self._access = mode.replace("b", "")
        if self._access not in ("r", "w", "a", "r+", "w+", "a+"):
            raise InvalidArgumentError(f"mode {mode!r} is not r, w, a, r+, w+ or a+", self._uri)
        self._reader: io.BufferedReader | None = None
        self._writer: streams.FileWriter | None = None
        self._appends = "a" in mode
        self._characters: CharacterReader | None = None
        self._manager = 0  # The process whose `with` block has the file, and alone publishes it.
        self._cancel_drop: Callable[[], object] = lambda: None
        self._authors = Authors()
        if self._access != "r":
            self._authors.note(sys._getframe(1))

    def read(self, n: int = -1) -> str | bytes:
        """Returns `n` bytes, or all that remain. Text runs on to the end of its last character."""
        reader = self._reader or self._open_reader()
        if n < -1:
            raise InvalidArgumentError(f"cannot read {n} bytes", self._uri)
        return reader.read(n) if self._is_binary else self._text(reader).read(n)

    def readline(self) -> str | bytes:
        """Returns the next line with its newline and, as in TensorFlow, no carriage returns."""
        reader = self._reader or self._open_reader()
        if self._is_binary or self._encoding == "utf-8":
            line = reader.readline().replace(b"\r", b"")
            return line if self._is_binary else line.decode()
        return self._text(reader).readline().replace("\r", "")

    def readlines(self) -> list[str | bytes]:
        """Returns the remaining lines."""
        return list(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str | bytes:
        if line := self.readline():
            return line
        raise StopIteration

    next = __next__

    def seek(self, offset: int | None = None, whence: int = 0, position: int | None = None) -> None:
        """Moves the read position, which cannot pass the end. `position` is `offset`'s old name."""
        reader = self._reader or self._open_reader()
        given = [value for value in (offset, position) if value is not None]
        if len(given) != 1:
            raise TypeError("seek() takes one of offset and position")
        if whence not in (0, 1, 2):
            raise InvalidArgumentError(f"whence is 0, 1 or 2, not {whence}", self._uri)
        target = given[0] + (self.size() if whence == 2 else reader.tell() if whence else 0)
        if target < 0:
            raise InvalidArgumentError(f"cannot seek to {target}", self._uri)
        if self._characters is not None and target != reader.tell():
            self._characters = None
        if target > self._size_at_open and target > (size := self.size()):
            reader.seek(size)
            raise OutOfRangeError(f"cannot seek to {target}: the file ends at {size}", self._uri)
        reader.seek(target)

    def tell(self) -> int:
        """Returns the read position or, if the file is only for writing, the write position."""
        if self._access in ("w", "a"):
            return (self._writer or self._open_writer()).tell()
        return (self._reader or self._open_reader()).tell()

    def seekable(self) -> bool:
        """Returns True."""
        return True

    def fileno(self) -> int:
        """Raises `io.UnsupportedOperation`."""
        raise io.UnsupportedOperation("a GFile has no file descriptor")

    def size(self) -> int:
        """Returns the size of the file in the store."""
        return stat(self._uri).length

    def write(self, file_content: str | bytes | bytearray | memoryview) -> None:
        """Writes text or bytes, whatever the mode."""
        writer = self._writer or self._open_writer()
        if isinstance(file_content, str):
            file_content = self._encode(file_content, writer)
        if not self._manager:
            self._authors.note(sys._getframe(1))
        writer.write(file_content)

    def flush(self) -> None:
        """Makes all that has been written visible to readers."""
        if self._writer is not None and self._appends:
            self._writer.flush()
        elif self._writer is not None:
            self._close_writer(self._writer)

    def close(self) -> None:
        """Publishes what has been written."""
        self._close_reader()
        if self._writer is None and not self.closed and "r" not in self._access:
            self._open_writer()
        self.closed = True
        self._stop_watching()
        if self._writer is not None:
            self._close_writer(self._writer)

    def __enter__(self) -> Self:
        self._manager = os.getpid()
        self._stop_watching()
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if is_cut_short(failure, self._manager):
            self.closed = True
            if self._writer is not None:
                self._writer.discard()
                self._writer = None
        self.close()
        self._manager = 0

    def _stop_watching(self) -> None:
        self._cancel_drop()
        self._authors.forget()

    def _text(self, reader: io.BufferedReader) -> CharacterReader:
        self._characters = self._characters or CharacterReader(reader, self._encoding)
        return self._characters

    def _encode(self, text: str, writer: streams.FileWriter) -> bytes:
        """A byte order mark is due only at the start of the file."""
        data = text.encode(self._encoding)
        return data.removeprefix("".encode(self._encoding)) if writer.tell() else data

    def _open_reader(self) -> io.BufferedReader:
        if self._access in ("w", "a"):
            raise PermissionDeniedError("the file is not open for reading", self._uri)
        self._reader = streams.open(self._uri, "rb")
        self._size_at_open = self._reader.seek(0, io.SEEK_END)
        self._reader.seek(0)
        return self._reader

    def _close_reader(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader = self._characters = None

    def _open_writer(self) -> streams.FileWriter:
        if self._access == "r":
            raise PermissionDeniedError("the file is not open for writing", self._uri)
        self._appends |= self.closed
        if self._access == "r+" and not self._appends and exists(self._uri) and self.size():
            message = "a write in mode 'r+' would drop the old content; use 'w' or 'a'"
            raise UnimplementedError(message, self._uri)
        self._uri = uris.anchored(self._uri)  # Each flush opens it anew.
        self._writer = streams.open(self._uri, "ab" if self._appends else "wb")
        if not self._manager:
            watch_exits()
            facts = weakref.ref(self), self._writer, self._authors, os.getpid()
            self._cancel_drop = weakref.finalize(self, _close_dropped, *facts).detach
        return self._writer

    def _close_writer(self, writer: streams.FileWriter) -> None:
        self._cancel_drop()
        writer.close()  # If this fails the writer stays, and refuses whatever would follow the gap.
        self._writer = None
        self._appends = True


def _close_dropped(
    file: "weakref.ref[GFile]", writer: streams.FileWriter, authors: Authors, owner: int
) -> None:
    """`GFile(path, "w").write(text)` is idiomatic, so a dropped file closes, if it is whole."""
    is_finished = authors.finished(at_exit=file() is not None)
    authors.forget()
    if os.getpid() != owner:
        writer.discard()
    elif is_finished:
        writer.close()
    else:
        writer.discard()
        _log.warning("Dropped the writes to %s: its writer did not finish", redacted(writer.name))


def _uri(path: Path) -> str:
    return uris.text(os.fsdecode(path))


def exists(path: Path) -> bool:
    """Says whether there is such a file or directory."""
    return directories.exists(_uri(path))


def isdir(path: Path) -> bool:
    """Says whether there is such a directory. A denied or failed request raises."""
    try:
        return directories.isdir(_uri(path))
    except (InvalidArgumentError, UnimplementedError):
        return False


def stat(path: Path) -> FileStatistics:
    """Describes a file or directory."""
    found = directories.stat(_uri(path))
    return FileStatistics(found.size, found.is_dir, found.mtime_ns)


def listdir(path: Path) -> list[str]:
    """Returns the bare names in a directory."""
    try:
        return directories.listdir(_uri(path))
    except (NotDirectoryError, UnimplementedError) as error:
        raise NotFoundError(f"no directory to list: {error.message}", _uri(path)) from error


def walk(
    top: Path, topdown: bool = True, onerror: Callable[[Error], object] | None = None
) -> Iterator[directories.Level]:
    """Yields `(directory, folder names, file names)`, entering links. A missing tree is empty."""
    directory = _uri(top)
    try:
        found = directories.children(directory)
    except (NotFoundError, NotDirectoryError, UnimplementedError) as error:
        if onerror is not None:
            onerror(NotFoundError(f"no directory to list: {error.message}", directory))
        return
    folders = sorted(entry.name for entry in found if entry.is_dir)
    level = directory, folders, sorted(entry.name for entry in found if not entry.is_dir)
    if topdown:
        yield level
    for folder in folders:
        yield from walk(directories.inside(directory, folder), topdown, onerror)
    if not topdown:
        yield level


def glob(pattern: Path | Iterable[Path]) -> list[str]:
    """Returns the paths that match a pattern, or each of several, past unreadable folders."""
    if not isinstance(pattern, str | bytes | os.PathLike):
        return [path for single in pattern for path in glob(single)]
    text = _uri(pattern)
    fixed, *wild = re.split(r"[*?[\\]", text, maxsplit=1)
    if wild:  # TensorFlow ignores a trailing slash, and spells the current directory out.
        text = text.rstrip("/") if "/" in fixed else f"./{text.rstrip('/')}"
    is_local = store.capabilities(text).local  # Elsewhere a denial may be a lapsed login.
    return patterns.matches(text, (PermissionDeniedError,) if is_local else ())


def join(path: Path, *paths: Path) -> str:
    """Joins names as `os.path.join` does, but always with `/` in a URI."""
    first, *rest = map(os.fsdecode, (path, *paths))
    return posixpath.join(first, *rest) if "://" in first[1:] else os.path.join(first, *rest)


def mkdir(path: Path) -> None:
    """Creates one directory. The name may be taken already."""
    if path:
        with contextlib.suppress(AlreadyExistsError):
            directories.mkdir(_uri(path))


def makedirs(path: Path) -> None:
    """Creates a directory and its missing parents."""
    if path:
        directories.makedirs(_uri(path))


def remove(path: Path) -> None:
    """Deletes one file."""
    directories.remove(_uri(path))


def rmtree(path: Path) -> None:
    """Deletes a file, or a directory and all that it holds."""
    try:
        directories.rmtree(_uri(path))
    except NotDirectoryError as error:
        raise NotFoundError("a parent of this path is a file", _uri(path)) from error


def copy(src: Path, dst: Path, overwrite: bool = False) -> None:
    """Copies one file."""
    _check_free(_uri(dst), overwrite)
    moving.copy(_uri(src), _uri(dst), overwrite)


def rename(src: Path, dst: Path, overwrite: bool = False) -> None:
    """Moves a file or a directory."""
    _check_free(_uri(dst), overwrite)
    moving.rename(_uri(src), _uri(dst), overwrite)


def _check_free(target: str, overwrite: bool) -> None:
    """TensorFlow reports a taken target ahead of any other fault."""
    if not overwrite and store.find(target):
        raise AlreadyExistsError("this already exists; pass overwrite=True to replace it", target)


def get_registered_schemes() -> list[str]:
    """Lists the schemes that have a plugin. The empty one is for plain paths."""
    return ["", *registry.schemes()]
