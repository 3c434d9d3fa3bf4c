"""Finds the checkpoint that a user's path means."""

from typing import NamedTuple

from fsio import store, uris
from fsio.checkpoint import state_file
from fsio.checkpoint.formats import BUNDLE, Format
from fsio.checkpoint.formats.bundle_names import DATA, INDEX, MEMBER_SUFFIX
from fsio.checkpoint.names import listed
from fsio.checkpoint.state_file import STATE_FILE
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, InvalidArgumentError, NotFoundError

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


class Location(NamedTuple):
    """A checkpoint. The format is None for a SavedModel that has no variables."""

    format: Format | None
    uri: str


def locate(uri: str, files: FileSet) -> Location:
    """Resolves a prefix, any file of a checkpoint, a state file or a folder."""
    if found := _named(uri, files):
        return found
    folder, name = uris.split(uri)
    try:
        is_dir = store.stat(uri).is_dir
    except NotFoundError:
        raise NotFoundError("there is no checkpoint here", uri) from None
    if is_dir:
        return _in_folder(uri, files)
    if name == STATE_FILE:
        return _from_state_file(folder, files)
    if name in SAVED_MODEL_FILES:
        return _in_folder(folder, files)
    if DATA.search(name):
        raise DataLossError("this is a data shard, and its .index file is missing", uri)
    raise InvalidArgumentError("this file is not a checkpoint", uri)


def _named(uri: str, files: FileSet) -> Location | None:
    """Returns the checkpoint that `uri` names directly."""
    if uri.endswith("/"):
        return None
    for prefix in dict.fromkeys([uri, MEMBER_SUFFIX.sub("", uri)]):
        if files.is_file(prefix + INDEX):
            return Location(BUNDLE, prefix)
    return None


def _in_folder(folder: str, files: FileSet) -> Location:
    names = {entry.name for entry in store.entries(folder) if not entry.is_dir}
    if names.intersection(SAVED_MODEL_FILES):
        return _in_saved_model(folder, files)
    if STATE_FILE in names:
        return _from_state_file(folder, files)
    choices = checkpoints_among(names)
    if len(choices) > 1:
        message = f"this folder has several checkpoints; name one of {listed(choices)}"
        raise InvalidArgumentError(message, folder)
    if not choices:
        raise NotFoundError("this folder has no checkpoint", folder)
    return locate(uris.join(folder, choices[0]), files)


def _in_saved_model(folder: str, files: FileSet) -> Location:
    variables = uris.join(folder, "variables")
    if found := _named(uris.join(variables, "variables"), files):
        return found
    try:
        shards = store.entries(variables, "variables.")
    except NotFoundError:
        shards = []
    if shards:
        raise DataLossError("variables.index is missing; copy the whole model again", variables)
    return Location(None, folder)


def _from_state_file(folder: str, files: FileSet) -> Location:
    uri = uris.join(folder, STATE_FILE)
    path = state_file.read_state(uri).model_checkpoint_path
    for candidate in state_file.candidates(folder, path):
        if found := _named(candidate, files):
            return found
    choices = checkpoints_among({entry.name for entry in store.entries(folder)})
    advice = f"name one of {listed(choices)}" if choices else "it holds no other"
    raise NotFoundError(f"this names {path!r}, which is not in its folder; {advice}", uri)


def checkpoints_among(names: set[str]) -> list[str]:
    """Returns the checkpoints that a folder's file names show, as names to open."""
    visible = (name for name in names if not name.startswith("._"))  # macOS's side files.
    return sorted(name.removesuffix(INDEX) for name in visible if name.endswith(INDEX))
