"""Writing local files: staged beside their name, then published in one step."""

import abc
import contextlib
import io
import os
import stat
from collections.abc import Sequence

from fsio.errors import AbortedError
from fsio.plugin import MIB, TEMPORARY, Bytes, Stat, Upload, WriteOptions
from fsio.plugins import mounts, syscalls
from fsio.plugins.local_order import PartQueue

_MAX_STEM_BYTES = 230  # Leaves room for the temporary suffix in a 255-byte name.
_COARSEST_CLOCK_NS = 2_000_000_000  # FAT's.
_MOST_HELD = 32 * MIB

FILLER = b"\n"
"""For a scratch file that would be empty. rclone stores such a file only some time after it is
closed, even if it has been deleted by then, and gcsfuse loses a turn at streaming to it."""


class _FileUpload(Upload):
    """Gives parts to `_write_at`: as they come, or one after another."""

    def __init__(self, in_order: bool) -> None:
        self.in_order = in_order
        self._queue = PartQueue() if in_order else None

    @abc.abstractmethod
    def _write_at(self, offset: int, data: Sequence[Bytes]) -> None: ...

    def wait_for_turn(self, index: int) -> None:
        if self._queue is not None:
            self._queue.wait_for_turn(index)

    def write(self, index: int, offset: int, data: Sequence[Bytes]) -> None:
        if self._queue is None:
            self._write_at(offset, data)
        else:
            self._queue.add(index, offset, data, self._write_at)


class StagedUpload(_FileUpload):
    """A regular file. Replacing one keeps who may read it."""

    def __init__(
        self, path: str, options: WriteOptions, old: os.stat_result | None, mount: mounts.Mount
    ) -> None:
        super().__init__(mount.in_order)
        self._path = path
        self._options = options
        self._syncs = options.durable and mount.needs_sync
        self._turns = syscalls.direct_turns()
        self._directory = os.path.dirname(path)
        in_place = self.in_order and options.unwatched and old is None  # A rename may be a copy.
        self._temporary = path if in_place else _temporary_for(path)

        new_mode = 0o666 if options.mode is None else options.mode
        # Private until it has the old file's mode.
        mode = new_mode if old is None and not options.heir_of else new_mode & 0o600
        can_name_later = mount.links and not self.in_order
        nameless = syscalls.open_nameless(self._directory, mode) if can_name_later else None
        self._is_nameless = nameless is not None
        self._file = nameless or io.FileIO(
            self._temporary, "x", opener=lambda path, flags: os.open(path, flags, mode)
        )
        if options.heir_of:
            syscalls.inherit(self._file, os.path.join(self._directory, options.heir_of), new_mode)
        elif old is not None:
            syscalls.inherit(self._file, path, stat.S_IMODE(old.st_mode))
        if options.durable and options.size and options.size > MIB and not self.in_order:
            syscalls.reserve(self._file, options.size)

    def _write_at(self, offset: int, data: Sequence[Bytes]) -> None:
        if self.in_order:
            syscalls.write_at(self._file, offset, data)
            return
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
        if self._syncs:
            syscalls.sync_file(self._file)
        try:
            self._publish()
        except FileNotFoundError as error:  # A save that has won deletes what its rivals staged.
            if self._options.if_version is None and not os.path.isdir(self._directory or os.curdir):
                raise
            raise AbortedError("another writer removed this file first") from error
        if self._options.durable:
            syscalls.sync_directory(self._directory)

    def _publish(self) -> None:
        if self._temporary == self._path:
            self._file.close()
            self._temporary = _temporary_for(self._path)  # So that `abort` finds nothing.
        elif self._options.if_version is not None:
            self._swap(self._options.if_version)
        elif not self._options.create_only:
            self._name_temporary()
            syscalls.replace(self._temporary, self._path)
        elif self._is_nameless:
            syscalls.link_nameless(self._file, self._path)
            self._file.close()
        else:
            self._name_temporary()
            syscalls.rename_new(self._temporary, self._path)

    def _name_temporary(self) -> None:
        if self._is_nameless:
            syscalls.link_nameless(self._file, self._temporary)
        is_late = self.in_order and not os.fstat(self._file.fileno()).st_size
        self._file.close()
        if is_late:  # rclone stores an empty file after its close, and a reader waits for that.
            with contextlib.suppress(OSError):
                io.FileIO(self._temporary).close()

    def _swap(self, version: str) -> None:
        self._name_temporary()  # First, for a host that does not see the lock to find it.
        with contextlib.nullcontext() if self.in_order else syscalls.locked(self._path):
            current = _require_version(self._path, version)
            self._postdate(current.mtime_ns)
            syscalls.replace(self._temporary, self._path)

    def _postdate(self, old_ns: int) -> None:
        """Inodes are reused and clocks are coarse: only a rising time keeps versions distinct."""
        for step in (1_000, _COARSEST_CLOCK_NS):
            if os.stat(self._temporary).st_mtime_ns <= old_ns:
                with contextlib.suppress(PermissionError):
                    os.utime(self._temporary, ns=(old_ns + step, old_ns + step))

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            if self.in_order and not (self._file.closed or os.fstat(self._file.fileno()).st_size):
                self._file.write(FILLER)
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._temporary)


