"""`diff`: how the tensors of two checkpoints differ."""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fsio import uris
from fsio.checkpoint.access.reader import Reader, restarting, untied_sources
from fsio.checkpoint.schema import numeric
from fsio.checkpoint.schema.dtypes import Array, DType, Shape, for_reading
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.names import Select, Selection, terms_of
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.scanning import scan
from fsio.checkpoint.trees import comparing, leaves
from fsio.errors import InvalidArgumentError
from fsio.progress import Progress
from fsio.uris import UriLike


class Change(NamedTuple):
    """How a tensor's values differ. An error is infinite where only one side is finite."""

    differing: int
    """The elements that are not within the tolerances."""
    size: int
    max_abs: float | None
    """The largest `|a - b|`, or None for what is not a number, such as a string."""
    max_rel: float | None
    """The largest `|a - b| / |b|`, likewise."""


@dataclass(frozen=True)
class Diff:
    """What changed from `a` to `b`. Like a list of differences, it is false if there are none."""

    added: list[str]
    removed: list[str]
    reshaped: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    retyped: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The two dtypes, or else the two kinds of leaf, container or key."""
    changed: dict[str, Change] = field(default_factory=dict)
    """The worst first, by absolute error."""
    tolerated: dict[str, Change] = field(default_factory=dict)
    """The tensors that differ only within the tolerances, or in the sign of a zero."""
    identical: list[str] = field(default_factory=list)

    @property
    def equal(self) -> bool:
        """Whether both hold the same tree, within the tolerances."""
        return not (self.added or self.removed or self.reshaped or self.retyped or self.changed)

    def __bool__(self) -> bool:
        return not self.equal


class _Tolerance(NamedTuple):
    absolute: float
    relative: float


def diff(
    a: UriLike,
    b: UriLike,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    select: Select | None = None,
    policy: Policy | None = None,
    progress: Progress | None = None,
) -> Diff:
    """Compares the trees of two checkpoints, of any formats, in bounded memory.

    Two numbers match if `|a - b| <= atol + rtol * |b|`, and NaN matches NaN. Given a tolerance,
    floating-point tensors of different precision are judged by their values alone. Damage raises.
    """
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise InvalidArgumentError(f"tolerances must be finite and 0 or more, not {atol}, {rtol}")
    terms = None if select is None else terms_of(select)

    def attempt() -> Diff:
        with (
            Reader(uris.expanded(a), policy or DEFAULT, will_read=True) as old,
            Reader(uris.expanded(b), policy or DEFAULT, will_read=True) as new,
            old.explaining(),
            new.explaining(),
        ):
            return _diff(_Side(old), _Side(new), terms, _Tolerance(atol, rtol), progress)

    return restarting(attempt)


class _Side:
    """One of the two checkpoints."""

    def __init__(self, reader: Reader) -> None:
        reader.tabulate_literals()
        self.reader = reader
        self.tensors = dict(reader.stored.items())
        self.structure = reader.table.manifest.structure
        with reader.explaining():
            self.descriptions: dict[str, Structure] = reader.descriptions()

    def dtype(self, name: str) -> DType:
        """Returns the type of a tensor's values, which for dates is not the one that is stored."""
        stored, description = self.tensors[name].dtype, self.descriptions[name]
        if isinstance(description, dict):
            with self.reader.explaining():
                own = leaves.numpy_dtype(description, stored)
            if own.kind in "mM":
                return for_reading(own.newbyteorder("="))
        return stored

    def kind(self, name: str) -> str:
        """Says what a leaf is, whatever its byte order or the width of its strings."""
        description, stored = self.descriptions[name], self.tensors[name].dtype
        kind, spelling = leaves.form(description)
        if kind not in (leaves.ARRAY, "scalar"):
            return kind
        if stored.itemsize:
            return f"{self.dtype(name)} {kind}"
        is_text = spelling is not None and not spelling.startswith("S", 1)
        return f"{'str' if is_text else 'bytes'} {kind}"


