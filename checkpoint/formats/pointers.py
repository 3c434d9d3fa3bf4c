"""The files by which a TensorFlow folder says where its checkpoint is."""

import contextlib
import re
from collections.abc import Callable, Collection

from fsio import uris
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.format import FolderFormat, Format, Location
from fsio.checkpoint.formats.common.impostors import refuse_stand_in
from fsio.checkpoint.formats.common.members import Members, starting_with
from fsio.checkpoint.formats.registry import SAVED_MODEL_FILES, STATE_FILE
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, NotFoundError
from fsio.plugin import Entry

NAMES = frozenset({STATE_FILE, *SAVED_MODEL_FILES})

_OP = rb'(?:\x12.|op\s*:\s*")'  # What starts a node's op, in binary and in text.
_VARIABLE = re.compile(_OP + rb'(?:VarHandleOp|Variable(?:V2)?)["*\x1a]', re.DOTALL)
_RESTORE = re.compile(_OP + rb'Restore(?:V2|Slice)?["\x1a]', re.DOTALL)
_PIECE, _OVERLAP = 1 << 20, 64

Find = Callable[[str], Location | None]


class _NoVariables(Format):
    """A SavedModel whose graph is all that it has."""

    name = registry.DEFAULT.name

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        return Table({}, [])

    def members(self, uri: str, listing: list[Entry]) -> Members:
        raise NotFoundError("this model has no variables", uri)


def follow(folder: str, names: Collection[str], files: FileSet, find: Find) -> Location | None:
    """Returns the checkpoint that the folder's files point to. `find` looks for one by name."""
    if graph := next((name for name in SAVED_MODEL_FILES if name in names), None):
        prefix = uris.join(folder, "variables", "variables")
        if found := find(prefix):
            return found
        if starting_with(prefix + ".") or _restores_variables(uris.join(folder, graph), files):
            raise DataLossError("variables.index is missing; copy the whole model again", folder)
        return Location(_NoVariables(), folder)
    if STATE_FILE not in names:
        return None
    from fsio.checkpoint.formats import state_file  # It needs protobuf.

    uri = uris.join(folder, STATE_FILE)
    try:
        path = state_file.latest(state_file.read_state(uri), names)
    except DataLossError:
        refuse_stand_in(uri, files)
        with contextlib.suppress(DataLossError, ValueError):  # A checkpoint can have that name too.
            format = registry.recognise(uri, files)
            return Location(format, folder if isinstance(format, FolderFormat) else uri)
        raise
    for candidate in state_file.candidates(folder, path):
        if found := find(candidate):
            return found
    named = f"names {path!r}, which is not in its folder" if path else "names no checkpoint"
    raise DataLossError(f"this state file {named}; mend it, or name the checkpoint itself", uri)


def is_a_note(uri: str | None) -> bool:
    """Whether a file is a user's own text that merely has the state file's name."""
    from fsio.checkpoint.formats import state_file

    folder, name = uris.split(uri or "")
    return (
        name == STATE_FILE and (found := state_file.judge(folder)).is_foreign and not found.problem
    )


def _restores_variables(graph: str, files: FileSet) -> bool:
    """Searches the graph without parsing it, a piece at a time."""
    size, found = files.size(graph), set()
    for start in range(0, size, _PIECE):
        piece = files.read(graph, start, min(_PIECE + _OVERLAP, size - start))
        found |= {op for op in (_VARIABLE, _RESTORE) if op.search(piece)}
    return len(found) == 2


def latest(folder: str, names: Collection[str]) -> list[str]:
    """Returns the names that the folder's newest checkpoint may have, if any file says."""
    from fsio.checkpoint.formats import state_file

    with contextlib.suppress(DataLossError):
        if STATE_FILE in names:
            state = state_file.read_state(uris.join(folder, STATE_FILE))
            return state_file.candidates(folder, state_file.latest(state, names))
    return []
