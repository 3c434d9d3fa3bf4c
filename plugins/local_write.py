"""Writing local files: staged beside their name, then published in one step."""

import contextlib
import io
import os
import stat
import threading
from collections.abc import Sequence
from pathlib import Path

from fsio.errors import AbortedError, AlreadyExistsError, PermissionDeniedError
from fsio.plugin import MIB, TEMPORARY, Bytes, Upload, WriteOptions
from fsio.plugins import syscalls

_MAX_STEM_BYTES = 230  # Leaves room for the temporary suffix in a 255-byte name.
_COARSEST_CLOCK_NS = 2_000_000_000  # FAT's.


class StagedUpload(Upload):
    """A regular file. Replacing one keeps who may read it."""

    def __init__(self, path: str, options: WriteOptions, old: os.stat_result | None) -> None:
        if old is not None and options.create_only:
            raise AlreadyExistsError("this file already exists")
        is_link = not options.create_only and os.path.islink(path)
        through_link = is_link and not options.replace_link
        if old is not None and is_link == through_link and not os.access(path, os.W_OK):
            raise PermissionDeniedError("this file is read-only")
        self._path = os.path.realpath(path) if through_link else str(Path(path).absolute())
        self._options = options
        self._turns = syscalls.direct_turns()
        self._directory, name = os.path.split(self._path)
        stem = os.fsencode(name)[:_MAX_STEM_BYTES].decode(errors="ignore")
        self._temporary = os.path.join(self._directory, stem + TEMPORARY + os.urandom(6).hex())

        new_mode = 0o666 if options.mode is None else options.mode
        # Private until it has the old file's mode.
        mode = new_mode if old is None and not options.heir_of else new_mode & 0o600
        nameless = syscalls.open_nameless(self._directory, mode)
        self._is_nameless = nameless is not None
        self._file = nameless or io.FileIO(
            self._temporary, "x", opener=lambda path, flags: os.open(path, flags, mode)
        )
        if options.heir_of:
            syscalls.inherit(self._file, os.path.join(self._directory, options.heir_of), new_mode)
        elif old is not None:
            syscalls.inherit(self._file, path, stat.S_IMODE(old.st_mode))
        if options.durable and options.size and options.size > MIB:
            syscalls.reserve(self._file, options.size)

    def write(self, index: int, offset: int, data: Sequence[Bytes]) -> None:
        size = sum(map(len, data))
        whole_blocks = len(data) == 1 and not (offset | size) % syscalls.BLOCK
        if self._options.durable and whole_blocks and syscalls.lines_up(data[0], offset):
            # Not every filesystem can. A real fault will recur below.
            with (
                contextlib.suppress(OSError),
                syscalls.reopen_direct(self._file) as direct,
                self._turns,
            ):
                syscalls.write_at(direct, offset, data)
                return
        syscalls.write_at(self._file, offset, data)
        if self._options.durable and size >= MIB:
            syscalls.start_writeback(self._file, offset, size)

    def commit(self) -> None:
        if self._options.durable:
            syscalls.sync_file(self._file)
        if self._options.if_version is not None:
            self._swap(self._options.if_version)
        elif not self._options.create_only:
            self._name_temporary()
            os.replace(self._temporary, self._path)
        elif self._is_nameless:
            syscalls.link_nameless(self._file, self._path)
            self._file.close()
        else:
            self._name_temporary()
            syscalls.rename_new(self._temporary, self._path)
        if self._options.durable:
            syscalls.sync_directory(self._directory)

    def _name_temporary(self) -> None:
        if self._is_nameless:
            syscalls.link_nameless(self._file, self._temporary)
        self._file.close()

    def _swap(self, version: str) -> None:
        try:
            with syscalls.locked(self._path):
                current = syscalls.describe(os.stat(self._path))
                if current.version != version:
                    raise AbortedError("another writer changed this file first")
                self._name_temporary()
                self._postdate(current.mtime_ns)
                os.replace(self._temporary, self._path)
        except FileNotFoundError as error:
            raise AbortedError("another writer removed this file first") from error

    def _postdate(self, old_ns: int) -> None:
        """Inodes are reused and clocks are coarse: only a rising time keeps versions distinct."""
        for step in (1_000, _COARSEST_CLOCK_NS):
            if os.stat(self._temporary).st_mtime_ns <= old_ns:
                with contextlib.suppress(PermissionError):
                    os.utime(self._temporary, ns=(old_ns + step, old_ns + step))

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._temporary)


class StreamUpload(Upload):
    """A pipe or a device. It cannot be staged, so each part goes out as soon as it is next."""

    def __init__(self, path: str) -> None:
        self._file = io.BufferedWriter(io.FileIO(path, "a"))
        self._early: dict[int, bytes] = {}
        self._next = 0
        self._lock = threading.Lock()

    def write(self, index: int, offset: int, data: Sequence[Bytes]) -> None:
        with self._lock:
            self._early[index] = b"".join(data)
            while self._next in self._early:
                self._file.write(self._early.pop(self._next))
                self._next += 1
            self._file.flush()

    def commit(self) -> None:
        self._file.close()

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
