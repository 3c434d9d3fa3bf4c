"""`fsio.open`: the standard io objects, over any URI."""

import io
import os
import threading
import warnings
from typing import TYPE_CHECKING, BinaryIO, Literal, NoReturn, cast, overload

from fsio import store, uris
from fsio.authors import is_cut_short
from fsio.buffers import flat_view
from fsio.errors import (
    AbortedError,
    AlreadyExistsError,
    InvalidArgumentError,
    UnimplementedError,
    redacted,
)
from fsio.plugin import WriteOptions
from fsio.reading import RandomAccessFile
from fsio.uris import UriLike
from fsio.writing import Addition, Replacement

if TYPE_CHECKING:
    from _typeshed import OpenTextMode, ReadableBuffer, WriteableBuffer

_READ_BUFFER = 16 * 1024


class _Cursor(io.RawIOBase):
    """A position in a random-access file."""

    mode = "rb"
    closed = False  # The io classes ask before each line, and the inherited property is slow.

    def __init__(self, file: RandomAccessFile) -> None:
        self.name = file.uri
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        count = self._file.fill(self._position, flat_view(buffer))
        self._position += count
        return count

    def readall(self) -> bytes:
        data = self._file.read_up_to(self._position)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        if whence not in origins or origins[whence] + offset < 0:
            raise _BadSeekError(f"cannot seek to {offset} with whence {whence}", self.name)
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        if self.closed:
            raise InvalidArgumentError("I/O operation on closed file", self.name)
        return self._position

    def close(self) -> None:
        self.closed = True
        self._file.close()


class _BadSeekError(InvalidArgumentError, OSError):
    """Also an OSError, as `zipfile` and others expect when they probe a short file."""


class FileWriter(io.BufferedIOBase):
    """A file being written. Only a clean `close` publishes it."""

    def __init__(self, uri: str, mode: str, sink: Replacement | Addition, position: int) -> None:
        self.name = uri
        self.mode = mode
        self._sink: Replacement | Addition | None = sink
        self._position = position
        self._claims_seeking = False
        self._lock = threading.RLock()
        self._owner = os.getpid()

    def writable(self) -> bool:
        """Returns True."""
        return True

    def seekable(self) -> bool:
        """Returns False: a stream cannot go back."""
        return self._claims_seeking

    def tell(self) -> int:
        """Returns the size that the file would have if it were closed now."""
        return self._position

    def write(self, data: "ReadableBuffer") -> int:
        """Writes all of `data`, and returns its size in bytes."""
        flat = data if type(data) is bytes else flat_view(data)
        with self._lock:
            try:
                (self._sink or self._refuse()).write(flat)
            except BaseException:
                self._fail()
                raise
            self._position += len(flat)
        return len(flat)

    def flush(self) -> None:
        """Publishes appended bytes, and feeds a pipe. A replaced file shows only on `close`."""
        if self.closed:
            self._refuse()
        with self._lock:
            try:
                if self._sink is not None:
                    self._sink.flush()
            except BaseException:
                self._fail()
                raise

    def close(self) -> None:
        """Publishes the file. Raises, and leaves the old content, if any write has failed."""
        with self._lock:
            try:
                if not self.closed:
                    (self._sink or self._refuse()).commit()
                self._sink = None
            finally:
                self.discard()

    def discard(self) -> None:
        """Closes the file without publishing it."""
        try:
            self._fail()
        finally:
            super().close()

    def _fail(self) -> None:
        sink, self._sink = self._sink, None
        if sink is not None:
            sink.abort()

    def _refuse(self) -> NoReturn:
        if self.closed:
            raise InvalidArgumentError("I/O operation on closed file", self.name)
        raise AbortedError("an earlier write failed, so the file was left as it was", self.name)

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if is_cut_short(failure, self._owner):
            self.discard()
        self.close()

    def __del__(self) -> None:
        """Does not close, as io objects do: the sink's own finalizer aborts its upload."""
        if not self.closed:
            message = f"{redacted(self.name)!r} was never closed, so what was written is dropped"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class TextFileWriter(io.TextIOWrapper):
    """A `FileWriter` that takes text."""

    def __init__(
        self, file: FileWriter, encoding: str, errors: str | None, newline: str | None
    ) -> None:
        # Only for a file that can seek does the wrapper work out whether a byte order mark is due.
        file._claims_seeking = True
        self._file = file
        super().__init__(cast(BinaryIO, file), encoding, errors, newline)
        file._claims_seeking = False

    def seekable(self) -> bool:
        """Returns False: a stream cannot go back."""
        return False

    def discard(self) -> None:
        """Closes the file without publishing it."""
        self._file.discard()

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if is_cut_short(failure, self._file._owner):
            self.discard()
        self.close()

    def __del__(self) -> None:
        """Does not close, as io objects do."""