def _diff(
    old: _Side,
    new: _Side,
    terms: list[str] | None,
    tolerance: _Tolerance,
    progress: Progress | None,
) -> Diff:
    names, nodes = list(old.tensors | new.tensors), _node_differences(old, new)
    if terms is not None:
        available = dict.fromkeys([*names, *(node.name for node in nodes)])
        chosen = Selection(terms, available, old.reader.uri)
        names = [name for name in names if name in chosen]
        nodes = [node for node in nodes if node.name in chosen]
    result = Diff(
        [n for n in names if n not in old.tensors] + [n for n, a, _ in nodes if a is None],
        [n for n in names if n not in new.tensors] + [n for n, _, b in nodes if b is None],
        retyped={name: (a, b) for name, a, b in nodes if a and b},
    )
    comparable = []
    for name in (name for name in names if name in old.tensors and name in new.tensors):
        if types := _retyping(old, new, name, tolerance):
            result.retyped[name] = types
        a, b = old.dtype(name), new.dtype(name)
        if (shapes := (old.tensors[name].shape, new.tensors[name].shape))[0] != shapes[1]:
            result.reshaped[name] = shapes
        elif a is b or (numeric.is_number(a) and numeric.is_number(b)):
            comparable.append(name)

    changes = _compare(old, new, comparable, tolerance, progress)
    for name in sorted(changes, key=lambda name: (-_severity(changes[name]), name)):
        if changes[name].differing:
            result.changed[name] = changes[name]
        elif name not in result.retyped:
            result.tolerated[name] = changes[name]
    result.identical.extend(n for n in comparable if n not in changes and n not in result.retyped)
    return result


def _node_differences(old: _Side, new: _Side) -> list[comparing.Difference]:
    """Another tool's file has no tree, so nothing in ours can be missing from it."""
    if old.structure is None or new.structure is None:
        return []
    payer = max(old.reader, new.reader, key=lambda reader: reader.table.manifest.footprint)
    found, nbytes = [], 0
    for difference in comparing.differences(old.structure, new.structure):
        nbytes += len(difference.name)
        payer.budget.check(max(0, nbytes - payer.policy.free_bytes), "the paths in its tree")
        found.append(difference)
    return found


def _retyping(old: _Side, new: _Side, name: str, tolerance: _Tolerance) -> tuple[str, str] | None:
    a, b = old.dtype(name), new.dtype(name)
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
    old: _Side, new: _Side, names: list[str], tolerance: _Tolerance, progress: Progress | None
) -> dict[str, Change]:
    """Returns a change for each tensor that is not the same in type and value."""
    tied: dict[object, list[str]] = {}
    for name in names:
        pair = old.tensors[name], old.dtype(name), new.tensors[name], new.dtype(name)
        tied.setdefault(pair, []).append(name)
    firsts = [group[0] for group in tied.values()]
    left, right = untied_sources(old.reader, firsts), untied_sources(new.reader, firsts)
    changes: dict[str, Change] = {}
    lock = threading.Lock()

    def visit(name: str, start: int, stop: int) -> None:
        a = numeric.columns(left[name].read(start, stop), old.dtype(name))
        b = numeric.columns(right[name].read(start, stop), new.dtype(name))
        for x, y in zip(a, b, strict=True):
            for part in _parts(*x, *y, tolerance):
                per_element = sum(column.size for column, _ in a) // (stop - start)
                size = math.prod(left[name].shape) * per_element
                with lock:
                    changes[name] = _joined(changes.get(name), part._replace(size=size))

    scan([old.reader.uri, new.reader.uri], left, visit, progress)
    return {n: changes[group[0]] for group in tied.values() if group[0] in changes for n in group}


def _joined(so_far: Change | None, part: Change) -> Change:
    if so_far is None:
        return part
    return Change(
        so_far.differing + part.differing,
        part.size,
        _larger(so_far.max_abs, part.max_abs),
        _larger(so_far.max_rel, part.max_rel),
    )


