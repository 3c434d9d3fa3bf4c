"""Files and folders on an object store. A folder is a shared prefix, or an empty `name/` object."""

import abc
import contextlib
import email.utils
import functools
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import ClassVar

from fsio import parallel
from fsio.counters import Name
from fsio.errors import (
    AbortedError,
    Error,
    InternalError,
    InvalidArgumentError,
    IsDirectoryError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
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
from fsio.plugins.bucket_client import Client, Key, Page, groups
from fsio.plugins.fsspec_settings import Settings
from fsio.plugins.remote import FIRST_READ, STREAM_SIZE, Body, RemoteReader
from fsio.plugins.transport import Reply

CONCURRENCY = 32

_LONGEST_NAME = 1024
_PAGE_SIZE = 1000
_DELETES_IN_FLIGHT = 8
_DIRECTORY = Stat(0, is_dir=True)
_GONE = (AbortedError, NotFoundError, OutOfRangeError)


class BucketFileSystem(FileSystem):
    """The plugin interface, on top of one service's `Client`."""

    capabilities = Capabilities(conditional_writes=True)
    counts_requests = True
    variables: ClassVar[tuple[str, ...]]
    """The environment variables that say where to connect and as whom."""
    settings: Settings

    def __init__(self, concurrency: int) -> None:
        self.tuning = Tuning(concurrency, read_gap=2 * MIB, stream_size=STREAM_SIZE)
        self._locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        self._connected: tuple[tuple[object, ...], Client] | None = None

    @abc.abstractmethod
    def connect(self) -> Client:
        """Makes a client from the options and the environment."""

    @property
    def client(self) -> Client:
        """The client: made for the first request, and after a fork or a change of settings."""
        surroundings = (
            os.getpid(),
            *map(os.environ.get, self.variables),
            repr(self.settings.inherited()),
        )
        with self._locks[os.getpid()]:  # A child may inherit its parent's lock taken.
            if self._connected is None or self._connected[0] != surroundings:
                self._connected = surroundings, self.connect()
                self._connected[1].retry_deadline = self.retry_deadline
            return self._connected[1]

    def count(self, figure: Name) -> None:
        """Adds one to a figure of `fsio.metrics`."""
        self.counters.add(figure)

    def stat(self, path: str) -> Stat:
        key, folder = _key(path), _folder(path)
        if key != folder:
            try:
                return self.client.head(key).stat
            except NotFoundError:
                pass
        for page in self._pages(folder, shallow=False, size=1):  # SeaweedFS keeps empty prefixes.
            if page.objects or not folder.name:
                return _DIRECTORY
        if self.client.folders.exists(folder):
            return _DIRECTORY
        raise NotFoundError("no such file or directory")

    def list(self, path: str, prefix: str = "") -> Iterator[Entry]:
        return self._entries(_folder(path), prefix, shallow=True)

    def list_tree(self, path: str, prefix: str = "") -> Iterator[Entry]:
        folder, marked = _folder(path), {""}
        for entry in self._entries(folder, prefix, shallow=False):
            if entry.is_dir:
                marked.add(entry.name)
            yield entry
        for whole in self.client.folders.under(folder._replace(name=folder.name + prefix)):
            if (name := whole[len(folder.name) : -1]) not in marked:
                yield Entry(name, is_dir=True, stat=_DIRECTORY)

    def open(self, path: str) -> Reader:
        key, client = _file(path), self.client
        if opened := _read_first(client, key):
            return _Reader(self, key, *opened)
        return _CheckingReader(self, key, client.head(key).stat, memoryview(b""))

    def put(self, path: str, data: Sequence[Bytes], options: WriteOptions) -> None:
        self.client.put(_file(path), data, options)

    def upload(self, path: str, options: WriteOptions) -> Upload:
        return self.client.upload(_file(path), options)

    def copy(self, source: str, target: str, options: WriteOptions, share: bool = False) -> None:
        self.client.copy(_file(source), _file(target), options)

    def delete(self, paths: Sequence[str]) -> dict[str, Error]:
        client = self.client
        by_bucket = defaultdict(list)
        for bucket, name in map(_key, paths):
            by_bucket[bucket].append(name)
        batches = [
            (bucket, group)
            for bucket, names in by_bucket.items()
            for group in groups(names, client.delete_limit)
        ]
        failures: dict[str, Error] = {}

        def delete_batch(batch: tuple[str, Sequence[str]]) -> None:
            bucket, names = batch
            try:
                failed = client.retrying(lambda: client.delete(bucket, names))
            except (NotFoundError, PermissionDeniedError) as error:
                failed = {name: type(error)(error.message) for name in names}
            failures.update({f"{bucket}/{name}": error for name, error in failed.items()})

        parallel.for_each(delete_batch, batches, _DELETES_IN_FLIGHT)
        return failures

    def mkdir(self, path: str) -> None:
        marker = _folder(path)
        if marker.name:
            self.client.put(marker, [], WriteOptions())
        else:
            self.stat(path)  # Buckets are never created.

    def rmdir(self, path: str) -> None:
        marker = _folder(path)
        if marker.name:
            for error in self.client.delete(marker.bucket, [marker.name]).values():
                if not isinstance(error, NotFoundError):
                    raise error
            self.client.folders.remove(marker)

    def _entries(self, folder: Key, prefix: str, shallow: bool) -> Iterator[Entry]:
        start = len(folder.name)
        for page in self._pages(folder._replace(name=folder.name + prefix), shallow, _PAGE_SIZE):
            for name, stat in page.objects + [(name, _DIRECTORY) for name in page.prefixes]:
                if not name.endswith("/"):
                    yield Entry(name[start:], is_dir=False, stat=stat)
                elif name[start:-1]:
                    yield Entry(name[start:-1], is_dir=True, stat=_DIRECTORY)

    def _pages(self, prefix: Key, shallow: bool, size: int) -> Iterator[Page]:
        """Follows the cursors to the end, for a page may be empty and yet not be the last."""
        client, cursor = self.client, None
        while True:
            page = client.retrying(functools.partial(client.page, prefix, shallow, cursor, size))
            yield page
            if not page.cursor:
                return
            if page.cursor == cursor:
                raise InternalError("the server repeats one page of the listing")
            cursor, size = page.cursor, _PAGE_SIZE


class _Reader(RemoteReader):
    def __init__(self, filesystem: BucketFileSystem, key: Key, stat: Stat, first: memoryview):
        super().__init__(stat, first)
        self._filesystem = filesystem
        self._key = key

    def request(self, start: int, stop: int) -> Body:
        client, wanted = self._filesystem.client, self.stat.version
        with contextlib.suppress(*_GONE), contextlib.ExitStack() as unused:
            reply = unused.enter_context(client.get(self._key, f"bytes={start}-{stop - 1}", wanted))
            first, size = _extent(reply)
            sent = reply.headers[client.version_header]  # Emulators ignore the one asked for.
            if sent in (None, wanted) and size in (None, self.stat.size):
                unused.pop_all()
                return Body(reply, first, stop)
        raise _replaced()


class _CheckingReader(_Reader):
    """For an emulator that does not say which version it sent, and serves one request at a time."""

    def streaming(self, stop: int) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def readinto(self, offset: int, buffer: memoryview) -> int:
        count = super().readinto(offset, buffer)
        with contextlib.suppress(*_GONE):
            client = self._filesystem.client
            if not count or client.head(self._key).stat.version == self.stat.version:
                return count
        raise _replaced()


def _read_first(client: Client, key: Key) -> tuple[Stat, memoryview] | None:
    """Returns None if the object is empty, or the server does not say which version it sent."""
    try:
        reply = client.get(key, f"bytes=0-{FIRST_READ - 1}", None)
    except OutOfRangeError:
        return None
    with reply:
        version, modified = reply.headers[client.version_header], reply.headers["Last-Modified"]
        start, size = _extent(reply)
        if start or size is None or not version or not modified:
            return None
        reply.fill(first := memoryview(bytearray(min(size, FIRST_READ))))
    seconds = int(email.utils.parsedate_to_datetime(modified).timestamp())
    return Stat(size, mtime_ns=seconds * 10**9, version=version), first


def _replaced() -> AbortedError:
    return AbortedError("the file was replaced or deleted while being read")


def _extent(reply: Reply) -> tuple[int, int | None]:
    """Returns where in the object the body starts, and the object's size if the reply gives it."""
    if reply.status == 200:  # The server ignored the range.
        length = reply.headers.get("Content-Length", "")
        return 0, int(length) if length.isdecimal() else None
    match = re.fullmatch(r"bytes (\d+)--?\d+/(?:(\d+)|\*)", reply.headers.get("Content-Range", ""))
    if not match:
        raise InternalError(
            f"the server answered {reply.status} without saying which bytes it sent"
        )
    return int(match[1]), int(match[2]) if match[2] else None


def _key(path: str) -> Key:
    bucket, _, name = path.partition("/")
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", bucket, re.ASCII):
        raise InvalidArgumentError("the URI must start with the name of a bucket")
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise InvalidArgumentError("an object's name must be valid Unicode") from None
    if size > _LONGEST_NAME:
        raise InvalidArgumentError(f"an object's name holds at most {_LONGEST_NAME} bytes")
    return Key(bucket, name)


def _folder(path: str) -> Key:
    bucket, name = _key(path)
    return Key(bucket, name if not name or name.endswith("/") else name + "/")


def _file(path: str) -> Key:
    key = _key(path)
    if not key.name or key.name.endswith("/"):
        raise IsDirectoryError("this names a directory, and a file is needed")
    return key
