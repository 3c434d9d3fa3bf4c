"""Where a folder's symbolic links lead."""

import os
import re

from fsio import uris
from fsio.errors import PermissionDeniedError

_SNAPSHOT = re.compile(r"(.*)/snapshots/[^/]+(?:/.*)?", re.DOTALL)


def canonical(uri: str) -> str:
    """Returns a local path with its links followed, and any other URI as it is."""
    path = uris.system_path(uri)
    return uri if path is None else os.path.realpath(path).replace(os.sep, "/")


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


def _holds(root: str, uri: str) -> bool:
    prefix = uris.join(root, "")
    if not uri.startswith(prefix):
        return uri == root
    try:
        uris.safe_join(root, uri.removeprefix(prefix))
    except ValueError:
        return False
    return True
