"""Casts on the way to a file. Values may be rounded, but never overflow, wrap or all vanish."""

import math
import re
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from fsio.checkpoint.access.reader import Reader
from fsio.checkpoint.schema import dtypes, numeric
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.names import Patterns, no_match, suggestion, terms_of
from fsio.checkpoint.transfer import casts
from fsio.checkpoint.transfer.sources import Source
from fsio.checkpoint.trees import leaves, objects
from fsio.errors import InvalidArgumentError

Cast = npt.DTypeLike | Mapping[str, npt.DTypeLike]

_SHORT_NAMES = {"bf16": "bfloat16"} | {
    f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)
}
_COUNTER = re.compile(r"(?i)(?:^|[^a-z])(?:step|count|counter|epoch|iter|iteration)s?$")


def targets(cast: Cast, reader: Reader, descriptions: Mapping[str, Structure]) -> dict[str, DType]:
    """Returns the new type of each of the described tensors that `cast` changes.

    A pattern takes the arrays of the new type's own family, so that `float16` leaves a step
    counter alone. An exact name takes that tensor, whatever it is. The last match wins.
    """
    tensors = reader.table.tensors
    found: dict[str, DType] = {}
    by_term = cast if isinstance(cast, Mapping) else {"*": cast}
    matches = Patterns(t for t in terms_of(by_term) if t not in descriptions).matches(descriptions)
    for term, wanted in by_term.items():
        target = _dtype(wanted)
        kind = target.family
        if term in descriptions:
            _check_possible(term, tensors[term].dtype, target)
            found[term] = target
            continue
        if not matches[term]:
            raise no_match(term, descriptions, reader.uri)
        names = [
            name
            for name in matches[term]
            if tensors[name].dtype.family == kind and _is_plain(descriptions[name])
        ]
        if not names:
            message = f"no {kind} array matches {term!r}; give a tensor's exact name to cast it"
            raise InvalidArgumentError(f"{message} to {target} from another family", reader.uri)
        found |= {name: target for name in names if not _is_counter(name, tensors[name].shape)}
    return {name: target for name, target in found.items() if target is not tensors[name].dtype}


def _dtype(wanted: Any) -> DType:
    if isinstance(wanted, str):
        name = wanted.lower()
        found = dtypes.BY_NAME.get(_SHORT_NAMES.get(name, name))
    else:
        try:
            found = dtypes.from_numpy(np.dtype(wanted))
        except TypeError:
            found = None
    if found is None or found.held_as:
        numbers = [dtype.name for dtype in dtypes.ALL if not dtype.held_as]
        advice = suggestion(str(wanted), numbers) or "; name a dtype such as float16"
        raise InvalidArgumentError(f"cannot cast to {wanted!r}{advice}")
    return found


def _is_plain(description: Structure) -> bool:
    """Python's numbers, dates and quantized values are stored as numbers, but are not weights."""
    if isinstance(description, dict):
        return description.get("dtype") == "swapped"
    return description in (leaves.ARRAY, "scalar")


def _check_possible(name: str, dtype: DType, target: DType) -> None:
    kind = dtype.family
    if kind in ("string", "opaque", "complex") and target.family != kind:
        raise InvalidArgumentError(f"{name!r} is {dtype}, which cannot be cast to {target}")


def described(description: Structure) -> Structure:
    """Returns the kind of leaf that a tensor is once it has been cast."""
    kind = leaves.form(description).kind
    return leaves.ARRAY if kind == leaves.ARRAY or objects.is_kind(kind) else "scalar"


class CastSource(Source):
    """Another source's elements in a new type."""

    def __init__(self, name: str, source: Source, dtype: DType) -> None:
        super().__init__(dtype, source.shape)
        self._name = name
        self._source = source
        self._unread = math.prod(source.shape)
        self._had_values = self._has_values = False
        self._lock = threading.Lock()

    def read(self, start: int, stop: int) -> Array:
        old = self._source.read(start, stop)
        new = casts.cast(self._name, old, self._source.dtype, self.dtype)
        if not self._has_values:
            self._watch_for_zeros(old, new)
        if math.prod(self.shape) == 1 and _is_count(old.item()) and old.item() != new.item():
            raise casts.refusal(self._name, f"counts {old[0]}, which {self.dtype} would round")
        return new

    def _watch_for_zeros(self, old: Array, new: Array) -> None:
        had_values, has_values = _has_values(old, self._source.dtype), _has_values(new, self.dtype)
        with self._lock:
            self._had_values |= had_values
            self._has_values |= has_values
            self._unread -= old.size
            if self._unread <= 0 and self._had_values and not self._has_values:
                raise casts.refusal(self._name, f"is so small that {self.dtype} makes it all zeros")


def _has_values(flat: Array, dtype: DType) -> bool:
    return any(numeric.computable(block, dtype).any() for block in numeric.blocks(flat))


def _is_counter(name: str, shape: Shape) -> bool:
    """torch's optimizers count their steps in floats."""
    return math.prod(shape) == 1 and bool(_COUNTER.search(name))


def _is_count(value: object) -> bool:
    return isinstance(value, float) and value.is_integer() and 0 < value <= 2**32
