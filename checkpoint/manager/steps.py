"""The steps in a run's folder. Step 7 is the bundle `ckpt-7`, as TensorFlow's manager names it."""

import math
import numbers
import operator
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from fsio import parallel, store, uris
from fsio.checkpoint.access.loading import open
from fsio.checkpoint.formats import state_file
from fsio.checkpoint.formats.bundle.names import DATA, INDEX
from fsio.checkpoint.formats.state_file import STATE_FILE, STEP_NUMBER
from fsio.checkpoint.schema.protos.bundle_pb2 import CheckpointState
from fsio.errors import (
    DataLossError,
    InvalidArgumentError,
    IsDirectoryError,
    NotDirectoryError,
    NotFoundError,
)
from fsio.plugin import TEMPORARY
from fsio.uris import UriLike

DEFAULT_NAME = "ckpt"
STAMP = "fsio.step"
"""The key of a step's metadata that holds its number, time and metrics."""

Metrics = Mapping[str, float]

_MEMBER = re.compile(
    rf"({STEP_NUMBER})(\.index|\.meta|{DATA.pattern})({re.escape(TEMPORARY)}.*)?", re.DOTALL
)


@dataclass(frozen=True)
class Step:
    """One checkpoint of a run."""

    number: int
    uri: str
    time: float
    """When it was saved, in Unix seconds."""
    nbytes: int = 0
    """The size of its files, counting in full those that it shares with other steps."""
    metrics: Metrics = field(default_factory=dict)
    problem: str | None = None
    """Damage to its index, or a missing shard. Only `verify` looks at the tensors."""
    stamped: bool = False
    """Whether a `Manager` saved it under this number."""


class Listing(NamedTuple):
    """What the file names in a folder say about one run."""

    folder: str
    name: str
    numbers: list[int]
    """The steps that have an index, rising."""
    files: dict[int, list[str]]
    """The files of each step, and of each save that never finished."""

    def prefix(self, number: int) -> str:
        """Returns the URI of a step."""
        return uris.join(self.folder, f"{self.name}-{number}")


def list_steps(directory: UriLike, name: str | None = None) -> list[Step]:
    """Describes the steps of a run, oldest first, or none if it is no run. Changes nothing."""
    folder = uris.expanded(directory)
    listing = list_folder(folder, name)
    return describe(listing, listing.numbers, read_times(listing)) if listing.numbers else []


def list_folder(folder: str, name: str | None) -> Listing:
    """Finds the steps called `name`: by default `ckpt`, or else what the state file calls them."""
    listing = _list_named(folder, name or DEFAULT_NAME)
    if name is None and not listing.numbers:
        stated = state_file.split_step(_read_state(folder).model_checkpoint_path)
        if stated and stated[0] != DEFAULT_NAME:
            other = _list_named(folder, stated[0])
            return other if other.numbers else listing
    return listing


def _list_named(folder: str, name: str) -> Listing:
    try:
        entries = store.entries(folder, f"{name}-")
    except (NotFoundError, NotDirectoryError):
        entries = []
    indexed, files = [], defaultdict(list)
    for entry in entries:
        if not entry.is_dir and (match := _MEMBER.fullmatch(entry.name, len(name) + 1)):
            files[int(match[1])].append(uris.join(folder, entry.name))
            if match[0] == match[1] + INDEX:
                indexed.append(int(match[1]))
    return Listing(folder, name, sorted(indexed), dict(files))


def read_times(listing: Listing) -> dict[int, float | None]:
    """Returns the steps that the state file lists, each with its time if it gives one."""
    state = _read_state(listing.folder)
    paths = state.all_model_checkpoint_paths or [state.model_checkpoint_path]
    times = (at if math.isfinite(at) else None for at in state.all_model_checkpoint_timestamps)
    stated = ((state_file.split_step(path), next(times, None)) for path in paths)
    return {step[1]: at for step, at in stated if step and step[0] == listing.name}


def _read_state(folder: str) -> CheckpointState:
    try:
        return state_file.read_state(uris.join(folder, STATE_FILE))
    except (NotFoundError, NotDirectoryError, IsDirectoryError, DataLossError):
        return CheckpointState()


def describe(
    listing: Listing, wanted: Sequence[int], times: Mapping[int, float | None]
) -> list[Step]:
    """Reads the indexes of the `wanted` steps, and leaves out any that has gone meanwhile."""
    found: dict[int, Step] = {}

    def read(number: int) -> None:
        try:
            found[number] = _describe(number, listing.prefix(number), times.get(number))
        except NotFoundError:
            return

    is_local = uris.parse(listing.folder)[0] == "file"  # There, threads would only take turns.
    parallel.for_each(read, wanted, 1 if is_local else store.tuning(listing.folder).concurrency)
    return [found[number] for number in wanted if number in found]


def _describe(number: int, prefix: str, stated_time: float | None) -> Step:
    def unstamped_time() -> float:
        return stated_time or store.stat(prefix + INDEX).mtime_ns / 1e9

    try:
        with open(prefix) as reader:
            nbytes, stamp = sum(reader.files.values()), reader.metadata.get(STAMP)
    except DataLossError as error:
        return Step(number, prefix, unstamped_time(), problem=str(error))
    match stamp:
        case {"number": int(saved_as), "time": float(at), "metrics": dict(metrics)}:
            metrics = {key: value for key, value in metrics.items() if type(value) in (int, float)}
            return Step(number, prefix, at, nbytes, metrics, stamped=saved_as == number)
    return Step(number, prefix, unstamped_time(), nbytes)


def new_stamp(number: int, metrics: Mapping[str, object] | None) -> dict[str, Any]:
    """Returns what is kept under `STAMP` for a step that is saved now."""
    if not isinstance(metrics, Mapping | None):
        raise InvalidArgumentError(f"metrics must be a dict, not a {type(metrics).__name__}")
    plain = {name: _metric(name, value) for name, value in (metrics or {}).items()}
    return {"number": number, "time": time.time(), "metrics": plain}


def _metric(name: object, value: Any) -> float:
    if getattr(value, "shape", None) in ((), (1,)):  # A scalar of numpy or of a framework.
        value = (value if hasattr(value, "item") else np.asarray(value)).item()
    if not isinstance(name, str) or not isinstance(value, numbers.Real):
        raise InvalidArgumentError(f"the metric {name!r} must have a str name and be one number")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def whole_number(what: str, value: SupportsIndex, least: int) -> int:
    """Returns `value` as an int. It may be an integer scalar of any framework."""
    try:
        number = operator.index(value)
    except TypeError:
        number = least - 1
    if isinstance(value, bool) or not least <= number < 2**63:
        raise InvalidArgumentError(f"{what} must be a whole number from {least} up, not {value!r}")
    return number
