"""The plugins' primitives, addressed by URI: retried, counted, and with errors that name the file.

Nothing here is buffered or cached.
"""

import contextlib
import dataclasses
import functools
import itertools
import mmap
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import TypeVar

from fsio import caches, parallel, retry, uris
from fsio.buffers import allocate
from fsio.errors import (
    AbortedError,
    AlreadyExistsError,
    DeadlineExceededError,
    Error,
    NotDirectoryError,
    NotFoundError,
    UnavailableError,
    UnimplementedError,
    from_os_error,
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
from fsio.progress import Meter, Progress
from fsio.registry import resolve

T = TypeVar("T")

_RELAY_BYTES = 128 * MIB
_MOST_RESTARTS = 100
_PASSING = (UnavailableError, DeadlineExceededError)


def _attempt(filesystem: FileSystem, uri: str, primitive: Callable[..., T], *given: object) -> T:
    if not filesystem.counts_requests:
        filesystem.counters.add("requests")
    return _translated(uri, primitive, *given)


def _translated(uri: str, primitive: Callable[..., T], *given: object) -> T:
    try:
        return primitive(*given)
    except Error as error:
        error.uri = error.uri or uri
        raise
    except OSError as error:
        raise from_os_error(error, uri) from error


def _call(filesystem: FileSystem, uri: str, primitive: Callable[..., T], *given: object) -> T:
    attempt = functools.partial(_attempt, filesystem, uri, primitive, *given)
    return retry.call(
        attempt, lambda: filesystem.counters.add("retries"), filesystem.retry_deadline
    )


def _change(uri: str, primitive: Callable[[], None], done: type[Error]) -> None:
    """Calls a primitive that fails with `done` if an earlier attempt only lost its reply."""
    filesystem = resolve(uri)[0]
    attempts = itertools.count()

    def attempt() -> None:
        with contextlib.suppress(done) if next(attempts) else contextlib.nullcontext():
            primitive()

    with caches.changing():
        _call(filesystem, uri, attempt)


def capabilities(uri: str) -> Capabilities:
    """Returns what the plugin of `uri` can do, where the mount or the server allows."""
    return resolve(uri)[0].capabilities


def capabilities_at(uri: str) -> Capabilities:
    """Returns what is known to hold for the file `uri`. Only for writers: finding out may write."""
    filesystem, path = resolve(uri)
    return _translated(uri, filesystem.capabilities_at, path)


def retries(uri: str) -> int:
    """Returns a count that rises whenever a request to the store of `uri` is sent again."""
    return resolve(uri)[0].counters.totals["retries"]


def tuning(uri: str) -> Tuning:
    """Returns how to cut transfers for the store of `uri`."""
    return resolve(uri)[0].tuning


def is_same_name(a: str, b: str) -> bool:
    """Whether two URIs spell one name, as `model` and `./model` do. Links are not followed."""
    (filesystem, path), (other, other_path) = resolve(a), resolve(b)
    if filesystem.capabilities.directories:
        return filesystem is other and PurePosixPath(path) == PurePosixPath(other_path)
    return filesystem is other and path == other_path


def pinned(uri: str) -> str:
    """Returns a URI under which all files are of one revision, if the store has revisions."""
    filesystem, path = resolve(uri)
    if type(filesystem).pin is FileSystem.pin:
        return uri
    return uri.removesuffix(path) + _call(filesystem, uri, filesystem.pin, path)


def stat(uri: str) -> Stat:
    """Describes a file or directory, never from a cache."""
    filesystem, path = resolve(uri)
    return _call(filesystem, uri, filesystem.stat, path)


def find(uri: str) -> Stat | None:
    """Describes a file or directory, or returns None if the store says that there is none."""
    try:
        return stat(uri)
    except (NotFoundError, NotDirectoryError):
        return None


def entries(uri: str, prefix: str = "") -> list[Entry]:
    """Lists the children of a directory whose names start with `prefix`."""
    filesystem, path = resolve(uri)
    return _call(filesystem, uri, lambda: list(filesystem.list(path, prefix)))


def flat_entries(uri: str, prefix: str = "", limit: int | None = None) -> list[Entry] | None:
    """Lists a whole tree at once. Returns None if the store cannot, or has more than `limit`."""
    filesystem, path = resolve(uri)
    if type(filesystem).list_tree is FileSystem.list_tree:
        return None
    found = _call(
        filesystem, uri, lambda: list(itertools.islice(filesystem.list_tree(path, prefix), limit))
    )
    return None if len(found) == limit else found


def open_reader(uri: str) -> Reader:
    """Pins the current version of a file for unbuffered reads."""
    filesystem, path = resolve(uri)
    return _Reader(filesystem, uri, _call(filesystem, uri, filesystem.open, path))


def read_small(uri: str, limit: int, cut: bool = False) -> tuple[Stat, bytes]:
    """Reads a file that others replace, starting again if they do.

    Of one over `limit` bytes it returns nothing, or with `cut` that many.
    """

    def attempt() -> tuple[Stat, bytes]:
        with open_reader(uri) as reader:
            size = reader.stat.size
            content = bytearray(size if size <= limit else limit * cut)
            if content:  # A pipe has no size, and would never answer.
                reader.readinto(0, memoryview(content))
        return reader.stat, bytes(content)

    for _ in range(_MOST_RESTARTS):
        with contextlib.suppress(AbortedError):
            return attempt()
    return attempt()


def put(uri: str, data: Sequence[Bytes], options: WriteOptions) -> None:
    """Writes a whole file in one request."""
    filesystem, path = resolve(uri)
    with caches.changing():
        _call(filesystem, uri, filesystem.put, path, data, options)
    filesystem.counters.add("bytes_written", sum(map(len, data)))


def append(uri: str, data: Bytes) -> None:
    """Extends a file in place. There is one attempt, as a second could add the bytes twice."""
    filesystem, path = resolve(uri)
    with caches.changing():
        _attempt(filesystem, uri, filesystem.append, path, data)
    filesystem.counters.add("bytes_written", len(data))


def start_upload(uri: str, options: WriteOptions) -> Upload:
    """Starts an upload that the caller must commit or abort."""
    filesystem, path = resolve(uri)
    return _Upload(filesystem, uri, _call(filesystem, uri, filesystem.upload, path, options))


@contextlib.contextmanager
def uploading(uri: str, options: WriteOptions) -> Iterator[Upload]:
    """Gives an upload that commits when the block ends, and aborts on any exception."""
    upload = start_upload(uri, options)
    try:
        yield upload
        upload.commit()
    except BaseException:
        with contextlib.suppress(Error):
            upload.abort()
        raise


def part_size(uri: str, size: int) -> int:
    """Returns the size of part that fits a file of `size` bytes into the store's limit on parts."""
    limits = tuning(uri)
    return max(limits.part_size, -(-size // limits.max_parts))


def delete(files: Sequence[str], missing_ok: bool = True) -> dict[str, Error]:
    """Deletes files of one store, and returns the failures by URI.

    Without `missing_ok`, a missing file is a failure on the stores that notice it.
    """
    if not files:
        return {}
    filesystem, _ = resolve(files[0])
    by_path = {uris.parse(uri)[1]: uri for uri in files}
    pending = list(by_path)
    failures: dict[str, Error] = {}

    def attempt() -> None:
        nonlocal missing_ok
        excused = NotFoundError if missing_ok else ()
        missing_ok = True  # If this attempt loses its reply, the next finds nothing.
        failed = filesystem.delete(pending)
        for path in pending:
            failures.pop(by_path[path], None)
        for path, error in failed.items():
            error.uri = by_path[path]
            if not isinstance(error, excused):
                failures[error.uri] = error
        pending[:] = [path for path, error in failed.items() if isinstance(error, _PASSING)]
        if pending:
            raise failed[pending[0]]

    with caches.changing():
        try:
            _call(filesystem, files[0], attempt)
        except _PASSING as error:
            if error not in failures.values():
                raise
    return failures


def mkdir(uri: str) -> None:
    """Creates one directory."""
    filesystem, path = resolve(uri)
    _change(uri, lambda: filesystem.mkdir(path), done=AlreadyExistsError)


def rmdir(uri: str) -> None:
    """Removes one empty directory."""
    filesystem, path = resolve(uri)
    _change(uri, lambda: filesystem.rmdir(path), done=NotFoundError)


def make_parents(uri: str) -> None:
    """Creates the directories above `uri`, on stores where a write needs them."""
    parent = uris.split(uri)[0]
    if not capabilities(parent).directories:
        return
    try:
        if not stat(parent).is_dir:
            raise NotDirectoryError("this is a file, so nothing can be put inside it", parent)
    except NotFoundError:
        if parent == uri:
            raise
        make_parents(parent)
        with contextlib.suppress(AlreadyExistsError):
            mkdir(parent)


def copy(
    source: str,
    target: str,
    options: WriteOptions,
    share: bool = False,
    progress: Progress | None = None,
) -> None:
    """Copies one file: inside the store where it can, and else through this process.

    With `share`, neither file will ever change in place, so a hard link will do.
    """
    (filesystem, source_path), (other, target_path) = resolve(source), resolve(target)
    if filesystem is other:
        with contextlib.suppress(UnimplementedError), caches.changing():
            _call(filesystem, target, filesystem.copy, source_path, target_path, options, share)
            if progress:
                progress(size := stat(target).size, size)
            return
    with open_reader(source) as reader:
        _relay(reader, source, target, options, Meter(progress, reader.stat.size))


def _relay(reader: Reader, source: str, target: str, options: WriteOptions, meter: Meter) -> None:
    size = reader.stat.size
    step = part_size(target, size)

    def read(offset: int) -> Bytes:
        part = allocate(min(step, size - offset) if size else step)
        return part[: reader.readinto(offset, part)]

    def move(offset: int) -> int:
        part = read(offset)
        if size and len(part) < min(step, size - offset):
            raise AbortedError("the file shrank while it was being copied", source)
        if part or not offset:
            upload.wait_for_turn(offset // step)
            upload.write(offset // step, offset, [part])
            meter.advance(len(part))
        return len(part)

    modes = [mode for mode in (options.mode, reader.stat.mode) if mode is not None]
    mode = modes[0] & modes[-1] if modes else None
    options = dataclasses.replace(options, size=size or None, mode=mode)
    if 0 < size <= step:
        put(target, [read(0)], options)
        meter.advance(size)
        return
    workers = max(tuning(source).concurrency, tuning(target).concurrency)
    with uploading(target, options) as upload:
        parallel.for_each(move, range(0, size, step), min(workers, max(2, _RELAY_BYTES // step)))
        offset = 0
        while not size and move(offset) == step:  # A pipe has no size: read it to its end.
            offset += step


def rename(source: str, target: str, overwrite: bool) -> None:
    """Moves a file or directory in one step, or raises `UnimplementedError`."""
    (filesystem, source_path), (other, target_path) = resolve(source), resolve(target)
    if filesystem is not other or not filesystem.capabilities.atomic_rename:
        raise UnimplementedError(f"cannot be moved to {target} in one step", source)
    with caches.changing():
        try:
            _attempt(filesystem, source, filesystem.rename, source_path, target_path, overwrite)
        except Error as error:  # The fault may lie with either path.
            error.message += f" (while moving it to {target})"
            raise


class _Reader(Reader):
    def __init__(self, filesystem: FileSystem, uri: str, inner: Reader) -> None:
        self._filesystem = filesystem
        self._uri = uri
        self._inner = inner
        self.stat = inner.stat

    def readinto(self, offset: int, buffer: memoryview) -> int:
        count = _call(self._filesystem, self._uri, self._inner.readinto, offset, buffer)
        self._filesystem.counters.add("bytes_read", count)
        return count

    def streaming(self, stop: int) -> contextlib.AbstractContextManager[object]:
        return self._inner.streaming(stop)

    def map(self) -> mmap.mmap | None:
        return _call(self._filesystem, self._uri, self._inner.map)

    def close(self) -> None:
        self._inner.close()


class _Upload(Upload):
    def __init__(self, filesystem: FileSystem, uri: str, inner: Upload) -> None:
        self._filesystem = filesystem
        self._uri = uri
        self._inner = inner
        self.in_order = inner.in_order

    def wait_for_turn(self, index: int) -> None:
        self._inner.wait_for_turn(index)

    def takes_larger_parts(self) -> bool:
        return _translated(self._uri, self._inner.takes_larger_parts)

    def write(self, index: int, offset: int, data: Sequence[Bytes]) -> None:
        _call(self._filesystem, self._uri, self._inner.write, index, offset, data)
        self._filesystem.counters.add("bytes_written", sum(map(len, data)))

    def commit(self) -> None:
        with caches.changing():
            _call(self._filesystem, self._uri, self._inner.commit)

    def abort(self) -> None:
        with parallel.uncancellable():
            _call(self._filesystem, self._uri, self._inner.abort)
