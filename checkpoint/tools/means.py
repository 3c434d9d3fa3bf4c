"""The weighted mean of several checkpoints, as sources that hold a stretch at a time."""

import math
from collections.abc import Sequence

import numpy as np

from fsio.checkpoint.access.reader import Reader, untied_sources
from fsio.checkpoint.schema import numeric
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.names import Filter
from fsio.checkpoint.tools.rewriting import audited
from fsio.checkpoint.transfer.sources import Source
from fsio.checkpoint.trees import leaves
from fsio.errors import InvalidArgumentError, redacted

_MAX_LISTED = 20
_BLOCK = 32 * 1024  # The sums, in float64, stay in the processor's cache.
_MAX_HELD = 16 << 20  # Bytes of all the sources that one thread holds.
_NUMBERS = (leaves.ARRAY, "scalar", "float", "complex")


class Means:
    """The tensors of the last checkpoint, with each float replaced by its mean over them all.

    The steps of one run may differ in their single values, as a list of the best so far does.
    """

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
        floats = dict.fromkeys(n for n in shared if _is_float(self._last, n, self._kinds[n]))
        found = audited(self._last, [name for name in names if name not in floats])
        groups: dict[tuple[object, ...], list[str]] = {}
        for name in floats:
            groups.setdefault(tuple(r.stored[name] for r in self._weights), []).append(name)
        tied = {group[0]: group for group in groups.values()}

        def read(reader: Reader, firsts: list[str]) -> dict[str, Source]:
            """A rule may be for any of a tensor's names."""
            return audited(reader, [name for first in firsts for name in tied[first]])

        terms = [(r, w, untied_sources(r, list(tied), read)) for r, w in self._weights.items()]
        for first, group in tied.items():
            mean = _Mean([(reader, weight, own[first]) for reader, weight, own in terms])
            found |= dict.fromkeys(group, mean)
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
    def __init__(self, terms: list[tuple[Reader, float, Source]]) -> None:
        super().__init__(terms[0][2].dtype, terms[0][2].shape)
        self._terms = terms

    def read(self, start: int, stop: int) -> Array:
        out = np.empty(stop - start, self.dtype.numpy)
        step = max(_BLOCK, _MAX_HELD // (len(self._terms) * self.dtype.itemsize))
        for first in range(start, stop, step):
            stretches = []
            for reader, _, source in self._terms:
                with reader.explaining():
                    stretches.append(source.read(first, min(first + step, stop)))
            with np.errstate(all="ignore"):
                for i in range(0, stretches[0].size, _BLOCK):
                    mean = self._of_block([stretch[i : i + _BLOCK] for stretch in stretches])
                    _round(mean, out[first - start + i :][: mean.size])
        return out

    def _of_block(self, blocks: list[Array]) -> Array:
        first, *others = (numeric.computable(block, self.dtype) for block in blocks)
        weights = [weight for _, weight, _ in self._terms]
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
