"""`fsio cp`, `mv` and `rm`."""

from collections.abc import Iterator
from typing import Annotated

import typer

import fsio
from fsio import store, uris
from fsio.checkpoint.tools import copying, removal
from fsio.cli import failures, options, terminal
from fsio.errors import Error, InvalidArgumentError, IsDirectoryError

Sources = Annotated[
    list[str], typer.Argument(metavar="SRC...", help="Files, folders or checkpoints' prefixes.")
]
Target = Annotated[str, typer.Argument(metavar="DST", help="The new name, or a folder.")]
Recursive = Annotated[
    bool, typer.Option("--recursive", "-r", "-R", help="Take folders, with all they hold.")
]


def cp(
    sources: Sources,
    dst: Target,
    recursive: Recursive = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Copy files, folders or checkpoints, between any schemes."""
    for source, target in _pairs(sources, dst):
        with terminal.progress("Copying") as progress:
            if copying.is_prefix(source):
                copying.copy(source, target, overwrite, progress=progress)
            elif _is_folder(source, recursive):
                copying.copy_folder(source, target, overwrite, progress=progress)
            else:
                _make_way(source, target)
                copying.copy_file(source, target, overwrite, progress=progress)


def mv(sources: Sources, dst: Target, overwrite: options.Overwrite = False) -> None:
    """Move files, folders or checkpoints. Nothing is deleted until its copy is whole."""
    for source, target in _pairs(sources, dst):
        with terminal.progress("Moving") as progress:
            if _is_checkpoint(source):
                copying.move(source, target, overwrite, progress=progress)
            else:
                _make_way(source, target)
                copying.move_file(source, target, overwrite, progress=progress)


def rm(
    places: Annotated[
        list[str], typer.Argument(metavar="URI...", help="Files, folders or checkpoints' prefixes.")
    ],
    recursive: Recursive = False,
) -> int:
    """Delete files, folders or checkpoints."""
    status = failures.FINE
    for uri in map(uris.expanded, places):
        try:
            if _is_checkpoint(uri):
                removal.remove(uri)
            elif not uri or uris.is_root(uri):
                raise InvalidArgumentError("name something inside the root, not the root", uri)
            elif _is_folder(uri, recursive):
                fsio.rmtree(uri)
            else:
                fsio.remove(uri)
        except Error as error:
            status = failures.report(error)
    return status


def _pairs(sources: list[str], dst: str) -> Iterator[tuple[str, str]]:
    """Gives each source its target. As with the shell's own commands, a folder takes it inside."""
    sources, dst = list(map(uris.expanded, sources)), uris.expanded(dst)
    if not (dst.endswith("/") or fsio.isdir(dst)):
        if len(sources) > 1:
            raise InvalidArgumentError("several sources need a folder; end its name with /", dst)
        yield sources[0], dst
        return
    names = [uris.split(uris.strip_slashes(source))[1] for source in sources]
    if ".." in names or len(set(names)) < len(names):
        raise InvalidArgumentError("each source needs a name of its own in this folder", dst)
    for source, name in zip(sources, names, strict=True):
        yield source, dst if name == "." else uris.join(dst, name)


def _make_way(source: str, target: str) -> None:
    """Creates the target's folders, once the source is known to exist."""
    store.stat(source)
    store.make_parents(target)


def _is_folder(uri: str, recursive: bool) -> bool:
    found = store.find(uri)
    if found and found.is_dir and not recursive:
        raise IsDirectoryError("this is a folder; add -r to take all that it holds", uri)
    return bool(found and found.is_dir)


def _is_checkpoint(uri: str) -> bool:
    """Before deleting, refuses a name that could mean two things."""
    if not copying.is_prefix(uri):
        return False
    if store.find(uri) and uri not in removal.files_of(uri):
        raise InvalidArgumentError(
            "this is both a file and a checkpoint's prefix; name the checkpoint's files", uri
        )
    return True
