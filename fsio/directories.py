"""Looking at names, and making and removing them."""

import contextlib
from collections.abc import Callable, Iterator

from fsio import caches, parallel, store, uris
from fsio.errors import (
    AlreadyExistsError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    IsDirectoryError,
    NotDirectoryError,
    NotFoundError,
    PermissionDeniedError,
)
from fsio.plugin import Entry, Stat
from fsio.uris import UriLike

Level = tuple[str, list[str], list[str]]


def stat(uri: UriLike) -> Stat:
    """Returns the `size`, `is_dir`, `mtime_ns` and `version` of a file or directory."""
    name = uris.text(uri)
    cache = caches.current().stats
    if cache is None or store.capabilities(name).local:
        return store.stat(name)
    return cache.get(name, lambda: store.stat(name))[0]


def exists(uri: UriLike) -> bool:
    """Says whether there is such a file or directory. A denied or failed request raises."""
    try:
        stat(uri)
    except (NotFoundError, NotDirectoryError):
        return False
    return True


def isdir(uri: UriLike) -> bool:
    """Says whether there is such a directory. A denied or failed request raises."""
    try:
        return stat(uri).is_dir
    except (NotFoundError, NotDirectoryError):
        return False


def children(uri: str) -> list[Entry]:
    """Lists a directory. Unlike an object store, it tells an empty one from a missing one."""
    found = store.entries(uri)
    if not found and not store.capabilities(uri).directories:
        _require_directory(uri)
    return found


def listdir(uri: UriLike) -> list[str]:
    """Returns the bare names in a directory, sorted."""
    # Not a set, which would shuffle what a bucket lists in order.
    return sorted(dict.fromkeys(entry.name for entry in children(uris.text(uri))))


def scandir(uri: UriLike, recursive: bool = False) -> list[Entry]:
    """Lists a directory, sorted. Each entry has its `stat` where the store's listing gives one.

    With `recursive`, names such as `a/b` cover every file and folder below. Links are not entered.
    """
    name = uris.text(uri)
    if not recursive:
        return sorted(children(name), key=lambda entry: entry.name)
    found = descendants(name)
    if not found:
        _require_directory(name)
    folders = {entry.name for entry in found if entry.is_dir}
    for path in [entry.name for entry in found]:  # A flat listing leaves out unmarked folders.
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
            found.append(Entry(path, is_dir=True))
    return sorted(found, key=lambda entry: entry.name)


def walk(
    uri: UriLike, topdown: bool = True, onerror: Callable[[Error], object] | None = None
) -> Iterator[Level]:
    """Yields `(directory, folder names, file names)` as `os.walk` does, with the names sorted.

    A directory that cannot be listed raises, unless `onerror` takes the error. Links to
    directories are named, and not entered.
    """
    top = uris.text(uri)
    pending: list[str | Level] = [top]
    while pending:
        directory = pending.pop()
        if not isinstance(directory, str):
            yield directory
            continue
        try:
            found = children(directory)
        except Error as error:
            if onerror is not None:
                onerror(error)
            elif directory == top or not isinstance(error, NotFoundError):
                raise
            continue
        folders = sorted(entry.name for entry in found if entry.is_dir)
        level = directory, folders, sorted(entry.name for entry in found if not entry.is_dir)
        if topdown:
            yield level
        else:
            pending.append(level)
        links = {entry.name for entry in found if entry.is_link}
        pending += [inside(directory, name) for name in reversed(folders) if name not in links]


def descendants(uri: str, missing_ok: bool = False) -> list[Entry]:
    """Lists everything under a directory, with names such as `a/b`. Links are not entered.

    With `missing_ok`, a subfolder that goes meanwhile counts as empty.
    """
    found = store.flat_entries(uri)
    if found is None:
        found = store.entries(uri)
        for parent in found:  # The list grows as directories are read.
            if parent.is_dir and not parent.is_link:
                with contextlib.suppress(NotFoundError) if missing_ok else contextlib.nullcontext():
                    below = store.entries(inside(uri, parent.name))
                    found.extend(e._replace(name=f"{parent.name}/{e.name}") for e in below)
    return found


