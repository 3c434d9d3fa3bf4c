"""The JSON files that other tools leave in a step's folder."""

import json
from typing import Any, NamedTuple

from fsio import uris
from fsio.checkpoint.transfer.files import FileSet
from fsio.plugin import MIB, Entry

_LARGEST_STATE = 16 * MIB


class StepRecord(NamedTuple):
    """What they say of the step."""

    metrics: dict[str, float]
    is_finished: bool = True


def read_state(folder: str, path: str, listing: list[Entry]) -> dict[str, Any]:
    """Returns a JSON object, or an empty one. A step can do without what it tells."""
    uri, first = uris.join(folder, path), path.partition("/")[0]
    is_listed = any(entry.name == first and entry.is_dir == (first != path) for entry in listing)
    with FileSet() as files:
        if not (is_listed and files.is_file(uri)) or files.size(uri) > _LARGEST_STATE:
            return {}
        content = files.read(uri, 0, files.size(uri))
    try:
        state = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return state if isinstance(state, dict) else {}


def numbers_in(found: object) -> dict[str, float]:
    """Returns those of a JSON object's values that are numbers."""
    items = found.items() if isinstance(found, dict) else ()
    return {name: value for name, value in items if type(value) in (int, float)}
