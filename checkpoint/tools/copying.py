"""Copies and moves checkpoints as they are, byte for byte, in crash-safe order."""

import contextlib
import functools
from collections.abc import Callable

from fsio import directories, links, moving, reading, store, uris
from fsio.checkpoint.access.reader import Reader, with_reader
from fsio.checkpoint.formats import pointers, registry
from fsio.checkpoint.formats.common.destination import already_exists
from fsio.checkpoint.formats.common.format import FolderFormat, Original, cannot_swap, suffix_of
from fsio.checkpoint.formats.common.members import Members, file_names
from fsio.checkpoint.formats.locate import checkpoints_among, require_direct
from fsio.checkpoint.formats.vacancy import may_be_data
from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.tools import removal
from fsio.errors import (
    AbortedError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from fsio.plugin import Entry, WriteOptions
from fsio.progress import Meter, Progress
from fsio.uris import UriLike

_UNLISTED = (UnimplementedError, PermissionDeniedError)
"""How a web server, or a bucket that only lets files be read, answers a listing."""


def copy(
    src: UriLike, dst: UriLike, overwrite: bool = False, *, progress: Progress | None = None
) -> None:
    """Copies a checkpoint, with its `.meta` graph. `dst` ends up old or new, never neither.

    The structure is validated, but the bytes may never leave their store: `verify` checks those.
    """
    target = uris.expanded(dst)
    with_reader(src, None, lambda reader: _copy(reader, target, overwrite, progress))


def move(
    src: UriLike, dst: UriLike, overwrite: bool = False, *, progress: Progress | None = None
) -> None:
    """Copies a checkpoint, and deletes the original once the copy is durable."""
    with Reader(uris.expanded(src), DEFAULT) as reader:
        holdings = removal.holdings(reader.uri)[:1]  # What it hides is not copied, so it stays.
        _copy(reader, uris.expanded(dst), overwrite, progress, share=True)
        try:
            reader.check_current()
        except AbortedError:
            raise _changed(reader.uri) from None
    removal.delete(holdings)


def _copy(
    reader: Reader, target: str, overwrite: bool, progress: Progress | None, share: bool = False
) -> None:
    format, name = reader.location.format, reader.location.name
    if not reader.files:
        raise NotFoundError("this model has no variables", reader.uri)
    if store.is_same_name(name, target):
        raise InvalidArgumentError("the source and the target are the same", target)
    base = uris.split(target)[1]
    problem = registry.name_problem(base, is_file=format.head_end == "")
    if problem and base != uris.split(name)[1] and not isinstance(format, FolderFormat):
        raise InvalidArgumentError(f"{problem}; choose another name", target)
    is_renamed = format.head_end != "" and suffix_of(target) != suffix_of(name)
    if is_renamed and registry.for_saving(target).name not in (format.name, registry.DEFAULT.name):
        message = f"this name is not for {format.name}; use convert to change the format"
        raise InvalidArgumentError(message, target)
    meter = Meter(progress, sum(reader.files.values()))

    def read(file: str) -> bytes:
        content = reading.read_bytes(file)
        reader.check_current()
        return content

    def copy_file(source: str, copy: str, options: WriteOptions) -> None:
        store.copy(source, copy, options, share, meter.share(reader.files.get(source, 0)))

    try:
        members = format.members(reader.uri, registry.neighbours(name))
    except _UNLISTED:
        members = Members(extras=[name + e for e in format.extra_ends if store.find(name + e)])
    folder = name if isinstance(format, FolderFormat) else uris.split(reader.table.files[0])[0]
    require_direct(reader.asked, reader.location)
    for file in {*reader.files, *members.files}:
        links.require_inside(file, folder)
    destination = registry.destination(target, overwrite)
    old_extras = [target + end for end in format.extra_ends if store.find(target + end)]
    if old_extras and not overwrite:
        raise already_exists(target)
    format.copy(Original(reader.uri, reader.table.files, members, read, copy_file), destination)
    extras = {target + end: name + end for end in format.extra_ends if name + end in members.extras}
    for extra, file in extras.items():
        store.copy(file, extra, destination.terms_of_extras().replacing())
    directories.remove_files([extra for extra in old_extras if extra not in extras])


def copy_file(source: str, target: str, overwrite: bool, *, progress: Progress | None) -> None:
    """Copies any one file, with a checkpoint's care where either name suggests one."""
    if not _concerns_checkpoint(source, target):
        moving.copy(source, target, overwrite, progress=progress)
        return
    links.require_inside(source, uris.split(source)[0])
    if links.canonical(source) == links.canonical(target):
        raise InvalidArgumentError("the source and the target are the same", target)
    if _has_several_files(target):  # Only a checkpoint may take the place of those.
        copy(source, target, overwrite, progress=progress)
        return
    registry.destination(target, overwrite).publish(
        "", lambda terms: store.copy(source, target, terms.replacing(), progress=progress)
    )


def move_file(source: str, target: str, overwrite: bool, *, progress: Progress | None) -> None:
    """Moves any one file or folder. A checkpoint is renamed only onto a free name in its store."""
    found, is_near = store.stat(source), uris.parse(source)[0] == uris.parse(target)[0]
    if (
        found.is_dir
        or not _concerns_checkpoint(source, target)
        or (is_near and not store.find(target) and not _has_several_files(target))
    ):
        moving.rename(source, target, overwrite, progress=progress)
        return
    copy_file(source, target, overwrite, progress=progress)
    if store.stat(source) != found:
        raise _changed(source)
    directories.remove_files([source])


def _concerns_checkpoint(source: str, target: str) -> bool:
    names = (uris.split(uri)[1] for uri in (source, target))
    return any(map(registry.claim, names)) or _has_several_files(target)


def _changed(source: str) -> AbortedError:
    """Another writer got in, or the target is the source by another name."""
    return AbortedError("it changed while being copied, so it was kept", source)


def copy_folder(
    source: str, target: str, overwrite: bool = False, *, progress: Progress | None = None
) -> None:
    """Copies all that `source` holds into `target`, which may exist. Nothing else there changes.

    No checkpoint shows before its data does, and one that replaces another does so as a whole.

    Raises:
        AbortedError: A save got in, so the copy may hold parts of several.
    """
    source, target = store.pinned(uris.strip_slashes(source)), uris.strip_slashes(target)
    tree = moving.TreeCopy(source, target, progress)
    for name in tree.files:
        links.require_inside(uris.join(source, name), source)
    existing = directories.descendants(target) if store.find(target) else []
    for entry in existing:
        if entry.is_link and entry.is_dir and entry.name in tree.folders:
            message = "this is a link to a folder, which a copy would write through; remove it"
            raise FailedPreconditionError(message, uris.join(target, entry.name))
    theirs = _checkpoints_under(target, existing)
    ours = _checkpoints_under(source, tree.entries) if theirs else {}
    replaced = {name: files for name, files in ours.items() if name in theirs}
    if not overwrite and (
        taken := replaced.keys() | ({e.name for e in existing} & tree.files.keys())
    ):
        raise already_exists(uris.join(target, min(taken)))
    for folder in _folder_checkpoints(existing) & _folder_checkpoints(tree.entries):
        raise cannot_swap(uris.join(target, folder))
    _require_no_later_step(tree.entries, source, existing, target)
    tree.make_folders()
    left = {name: file.size for name, file in tree.files.items()}
    for name, files in replaced.items():
        old, new = uris.join(source, name), uris.join(target, name)
        share = tree.meter.share(sum(left.pop(file, 0) for file in files))
        (copy_file if files == [name] else copy)(old, new, overwrite, progress=share)
    options = functools.partial(WriteOptions, create_only=not overwrite, replace_link=True)
    concerns_a_save = _telling_of_saves(tree, source, target)
    stages = {name: _stage(name) for name in left}
    for stage in sorted({0, *stages.values()}):
        tree.copy_files([name for name in left if stages[name] == stage], options)
        if changed := tree.changes(concerns_a_save):
            advice = "copy a checkpoint by its own path, or the folder when nothing saves to it"
            raise AbortedError(f"{min(changed)!r} changed during the copy; {advice}", source)


def _require_no_later_step(tree: list[Entry], source: str, old: list[Entry], target: str) -> None:
    """A run resumes from its highest step, so one that stayed in the target would hide the copy."""
    ours, theirs = _by_folder(tree), _by_folder(old)
    for folder in ours.keys() & theirs.keys():
        run, names = uris.join(source, folder), file_names(ours[folder])
        if pointers.latest(run, names) != pointers.latest(run, names + file_names(theirs[folder])):
            message = "this has a later step than the source; remove that, or use another folder"
            raise FailedPreconditionError(message, uris.join(target, folder))


def _by_folder(entries: list[Entry]) -> dict[str, list[Entry]]:
    found: dict[str, list[Entry]] = {}
    for entry in entries:
        folder, _, name = entry.name.rpartition("/")
        found.setdefault(folder, []).append(entry._replace(name=name))
    return found


def _folder_checkpoints(entries: list[Entry]) -> set[str]:
    """Returns the folders that are themselves checkpoints, which a copy must not merge."""
    return {path for path, listing in _by_folder(entries).items() if registry.of_folder(listing)}


def _checkpoints_under(top: str, entries: list[Entry]) -> dict[str, list[str]]:
    """Returns the files of each checkpoint at any depth. All paths are relative to `top`."""
    return {
        uris.join(folder, name): [file.removeprefix(uris.join(top, "")) for file in members.files]
        for folder, listing in _by_folder(entries).items()
        for name, (_, members) in checkpoints_among(uris.join(top, folder), listing).items()
        if members.head
    }


def _stage(path: str) -> int:
    """Data goes first, then the heads that name it, then the files that point to those."""
    if uris.split(path)[1] in pointers.NAMES:
        return 2
    return any(f"/{path}".endswith(f.head_end) for f in registry.FORMATS if f.head_end)


def _telling_of_saves(tree: moving.TreeCopy, source: str, target: str) -> Callable[[str], bool]:
    """Logs may grow and samples come while a folder is copied, and the copy may lie inside it."""
    top, copies = (uris.join(links.canonical(folder), "") for folder in (source, target))

    @functools.cache
    def tells(path: str) -> bool:
        name = uris.split(path)[1]
        is_saved = registry.claim(name) and (path in tree.files or not may_be_data(name))
        is_copy = copies.startswith(top) and (top + path).startswith(copies)
        return bool(is_saved or _stage(path)) and not is_copy

    return tells


def is_prefix(uri: str) -> bool:
    """Whether `uri` stands for a checkpoint's several files, rather than for a file or folder."""
    found = store.find(uri)
    is_member = registry.owner_of(uri) != uri and "?????" not in uri
    if uri.endswith("/") or (found and found.is_dir) or is_member:
        return False
    with contextlib.suppress(NotFoundError, InvalidArgumentError, DataLossError):
        try:
            if found is None or _has_several_files(uri):
                return len(removal.holdings(uri)[0][1].files) > bool(found)
        except _UNLISTED:
            if found is None or registry.by_suffix(uri):
                with contextlib.suppress(UnimplementedError), Reader(uri, DEFAULT) as reader:
                    return len(reader.files) > bool(found)
    return False


def _has_several_files(name: str) -> bool:
    """Whether any checkpoint called `name` is more than a file of that name."""
    checkpoints = registry.named(name, registry.neighbours(name)).values()
    return any(members.head and (members.data or members.extras) for members in checkpoints)
