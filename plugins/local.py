"""Plain paths and `file://`."""

import os
import stat
from collections.abc import Iterator, Sequence

from fsio.errors import (
    Error,
    InvalidArgumentError,
    IsDirectoryError,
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
from fsio.plugins import syscalls
from fsio.plugins.local_read import FileReader, StreamReader
from fsio.plugins.local_write import StagedUpload, StreamUpload

# These name an open descriptor or a kernel setting, even where they look like regular files.
_NEVER_REPLACED = ("/dev/std", "/dev/fd/", "/proc/", "/sys/")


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
        bytes_per_thread=48 * MIB,
    )

    def stat(self, path: str) -> Stat:
        return syscalls.describe(os.stat(path))

    def list(self, path: str, prefix: str = "") -> Iterator[Entry]:
        with os.scandir(path) as children:
            for child in children:
                if child.name.startswith(prefix):
                    is_link = child.is_symlink()
                    is_dir = os.path.isdir(child) if is_link else child.is_dir()
                    yield Entry(child.name, is_dir, is_link)

    def open(self, path: str) -> Reader:
        found = _not_a_directory(os.stat(path))
        return FileReader(path) if stat.S_ISREG(found.st_mode) else StreamReader(path, found)

    def upload(self, path: str, options: WriteOptions) -> Upload:
        try:
            old = _not_a_directory(os.stat(path))
        except FileNotFoundError:
            if path.endswith("/"):
                raise IsDirectoryError("a file's name cannot end with a slash") from None
            return StagedUpload(path, options, None)
        if options.create_only or (
            stat.S_ISREG(old.st_mode) and not path.startswith(_NEVER_REPLACED)
        ):
            return StagedUpload(path, options, old)
        return StreamUpload(path)

    def delete(self, paths: Sequence[str]) -> dict[str, Error]:
        failures = {}
        for path in paths:
            try:
                _not_a_directory(os.lstat(path))
                os.unlink(path)
            except OSError as error:
                failures[path] = error if isinstance(error, Error) else from_os_error(error)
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
        if overwrite:
            os.replace(source, target)
        else:
            syscalls.rename_new(source, target)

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


def _is_link_to(link: str, path: str) -> bool:
    if not os.path.islink(link) or os.path.islink(path) or not os.path.exists(path):
        return False
    return os.path.realpath(link) == os.path.realpath(path)


def _not_a_directory(found: os.stat_result) -> os.stat_result:
    if stat.S_ISDIR(found.st_mode):
        raise IsDirectoryError("this is a directory, and a file is needed")
    return found