def _larger(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else max(a, b)


def _parts(
    a: Array, a_type: DType, b: Array, b_type: DType, tolerance: _Tolerance
) -> Iterator[Change]:
    """Yields a change for each block of two stretches that is not the same in type and value."""
    if not numeric.is_number(a_type):
        held_as = object if a.dtype.hasobject else f"V{a.itemsize}"  # Dates go by their bytes.
        if a.itemsize and (differing := int(np.count_nonzero(a.view(held_as) != b.view(held_as)))):
            yield Change(differing, a.size, None, None)
        return
    for x, y in zip(numeric.blocks(a), numeric.blocks(b), strict=True):
        if a_type is b_type and _same_bytes(x, y):
            continue
        x, y = numeric.computable(x, a_type), numeric.computable(y, b_type)
        with np.errstate(all="ignore"):
            part = _measure(x, y, tolerance)
        if part.differing or a_type is not b_type or part.max_abs or _signs_differ(x, y):
            yield part


def _signs_differ(a: Array, b: Array) -> bool:
    """Zeros of either sign are equal, yet not the same: one over each shows it."""
    if a.dtype.kind == "c":
        return _signs_differ(a.real, b.real) or _signs_differ(a.imag, b.imag)
    return a.dtype.kind == "f" and bool(((np.signbit(a) != np.signbit(b)) & (a == b)).any())


def _same_bytes(a: Array, b: Array) -> bool:
    word = np.uint8 if a.nbytes % 8 else np.uint64
    x, y = np.frombuffer(memory.flat_bytes(a), word), np.frombuffer(memory.flat_bytes(b), word)
    return bool(x[0] == y[0] and (x == y).all())


def _measure(a: Array, b: Array, tolerance: _Tolerance) -> Change:
    errors = _distances(a, b)
    scale = np.abs(b if b.dtype.kind in "fc" else b.astype(np.float64))
    largest = errors.max()
    if not np.isfinite(largest):
        errors, scale = _with_non_finite(a, b)
        largest = errors.max()
    allowed = tolerance.absolute + (tolerance.relative * scale if tolerance.relative else 0.0)
    differing = int(np.count_nonzero(errors > allowed))
    relative = np.fmax.reduce(errors / scale, initial=0.0)  # fmax passes over 0 / 0.
    return Change(differing, a.size, float(largest), float(relative))


def _distances(a: Array, b: Array) -> Array:
    """Returns `|a - b|`, which is 0 only for equal values, even for integers beyond 2**53."""
    if a.dtype.kind in "fc" and b.dtype.kind in "fc":
        difference: Array = a - b
    else:
        (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
        difference = (a_high - b_high) + (a_low - b_low)
    return np.abs(difference)


def _split(values: Array) -> tuple[Array, Array | float]:
    """Returns two parts that float64 holds exactly, and whose sum is `values`."""
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return values.astype(np.result_type(values, np.float64)), 0.0
    low = np.fmod(values, 2048)
    return (values - low).astype(np.float64), low.astype(np.float64)


def _with_non_finite(a: Array, b: Array) -> tuple[Array, Array]:
    """Returns the errors and their scale, given NaN, infinity or an overflow of `a - b`."""
    a, b = (x.astype(np.result_type(x, np.float64)) if x.dtype.kind in "fc" else x for x in (a, b))
    errors = _distances(a, b)
    odd = ~np.isfinite(errors)
    real, imaginary = (
        (x == y) | (np.isnan(x) & np.isnan(y)) for x, y in ((a.real, b.real), (a.imag, b.imag))
    )
    alike = real & imaginary
    errors[odd] = np.where(alike[odd], 0.0, np.inf)
    return errors, np.where(odd, 0.0, np.abs(b.astype(np.result_type(b, np.float64))))
