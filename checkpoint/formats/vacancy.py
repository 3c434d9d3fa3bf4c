"""Tells a folder that holds nothing from one that holds something else.

Programs start from scratch on `NotFoundError`, so it is raised only after these checks.
"""

import heapq
import os
import re
from collections.abc import Callable, Iterator

from fsio import store, uris
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.members import Role
from fsio.errors import (
    DataLossError,
    FailedPreconditionError,
    NotDirectoryError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from fsio.plugin import TEMPORARY, Entry

_DEEPEST = 3  # Lightning's is `lightning_logs/version_0/checkpoints`.
_MOST_FOLDERS = 48
_UNLIKELY = 3  # The rank of a folder whose name says nothing.

_WORD = "model|weight|param|ckpt|checkpoint|snapshot|state|step|epoch|iter|last|latest|best"
_CHECKPOINT_FILE = re.compile(
    rf"""
      .*\.(nemo|pdparams|pth\.tar)
    | (?!.*(data|vocab|token|cache|sample)).*\.(pt|h5|hdf5|msgpack)
    | (.*({_WORD}).*|[0-9]+)\.(pt|h5|hdf5|msgpack|bin|pkl|pickle|npz|tar|zip|eqx|index)
    | saved_model\.pb(txt)? | .*\.ckpt(-[0-9]+)?(-[0-9]+-of-[0-9]+)? | (checkpoint|ckpt)[-_][0-9]+
    | \.metadata | trainer_state\.json | latest_checkpointed_iteration\.txt
    | (?-i:_CHECKPOINT_METADATA|_METADATA) | manifest\.ocdbt | \.zarray  # Orbax.
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_DOUBTFUL = re.compile(
    r".*(\.(pt|h5|hdf5|msgpack|bin|npy|npz|index|meta)|(?<!\.data)-[0-9]{5}-of-[0-9]+)",
    re.IGNORECASE | re.DOTALL,
)
_LOG = re.compile(r".*\.(png|jpe?g|gif|wav|mp[34]|log|csv|html)|events\.out\..*", re.IGNORECASE)
_STEP_FOLDER = re.compile(r"(checkpoint|ckpt|global_step|step|epoch|iter)[-_=]?[0-9]+/")
_LIKELY_FOLDER = re.compile(f"{_WORD}|version|^runs?$", re.IGNORECASE)
_NEVER_SEARCHED = re.compile(r"\..*|__pycache__|venv|site-packages|wandb|data(sets?)?")


def require_store(uri: str) -> None:
    """Raises `FailedPreconditionError` if `uri` is in a bucket that does not exist."""
    scheme, path = uris.parse(uri)
    capabilities = store.capabilities(uri)
    if capabilities.directories or not capabilities.conditional_writes:
        return
    bucket = f"{scheme}://{path.partition('/')[0]}"
    try:
        store.stat(bucket)
    except NotFoundError:
        message = f"the bucket {bucket} does not exist; check its name and the endpoint"
        raise FailedPreconditionError(message, uri) from None
    except PermissionDeniedError:  # It exists, and the caller's rights start further down.
        pass


def require_reachable(missing: str) -> None:
    """Raises `FailedPreconditionError` if a path is missing only because its way is blocked."""
    require_store(missing)
    _require_no_obstacle(missing)


def require_vacant(
    folder: str,
    known: Callable[[str], object] = lambda name: False,
    advice: str = "`checkpoint.list_steps` and `fsio inspect` give the paths of a run's steps",
) -> None:
    """Raises unless a run could start from scratch in `folder`, which need not exist.

    Logs and configs leave a folder vacant, and so do the names in it that are `known`.

    Raises:
        FailedPreconditionError: It is a file, its bucket or its link's target is missing, or it
            holds checkpoints.
        DataLossError: It holds the data of a bundle whose index is lost.
    """
    found = store.find(folder)
    if found is None:
        require_reachable(folder)
    elif not found.is_dir:
        raise FailedPreconditionError("this is a file; name a folder", folder)
    elif path := next(_checkpoints_under(folder, known), None):
        if "/" not in path and (member := registry.DEFAULT.member(path)):
            path, end = member.checkpoint, registry.DEFAULT.head_end
            if member.role is Role.DATA and store.find(uris.join(folder, path + end)) is None:
                message = f"this folder has the data of {path!r}, but its {end} file is missing"
                raise DataLossError(f"{message}; bring that back, or remove the data", folder)
        raise FailedPreconditionError(
            f"this folder is no checkpoint or run of fsio's, but {path!r} looks like part of one; "
            f"load that by its own path. {advice}",
            folder,
        )


def _require_no_obstacle(missing: str) -> None:
    """A link to a disk that is not mounted hides a run, and nothing can be put inside a file."""
    if (path := uris.system_path(missing)) is None:
        return
    asked = path = os.path.abspath(path)
    while not os.path.lexists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    if os.path.islink(path) and not os.path.exists(path):
        message = f"{path} is a link to {os.path.realpath(path)}, which is missing"
        raise FailedPreconditionError(f"{message}; mend or remove it", missing)
    if path != asked and not os.path.isdir(path) and os.path.exists(path):
        raise FailedPreconditionError(f"{path} is a file; name a folder", missing)


def may_be_data(name: str) -> bool:
    """Whether a file is named as samples and data sets are, though some format would claim it."""
    return bool(_DOUBTFUL.fullmatch(name)) and not _CHECKPOINT_FILE.fullmatch(name)


def _checkpoints_under(folder: str, known: Callable[[str], object]) -> Iterator[str]:
    """Yields paths that give a checkpoint away by their names, from the likeliest folders."""
    waiting, seen, listed = [(0, "")], set[str](), set[str]()
    while waiting and len(listed) < _MOST_FOLDERS:
        _, parent = heapq.heappop(waiting)
        listed.add(parent)
        entries = [e for e in _entries(folder, parent) if parent or not known(e.name)]
        above, slash, own_name = parent[:-1].rpartition("/")
        is_pruned = not entries and (own_name.isdigit() or _STEP_FOLDER.fullmatch(own_name + "/"))
        if is_pruned and (again := (_UNLIKELY, above + slash)) not in waiting:
            heapq.heappush(waiting, again)  # A newer step may have taken its place.
        is_step = _STEP_FOLDER.fullmatch(parent) and not all(
            _LOG.fullmatch(e.name) for e in entries
        )
        if is_step or (parent and registry.of_folder(entries)):
            yield parent
        yield from (parent + name for name in _telling_files(uris.join(folder, parent), entries))
        for name in (e.name for e in entries if e.is_dir and not _NEVER_SEARCHED.fullmatch(e.name)):
            if parent.count("/") < _DEEPEST and (inside := f"{parent}{name}/") not in seen:
                seen.add(inside)
                heapq.heappush(waiting, (_unlikeliness(name), inside))


def _telling_files(folder: str, entries: list[Entry]) -> Iterator[str]:
    """Yields the names that only a checkpoint's files have, without what unfinished saves left."""
    unfinished = {registry.owner_of(e.name) for e in entries if _is_staged(e)}
    for entry in (entry for entry in entries if not entry.is_dir):
        name = entry.name
        is_data = (claimed := registry.claim(name)) and claimed[1].role is Role.DATA
        is_leftover = _is_staged(entry) or (is_data and registry.owner_of(name) in unfinished)
        is_known = claimed and not may_be_data(name)
        if (is_known or _CHECKPOINT_FILE.fullmatch(name)) and not (is_leftover or name[:2] == "._"):
            yield name
        elif entry.is_link and "." not in name and _unlikeliness(name) < _UNLIKELY:
            _require_no_obstacle(uris.join(folder, name))


def _unlikeliness(folder_name: str) -> int:
    is_step = _STEP_FOLDER.fullmatch(folder_name + "/")
    signs = (is_step, _LIKELY_FOLDER.search(folder_name), folder_name.isdigit())
    return next((rank for rank, sign in enumerate(signs) if sign), _UNLIKELY)


def _is_staged(entry: Entry) -> bool:
    return TEMPORARY in entry.name


def _entries(folder: str, inside: str) -> list[Entry]:
    try:
        return sorted(store.entries(uris.join(folder, inside)), key=lambda entry: entry.name)
    except (NotFoundError, NotDirectoryError, UnimplementedError):
        return []
    except PermissionDeniedError:
        if inside and _unlikeliness(inside.split("/")[-2]) == _UNLIKELY:  # Such as `lost+found`.
            return []
        raise
