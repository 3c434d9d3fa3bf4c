"""Plain paths and `file://`."""

import dataclasses
import errno
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from fsio.errors import (
    AlreadyExistsError,
    Error,
    InvalidArgumentError,
    IsDirectoryError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
    from_os_error,
)
from fsio.plugin import (
    MIB,
    TEMPORARY,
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
from fsio.plugins import mounts, syscalls
from fsio.plugins.local_read import FileReader, StreamReader, UnpinnedReader
from fsio.plugins.local_write import FILLER, DirectUpload, StagedUpload, StreamUpload

# These name an open descriptor or a kernel setting, even where they look like regular files.
_NEVER_REPLACED = ("/dev/std", "/dev/fd/", "/proc/", "/sys/")
_DELETED = ".fuse_hidden"  # What FUSE calls a file that has been deleted, until it is closed.
_MOST_OPENS = 50  # On s3fs-fuse, racing writers defeat about every second one.


class LocalFileSystem(FileSystem):
    """The operating system's files. A write replaces the old content in one step."""

    capabilities = Capabilities(
        directories=True,
        atomic_rename=True,
        append=True,
        conditional_writes=syscalls.HAS_FLOCK,
        local=True,
    )
    tuning = Tuning(
        concurrency=syscalls.THREADS,
        read_size=4 * MIB,
        read_gap=16 * 1024,
        part_size=4 * MIB,
        max_parts=1 << 40,
        bytes_per_thread=16 * MIB,
    )

    def capabilities_at(self, path: str) -> Capabilities:
        mount = _mount(path)
        return dataclasses.replace(
            self.capabilities,
            atomic_rename=mount.renames,
            append=mount.appends,
            conditional_writes=mount.has_conditions,
        )

    def stat(self, path: str) -> Stat:
        return mounts.describe(path, os.stat(path))

    def list(self, path: str, prefix: str = "") -> Iterator[Entry]:
        with os.scandir(path) as children:
            for child in children:
                if child.name.startswith(prefix) and not child.name.startswith(_DELETED):
                    is_link = child.is_symlink()
                    is_dir = os.path.isdir(child) if is_link else child.is_dir()
                    yield Entry(child.name, is_dir, is_link)

    def open(self, path: str) -> Reader:
        for _ in range(_MOST_OPENS):
            try:
                return _open(path)
            except FileNotFoundError:  # FUSE says so of a file that is just being replaced.
                folder = os.path.dirname(path) or os.curdir
                is_fuse = mounts.fuse_kind(folder, os.stat(folder))
                if not (is_fuse and any(os.path.exists(path) for _ in range(2))):
                    raise
        return _open(path)

    def upload(self, path: str, options: WriteOptions) -> Upload:
        try:
            old = _not_a_directory(os.stat(path))
        except FileNotFoundError:
            if path.endswith("/"):
                raise IsDirectoryError("a file's name cannot end with a slash") from None
            old = None
        if old is not None and options.create_only:
            raise AlreadyExistsError("this file already exists")
        if old is not None and (not stat.S_ISREG(old.st_mode) or path.startswith(_NEVER_REPLACED)):
            return StreamUpload(path)
        is_link = not options.create_only and os.path.islink(path)
        through_link = is_link and not options.replace_link
        if old is not None and is_link == through_link and _is_read_only(path, old):
            raise PermissionDeniedError("this file is read-only")
        target = os.path.realpath(path) if through_link else str(Path(path).absolute())
        mount = mounts.of(target)
        if not mount.renames:
            return DirectUpload(target, options)
        return StagedUpload(target, options, old, mount)

    def put(self, path: str, data: Sequence[Bytes], options: WriteOptions) -> None:
        is_marker = TEMPORARY in os.path.basename(path) and not any(map(len, data))
        if is_marker and _mount(path).in_order:
            data, options = [FILLER], dataclasses.replace(options, unwatched=True)
        super().put(path, data, options)

    def delete(self, paths: Sequence[str]) -> dict[str, Error]:
        failures = {}
        for path in paths:
            try:
                _not_a_directory(os.lstat(path))
                os.unlink(path)
            except OSError as error:
                failures[path] = error if isinstance(error, Error) else from_os_error(error)
                # gcsfuse's answer if another host has deleted the file first.
                folder, name = os.path.split(path)
                if error.errno == errno.EIO and name not in os.listdir(folder or os.curdir):
                    failures[path] = NotFoundError("no such file")
        return failures

    def mkdir(self, path: str) -> None:
        os.mkdir(path)
        # A durable file is lost all the same if the name of its folder is not.
        syscalls.sync_directory(os.path.join(path, os.pardir))

    def rmdir(self, path: str) -> None:
        os.rmdir(path)

    def rename(self, source: str, target: str, overwrite: bool) -> None:
        if _is_link_to(source, target):
            raise InvalidArgumentError("this link would replace the very file that it leads to")
        if overwrite and _is_another_full_directory(source, target):  # rclone would merge them.
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
        try:
            (syscalls.replace if overwrite else syscalls.rename_new)(source, target)
        except OSError as error:
            if error.errno == errno.EMFILE:  # As gcsfuse says of any directory that is not empty.
                raise UnimplementedError("this mount cannot rename a directory") from None
            raise
        if TEMPORARY in os.path.basename(source):  # This commits a save.
            syscalls.sync_directory(os.path.dirname(target))

    def copy(self, source: str, target: str, options: WriteOptions, share: bool = False) -> None:
        real = os.path.realpath(source)  # A relative link would lead nowhere from another folder.
        shows_more = options.mode is not None and os.stat(real).st_mode & 0o077 & ~options.mode
        if shows_more or not (share and options.create_only and syscalls.link(real, target)):
            raise UnimplementedError("this copy cannot be a hard link")
        if options.durable:
            syscalls.sync_directory(os.path.dirname(target))

    def append(self, path: str, data: Bytes) -> None:
        with open(path, "ab") as file:
            file.write(data)


def _mount(path: str) -> mounts.Mount:
    """Nothing is tried out beside a pipe or a device."""
    is_special = os.path.exists(path) and not os.path.isfile(path)
    return mounts.Mount() if is_special or path.startswith(_NEVER_REPLACED) else mounts.of(path)


def _is_read_only(path: str, found: os.stat_result) -> bool:
    """One look is not enough: a file that is just being replaced or deleted gives no access."""
    if mounts.fuse_kind(path, found) and found.st_uid == os.geteuid():  # Two looks can both fail.
        return not found.st_mode & stat.S_IWUSR and not os.access(path, os.W_OK)
    return not os.access(path, os.W_OK) and os.path.exists(path) and not os.access(path, os.W_OK)


def _open(path: str) -> Reader:
    found = _not_a_directory(os.stat(path))
    if not stat.S_ISREG(found.st_mode):
        return StreamReader(path, found)
    is_unpinned = mounts.fuse_kind(path, found) == "fuse.rclone"
    return UnpinnedReader(path) if is_unpinned else FileReader(path)


def _is_another_full_directory(source: str, target: str) -> bool:
    if not all(os.path.isdir(path) and not os.path.islink(path) for path in (source, target)):
        return False
    return not os.path.samefile(source, target) and bool(os.listdir(target))


def _is_link_to(link: str, path: str) -> bool:
    if not os.path.islink(link) or os.path.islink(path) or not os.path.exists(path):
        return False
    return os.path.realpath(link) == os.path.realpath(path)


def _not_a_directory(found: os.stat_result) -> os.stat_result:
    if stat.S_ISDIR(found.st_mode):
        raise IsDirectoryError("this is a directory, and a file is needed")
    return found
