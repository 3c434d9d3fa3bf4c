"""Where a folder's links lead."""

import contextlib
import os
import re
from collections.abc import Iterator

from fsio import uris
from fsio.errors import PermissionDeniedError, from_os_error
from fsio.plugin import TEMPORARY

_SNAPSHOT = re.compile(r"(.*)/snapshots/[^/]+(?:/.*)?", re.DOTALL)


def canonical(uri: str) -> str:
    """Returns a local path with its links followed, and any other URI as it is."""
    path = uris.system_path(uri)
    return uri if path is None else os.path.realpath(path).replace(os.sep, "/")


def is_link(uri: str) -> bool:
    """Whether `uri` is a symbolic link on the local disk."""
    return os.path.islink(uris.system_path(uri) or "")


def identity(uri: str) -> tuple[int, ...] | None:
    """Returns what all the names of a local file have in common, if it has hard links."""
    path = uris.system_path(uri)
    with _typed_errors(uri):
        found = None if path is None else os.stat(path)
    if found is None or found.st_nlink < 2:
        return None
    return found.st_dev, found.st_ino, found.st_mtime_ns


def is_inside(uri: str, folder: str) -> bool:
    """Whether `uri` really is in `folder`, or is a file that a Hugging Face cache keeps for it."""
    root, target = canonical(folder), canonical(uri)
    if _holds(root, target):
        return True
    snapshot = _SNAPSHOT.fullmatch(root)
    is_blob = snapshot is not None and uris.split(target)[0] == f"{snapshot[1]}/blobs"
    return is_blob and _holds(root, canonical(uris.split(uri)[0]))


def require_inside(uri: str, folder: str) -> None:
    """Refuses a link that would have a copy of `folder` take a file from somewhere else."""
    if canonical(uri) != uri and not is_inside(uri, folder):
        raise PermissionDeniedError(
            f"this is a link to {canonical(uri)}, outside its folder; if you do mean that, name it "
            "by its own path",
            uri,
        )


def among(folder: str) -> dict[str, str]:
    """Returns the links in a folder, each with the name there that it leads to, or else ""."""
    path, found = uris.system_path(folder), {}
    if path is None or not os.path.isdir(path):
        return {}
    with _typed_errors(folder), os.scandir(path) as entries:
        for link in filter(os.DirEntry.is_symlink, entries):
            home, name = os.path.split(os.path.realpath(link.path))
            found[link.name] = name if home == os.path.realpath(path) else ""
    return found


def point(link: str, target: str) -> None:
    """Has a local link lead to `target` instead, in one step."""
    path = uris.system_path(link) or link
    with _typed_errors(link):
        os.symlink(target, staged := path + TEMPORARY + os.urandom(6).hex())
        os.replace(staged, path)


@contextlib.contextmanager
def _typed_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise from_os_error(error, uri) from None


def _holds(root: str, uri: str) -> bool:
    prefix = uris.join(root, "")
    if not uri.startswith(prefix):
        return uri == root
    try:
        uris.safe_join(root, uri.removeprefix(prefix))
    except ValueError:
        return False
    return True
