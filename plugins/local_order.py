"""Puts an upload's parts in order, for the files that can only be written from start to end."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from fsio import parallel
from fsio.plugin import MIB, Bytes

if TYPE_CHECKING:
    from fsio.plugins.spool import Spool

_MOST_HELD = 64 * MIB
_POLL_SECONDS = 0.05

Send = Callable[[int, Sequence[Bytes]], object]
"""Writes data at an offset."""


class PartQueue:
    """Lets each part out as soon as it is next. Early ones wait in memory, and then on disk."""

    def __init__(self) -> None:
        self._next = self._offset = self._held = 0
        self._early: dict[int, bytes | int] = {}  # The content, or its size if it is spooled.
        self._spool: Spool | None = None
        self._advanced = threading.Condition()

    def wait_for_turn(self, index: int) -> None:
        """Returns once every part before `index` has gone out."""
        with self._advanced:
            while not self._advanced.wait_for(lambda: self._next >= index, _POLL_SECONDS):
                parallel.check_cancelled()

    def add(self, index: int, offset: int, data: Sequence[Bytes], send: Send) -> None:
        """Takes a part, and sends those that are due. None is sent twice."""
        with self._advanced:
            if index == self._next:
                self._pass_on(data, send)
            elif index > self._next and index not in self._early:
                self._hold(index, offset, data)
            while self._next in self._early:
                self._pass_on([self._take()], send)
            if self._spool is not None and not self._early:
                self._spool.close()
                self._spool = None
            self._advanced.notify_all()

    def _pass_on(self, data: Sequence[Bytes], send: Send) -> None:
        send(self._offset, data)
        if isinstance(early := self._early.pop(self._next, None), bytes):
            self._held -= len(early)
        self._offset += sum(map(len, data))
        self._next += 1

    def _hold(self, index: int, offset: int, data: Sequence[Bytes]) -> None:
        size = sum(map(len, data))
        if self._held + size <= _MOST_HELD:
            self._early[index] = b"".join(data)
            self._held += size
            return
        from fsio.plugins.spool import Spool

        self._spool = self._spool or Spool()
        self._spool.write(offset, data)
        self._early[index] = size

    def _take(self) -> Bytes:
        early = self._early[self._next]
        if isinstance(early, bytes):
            return early
        assert self._spool is not None
        part = memoryview(bytearray(early))
        self._spool.readinto(self._offset, part)
        return part
