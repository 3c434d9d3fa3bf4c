"""The checkpoints in a folder, whether a run's steps or loose files, with sizes and times."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from fsio import directories, parallel, store, uris
from fsio.checkpoint.access.loading import open
from fsio.checkpoint.formats import pointers, registry
from fsio.checkpoint.formats.common.members import file_names
from fsio.checkpoint.formats.locate import checkpoints_among
from fsio.checkpoint.formats.registry import SAVED_MODEL_FILES
from fsio.checkpoint.formats.second_looks import confirming
from fsio.checkpoint.manager import foreign_runs
from fsio.checkpoint.manager.steps import Step, own_steps
from fsio.errors import (
    DataLossError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    UnimplementedError,
    redacted,
)
from fsio.uris import UriLike

_PIPELINE = "model_index.json"  # Diffusers keeps each of its models in a subfolder.
# Unfinished saves, a part of a SavedModel, and the large folders that lie beside a project's runs.
_NOT_ENTERED = re.compile(
    r"tmp-.*|.*-(tmp|abandoned-).*|variables|\..*|lost\+found|venv|wandb|data(sets?)?", re.DOTALL
)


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


class Covered(NamedTuple):
    """What is known of a checkpoint before it is verified."""

    run: str | None = None
    """The folder of the run that it is a whole step of. A step's folder may be half written."""
    problem: str | None = None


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
    listing, steps = store.entries(folder), list_steps(folder)
    listed = {uris.join(folder, n): f for n, (f, _) in checkpoints_among(folder, listing).items()}
    found = {
        s.uri: Described(s.uri, s.number, s.time or None, s.nbytes, s.metrics, s.problem)
        for s in steps
    }

    def describe(uri: str) -> None:
        try:
            with open(uri) as reader:
                time = store.stat(reader.table.files[0]).mtime_ns / 1e9
                found[uri] = Described(uri, None, time or None, sum(reader.files.values()))
        except NotFoundError:  # A live run has deleted it.
            listed.pop(uri, None)
        except (DataLossError, InvalidArgumentError, UnimplementedError) as error:
            found[uri] = Described(uri, problem=str(error))

    inner = foreign_runs.checkpoint_folders(folder, listing)
    if any(entry.name == _PIPELINE for entry in listing):
        inner = [*_under(folder)]
    known = {*found, uris.join(folder, foreign_runs.TRAINER_OPTIONS)}
    others = [uri for uri in dict.fromkeys([*listed, *inner]) if uri not in known]
    parallel.for_each(describe, others, store.tuning(folder).concurrency)
    stated = pointers.latest(folder, file_names(listing))
    latest = next((uri for uri, f in listed.items() if uri in map(f.name_of, stated)), None)
    if latest is None or found[latest].problem:
        latest = next((step.uri for step in reversed(steps) if not step.problem), latest)
    runs_first = [*(step.uri for step in steps), *others]
    return [found[uri]._replace(latest=uri == latest) for uri in runs_first if uri in found]


def checkpoints_under(uri: str) -> dict[str, Covered]:
    """Returns all that verifying a folder covers, at any depth. Anything else is one checkpoint."""

    def look() -> dict[str, Covered]:
        return _under(uri) or _under(uri)  # A live run may have emptied the step that was listed.

    found = directories.isdir(uri) and confirming(uri, look, (NotFoundError,))
    return found or {uri: Covered()}


def _under(folder: str) -> dict[str, Covered]:
    listing = store.entries(folder)
    if registry.of_folder(listing):
        return {folder: Covered()}
    found: dict[str, Covered] = {}
    steps = {step.uri: step.problem for step in list_steps(folder)}
    for uri, problem in steps.items():
        is_folder = directories.isdir(uri)
        inside = _under(uri) if is_folder else {}
        found |= inside
        is_its_own = problem and problem.startswith(f"{redacted(uri)}: ")  # And no file's in it.
        if is_its_own or not inside:
            found[uri] = Covered(None if is_folder else folder, problem)
    is_model = any(entry.name in SAVED_MODEL_FILES for entry in listing)
    listed = (uris.join(folder, name) for name in checkpoints_among(folder, listing))
    others = dict.fromkeys([*[folder] * is_model, *listed], Covered())
    if not (found or others) and registry.of_headless_folder(listing):
        return {folder: Covered()}
    others |= dict.fromkeys(foreign_runs.checkpoint_folders(folder, listing), Covered())
    for name in sorted(entry.name for entry in listing if entry.is_dir and not entry.is_link):
        if (uri := uris.join(folder, name)) not in steps and not _NOT_ENTERED.fullmatch(name):
            try:
                others |= _under(uri)
            except Error:  # Its own verdict will say why, and the rest are still checked.
                others[uri] = Covered()
    return found | {uri: covered for uri, covered in others.items() if uri not in found}
