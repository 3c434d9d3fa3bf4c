"""Copying and renaming, within one store or between two."""

import contextlib
import posixpath
from collections.abc import Callable

from fsio import directories, links, parallel, store, uris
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
from fsio.progress import Meter, Progress
from fsio.registry import resolve
from fsio.uris import UriLike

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
    if resolve(source) == resolve(target):
        Meter(progress).advance(found.size)
    else:
        store.copy(source, target, WriteOptions(create_only=not overwrite), progress=progress)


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
        Meter(progress).advance(found.size if found else 0)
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
    store.copy(source, target, options, progress=progress)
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
    tree = TreeCopy(source, target, progress)
    parent, name = uris.split(source)
    itself = store.entries(parent, name) if store.capabilities(source).directories else []
    for entry in [*tree.entries, *(entry for entry in itself if entry.name == name)]:
        if entry.is_link:
            raise UnimplementedError(f"the link {entry.name!r} cannot move between stores", source)
    with contextlib.suppress(AlreadyExistsError):
        store.mkdir(target)
    tree.make_folders()
    tree.copy_files(list(tree.files), lambda: WriteOptions(create_only=True, durable=True))
    if tree.changes():
        raise _changed(source, target)
    directories.remove_listed(source, tree.entries)


def _files(directory: str, found: list[Entry]) -> dict[str, Stat]:
    return {e.name: e.stat or store.stat(f"{directory}/{e.name}") for e in found if not e.is_dir}


def _changed(source: str, target: str) -> AbortedError:
    """Another writer got in, or `target` is another name for `source`."""
    return AbortedError(f"it changed while being copied to {target}, so it was kept", source)


class TreeCopy:
    """The copy of one directory: listed and checked at once, then made a part at a time."""

    def __init__(self, source: str, target: str, progress: Progress | None) -> None:
        is_same = store.is_same_name(*map(links.canonical, (source, target)))
        if is_same or _is_inside(target, source):
            raise InvalidArgumentError(f"cannot be copied into itself, to {target}", source)
        self._source = source
        self._target = target
        self.entries = directories.descendants(source)
        for entry in self.entries:
            if entry.is_link and entry.is_dir:
                raise UnimplementedError(f"{entry.name!r} is a link to a folder; name that", source)
            if store.capabilities(target).directories:
                uris.safe_join(target, entry.name)  # An object's key may hold `..`.
        self.files = _files(source, self.entries)
        self.folders = {"", *(entry.name for entry in self.entries if entry.is_dir)}
        for name in self.files if store.capabilities(target).directories else ():
            while (name := name.rpartition("/")[0]) not in self.folders:
                self.folders.add(name)
        self.meter = Meter(progress, sum(file.size for file in self.files.values()))

    def changes(self, matters: Callable[[str], object] = lambda name: True) -> set[str]:
        """Returns the files that `matters` accepts, and that have come, gone or changed by now."""
        listed = directories.descendants(self._source, missing_ok=True)
        now = _files(self._source, [entry for entry in listed if matters(entry.name)])
        names = {*now, *filter(matters, self.files)}
        return {name for name in names if now.get(name) != self.files.get(name)}

    def make_folders(self) -> None:
        """Creates the target and the folders in it."""
        for folder in sorted(self.folders):
            directories.makedirs(uris.join(self._target, folder))

    def copy_files(self, names: list[str], options: Callable[[], WriteOptions]) -> None:
        """A large file goes by itself: it is copied in parallel, and several would take memory."""

        def copy_one(name: str) -> None:
            source, target = f"{self._source}/{name}", f"{self._target}/{name}"
            store.copy(source, target, options(), progress=self.meter.share(self.files[name].size))

        workers = max(store.tuning(uri).concurrency for uri in (self._source, self._target))
        parallel.for_each(
            copy_one, [n for n in names if self.files[n].size <= _SMALL_FILE], workers
        )
        parallel.for_each(copy_one, [n for n in names if self.files[n].size > _SMALL_FILE], 1)
