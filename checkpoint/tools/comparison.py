"""`diff`: how the tensors of two checkpoints differ."""

import math
import re
from dataclasses import dataclass, field

from fsio import uris
from fsio.checkpoint.access import renaming
from fsio.checkpoint.access.reader import Reader, restarting, untied_sources
from fsio.checkpoint.access.renaming import Rename
from fsio.checkpoint.schema import gc_pause, numeric
from fsio.checkpoint.schema.dtypes import DType, Shape, for_reading
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.names import Filter, Select
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.tools import changes
from fsio.checkpoint.tools.changes import Change, Measured, Pair, Tolerance
from fsio.checkpoint.tools.stacks import Stack, Stacks
from fsio.checkpoint.trees import comparing, leaves
from fsio.errors import InvalidArgumentError
from fsio.progress import Meter, Progress
from fsio.uris import UriLike

_MOST_PREFIXES_TRIED = 8
_PART = re.compile(r"[^/.]+[/.]*|[/.]+")


@dataclass(frozen=True)
class Diff:
    """What changed from `a` to `b`. Like a list of differences, it is false if there are none."""

    added: list[str]
    removed: list[str]
    reshaped: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    retyped: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The two dtypes, or else the two kinds of leaf, container or key."""
    changed: dict[str, Change] = field(default_factory=dict)
    """Weights before counters and random states, and then the worst absolute error first."""
    tolerated: dict[str, Change] = field(default_factory=dict)
    """The tensors that differ only within the tolerances, or in the sign of a zero."""
    identical: list[str] = field(default_factory=list)
    rel_l2: dict[str, float] = field(default_factory=dict)
    """For the numbers that changed or were tolerated, the L2 norm of `b - a` over that of `a`."""
    bookkeeping: set[str] = field(default_factory=set, compare=False)
    """The names in `changed` and `tolerated` that are no weights, such as counters."""

    @property
    def equal(self) -> bool:
        """Whether both hold the same tree, within the tolerances."""
        return not (self.added or self.removed or self.reshaped or self.retyped or self.changed)

    @property
    def prefixes(self) -> tuple[str, str] | None:
        """The starts of names in `a` and in `b` by which most removed and added names pair up."""
        added, best = set(self.added), (0, ("", ""))
        for old in self.removed[:: len(self.removed) // _MOST_PREFIXES_TRIED + 1] if added else ():
            last = "".join(_PART.findall(old)[-1:])
            starts = (_starts(old, new) for new in self.added if new.endswith(last))
            a, b = min(starts, key=lambda pair: len(pair[0]), default=("", ""))
            pairs = sum(n.startswith(a) and b + n[len(a) :] in added for n in self.removed)
            best = max(best, (pairs, (a, b)))
        return best[1] if best[0] > max(1, min(len(added), len(self.removed)) // 2) else None

    def __bool__(self) -> bool:
        return not self.equal


def _starts(a: str, b: str) -> tuple[str, str]:
    """Returns what is left of two names without the last parts that they have in common."""
    left, right = _PART.findall(a), _PART.findall(b)
    while left and right and left[-1] == right[-1]:
        del left[-1], right[-1]
    return "".join(left), "".join(right)


def diff(
    a: UriLike,
    b: UriLike,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    select: Select | None = None,
    exclude: Select | None = None,
    rename: Rename = (),
    policy: Policy | None = None,
    progress: Progress | None = None,
) -> Diff:
    """Compares the trees of two checkpoints, of any formats, in bounded memory.

    Two numbers match if `|a - b| <= atol + rtol * |b|`, and NaN matches NaN. Given a tolerance,
    floating-point tensors of different precision are judged by their values alone. Damage raises.

    `rename` is as in `convert`. It applies to `a`, or to `b` if it matches nothing in `a`, and
    `select` and `exclude` go by the new names.
    """
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise InvalidArgumentError(f"tolerances must be finite and 0 or more, not {atol}, {rtol}")
    wanted, renames = Filter(select, exclude), renaming.listed(rename)

    def attempt() -> Diff:
        with (
            Reader(uris.expanded(a), policy or DEFAULT, will_read=True) as old,
            Reader(uris.expanded(b), policy or DEFAULT, will_read=True) as new,
            old.explaining(),
            new.explaining(),
        ):
            sides = _Side(old), _Side(new)
            if renames:
                sides[not renaming.matches_any(sides[0].tensors, renames)].rename(renames)
            return _diff(*sides, wanted, Tolerance(atol, rtol), progress)

    return restarting(attempt)


class _Side:
    """One of the two checkpoints."""

    @gc_pause.paused()
    def __init__(self, reader: Reader) -> None:
        reader.tabulate_literals()
        self.reader = reader
        self.tensors = reader.tensors
        self.structure = reader.table.manifest.structure
        with reader.explaining():
            self.descriptions: dict[str, Structure] = reader.descriptions()
            self.types = {name: self._type(name) for name in self.tensors}
        self.stored_names: dict[str, str] = {}
        """By the new name, once renamed."""

    def rename(self, renames: list[tuple[str, str]]) -> None:
        names = renaming.new_names(self.tensors, renames)
        self.stored_names = {new: old for old, new in names.items()}
        self.tensors = {new: self.tensors[old] for old, new in names.items()}
        self.descriptions = {new: self.descriptions[old] for old, new in names.items()}
        self.types = {new: self.types[old] for old, new in names.items()}

    def as_stored(self, names: list[str]) -> tuple[Reader, list[str]]:
        return self.reader, [self.stored_names.get(name, name) for name in names]

    def is_weight(self, name: str) -> bool:
        """Counters are scalars, and random states are integers. Quantized weights are matrices."""
        dtype, rank = self.types[name], len(self.tensors[name].shape)
        if leaves.form(self.descriptions[name]).kind != leaves.ARRAY:
            return False
        if dtype.family in ("floating-point", "complex"):
            return rank > 0
        return dtype.family == "integer" and dtype.itemsize == 1 and rank > 1

    def _type(self, name: str) -> DType:
        """Returns the type of a tensor's values, which for dates is not the one that is stored."""
        stored, description = self.tensors[name].type, self.descriptions[name]
        if isinstance(description, dict):
            own = leaves.numpy_dtype(description, stored)
            if own.kind in "mM":
                return for_reading(own.newbyteorder("="))
        return stored

    def kind(self, name: str) -> str:
        """Says what a leaf is, whatever its byte order or the width of its strings."""
        description, stored = self.descriptions[name], self.tensors[name].type
        kind, spelling = leaves.form(description)
        if kind not in (leaves.ARRAY, "scalar"):
            return kind
        if stored.itemsize:
            return f"{self.types[name]} {kind}"
        is_text = spelling is not None and not spelling.startswith("S", 1)
        return f"{'str' if is_text else 'bytes'} {kind}"


