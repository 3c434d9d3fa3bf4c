"""The files of one open checkpoint, each pinned to the version that was first read."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from fsio import parallel, store, uris
from fsio.buffers import filled_bytes
from fsio.checkpoint.schema.damage import cut_short
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.transfer import requests
from fsio.errors import (
    AbortedError,
    Error,
    FailedPreconditionError,
    IsDirectoryError,
    NotDirectoryError,
    NotFoundError,
)
from fsio.plugin import Reader, Stat

_MAX_OPEN = 48  # A checkpoint can have more shards than a process has descriptors.
_LEAST_WORTH_LISTING = 8
_MOST_SKIPPED = 64 * 1024  # Between scraps of metadata, so that opening fetches few tensors.
_ABSENT = (NotFoundError, NotDirectoryError, IsDirectoryError)


@dataclass
class _File:
    stat: Stat | None = None
    reader: Reader | None = None
    end: bytes = b""
    lock: threading.Lock = field(default_factory=threading.Lock)


class FileSet(contextlib.AbstractContextManager["FileSet"]):
    """Opens files on first use. Safe across threads."""

    def __init__(self, will_read: bool = False) -> None:
        """With `will_read`, a file's size is learnt by opening it, which saves a request."""
        self.will_read = will_read
        self._files: dict[str, _File] = {}
        self._expected: dict[str, int] = {}
        self._open: dict[str, None] = {}  # Least recently used first.
        self._users: Counter[str] = Counter()
        self._first: tuple[str, str] | None = None
        self._lock = threading.Lock()
        self._closed = False

    @contextlib.contextmanager
    def reading(self, uri: str) -> Iterator[Reader]:
        """Lends the file's reader."""
        with self._lock:
            if self._closed:
                raise FailedPreconditionError("this checkpoint has been closed", uri)
            file = self._files.setdefault(uri, _File())
            self._users[uri] += 1
            self._open[uri] = self._open.pop(uri, None)
            if len(self._open) > _MAX_OPEN:
                self._release(next((old for old in self._open if not self._users[old]), None))
        try:
            with file.lock:
                reader = file.reader or self._pin(uri, file)
            yield reader
        finally:
            with self._lock:
                self._users[uri] -= 1

    @contextlib.contextmanager
    def streaming(self, uri: str, stop: int) -> Iterator[None]:
        """Lets this thread's reads of the file, which go on to `stop`, share a request."""
        with self.reading(uri) as reader, reader.streaming(stop):
            yield

    def _pin(self, uri: str, file: _File) -> Reader:
        reader = store.open_reader(uri)
        if file.stat is not None and file.stat.version != reader.stat.version:
            reader.close()
            raise AbortedError("this file was replaced while it was being read", uri)
        file.reader, file.stat = reader, reader.stat
        self._first = self._first or (uri, reader.stat.version)
        return reader

    def _release(self, uri: str | None) -> None:
        if uri is not None:
            del self._open[uri]
            reader, self._files[uri].reader = self._files[uri].reader, None
            if reader is not None:
                reader.close()

    def is_file(self, uri: str) -> bool:
        """Opens `uri`, or says that there is no such file."""
        try:
            self.size(uri)
        except _ABSENT:
            return False
        return True

    def size(self, uri: str) -> int:
        """Opens `uri` and returns its size."""
        with self.reading(uri) as reader:
            return reader.stat.size

    def expect(self, sizes: dict[str, int]) -> None:
        """Notes the sizes that a listing gave, which `sizes` then need not ask for."""
        self._expected |= sizes

    def sizes(self, files: Collection[str]) -> dict[str, int]:
        """Returns the sizes of those `files` that exist, in few requests."""
        known = {uri: self._files[uri].stat for uri in files if uri in self._files}
        found = {uri: self._expected[uri] for uri in files if uri in self._expected}
        found |= {uri: stat.size for uri, stat in known.items() if stat is not None}
        few = len(files) - len(found) < _LEAST_WORTH_LISTING
        if not few:
            found |= _listed_sizes([uri for uri in files if uri not in found])

        def measure(uri: str) -> None:
            with contextlib.suppress(*_ABSENT):
                if self.will_read and few:
                    found[uri] = self.size(uri)
                elif not (stat := store.stat(uri)).is_dir:
                    found[uri] = stat.size

        if unknown := [uri for uri in files if uri not in found]:
            parallel.for_each(measure, unknown, store.tuning(unknown[0]).concurrency)
        return found

    def readinto(self, uri: str, offset: int, buffer: memoryview) -> None:
        """Fills all of `buffer`, or raises `DataLossError`."""
        with self.reading(uri) as reader:
            if len(buffer) and reader.readinto(offset, buffer) < len(buffer):
                raise cut_short(uri, reader.stat.size, offset + len(buffer))

    def read(self, uri: str, offset: int, size: int) -> bytes:
        """Returns exactly that range, having checked it against the file's size."""
        if offset < 0 or size < 0 or offset + size > self.size(uri):
            raise cut_short(uri, self.size(uri), offset + size)
        end = self._files[uri].end if uri in self._files else b""
        if end and (at := offset + len(end) - self.size(uri)) >= 0:
            return end[at : at + size]

        def fill(buffer: memoryview) -> int:
            self.readinto(uri, offset, buffer)
            return size

        return filled_bytes(size, fill)

    def keep_end(self, uri: str) -> None:
        """Fetches a file's last bytes, so that the records there take one request between them."""
        size = self.size(uri)
        count = min(size, store.tuning(uri).read_gap, _MOST_SKIPPED)
        self._files[uri].end = self.read(uri, size - count, count)

    def stream(self, uri: str, start: int, stop: int, step: int) -> Iterator[bytes]:
        """Yields those bytes, `step` at a time."""
        return (self.read(uri, at, min(step, stop - at)) for at in range(start, stop, step))

    def read_index(self, uri: str, policy: Policy) -> bytes:
        """Returns a whole file of metadata, if the policy admits one of its size."""
        if (size := self.size(uri)) > policy.max_header_bytes:
            raise policy.exceeded("max_header_bytes", f"an index of {size:,} bytes", uri)
        return self.read(uri, 0, size)

    def read_spans(self, uri: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """Does `read` for many scraps, each an offset and a size, in few round trips."""
        found = [b""] * len(spans)

        order = sorted(range(len(spans)), key=spans.__getitem__)
        starts, sizes = np.array([spans[number] for number in order], np.int64).reshape(-1, 2).T

        def fetch(run: tuple[int, int, slice]) -> None:
            start, stop, members = run
            content = self.read(uri, start, stop - start)
            for number in order[members]:
                offset, size = spans[number]
                found[number] = content[offset - start : offset - start + size]

        tuning = store.tuning(uri)
        gap = min(tuning.read_gap, _MOST_SKIPPED)
        runs = list(requests.runs(starts, starts + sizes, gap, tuning.read_size))
        parallel.for_each(fetch, runs, tuning.concurrency)
        return found

    def catch_up(self) -> None:
        """Has a mount learn what other hosts have done to the first file, as a listing does."""
        if self._first is not None and store.capabilities(self._first[0]).local:
            with contextlib.suppress(Error):
                store.entries(*uris.split(self._first[0]))

    def replaced(self) -> bool:
        """Whether the first file that was opened, which names the rest, has since changed."""
        if self._first is None:
            return False
        uri, version = self._first
        try:
            return store.stat(uri).version != version
        except NotFoundError:
            return True

    def close(self) -> None:
        """Closes every file."""
        with self._lock:
            self._closed = True
            for uri in list(self._open):
                self._release(uri)

    def __exit__(self, *_: object) -> None:
        self.close()


def _listed_sizes(files: list[str]) -> dict[str, int]:
    folder = uris.split(files[0])[0]
    by_name = {uris.split(uri)[1]: uri for uri in files if uris.split(uri)[0] == folder}
    try:
        entries = store.entries(folder, os.path.commonprefix(list(by_name)))  # noqa: RUF071
    except Error:  # Listing is a right of its own. Each file is then asked for by name.
        return {}
    return {
        by_name[entry.name]: entry.stat.size
        for entry in entries
        if entry.name in by_name and entry.stat is not None and not entry.is_dir
    }