def mkdir(uri: UriLike) -> None:
    """Creates one directory, whose name must be free."""
    name = uris.strip_slashes(uris.text(uri))
    if not store.capabilities(name).directories and store.find(name):
        raise AlreadyExistsError("the name is taken", name)
    store.mkdir(name)


def makedirs(uri: UriLike) -> None:
    """Creates a directory and its missing parents. It may exist already."""
    name = uris.strip_slashes(uris.text(uri))
    found = store.find(name)
    if found is None:
        store.make_parents(name)
        with contextlib.suppress(AlreadyExistsError):
            store.mkdir(name)
            return
    if not (found or store.stat(name)).is_dir:
        raise NotDirectoryError("this is a file, so it cannot be made a directory", name)


def remove(uri: UriLike) -> None:
    """Deletes one file, or one link."""
    name = uris.text(uri)
    if not store.capabilities(name).directories and store.stat(name).is_dir:
        raise IsDirectoryError("this is a directory; use rmdir or rmtree", name)
    remove_files([name], missing_ok=False)


def rmdir(uri: UriLike) -> None:
    """Removes one empty directory."""
    name = uris.strip_slashes(uris.text(uri))
    if not store.capabilities(name).directories and children(name):
        raise FailedPreconditionError("the directory is not empty; use rmtree", name)
    store.rmdir(name)


def rmtree(uri: UriLike) -> None:
    """Deletes a file, or a directory and all that it holds. Links are removed, not followed.

    Whatever can be deleted is; the error then names each file that could not.
    """
    name = uris.strip_slashes(uris.text(uri))
    if not store.capabilities(name).directories:
        _rmtree_of_objects(name)
        return
    if uris.system_path(name) and uris.is_root(name):
        raise InvalidArgumentError("this is the root of the disk, which is never removed", name)
    if uris.split(name)[1] in (".", ".."):
        raise InvalidArgumentError("name the directory itself, not '.' or '..'", name)
    try:
        remove(name)
    except (IsDirectoryError, PermissionDeniedError):  # macOS gives a directory the second.
        if not store.stat(name).is_dir:
            raise
        remove_listed(name, descendants(name))


def _rmtree_of_objects(uri: str) -> None:
    found = descendants(uri)
    if found or store.stat(uri).is_dir:
        remove_listed(uri, found)
    else:
        remove_files([uri])


def remove_listed(uri: str, found: list[Entry]) -> None:
    """Deletes these `descendants` of a directory, and then the directory."""
    files = [f"{uris.join(uri, '')}{e.name}" for e in found if e.is_link or not e.is_dir]
    remove_files(files)
    folders = sorted((e.name for e in found if e.is_dir and not e.is_link), reverse=True)
    workers = 1 if store.capabilities(uri).directories else store.tuning(uri).concurrency
    parallel.for_each(_remove_folder, [inside(uri, f"{name}/") for name in folders], workers)
    if not uris.is_root(uri):
        _remove_folder(uri)


def _remove_folder(uri: str) -> None:
    with contextlib.suppress(NotFoundError):
        store.rmdir(uri)


def inside(directory: str, name: str) -> str:
    """Returns the URI of a listed folder. A key that holds `//` lists as one with no name."""
    return uris.join(directory, "") + (name or "/")


def _require_directory(uri: str) -> None:
    if not store.stat(uri).is_dir:
        raise NotDirectoryError("this is a file, not a directory", uri)


def remove_files(files: list[str], missing_ok: bool = True) -> None:
    """Deletes files of one store, and then raises one error that names each failure."""
    if failures := store.delete(files, missing_ok):
        first, *others = failures.values()
        first.message += "".join(f"\n{other}" for other in others)
        raise first
