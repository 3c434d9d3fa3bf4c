"""Copying and renaming, within one store or between two."""

import contextlib
import posixpath
import threading
from collections.abc import Callable

from fsio import directories, parallel, store, uris
from fsio.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    IsDirectoryError,
    NotDirectoryError,
    UnimplementedError,
)
from fsio.plugin import MIB, Entry, Stat, WriteOptions
from fsio.registry import resolve
from fsio.uris import UriLike

Progress = Callable[[int, int], object]
"""Called with the bytes done and the bytes in all, by one thread at a time."""

_SMALL_FILE = 8 * MIB


def copy(
    src: UriLike, dst: UriLike, overwrite: bool = False, *, progress: Progress | None = None
) -> None:
    """Copies one file to any scheme. The copy appears whole, or `dst` stays as it was."""
    source, target = uris.text(src), uris.text(dst)
    found = store.stat(source)
    if found.is_dir:
        raise IsDirectoryError("this is a directory, and only a file can be copied", source)
    _check_target(target, found, overwrite)
    meter = _Meter(found.size, progress)
    if resolve(source) == resolve(target):
        meter.add(found.size)
    else:
        meter.copy(source, target, found.size, WriteOptions(create_only=not overwrite))


def rename(
    src: UriLike, dst: UriLike, overwrite: bool = False, *, progress: Progress | None = None
) -> None:
    """Moves a file or a directory to any scheme. Only an empty directory can be overwritten.

    Where the store cannot do it in one step, nothing is deleted until all has been copied.
    """
    source, target = uris.text(src), uris.text(dst)
    found = store.find(source)
    if found is not None:
        if found.is_dir and _is_inside(target, source):
            raise InvalidArgumentError(f"cannot be moved into itself, to {target}", source)
        existing = _check_target(target, found, overwrite)
        if existing == found and _same_path(source, target):
            return
    try:
        store.rename(source, target, overwrite)  # A link that dangles is not found, yet can move.
    except UnimplementedError:
        pass
    else:
        size = found.size if found else 0
        _Meter(size, progress).add(size)
        return
    _copy_and_delete(source, target, overwrite, progress)


def _copy_and_delete(source: str, target: str, overwrite: bool, progress: Progress | None) -> None:
    found = store.stat(source)
    if not store.capabilities(source).writable:
        raise UnimplementedError("this scheme is read-only; copy the file instead", source)
    if found.is_dir:
        _move_directory(uris.strip_slashes(source), uris.strip_slashes(target), progress)
        return
    options = WriteOptions(create_only=not overwrite, durable=True)
    _Meter(found.size, progress).copy(source, target, found.size, options)
    if store.stat(source) != found:
        raise _changed(source, target)
    directories.remove_files([source])


def _check_target(target: str, source: Stat, overwrite: bool) -> Stat | None:
    existing = store.find(target)
    if not source.is_dir and (target.endswith("/") or (existing and existing.is_dir)):
        raise IsDirectoryError("this is a directory; give the name that the file will have", target)
    if existing and not overwrite:
        raise AlreadyExistsError("this already exists; pass overwrite=True to replace it", target)
    if existing and source.is_dir and not existing.is_dir:
        raise NotDirectoryError("this is a file, so a directory cannot replace it", target)
    return existing


def _is_inside(uri: str, directory: str) -> bool:
    (filesystem, path), (other, top) = resolve(uri), resolve(directory)
    climbs = filesystem.capabilities.directories and ".." in path.split("/")
    return filesystem is other and not climbs and path.rstrip("/").startswith(uris.join(top, ""))


def _same_path(source: str, target: str) -> bool:
    """Two schemes can lead to one store, and some object stores resolve `//` and dots."""
    return posixpath.normpath(uris.parse(source)[1]) == posixpath.normpath(uris.parse(target)[1])


def _move_directory(source: str, target: str, progress: Progress | None) -> None:
    if store.find(target) and store.entries(target):
        raise FailedPreconditionError("the directory is not empty", target)
    found = directories.descendants(source)
    parent, name = uris.split(source)
    itself = store.entries(parent, name) if store.capabilities(source).directories else []
    for entry in [*found, *(entry for entry in itself if entry.name == name)]:
        if entry.is_link:
            raise UnimplementedError(f"the link {entry.name!r} cannot move between stores", source)
        if store.capabilities(target).directories:
            uris.safe_join(target, entry.name)  # An object's key may hold `..`.
    with contextlib.suppress(AlreadyExistsError):
        store.mkdir(target)
    for entry in found:
        if entry.is_dir:
            directories.makedirs(f"{target}/{entry.name}")
    files = _files(source, found)
    _copy_files(source, target, files, progress)
    if _files(source, directories.descendants(source)) != files:
        raise _changed(source, target)
    directories.remove_listed(source, found)


def _files(directory: str, found: list[Entry]) -> dict[str, Stat]:
    return {e.name: e.stat or store.stat(f"{directory}/{e.name}") for e in found if not e.is_dir}


def _changed(source: str, target: str) -> AbortedError:
    """Another writer got in, or `target` is another name for `source`."""
    return AbortedError(f"it changed while being copied to {target}, so it was kept", source)


def _copy_files(
    source: str, target: str, files: dict[str, Stat], progress: Progress | None
) -> None:
    meter = _Meter(sum(file.size for file in files.values()), progress)

    def copy_one(name: str) -> None:
        store.make_parents(f"{target}/{name}")
        options = WriteOptions(create_only=True, durable=True)
        meter.copy(f"{source}/{name}", f"{target}/{name}", files[name].size, options)

    # A large file is copied in parallel by itself, and several at once would multiply the memory.
    small = [name for name in files if files[name].size <= _SMALL_FILE]
    parallel.for_each(copy_one, small, store.tuning(target).concurrency)
    parallel.for_each(copy_one, [name for name in files if files[name].size > _SMALL_FILE], 1)


class _Meter:
    """Copies files, and adds their bytes up for a progress callback."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._done = 0
        self._total = total
        self._progress = progress
        self._lock = threading.Lock()

    def add(self, count: int) -> None:
        with self._lock:
            self._done += count
            if self._progress is not None:
                self._progress(self._done, max(self._done, self._total))

    def copy(self, source: str, target: str, size: int, options: WriteOptions) -> None:
        told: list[int] = []

        def tell(count: int) -> None:
            told.append(count)
            self.add(count)

        store.copy(source, target, options, progress=tell)
        if not told:
            self.add(size)
