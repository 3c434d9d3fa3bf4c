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
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.names import Select, Selection, terms_of
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.scanning import scan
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
    changed: dict[str, Change] = field(default_factory=dict)
    """The worst first, by absolute error."""
    tolerated: dict[str, Change] = field(default_factory=dict)
    """The tensors that differ in value or precision, but only within the tolerances."""
    identical: list[str] = field(default_factory=list)

    @property
    def equal(self) -> bool:
        """Whether both hold the same tensors, within the tolerances."""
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
    """Compares the tensors of two checkpoints, of any formats, in bounded memory.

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
            names = list(old.table.tensors | new.table.tensors)
            if terms is not None:
                chosen = Selection(terms, dict.fromkeys(names), old.uri)
                names = [name for name in names if name in chosen]
            return _diff(old, new, names, _Tolerance(atol, rtol), progress)

    return restarting(attempt)


def _diff(
    old: Reader, new: Reader, names: list[str], tolerance: _Tolerance, progress: Progress | None
) -> Diff:
    before, after = old.table.tensors, new.table.tensors
    result = Diff([n for n in names if n not in before], [n for n in names if n not in after])
    comparable = []
    for name in (name for name in names if name in before and name in after):
        a, b = before[name], after[name]
        families = {numeric.family(a.dtype), numeric.family(b.dtype)}
        if a.dtype is not b.dtype and not (any(tolerance) and families == {"floating-point"}):
            result.retyped[name] = a.dtype.name, b.dtype.name
        if a.shape != b.shape:
            result.reshaped[name] = a.shape, b.shape
        elif a.dtype is b.dtype or (numeric.is_number(a.dtype) and numeric.is_number(b.dtype)):
            comparable.append(name)

    changes = _compare(old, new, comparable, tolerance, progress)
    for name in sorted(changes, key=lambda name: (-_severity(changes[name]), name)):
        if changes[name].differing:
            result.changed[name] = changes[name]
        elif name not in result.retyped:
            result.tolerated[name] = changes[name]
    result.identical.extend(n for n in comparable if n not in changes and n not in result.retyped)
    return result


def _severity(change: Change) -> float:
    return math.inf if change.max_abs is None else change.max_abs


def _compare(
    old: Reader, new: Reader, names: list[str], tolerance: _Tolerance, progress: Progress | None
) -> dict[str, Change]:
    """Returns a change for each tensor that is not the same in type and value."""
    left, right = untied_sources(old, names), untied_sources(new, names)
    changes: dict[str, Change] = {}
    lock = threading.Lock()

    def visit(name: str, start: int, stop: int) -> None:
        a, b = left[name], right[name]
        size = math.prod(a.shape)
        for part in _parts(a.read(start, stop), a.dtype, b.read(start, stop), b.dtype, tolerance):
            with lock:
                changes[name] = _joined(changes.get(name), part._replace(size=size))

    scan([old.uri, new.uri], left, visit, progress)
    return changes


def _joined(so_far: Change | None, part: Change) -> Change:
    if so_far is None:
        return part
    return Change(
        so_far.differing + part.differing,
        part.size,
        None if part.max_abs is None else max(so_far.max_abs or 0.0, part.max_abs),
        None if part.max_rel is None else max(so_far.max_rel or 0.0, part.max_rel),
    )


def _parts(
    a: Array, a_type: DType, b: Array, b_type: DType, tolerance: _Tolerance
) -> Iterator[Change]:
    """Yields a change for each block of two stretches that is not the same in type and value."""
    if not numeric.is_number(a_type):
        if differing := int(np.count_nonzero(_unequal(a, b))):
            yield Change(differing, a.size, None, None)
        return
    for x, y in zip(numeric.blocks(a), numeric.blocks(b), strict=True):
        if a_type is b_type and _same_bytes(x, y):
            continue
        with np.errstate(all="ignore"):
            part = _measure(numeric.computable(x, a_type), numeric.computable(y, b_type), tolerance)
        if part.max_abs or a_type is not b_type:
            yield part


def _unequal(a: Array, b: Array) -> Array:
    """Dates and a record's fields go by their bytes. The padding between fields means nothing."""
    unequal = np.zeros(len(a), bool)
    if a.dtype.names is not None:
        for name in a.dtype.names:
            unequal |= _unequal(a[name], b[name])
    elif a.dtype.itemsize:
        held_as = object if a.dtype.hasobject else f"V{a.dtype.itemsize}"
        unequal |= (a.view(held_as) != b.view(held_as)).any(axis=tuple(range(1, a.ndim)))
    return unequal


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
    alike = (a == b) | (np.isnan(a) & np.isnan(b))
    errors[odd] = np.where(alike[odd], 0.0, np.inf)
    return errors, np.where(odd, 0.0, np.abs(b.astype(np.result_type(b, np.float64))))