@overload
def open(uri: UriLike, mode: Literal["rb", "br"], buffering: int = -1) -> io.BufferedReader: ...
@overload
def open(
    uri: UriLike, mode: Literal["wb", "ab", "xb"], buffering: int = -1, *, durable: bool = False
) -> FileWriter: ...
@overload
def open(
    uri: UriLike,
    mode: "OpenTextMode" = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    *,
    durable: bool = False,
) -> io.TextIOWrapper: ...
@overload
def open(uri: UriLike, mode: str, buffering: int = -1) -> io.IOBase: ...
def open(
    uri: UriLike,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    *,
    durable: bool = False,
) -> io.IOBase:
    """Opens a file as built-in `open` does, in mode `r`, `w`, `a` or `x`, with `b` for bytes.

    Text is UTF-8 unless `encoding` says otherwise. A written file appears whole on a clean close;
    after an exception inside `with`, or if it is never closed, the old content stays. An exit with
    the status 0 is no exception. With `durable`, a closed file survives a power cut.
    """
    name = uris.text(uri)
    action = mode.replace("b" if "b" in mode else "t", "", 1)
    if action not in ("r", "w", "a", "x"):
        raise InvalidArgumentError(f"mode {mode!r} is not r, w, a or x, with b or t at most", name)
    if durable and action not in ("w", "x"):
        raise InvalidArgumentError("durable=True is for the modes w and x", name)
    if "b" in mode:
        if (encoding, errors, newline) != (None, None, None):
            raise InvalidArgumentError("binary mode takes no encoding, errors or newline", name)
        if action == "r":
            return _open_reader(name, buffering)
        return _open_writer(name, action, durable)
    encoding = encoding or "utf-8"
    io.TextIOWrapper(io.BytesIO(), encoding, errors, newline)  # Bad arguments fail before any I/O.
    text: io.TextIOWrapper
    if action == "r":
        text = io.TextIOWrapper(_open_reader(name, buffering), encoding, errors, newline)
    else:
        text = TextFileWriter(_open_writer(name, action, durable), encoding, errors, newline)
        text.reconfigure(line_buffering=buffering == 1)
    vars(text)["mode"] = mode
    return text


def _open_reader(uri: str, buffering: int) -> io.BufferedReader:
    size = buffering if buffering > 1 else _READ_BUFFER
    return io.BufferedReader(_Cursor(RandomAccessFile(uri)), size)


def _open_writer(uri: str, action: str, durable: bool) -> FileWriter:
    if not store.capabilities(uri).writable:
        raise UnimplementedError("this scheme is read-only", uri)
    if action == "a" and not _is_pipe_or_device(uri):
        addition = Addition(uri)
        return FileWriter(uri, "ab", addition, addition.old_size)
    if action == "x" and store.find(uri):
        raise AlreadyExistsError("this file already exists", uri)
    options = WriteOptions(create_only=action == "x", durable=durable)
    return FileWriter(uri, f"{action}b", Replacement(uri, options), 0)


def _is_pipe_or_device(uri: str) -> bool:
    """An append closes its file after each flush, which a pipe's reader would take for the end."""
    found = store.find(uri) if store.capabilities(uri).local else None
    return found is not None and not found.is_dir and found.mode is None
