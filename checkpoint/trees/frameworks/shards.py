"""One process's part of a tensor, for code that does its own sharding."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.transfer.memory import identity
from fsio.checkpoint.transfer.sinks import Inlet
from fsio.checkpoint.transfer.sources import Source
from fsio.checkpoint.trees.frameworks.foreign import Foreign
from fsio.errors import InvalidArgumentError


class Shard:
    """A leaf that says: `array` is the block at `offset` of a tensor whose whole shape is `shape`.

    In `save`, the shards of a group must cover the tensor. In `like` and `into`, a shard asks for
    just that block, however the tensor was cut when it was saved.
    """

    __slots__ = ("array", "offset", "shape")

    def __init__(self, array: Any, offset: Sequence[int], shape: Sequence[int]) -> None:
        self.array = array
        try:
            self.offset = tuple(map(operator.index, offset))
            self.shape = tuple(map(operator.index, shape))
            spans = list(zip(self.offset, array.shape, self.shape, strict=True))
        except (TypeError, ValueError, AttributeError):
            raise InvalidArgumentError(
                "a Shard takes an array, and an offset and a whole shape with an int for each axis"
            ) from None
        if not all(0 <= start <= whole - size for start, size, whole in spans):
            raise InvalidArgumentError(f"{self} lies outside its tensor")

    def __repr__(self) -> str:
        return f"Shard({tuple(self.array.shape)} at {self.offset} of {self.shape})"


class Shards:
    """A leaf for any number of `parts` of one tensor, even none. `like` has its dtype and shape."""

    __slots__ = ("like", "parts")

    def __init__(self, like: Any, parts: Sequence[Shard] = ()) -> None:
        self.like, self.parts = like, list(parts)
        is_array = hasattr(like, "dtype") and hasattr(like, "shape")
        if not is_array or not all(isinstance(part, Shard) for part in self.parts):
            raise InvalidArgumentError("Shards takes an array or its like, and a list of Shard")


class AdaptedShard(Foreign):
    """A `Shard`, whose array is `inner`, or else numpy's."""

    def __init__(self, shard: Shard, inner: Foreign | None) -> None:
        if inner is None and type(shard.array) in (np.ndarray, np.memmap):
            inner = AdaptedArray(shard.array)
        if inner is None or inner.boxes is not None or inner.shape != tuple(shard.array.shape):
            raise InvalidArgumentError("a Shard must hold a plain array that is not itself sharded")
        self._shard, self._inner = shard, inner
        self.dtype, self.shape = inner.dtype, shard.shape
        self.is_remote, self.takes_parts = inner.is_remote, inner.takes_parts
        self.is_placed = True
        spans = zip(shard.offset, inner.shape, strict=True)
        self.boxes = [tuple(range(start, start + size) for start, size in spans)]

    def identity(self) -> object:
        return self._inner.identity(), self._shard.offset, self.shape

    def read(self) -> list[Array]:
        return self._inner.read()

    def memory(self) -> Array | None:
        return self._inner.memory()

    def sources(self, dtype: DType) -> list[Source]:
        return self._inner.sources(dtype)

    def inlets(self) -> list[Inlet]:
        return self._inner.inlets()

    def blank(self) -> Shard:
        return Shard(self._inner.blank(), self._shard.offset, self.shape)

    def like(self, arrays: list[Array]) -> Shard:
        return Shard(self._inner.like(arrays), self._shard.offset, self.shape)

    def fill(self, arrays: list[Array]) -> Shard:
        self._shard.array = self._inner.fill(arrays)
        return self._shard


class AdaptedShards(Foreign):
    """A `Shards`, whose `like` is `whole`."""

    def __init__(self, shards: Shards, whole: Any, parts: list[AdaptedShard]) -> None:
        self._shards, self._parts = shards, parts
        self.dtype, self.shape = np.dtype(whole.dtype), tuple(whole.shape)
        if any((part.dtype, part.shape) != (self.dtype, self.shape) for part in parts):
            raise InvalidArgumentError(f"not all its parts belong to {self.dtype} {self.shape}")
        self.boxes = [box for part in parts for box in part.boxes or ()]
        self.is_remote = self.takes_parts = bool(parts) and all(part.is_remote for part in parts)

    def sources(self, dtype: DType) -> list[Source]:
        return [source for part in self._parts for source in part.sources(dtype)]

    def inlets(self) -> list[Inlet]:
        return [inlet for part in self._parts for inlet in part.inlets()]

    def blank(self) -> Shards:
        return Shards(self._shards.like, [part.blank() for part in self._parts])

    def read(self) -> list[Array]:
        return [array for part in self._parts for array in part.read()]

    def like(self, arrays: list[Array]) -> Shards:
        parts = [part.like([array]) for part, array in zip(self._parts, arrays, strict=True)]
        return Shards(self._shards.like, parts)

    def fill(self, arrays: list[Array]) -> Shards:
        for part, array in zip(self._parts, arrays, strict=bool(arrays)):
            if (own := part.memory()) is not None:
                own[...] = array
            part.fill([array if own is None else own])
        return self._shards


class AdaptedArray(Foreign):
    """One of numpy's own."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.dtype, self.shape = array.dtype, array.shape

    def identity(self) -> object:
        return identity(self._array)

    def read(self) -> list[Array]:
        return [self._array]

    def memory(self) -> Array:
        return self._array

    def like(self, arrays: list[Array]) -> Array:
        return arrays[0]

    def fill(self, arrays: list[Array]) -> Array:
        return self._array  # It has been filled as `memory`.
