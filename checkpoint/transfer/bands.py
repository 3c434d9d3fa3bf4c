"""Sources that are made a band at a time. A band is a row-major stretch of a tensor."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.transfer.sources import Source
from fsio.errors import DataLossError

Bands = Iterator[tuple[int, Callable[[], Array]]]
"""Each band in order: its number of elements, and a way for any thread to get them."""


def ready(stretches: Iterable[Array]) -> Bands:
    """Returns bands for elements that can only be had in order."""
    return ((stretch.size, stretch.view) for stretch in stretches)


class _Band:
    def __init__(self, start: int, count: int, make: Callable[[], Array]) -> None:
        self.start, self.stop = start, start + count
        self.unread = count
        self._make = make
        self._flat: Array | None = None
        self._lock = threading.Lock()

    def count(self, start: int, stop: int) -> int:
        return max(min(stop, self.stop) - max(start, self.start), 0)

    def read(self, start: int, stop: int) -> Array:
        with self._lock:
            if self._flat is None:
                self._flat = self._make().reshape(-1)
        return self._flat[max(start - self.start, 0) : stop - self.start]


class BandedSource(Source):
    """Makes each band once in a pass, and holds it until it has all been read.

    So it holds few as long as reads start roughly in order. After a failure, every read fails.
    """

    def __init__(self, dtype: DType, shape: Shape, begin: Callable[[], Bands]) -> None:
        super().__init__(dtype, shape)
        self._begin = begin
        self._upcoming: Bands = iter(())
        self._held: list[_Band] = []
        self._end = 0
        self._failure: BaseException | None = None
        self._lock = threading.Lock()

    def read(self, start: int, stop: int) -> Array:
        parts = []
        for band in self._claim(start, stop):
            try:
                parts.append(band.read(start, stop))
            except DataLossError as error:
                self._failure = error
                raise
        return parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=self.dtype.numpy)

    def _claim(self, start: int, stop: int) -> list[_Band]:
        with self._lock:
            if self._failure:
                self._held = []
                raise self._failure.with_traceback(None)
            held = sum(band.count(start, stop) for band in self._held)
            if not self._end or held < min(stop, self._end) - start:  # Another pass has begun.
                self._upcoming, self._held, self._end = self._begin(), [], 0
            try:
                self._advance(stop)
            except BaseException as failure:
                self._failure = failure
                raise
            claimed = [band for band in self._held if band.count(start, stop)]
            for band in claimed:
                band.unread -= band.count(start, stop)
            self._held = [band for band in self._held if band.unread > 0]
            return claimed

    def _advance(self, stop: int) -> None:
        """Goes past the last band too, since that is when a stream is verified."""
        while self._end < stop or self._end == math.prod(self.shape):
            if not (band := next(self._upcoming, None)):
                return
            self._held.append(_Band(self._end, *band))
            self._end = self._held[-1].stop
