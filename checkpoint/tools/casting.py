"""Casts on the way to a file. Values may be rounded, but never overflow or wrap around."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from fsio.checkpoint.access.reader import Reader
from fsio.checkpoint.schema import dtypes, numeric
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.names import Patterns, no_match, suggestion, terms_of
from fsio.checkpoint.transfer.sources import Source
from fsio.checkpoint.trees import leaves
from fsio.errors import InvalidArgumentError

Cast = npt.DTypeLike | Mapping[str, npt.DTypeLike]

_SHORT_NAMES = {"bf16": "bfloat16"} | {
    f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)
}
_SATURATING = {"float4_e2m1fn": 7, "float6_e2m3fn": 7.75, "float6_e3m2fn": 30}
"""The types with no NaN or infinity, and the least magnitude that rounds to beyond their range."""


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
        found |= dict.fromkeys(names, target)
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
    return leaves.ARRAY if leaves.form(description).kind == leaves.ARRAY else "scalar"


class CastSource(Source):
    """Another source's elements in a new type."""

    def __init__(self, name: str, source: Source, dtype: DType) -> None:
        super().__init__(dtype, source.shape)
        self._name = name
        self._source = source

    def read(self, start: int, stop: int) -> Array:
        old = self._source.read(start, stop)
        new = np.empty(old.size, self.dtype.numpy)
        with np.errstate(all="ignore"):
            for block, out in zip(numeric.blocks(old), numeric.blocks(new), strict=True):
                values = numeric.computable(block, self._source.dtype)
                np.copyto(out, values, "unsafe")
                if (lost := self._lost(values, out)).size:
                    raise InvalidArgumentError(
                        f"{self._name!r} holds {lost[0]}, which {self.dtype} cannot; "
                        "choose a wider type, or leave this tensor out of the cast"
                    )
        return new

    def _lost(self, values: Array, out: Array) -> Array:
        """Returns the values that the cast did more than round."""
        if self.dtype.family in ("bool", "integer"):
            lost = numeric.computable(out, self.dtype) != values
        elif self.dtype.name in _SATURATING:
            lost = ~(np.abs(values) < _SATURATING[self.dtype.name])
        elif any(numeric.count_non_finite(out, self.dtype)):
            new = numeric.computable(out, self.dtype)
            lost = _finiteness_differs(values.real, new.real)
            if new.dtype.kind == "c":
                lost |= _finiteness_differs(values.imag, new.imag)
        else:
            return values[:0]
        found: Array = values[lost]
        return found


def _finiteness_differs(old: Array, new: Array) -> Array:
    differs: Array = (np.isfinite(old) != np.isfinite(new)) | (np.isnan(old) != np.isnan(new))
    return differs
