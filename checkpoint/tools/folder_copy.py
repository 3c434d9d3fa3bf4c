"""Copies a folder so that no checkpoint in it appears before its data has."""

from fsio import directories, moving, parallel, store, uris
from fsio.checkpoint.formats import SET_INDEX, already_exists
from fsio.checkpoint.formats.bundle.names import INDEX
from fsio.checkpoint.formats.locate import SAVED_MODEL_FILES
from fsio.checkpoint.formats.state_file import STATE_FILE
from fsio.checkpoint.tools import copying
from fsio.checkpoint.tools.removal import files_of
from fsio.checkpoint.transfer import Meter, Progress
from fsio.errors import InvalidArgumentError, UnimplementedError
from fsio.plugin import MIB
from fsio.registry import resolve

_SMALL_FILE = 8 * MIB


def copy_folder(
    source: str, target: str, overwrite: bool = False, *, progress: Progress | None = None
) -> None:
    """Copies all that `source` holds into `target`, which may exist. Nothing else there changes."""
    source, target = uris.strip_slashes(source), uris.strip_slashes(target)
    (filesystem, source_path), (other, target_path) = resolve(source), resolve(target)
    if filesystem is other and f"{target_path}/".startswith(f"{source_path}/"):
        raise InvalidArgumentError(f"cannot be copied into itself, to {target}", source)
    folders, sizes = _contents(source, target)
    existing = {e.name for e in directories.descendants(target)} if store.find(target) else set()
    taken = sorted(existing & sizes.keys())
    if taken and not overwrite:
        raise already_exists(uris.join(target, taken[0]))
    meter = Meter(progress, sum(sizes.values()))

    def copy_file(name: str) -> None:
        old, new = uris.join(source, name), uris.join(target, name)
        moving.copy(old, new, overwrite, progress=_share_of(meter))

    for folder in ["", *folders]:
        directories.makedirs(uris.join(target, folder))
    # File by file, a checkpoint that is already there would be a mix for a while.
    for prefix in _replaced_checkpoints(source, taken):
        old, new = uris.join(source, prefix), uris.join(target, prefix)
        copying.copy(old, new, overwrite, progress=_share_of(meter))
        for file in files_of(old):
            sizes.pop(file.removeprefix(uris.join(source, "")), None)
    workers = max(store.tuning(source).concurrency, store.tuning(target).concurrency)
    for stage in range(3):
        names = [name for name in sizes if _stage(name) == stage]
        parallel.for_each(copy_file, [n for n in names if sizes[n] <= _SMALL_FILE], workers)
        parallel.for_each(copy_file, [n for n in names if sizes[n] > _SMALL_FILE], 1)


def _contents(source: str, target: str) -> tuple[list[str], dict[str, int]]:
    """Returns the folders to make, and each file's size."""
    folders: set[str] = set()
    sizes = {}
    for entry in directories.descendants(source):
        if entry.is_link and entry.is_dir:
            raise UnimplementedError(f"{entry.name!r} is a link to a folder; copy that", source)
        if store.capabilities(target).directories:
            uris.safe_join(target, entry.name)  # An object's key may hold `..`.
            folders.add(entry.name.rpartition("/")[0])
        if entry.is_dir:
            folders.add(entry.name)
        else:
            sizes[entry.name] = (entry.stat or store.stat(uris.join(source, entry.name))).size
    return sorted(folders), sizes


def _replaced_checkpoints(source: str, taken: list[str]) -> list[str]:
    ends = (INDEX, SET_INDEX)
    prefixes = [name.removesuffix(end) for name in taken for end in ends if name.endswith(end)]
    return [prefix for prefix in prefixes if copying.is_prefix(uris.join(source, prefix))]


def _stage(name: str) -> int:
    """Data goes first, then the indexes that name it, then the files that name those."""
    if uris.split(name)[1] in (STATE_FILE, *SAVED_MODEL_FILES):
        return 2
    return 1 if name.endswith((INDEX, SET_INDEX)) else 0


def _share_of(meter: Meter) -> Progress:
    """Returns a callback for one part of the work that `meter` adds up."""
    told = 0

    def tell(done: int, _total: int) -> None:
        nonlocal told
        meter.advance(done - told)
        told = done

    return tell