def _diff(
    old: _Side,
    new: _Side,
    wanted: Filter,
    tolerance: Tolerance,
    progress: Progress | None,
) -> Diff:
    names, nodes = list(old.tensors | new.tensors), _node_differences(old, new)
    is_chosen = wanted.among(dict.fromkeys([*names, *(n.name for n in nodes)]), old.reader.uri)
    names, nodes = list(filter(is_chosen, names)), [n for n in nodes if is_chosen(n.name)]
    result = Diff(
        [n for n in names if n not in old.tensors] + [n for n, a, _ in nodes if a is None],
        [n for n in names if n not in new.tensors] + [n for n, _, b in nodes if b is None],
        retyped={name: (a, b) for name, a, b in nodes if a and b},
    )
    comparable = []
    for name in (name for name in names if name in old.tensors and name in new.tensors):
        if types := _retyping(old, new, name, tolerance):
            result.retyped[name] = types
        a, b = old.types[name], new.types[name]
        if (shapes := (old.tensors[name].shape, new.tensors[name].shape))[0] != shapes[1]:
            result.reshaped[name] = shapes
        elif a is b or (numeric.is_number(a) and numeric.is_number(b)):
            comparable.append(name)

    found = _compare(old, new, comparable, tolerance, progress)
    rest = result.bookkeeping
    rest.update(name for name in found if not old.is_weight(name))
    for name in sorted(found, key=lambda n: (n in rest, -_severity(found[n].change), n)):
        change, rel_l2 = found[name]
        if change.differing:
            result.changed[name] = change
        elif name in result.retyped:
            continue
        else:
            result.tolerated[name] = change
        if rel_l2 is not None:
            result.rel_l2[name] = rel_l2
    result.identical.extend(n for n in comparable if n not in found and n not in result.retyped)
    return result


def _node_differences(old: _Side, new: _Side) -> list[comparing.Difference]:
    """Another tool's file has no tree, and renaming does not keep one."""
    if old.structure is None or new.structure is None or old.stored_names or new.stored_names:
        return []
    payer = max(old.reader, new.reader, key=lambda reader: reader.table.manifest.footprint)
    found, nbytes = [], 0
    for difference in comparing.differences(old.structure, new.structure):
        nbytes += len(difference.name)
        payer.budget.check(max(0, nbytes - payer.policy.free_bytes), "the paths in its tree")
        found.append(difference)
    return found


def _retyping(old: _Side, new: _Side, name: str, tolerance: Tolerance) -> tuple[str, str] | None:
    a, b = old.types[name], new.types[name]
    if a is not b:
        is_excused = any(tolerance) and {a.family, b.family} == {"floating-point"}
        return None if is_excused else (a.name, b.name)
    if old.descriptions[name] == new.descriptions[name]:
        return None
    kinds = old.kind(name), new.kind(name)
    # Another tool's file holds only arrays. Ours may hold the same, but a big int is not its text.
    are_known = (old.structure is not None and new.structure is not None) or "bigint" in kinds
    return kinds if are_known and kinds[0] != kinds[1] else None


def _severity(change: Change) -> float:
    return math.inf if change.max_abs is None else change.max_abs


def _compare(
    old: _Side, new: _Side, names: list[str], tolerance: Tolerance, progress: Progress | None
) -> dict[str, Measured]:
    """Returns a change for each tensor that is not the same in type and value."""
    with gc_pause.paused():
        stacks = Stacks(old.as_stored(names), new.as_stored(names))
        firsts = stacks.firsts(*(map(side.types.__getitem__, names) for side in (old, new)))
        small, others = stacks.divided(firsts)
    dates = {position for position in small if old.types[names[position]].family == "opaque"}
    small = [position for position in small if position not in dates]
    streamed = [names[position] for position in (*others, *sorted(dates))]
    sources = (untied_sources(*side.as_stored(streamed)).values() for side in (old, new))
    pairs = {
        name: Pair(a, old.types[name], b, new.types[name])
        for name, a, b in zip(streamed, *sources, strict=True)
    }
    found: dict[str, Measured] = {}

    def compare(positions: list[int], both: list[Stack]) -> None:
        for row, measured in changes.measure_stacks(both[0], both[1], tolerance).items():
            found[names[positions[row]]] = measured

    sizes = stacks.size(small) // 2, sum(pair.a.size for pair in pairs.values())
    meter = Meter(progress, sum(sizes))
    stacks.visit(small, compare, meter.share(sizes[0]))
    places = [old.reader.uri, new.reader.uri]
    found |= changes.measure(pairs, places, tolerance, meter.share(sizes[1]))
    tied = zip(names, map(names.__getitem__, firsts), strict=True)
    return {name: found[first] for name, first in tied if first in found}
