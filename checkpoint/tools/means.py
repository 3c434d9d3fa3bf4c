"""The weighted mean of several checkpoints, as sources that hold a stretch at a time."""

import math
from collections.abc import Sequence
from itertools import filterfalse

import numpy as np

from fsio.checkpoint.access.reader import Reader, untied_sources
from fsio.checkpoint.schema import gc_pause, numeric
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.names import Filter
from fsio.checkpoint.tools.rewriting import audited
from fsio.checkpoint.tools.stacks import Stack, Stacks
from fsio.checkpoint.transfer.sources import ArraySource, Source
from fsio.checkpoint.trees import leaves
from fsio.errors import InvalidArgumentError, redacted

_MAX_LISTED = 20
_BLOCK = 32 * 1024  # The sums, in float64, stay in the processor's cache.
_MAX_HELD = 16 << 20  # Bytes of all the sources that one thread holds.
_MAX_STACKED = 128 << 20  # Bytes of small tensors whose means are made ahead, and held.
_NUMBERS = (leaves.ARRAY, "scalar", "float", "complex")


class Means:
    """The tensors of the last checkpoint, with each float replaced by its mean over them all.

    The steps of one run may differ in their single values, as a list of the best so far does.
    """

    @gc_pause.paused()
    def __init__(
        self, readers: Sequence[Reader], weights: Sequence[float], wanted: Filter, is_run: bool
    ) -> None:
        self._last = last = readers[-1]
        for reader in readers:
            reader.tabulate_literals()
        self._kinds = last.descriptions()
        is_chosen = wanted.among(self._kinds, last.uri)
        self._unshared: set[str] = set()
        for reader in readers[:-1]:
            names = filter(is_chosen, {**last.tensors, **reader.tensors})
            odd = [name for name in names if _form(reader, name) != _form(last, name)]
            if is_run:
                self._unshared.update(odd)
                odd = [n for n in odd if _form(reader, n)[1] or _form(last, n)[1]]
            if odd:
                raise _mismatch(reader, last, odd)
        # Scaling by a power of two rounds nothing, and no sum can then overflow.
        scale = 2.0 ** -math.frexp(math.fsum(weights))[1]
        self._weights = {r: w * scale for r, w in zip(readers, weights, strict=True) if w}

    def sources(self, names: list[str]) -> dict[str, Source]:
        """Tensors stay tied where every checkpoint ties them."""
        shared = (name for name in names if name not in self._unshared)
        floats = [name for name in shared if _is_float(self._last, name, self._kinds[name])]
        found = audited(self._last, list(filterfalse(set(floats).__contains__, names)))
        stacks = Stacks(*((reader, floats) for reader in self._weights))
        groups: dict[int, list[str]] = {}
        for name, position in zip(floats, stacks.firsts(), strict=True):
            groups.setdefault(position, []).append(name)
        small, others = stacks.divided(list(groups), 0 if self._last.policy.rules else _MAX_STACKED)
        weights, tied = list(self._weights.values()), {floats[n]: groups[n] for n in others}

        def add_stack(positions: list[int], terms: list[Stack]) -> None:
            rows, dtype = terms[0]
            means = np.empty_like(rows)
            _fill(means.reshape(-1), [stack.reshape(-1) for stack, _ in terms], dtype, weights)
            for position, row in zip(positions, means, strict=True):
                mean = ArraySource(dtype, row.reshape(self._last.tensors[floats[position]].shape))
                found.update(dict.fromkeys(groups[position], mean))

        def read(reader: Reader, firsts: list[str]) -> dict[str, Source]:
            """A rule may be for any of a tensor's names."""
            return audited(reader, [name for first in firsts for name in tied[first]])

        stacks.visit(small, add_stack)
        own = {reader: untied_sources(reader, list(tied), read) for reader in self._weights}
        for first, group in tied.items():
            found |= dict.fromkeys(group, _Mean([(r, own[r][first]) for r in own], weights))
        return found


def _form(reader: Reader, name: str) -> tuple[DType | None, Shape]:
    info = reader.tensors.get(name)
    return (info.type, info.shape) if info else (None, ())


def _mismatch(reader: Reader, last: Reader, odd: list[str]) -> InvalidArgumentError:
    def spelled(side: Reader, name: str) -> str:
        dtype, shape = _form(side, name)
        return "absent" if dtype is None else f"{dtype} {list(shape)}"

    lines = [
        f"{name!r} is {spelled(reader, name)} here, and {spelled(last, name)} there"
        for name in odd[:_MAX_LISTED]
    ]
    lines += [f"and {len(odd) - _MAX_LISTED:,} more"] * (len(odd) > _MAX_LISTED)
    heading = f"it does not match {redacted(last.uri)} (select= or exclude= takes a part):"
    return InvalidArgumentError("\n  ".join([heading, *lines]), reader.uri)


def _is_float(reader: Reader, name: str, description: Structure) -> bool:
    is_float = reader.tensors[name].type.family in ("floating-point", "complex")
    return is_float and leaves.form(description).kind in _NUMBERS


class _Mean(Source):
    def __init__(self, terms: list[tuple[Reader, Source]], weights: list[float]) -> None:
        super().__init__(terms[0][1].dtype, terms[0][1].shape)
        self._terms = terms
        self._weights = weights

    def read(self, start: int, stop: int) -> Array:
        self.read_into(start, out := np.empty(stop - start, self.dtype.numpy))
        return out

    def read_into(self, start: int, flat: Array) -> None:
        step = max(_BLOCK, _MAX_HELD // (len(self._terms) * self.dtype.itemsize))
        for at in range(0, flat.size, step):
            out, stretches = flat[at : at + step], []
            for reader, source in self._terms:
                with reader.explaining():
                    stretches.append(source.read(start + at, start + at + out.size))
            _fill(out, stretches, self.dtype, self._weights)


@np.errstate(all="ignore")
def _fill(out: Array, stretches: list[Array], dtype: DType, weights: list[float]) -> None:
    for at in range(0, out.size, _BLOCK):
        blocks = (numeric.computable(stretch[at : at + _BLOCK], dtype) for stretch in stretches)
        _round(_mean(weights, *blocks), out[at : at + _BLOCK])


def _mean(weights: list[float], first: Array, *others: Array) -> Array:
    total: Array = first.astype(np.result_type(first, np.float64))
    if first.dtype != total.dtype and len(set(weights)) == 1:
        for values in others:
            total += values
        return np.divide(total, len(weights), out=total)
    total *= weights[0]
    for values, weight in zip(others, weights[1:], strict=True):
        total += np.multiply(values, weight, dtype=total.dtype)
    total /= math.fsum(weights)
    if first.dtype == total.dtype:  # With no bits to spare, equal values could be rounded.
        np.copyto(total, first, where=np.logical_and.reduce([first == v for v in others]))
    return total


def _round(wide: Array, out: Array) -> None:
    """bfloat16 is seven times quicker by way of float32, which only matters where that is a tie."""
    if out.dtype.type.__name__ != "bfloat16":
        np.copyto(out, wide, "unsafe")
        return
    single = wide.astype(np.float32)
    np.copyto(out, single, "unsafe")
    made_ties = np.flatnonzero((single.view(np.uint32) << 17 == 0) & (single != wide))
    out[made_ties] = wide[made_ties]