class DirectUpload(_FileUpload):
    """A file on a mount that cannot rename, and shows a file once it is closed: Mountpoint for S3.

    There a file cannot be taken back once it is open, so its name is opened as late as can be.
    A small file waits in memory, and a large one that replaces another goes to a temporary first.
    """

    def __init__(self, path: str, options: WriteOptions) -> None:
        super().__init__(in_order=True)
        self._path = path
        self._options = options
        self._held: list[Bytes] = []
        self._file: io.FileIO | None = None
        self._unfinished: str | None = None

    def _write_at(self, offset: int, data: Sequence[Bytes]) -> None:
        if self._file is None:
            if offset + sum(map(len, data)) <= _MOST_HELD:
                self._held.append(b"".join(data))
                return
            name = _temporary_for(self._path) if os.path.lexists(self._path) else self._path
            self._file, self._unfinished = io.FileIO(name, "x"), name
            syscalls.write_at(self._file, 0, self._held)
            self._held = []
        syscalls.write_at(self._file, offset, data)

    def commit(self) -> None:
        if self._file is not None:
            syscalls.sync_file(self._file)
            self._file.close()
        if self._unfinished == self._path:
            self._unfinished = None
            return
        if self._options.if_version is not None:
            _require_version(self._path, self._options.if_version)
        with io.FileIO(self._path, "x" if self._options.create_only else "w") as file:
            try:
                self._fill(file)
            except BaseException:
                _spoil(file)
                raise
        self.abort()

    def _fill(self, file: io.FileIO) -> None:
        syscalls.write_at(file, 0, self._held)
        if self._unfinished is not None:
            with io.FileIO(self._unfinished) as staged:
                offset = 0
                while block := staged.read(4 * MIB):
                    syscalls.write_at(file, offset, [block])
                    offset += len(block)
        syscalls.sync_file(file)

    def abort(self) -> None:
        self._held = []
        if self._file is not None and not self._file.closed:
            _spoil(self._file)
            with contextlib.suppress(OSError):
                self._file.close()
        if self._unfinished is not None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._unfinished)
            self._unfinished = None


class StreamUpload(_FileUpload):
    """A pipe or a device. It cannot be staged, so each part goes out as soon as it is next."""

    def __init__(self, path: str) -> None:
        super().__init__(in_order=True)
        self._file = io.BufferedWriter(io.FileIO(path, "a"))

    def _write_at(self, offset: int, data: Sequence[Bytes]) -> None:
        self._file.writelines(data)
        self._file.flush()

    def commit(self) -> None:
        self._file.close()

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


def _temporary_for(path: str) -> str:
    directory, name = os.path.split(path)
    stem = os.fsencode(name)[:_MAX_STEM_BYTES].decode(errors="ignore")
    return os.path.join(directory, stem + TEMPORARY + os.urandom(6).hex())


def _require_version(path: str, version: str) -> Stat:
    with contextlib.suppress(FileNotFoundError):
        if (current := mounts.describe(path, os.stat(path))).version == version:
            return current
    raise AbortedError("another writer changed this file first")


def _spoil(file: io.FileIO) -> None:
    """A write that is out of order fails, and makes Mountpoint drop what it would publish."""
    with contextlib.suppress(OSError):
        syscalls.write_at(file, os.fstat(file.fileno()).st_size + 1, [b"\0"])
