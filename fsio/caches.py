"""The optional block and stat caches. TensorFlow's variables turn them on; both start off."""

import contextlib
import functools
import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

from fsio.plugin import MIB, Stat

T = TypeVar("T")


class Cache(Generic[T]):
    """Values that leave by age and by least recent use. Threads that miss share one fetch."""

    def __init__(self, capacity: int, max_age: float, weigh: Callable[[T], int]) -> None:
        self.capacity = capacity
        self._max_age = max_age
        self._weigh = weigh
        self._held: OrderedDict[Hashable, tuple[T, float]] = OrderedDict()
        self._weight = 0
        self._fetching: set[Hashable] = set()
        self._clearings = 0
        self._changed = threading.Condition()

    def get(self, key: Hashable, fetch: Callable[[], T]) -> tuple[T, bool]:
        """Returns the value, and whether it was held already. A failed fetch is not kept."""
        with self._changed:
            self._changed.wait_for(lambda: key not in self._fetching)
            if key in self._held:
                value, expiry = self._held[key]
                if time.monotonic() < expiry:
                    self._held.move_to_end(key)
                    return value, True
                self._drop(key)
            self._fetching.add(key)
            clearings = self._clearings
        try:
            value = fetch()
            self._keep(key, value, clearings)
            return value, False
        finally:
            with self._changed:
                self._fetching.remove(key)
                self._changed.notify_all()

    def clear(self) -> None:
        """Drops everything, including what is being fetched."""
        with self._changed:
            self._held.clear()
            self._weight = 0
            self._clearings += 1

    def _keep(self, key: Hashable, value: T, clearings: int) -> None:
        with self._changed:
            if clearings == self._clearings:
                self._held[key] = value, time.monotonic() + self._max_age
                self._weight += self._weigh(value)
            while self._weight > self.capacity:
                self._drop(next(iter(self._held)))

    def _drop(self, key: Hashable) -> None:
        self._weight -= self._weigh(self._held.pop(key)[0])


class Caches(NamedTuple):
    """What the environment asks for."""

    block_size: int | None
    """Also the most that a file reads ahead. None leaves that to the plugin."""
    blocks: Cache[memoryview] | None
    """Keyed by the file's version, so a block is never stale."""
    stats: Cache[Stat] | None


@functools.cache
def current() -> Caches:
    """Builds the caches on first use. A value that is not a whole number is ignored."""
    block_mib = _number("GCS_READ_CACHE_BLOCK_SIZE_MB")
    capacity = (_number("GCS_READ_CACHE_MAX_SIZE_MB") or 0) * MIB
    staleness = _number("GCS_READ_CACHE_MAX_STALENESS") or math.inf
    stat_age = _number("GCS_STAT_CACHE_MAX_AGE")
    stat_count = _number("GCS_STAT_CACHE_MAX_ENTRIES")
    if stat_age is None and stat_count:
        stat_age = 5
    if block_mib is None and capacity:
        block_mib = min(64, capacity // MIB)
    return Caches(
        block_size=None if block_mib is None else block_mib * MIB,
        blocks=Cache(capacity, staleness, len) if capacity and block_mib else None,
        stats=Cache(stat_count or 1024, stat_age, lambda _: 1) if stat_age else None,
    )


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else None


@contextlib.contextmanager
def changing() -> Iterator[None]:
    """Surrounds a change to any store, so that this process always sees its own writes.

    All stats go, because one file has many spellings and its parents may vanish with it.
    """
    try:
        yield
    finally:
        if stats := current().stats:
            stats.clear()


def clear_caches() -> None:
    """Empties the block and stat caches, and reads their environment variables again."""
    current.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=clear_caches)
