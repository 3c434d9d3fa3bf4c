"""Writes that stream in bounded memory and appear whole, and appends that lose nothing."""

import contextlib
import os
import weakref

from fsio import parallel, store, uris
from fsio.buffers import flat_view
from fsio.errors import (
    AbortedError,
    AlreadyExistsError,
    Error,
    NotFoundError,
    ResourceExhaustedError,
)
from fsio.plugin import MIB, Bytes, Upload, WriteOptions
from fsio.reading import RandomAccessFile
from fsio.uris import UriLike

_MAX_BYTES_IN_FLIGHT = 64 * MIB
_APPEND_ATTEMPTS = 100
_LOCAL_PART = MIB // 4


class Replacement:
    """New content for a file. Nothing shows until `commit`."""

    def __init__(self, uri: str, options: WriteOptions) -> None:
        self._uri = uri
        self._options = options
        self._tuning = store.tuning(uri)
        self._started: list[Upload] = []  # At most one. The finalizer must not hold `self`.
        self._sending = parallel.Background()
        self._abandon = weakref.finalize(self, _abandon, self._started, self._sending, os.getpid())
        self._pending = bytearray()
        self._parts = self._sent = 0
        self._is_local = store.capabilities(uri).local
        least = max(self._tuning.part_size, self._tuning.stream_part_size)
        self._part_size = _LOCAL_PART if self._is_local else least
        if store.capabilities(uri).directories:
            self._upload()  # So that a bad path fails now, and not at the first large write.

    def write(self, data: Bytes) -> None:
        """Adds `data`, which the caller may change afterwards."""
        if len(self._pending) + len(data) < self._part_size:
            self._pending += data
            return
        rest = memoryview(data)
        while len(self._pending) + len(rest) >= self._part_size:
            taken = len(rest) if self._is_local else self._part_size - len(self._pending)
            self._send(rest[:taken])
            rest = rest[taken:]
        self._pending += rest

    def flush(self) -> None:
        """Passes on what is buffered, where a pipe or a device may be waiting for it."""
        if self._is_local and self._pending:
            self._send(b"")

    def commit(self) -> None:
        """Publishes the content."""
        if not self._abandon.alive:
            raise AbortedError("the program began to exit before the file was closed", self._uri)
        if self._started:
            if self._pending or not self._parts:
                self._send(b"")
            self._sending.wait()
            self._upload().commit()
        else:
            store.put(self._uri, [self._pending], self._options)
        self._abandon.detach()

    def abort(self) -> None:
        """Discards the content."""
        self._pending = bytearray()
        self._abandon()

    def _upload(self) -> Upload:
        if not self._started:
            self._started.append(store.start_upload(self._uri, self._options))
        return self._started[0]

    def _send(self, tail: Bytes) -> None:
        upload = self._upload()
        index, offset, part = self._parts, self._sent, self._pending
        self._parts += 1
        self._sent += len(part) + len(tail)
        self._pending = bytearray()
        if self._is_local:  # The page cache takes bytes faster than a thread can be handed them.
            upload.write(index, offset, [part, tail])
            return
        if index == self._tuning.max_parts:
            message = f"this store takes no stream of more than {offset:,} bytes"
            raise ResourceExhaustedError(f"{message}; write a local file, and copy it", self._uri)
        part += tail
        room = min(self._tuning.concurrency, _MAX_BYTES_IN_FLIGHT // self._part_size)
        self._sending.wait(leaving=max(room, 2) - 1)
        self._sending.start(lambda: upload.write(index, offset, [part]))
        # Doubling after each tenth of the parts allowed makes any size of file fit.
        larger = self._tuning.part_size << min(9, 10 * self._parts // self._tuning.max_parts)
        if larger > self._part_size and upload.takes_larger_parts():
            self._part_size = larger


def _abandon(started: list[Upload], sending: parallel.Background, owner: int) -> None:
    if started and os.getpid() == owner:  # A forked child leaves its parent's upload alone.
        sending.cancel()
        with contextlib.suppress(Error):
            started[0].abort()


class Addition:
    """Bytes for the end of a file. They show at each `flush`, and at `commit`."""

    def __init__(self, uri: str) -> None:
        self._uri = uris.anchored(uri)
        self._in_place = store.capabilities(uri).append and store.capabilities_at(uri).append
        self._most_held = store.tuning(uri).part_size
        self._pending = bytearray()
        self._rewrite: Replacement | None = None
        found = store.find(uri)
        if self._in_place and (found is None or found.is_dir):
            store.append(uri, b"")  # Creates the file, or says why not.
        self._exists = self._in_place or (found is not None and not found.is_dir)
        self.old_size = found.size if found else 0

    def write(self, data: Bytes) -> None:
        """Adds `data`, which the caller may change afterwards."""
        if self._rewrite is None and len(self._pending) + len(data) <= self._most_held:
            self._pending += data
        elif self._in_place:
            self.flush()
            store.append(self._uri, data)
        else:
            self._rewrite = self._rewrite or self._start_rewrite()
            self._pending = bytearray()
            self._rewrite.write(data)

    def flush(self) -> None:
        """Publishes what has been written."""
        if self._rewrite is not None:
            self._rewrite.commit()
        elif self._pending and self._in_place:
            store.append(self._uri, self._pending)
        elif self._pending or not self._exists:
            self._rewrite_until_first()
        self._pending, self._rewrite, self._exists = bytearray(), None, True

    commit = flush

    def abort(self) -> None:
        """Discards what has not been published."""
        if self._rewrite is not None:
            self._rewrite.abort()
        self._pending, self._rewrite = bytearray(), None

    def _rewrite_until_first(self) -> None:
        for attempt in range(1, _APPEND_ATTEMPTS + 1):
            try:
                self._rewrite = self._start_rewrite()
                self._rewrite.commit()
                return
            except (AbortedError, AlreadyExistsError):
                if self._rewrite is not None:
                    self._rewrite.abort()
                if attempt == _APPEND_ATTEMPTS:
                    raise
                parallel.sleep(attempt * os.urandom(1)[0] / 50_000)

    def _start_rewrite(self) -> Replacement:
        """Starts a copy of the file and the held bytes, which fails if another writer gets in."""
        guarded = store.capabilities(self._uri).conditional_writes
        try:
            old = RandomAccessFile(self._uri)
        except NotFoundError:
            rewrite = Replacement(self._uri, WriteOptions(create_only=guarded))
        else:
            with old:
                version = old.stat.version if guarded else None
                rewrite = Replacement(self._uri, WriteOptions(if_version=version))
                offset = 0
                while block := old.read_up_to(offset, _MAX_BYTES_IN_FLIGHT // 2):
                    rewrite.write(block)
                    offset += len(block)
        rewrite.write(self._pending)
        return rewrite


def write_bytes(uri: UriLike, data: Bytes, *, durable: bool = False) -> None:
    """Replaces a file with `data`, whole or not at all. Any bytes-like object will do.

    With `durable`, this returns only once the file would survive a power cut.
    """
    name, view = uris.text(uri), flat_view(data)
    options = WriteOptions(durable=durable, size=len(view))
    step = store.part_size(name, len(view))
    if len(view) <= step:
        store.put(name, [view], options)
        return
    with store.uploading(name, options) as upload:
        parallel.for_each(
            lambda offset: upload.write(offset // step, offset, [view[offset : offset + step]]),
            range(0, len(view), step),
            1 if upload.in_order else store.tuning(name).concurrency,
        )
