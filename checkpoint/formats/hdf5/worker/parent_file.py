"""The file that libhdf5 reads. The worker opens none: its parent has the bytes."""

import io
import json
from collections.abc import Iterable
from typing import Any

from .channel import Channel, RefusedError
from .limits import BLOCK, note_progress

_CACHED_BLOCKS = 1024
_MOST_BLOCKS_TO_CACHE = 256


class ParentFile(io.RawIOBase):
    """The file, as the parent serves it."""

    def __init__(self, parent: Channel, size: int) -> None:
        self.size = size
        self._parent = parent
        self._position = 0
        self._blocks: dict[int, memoryview] = {}

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, self._position + len(buffer)
        if stop > self.size:
            raise RefusedError("damaged", "it is cut short, or points beyond its end")
        numbers = range(start // BLOCK, -(-stop // BLOCK))
        note_progress(numbers)
        if len(numbers) == 1 and numbers[0] in self._blocks:
            memoryview(buffer)[:] = self._blocks[numbers[0]][start % BLOCK :][: stop - start]
        elif len(numbers) > _MOST_BLOCKS_TO_CACHE:
            memoryview(buffer)[:] = self._ask([(start, stop - start)])[0]
        else:
            self.fetch(numbers)
            content = b"".join([self._blocks[number] for number in numbers])
            memoryview(buffer)[:] = content[start % BLOCK :][: stop - start]
        self._position = stop
        return stop - start

    def fetch(self, numbers: Iterable[int]) -> None:
        """Brings those blocks into the cache, in one round trip."""
        wanted = {number for number in numbers if number * BLOCK < self.size}
        if wanted <= self._blocks.keys():
            return
        for old in [n for n in list(self._blocks)[:-_CACHED_BLOCKS] if n not in wanted]:
            del self._blocks[old]
        missing = sorted(wanted - self._blocks.keys())
        spans = [(n * BLOCK, min(BLOCK, self.size - n * BLOCK)) for n in missing]
        self._blocks.update(zip(missing, self._ask(spans), strict=True))

    def _ask(self, spans: list[tuple[int, int]]) -> list[memoryview]:
        self._parent.send(b"R" + json.dumps(spans).encode())
        return [memoryview(self._parent.receive()) for _ in spans]
