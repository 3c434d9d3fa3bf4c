"""What one checkpoint holds."""

import contextlib
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fsio import checkpoint
from fsio.checkpoint import Policy, Reader, RuleError, TensorInfo
from fsio.checkpoint.access.reader import tied_groups
from fsio.checkpoint.formats import registry
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.names import Filter
from fsio.checkpoint.tools import statistics
from fsio.checkpoint.tools.statistics import Statistics
from fsio.errors import DataLossError, Error, ResourceExhaustedError
from fsio.progress import Progress

_BOILERPLATE = re.compile(r"/\.(ATTRIBUTES/VARIABLE_VALUE\Z|(ATTRIBUTES|OPTIMIZER_SLOT)(?=/))")


class Scope(NamedTuple):
    """Which tensors to list, and whether to read them."""

    select: list[str] | None = None
    exclude: list[str] | None = None
    stats: bool = False
    exact: bool = False
    """Whether the statistics are for a program, and not only to be looked at."""


@dataclass
class Listing:
    """A checkpoint, or as much of it as is there."""

    uri: str
    format: str
    files: dict[str, int]
    metadata: dict[str, Any]
    foreign: list[str]
    count: int
    """How many tensors it has, selected or not."""
    tensors: dict[str, TensorInfo]
    shown: dict[str, str]
    """As `shown_names` gives."""
    tied: dict[str, str] = field(default_factory=dict)
    """For each further name of an array that is stored once, its first."""
    statistics: dict[str, Statistics] | None = None
    damaged: dict[str, str] = field(default_factory=dict)
    """What is wrong with each tensor that could not be read for its statistics."""


def shown_names(reader: Reader) -> dict[str, str]:
    """Maps each stored name to a distinct one without an object checkpoint's boilerplate."""
    stored = reader.table.tensors
    shown = {name: _BOILERPLATE.sub("", name) if "/." in name else name for name in stored}
    if reader.table.internal and not reader.problems:
        with contextlib.suppress(DataLossError, ResourceExhaustedError, RuleError):
            graph = checkpoint.read_graph(reader)  # A listing can do without it.
            shown |= graph.names if graph else {}
    return shown if len(set(shown.values())) == len(shown) else {name: name for name in stored}


def read(uri: str, scope: Scope, policy: Policy, progress: Progress | None) -> Listing:
    """Lists a checkpoint that opens."""
    with gc_pause.paused():
        reader = checkpoint.open(uri, policy)
    with reader:
        listing = _of(reader)
        if scope.select or scope.exclude:  # A tensor goes by its stored name and its shown one.
            shown, names = listing.shown, {*listing.shown, *listing.shown.values()}
            taken = Filter(scope.select or None).among(names, reader.uri)
            spared = Filter(exclude=scope.exclude).among(names, reader.uri)
            listing.tensors = {
                n: info
                for n, info in listing.tensors.items()
                if (taken(n) or taken(shown[n])) and spared(n) and spared(shown[n])
            }
        listing.tied = _tied(listing, reader)
        if scope.stats:
            _add_statistics(listing, reader, not scope.exact, progress)
    return listing


def _of(reader: Reader) -> Listing:
    facts = reader.uri, reader.format, reader.files, reader.metadata, reader.foreign
    return Listing(*facts, len(reader.tensors), reader.tensors, shown_names(reader))


def _tied(listing: Listing, reader: Reader) -> dict[str, str]:
    rows = reader.stored.rows.numbers
    shared = reader.stored.where(np.bincount(rows)[rows] > 1)
    arrays = (name for name in shared if name in listing.tensors and listing.tensors[name].shape)
    return {n: first for first, names in tied_groups(reader, arrays).items() for n in names[1:]}


def _add_statistics(
    listing: Listing, reader: Reader, rough: bool, progress: Progress | None
) -> None:
    names = list(listing.tensors)
    try:
        listing.statistics = statistics.of_tensors(reader, names, progress, rough=rough)
    except DataLossError:
        findings = checkpoint.verify(reader.uri, reader.policy, finite=False).findings
        listing.damaged = {f.tensor: f.message for f in findings if f.tensor and f.kind == "damage"}
        sound = [name for name in names if name not in listing.damaged]
        listing.statistics = statistics.of_tensors(reader, sound, progress, rough=rough)


def remains(uri: str, policy: Policy) -> Listing | None:
    """Lists what can be known of a checkpoint that has lost a file, or the end of one."""
    with contextlib.suppress(Error), Reader(uri, policy, lenient=True) as reader:
        if all(problem.uri != reader.table.files[0] for problem in reader.problems.values()):
            return _of(reader)
    whole = None
    with contextlib.suppress(Error):
        name = registry.owner_of(uri)
        for members in registry.named(name, registry.neighbours(name)).values():
            for file in members.data:
                with contextlib.suppress(Error), checkpoint.open(file, policy) as reader:
                    whole = whole or Listing(name, reader.format, {}, {}, [], 0, {}, {})
                    whole.files |= reader.files
                    whole.tensors |= reader.tensors
                    whole.shown |= shown_names(reader)
                    whole.count = len(whole.tensors)
    return whole
