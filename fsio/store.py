"""The plugins' primitives, addressed by URI, with errors that name the file."""

import contextlib
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from fsio import uris
from fsio.errors import AlreadyExistsError, Error, NotDirectoryError, NotFoundError, from_os_error
from fsio.plugin import Bytes, Capabilities, Entry, Reader, Stat, Tuning, Upload, WriteOptions
from fsio.registry import resolve

T = TypeVar("T")


def _call(uri: str, primitive: Callable[..., T], *arguments: object) -> T:
    try:
        return primitive(*arguments)
    except Error as error:
        error.uri = error.uri or uri
        raise
    except OSError as error:
        raise from_os_error(error, uri) from error


def capabilities(uri: str) -> Capabilities:
    """Returns what the store of `uri` can do."""
    return resolve(uri)[0].capabilities


def tuning(uri: str) -> Tuning:
    """Returns how to cut transfers for the store of `uri`."""
    return resolve(uri)[0].tuning


def stat(uri: str) -> Stat:
    """Describes a file or directory, never from a cache."""
    filesystem, path = resolve(uri)
    return _call(uri, filesystem.stat, path)


def entries(uri: str, prefix: str = "") -> list[Entry]:
    """Lists the children of a directory whose names start with `prefix`."""
    filesystem, path = resolve(uri)
    return _call(uri, lambda: list(filesystem.list(path, prefix)))


def open_reader(uri: str) -> Reader:
    """Pins the current version of a file for unbuffered reads."""
    filesystem, path = resolve(uri)
    return _Reader(uri, _call(uri, filesystem.open, path))


def put(uri: str, data: Sequence[Bytes], options: WriteOptions) -> None:
    """Writes a whole file in one request."""
    filesystem, path = resolve(uri)
    _call(uri, filesystem.put, path, data, options)


@contextlib.contextmanager
def uploading(uri: str, options: WriteOptions) -> Iterator[Upload]:
    """Gives an upload that commits when the block ends, and aborts on any exception."""
    filesystem, path = resolve(uri)
    upload = _Upload(uri, _call(uri, filesystem.upload, path, options))
    try:
        yield upload
        upload.commit()
    except BaseException:
        with contextlib.suppress(Error):
            upload.abort()
        raise


def delete(files: Sequence[str]) -> dict[str, Error]:
    """Deletes files of one store, and returns the failures by URI. A missing file is not one."""
    if not files:
        return {}
    filesystem, _ = resolve(files[0])
    by_path = {uris.parse(uri)[1]: uri for uri in files}
    failures = _call(files[0], filesystem.delete, list(by_path))
    for path, error in failures.items():
        error.uri = by_path[path]
    return {by_path[p]: e for p, e in failures.items() if not isinstance(e, NotFoundError)}


def make_parents(uri: str) -> None:
    """Creates the directories above `uri`, on stores where a write needs them."""
    parent = uris.split(uri)[0]
    filesystem, path = resolve(parent)
    if not filesystem.capabilities.directories:
        return
    try:
        if not stat(parent).is_dir:
            raise NotDirectoryError("this is a file, so nothing can be put inside it", parent)
    except NotFoundError:
        if parent == uri:
            raise
        make_parents(parent)
        with contextlib.suppress(AlreadyExistsError):
            _call(parent, filesystem.mkdir, path)


class _Reader(Reader):
    def __init__(self, uri: str, inner: Reader) -> None:
        self._uri = uri
        self._inner = inner
        self.stat = inner.stat

    def readinto(self, offset: int, buffer: memoryview) -> int:
        return _call(self._uri, self._inner.readinto, offset, buffer)

    def map(self) -> mmap.mmap | None:
        return _call(self._uri, self._inner.map)

    def close(self) -> None:
        self._inner.close()


class _Upload(Upload):
    def __init__(self, uri: str, inner: Upload) -> None:
        self._uri = uri
        self._inner = inner

    def write(self, index: int, offset: int, data: Sequence[Bytes]) -> None:
        _call(self._uri, self._inner.write, index, offset, data)

    def commit(self) -> None:
        _call(self._uri, self._inner.commit)

    def abort(self) -> None:
        _call(self._uri, self._inner.abort)
