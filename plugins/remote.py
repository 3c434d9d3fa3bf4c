"""Reads a file by HTTP ranges. Neighbouring reads can share one request."""

import abc
import contextlib
import threading
from typing import NamedTuple

from fsio.buffers import copy_from
from fsio.errors import InternalError
from fsio.plugin import MIB, Reader, Stat
from fsio.plugins.transport import Reply

FIRST_READ = 1 << 16
"""The request that opens a file brings this much of it, so that a small one needs no other."""
STREAM_SIZE = 16 * MIB


class Body(NamedTuple):
    """A reply, and the stretch of the file that is still to be read from it."""

    reply: Reply
    start: int
    stop: int


class _Lane(threading.local):
    """How far one thread has said that it will read, and the reply that it is reading."""

    stop = 0
    body: Body | None = None

    def drop(self) -> None:
        body, self.body = self.body, None
        if body:
            body.reply.close()

    def close(self) -> None:
        self.stop = 0
        self.drop()


class RemoteReader(Reader):
    """`first` is the start of the file."""

    def __init__(self, stat: Stat, first: memoryview) -> None:
        self.stat = stat
        self._first = first
        self._lane = _Lane()

    @abc.abstractmethod
    def request(self, start: int, stop: int) -> Body:
        """Asks for those bytes of this version. The server may begin earlier, and end elsewhere."""

    def streaming(self, stop: int) -> contextlib.AbstractContextManager[object]:
        self._lane.stop = min(stop, self.stat.size)
        return contextlib.closing(self._lane)

    def readinto(self, offset: int, buffer: memoryview) -> int:
        buffer = buffer[: max(0, self.stat.size - offset)]
        count = copy_from(self._first, offset, buffer)
        while count < len(buffer):
            try:
                count += self._receive(offset + count, buffer[count:])
            except BaseException:
                self._lane.drop()
                raise
        return count

    def _receive(self, offset: int, buffer: memoryview) -> int:
        """Reads what one reply holds of the bytes from `offset`, which is at least one."""
        lane = self._lane
        if not (lane.body and lane.body.start <= offset < lane.body.stop):
            lane.drop()
            lane.body = self.request(offset, max(offset + len(buffer), lane.stop))
        reply, start, stop = lane.body
        if not start <= offset < stop:
            raise InternalError(f"asked for byte {offset}, the server began at byte {start}")
        count = min(len(buffer), stop - offset)
        reply.skip(offset - start)
        reply.fill(buffer[:count])
        lane.body = Body(reply, offset + count, stop)
        if offset + count >= lane.stop:
            lane.drop()
        return count
