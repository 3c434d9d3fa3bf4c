"""The checkpoints in a folder, whether a run's steps or loose files, with sizes and times."""

from collections.abc import Mapping
from typing import NamedTuple

from fsio import directories, parallel, store, uris
from fsio.checkpoint.access.loading import open
from fsio.checkpoint.formats.locate import checkpoints_in
from fsio.checkpoint.formats.pointers import SAVED_MODEL_FILES
from fsio.checkpoint.manager import foreign_runs
from fsio.checkpoint.manager.steps import Step, own_steps
from fsio.errors import DataLossError, InvalidArgumentError, NotFoundError, UnimplementedError
from fsio.uris import UriLike


class Described(NamedTuple):
    """One checkpoint of a folder."""

    uri: str
    step: int | None = None
    time: float | None = None
    """When it was saved, in Unix seconds."""
    size: int = 0
    metrics: Mapping[str, float] = {}
    problem: str | None = None
    """Why it does not open. Only `verify` looks at the tensors."""
    latest: bool = False
    """Whether a run would resume from it."""


def list_steps(directory: UriLike, name: str | None = None) -> list[Step]:
    """Describes the steps of a run, oldest first, or none if it is no run. Changes nothing.

    With no `name`, that is the run of a manager with none, or else the one in the state file, or
    else that of the Hugging Face Trainer, Lightning or Orbax.
    """
    folder = uris.expanded(directory)
    return own_steps(folder, name) or (foreign_runs.list_steps(folder) if name is None else [])


def describe_folder(directory: UriLike) -> list[Described]:
    """Returns the checkpoints of a run and then any others, reading only their metadata."""
    folder = uris.expanded(directory)
    listed, steps = checkpoints_in(folder), list_steps(folder)
    found = {
        s.uri: Described(s.uri, s.number, s.time or None, s.nbytes, s.metrics, s.problem)
        for s in steps
    }

    def describe(uri: str) -> None:
        try:
            with open(uri) as reader:
                time = store.stat(reader.table.files[0]).mtime_ns / 1e9
                found[uri] = Described(uri, None, time or None, sum(reader.files.values()))
        except (DataLossError, InvalidArgumentError, NotFoundError, UnimplementedError) as error:
            found[uri] = Described(uri, problem=str(error))

    inner = foreign_runs.checkpoint_folders(folder, store.entries(folder))
    others = [uri for uri in [*(item.uri for item in listed), *inner] if uri not in found]
    parallel.for_each(describe, others, store.tuning(folder).concurrency)
    latest = next((item.uri for item in listed if item.latest), None)
    if latest is None or found[latest].problem:
        latest = next((step.uri for step in reversed(steps) if not step.problem), latest)
    runs_first = [*(step.uri for step in steps), *others]
    return [found[uri]._replace(latest=uri == latest) for uri in runs_first]


def checkpoints_under(uri: str) -> dict[str, str | None]:
    """Returns all that verifying a run or a folder covers, with the problem of each lost step.

    Anything else is one checkpoint.
    """
    if not directories.isdir(uri) or foreign_runs.is_checkpoint(store.entries(uri)):
        return {uri: None}
    found: dict[str, str | None] = {}
    folders = {uri: None}
    for step in list_steps(uri):
        if not directories.isdir(step.uri):
            found[step.uri], folders[uris.split(step.uri)[0]] = step.problem, None
        elif inside := _in_folder(step.uri):
            found |= dict.fromkeys(inside)
        else:
            found[step.uri] = step.problem
    for folder in folders:
        found |= {other: None for other in _in_folder(folder) if other not in found}
    return found or {uri: None}


def _in_folder(folder: str) -> list[str]:
    listing = store.entries(folder)
    if foreign_runs.is_checkpoint(listing):
        return [folder]
    is_model = any(entry.name in SAVED_MODEL_FILES for entry in listing)
    files = [item.uri for item in checkpoints_in(folder)]
    return [*[folder] * is_model, *files, *foreign_runs.checkpoint_folders(folder, listing)]
