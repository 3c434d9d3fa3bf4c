"""The files of external data. A model chooses their names, and other models may share them."""

import contextlib
import dataclasses
from collections.abc import Collection

from fsio import directories, links, store, uris
from fsio.checkpoint.formats.common.destination import Destination, Terms
from fsio.checkpoint.formats.common.format import Original, cannot_swap, suffix_of
from fsio.checkpoint.formats.common.members import Members, file_names, tidying
from fsio.checkpoint.formats.onnx import SUFFIX, read
from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import (
    AlreadyExistsError,
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
)

_UNSOUND = (DataLossError, InvalidArgumentError, NotFoundError, ResourceExhaustedError)


def _ends(model: str, must_be_sound: bool = False) -> dict[str, int]:
    """Returns how far into each file a model reaches, or as much as a damaged one tells."""
    ends: dict[str, int] = {}
    forgiven = () if must_be_sound else _UNSOUND
    with FileSet() as files, contextlib.suppress(*forgiven):
        for file, offset, size in read.external_places(model, files, DEFAULT):
            ends[file] = max(ends.get(file, 0), offset + size)
    ends.pop(model, None)
    return ends


def add_to(members: Members, model: str) -> None:
    """A file is the model's own if it is named after it, or ends where the model's tensors do."""
    ends, folder = _ends(model), uris.split(model)[0]
    for file, size in sorted(FileSet().sizes(ends).items()):
        is_own = file in (f"{model}.data", f"{model}_data") or size == ends[file]
        is_own = is_own and suffix_of(file) != SUFFIX and _is_direct(file, folder)
        (members.data if is_own else members.borrowed).append(file)


def _is_direct(file: str, folder: str) -> bool:
    """Whether no subfolder on its way links elsewhere."""
    parent = uris.split(file)[0]
    return parent == folder or links.is_inside(parent, folder or ".")


def without_shared(members: Members, model: str) -> Members:
    """Leaves out the data that another model in the folder names too."""
    if not members.data:
        return members
    beside = (uris.beside(model, name) for name in file_names(store.entries(uris.split(model)[0])))
    others = [file for file in beside if suffix_of(file) == SUFFIX and file != model]
    shared = {file for other in others for file in _ends(other)}
    return dataclasses.replace(members, data=[file for file in members.data if file not in shared])


def copy(original: Original, destination: Destination) -> None:
    """The data keeps its names, so it is shared within a folder, and replaces no file elsewhere."""
    source, target = original.uri, destination.uri
    folder, named = uris.split(source)[0], _ends(source, must_be_sound=True)
    if named and suffix_of(target) != SUFFIX:
        raise InvalidArgumentError(
            f"the name of a model with external data ends in {SUFFIX}", target
        )
    copies = {
        file: uris.beside(target, file.removeprefix(uris.beside(source, ""))) for file in named
    }
    if target in copies.values():
        raise InvalidArgumentError("this is the name of the model's external data", target)
    for file in copies:
        links.require_inside(file, folder)
    needed = {file: new for file, new in copies.items() if not store.is_same_name(file, new)}
    old = destination.check().checkpoints.get(target, Members())
    _require_free(needed.values(), old, target)

    def write(terms: Terms) -> None:
        made = []
        try:
            for file, new in needed.items():
                store.make_parents(new)
                original.copy_file(file, new, terms.creating())
                made.append(new)
            original.copy_file(source, target, terms.replacing())
        except BaseException:
            with tidying():
                in_use = _ends(target)
                directories.remove_files([file for file in made if file not in in_use])
            raise

    destination.publish("", write)
    with tidying():
        outdated = without_shared(old, target).data
        directories.remove_files([file for file in outdated if file not in copies.values()])


def _require_free(copies: Collection[str], old: Members, target: str) -> None:
    for file in copies:
        if not _is_direct(file, uris.split(target)[0]):
            raise InvalidArgumentError("a link would lead this out of the model's folder", file)
    for taken in sorted(FileSet().sizes(copies))[:1]:
        if taken in old.data:
            raise cannot_swap(target)
        message = "the model's external data needs this name; remove it, or use another folder"
        raise AlreadyExistsError(message, taken)
