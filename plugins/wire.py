"""A connected socket whose every wait is cut into ticks, between which a stopped transfer ends."""

import contextlib
import io
import select
import socket
import ssl
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from fsio import parallel, retry
from fsio.plugin import MIB, Bytes

_TICK = 0.1
_LANDING_TIME = 1.0
_LONGEST_IDLE = 20.0  # Routers forget quiet connections, and tell neither end.
_SMALL_WRITE = 1 << 16
_SMALL_READ = 1 << 13
_TLS_RECORD = 17 << 10
_WORTH_WAKING = 1 << 18
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Wire:
    """What `http.client` takes for its socket. It gathers small writes.

    Only silence times out: any byte that moves, however slowly, starts the wait afresh.
    """

    def __init__(self, connected: socket.socket, timeout: float) -> None:
        self.socket = connected
        self._timeout = timeout
        self._unsent = bytearray()
        self._last_used = time.monotonic()
        # TLS moves 16 KiB a call, and the Python around that call would add a fifth to its cost.
        tls = getattr(connected, "_sslobj", None)
        self._read: Callable[[int, memoryview], int] = (
            tls.read if tls else lambda _, buffer: connected.recv_into(buffer)
        )
        self._write: Callable[[memoryview], int] = tls.write if tls else connected.send
        connected.setblocking(False)

    def sendall(self, data: Bytes) -> None:
        if len(data) >= _SMALL_WRITE:
            self.flush()
            with self._corked():
                self._send(memoryview(data))
            return
        self._unsent += data
        if len(self._unsent) >= _SMALL_WRITE:
            self.flush()

    def flush(self) -> None:
        data, self._unsent = self._unsent, bytearray()
        self._send(memoryview(data))

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Incoming(self._receive), _SMALL_READ)

    def close(self) -> None:
        """Does nothing: `http.client` calls this while the last reply is still being read."""

    def await_reply(self, is_cut_short: bool) -> None:
        """Waits briefly for a reply to begin. The connection is of no use afterwards."""
        self.socket.settimeout(_LANDING_TIME)
        with contextlib.suppress(OSError):
            if is_cut_short:  # Some servers store what they have been sent so far.
                self.socket.shutdown(socket.SHUT_WR)
            self.socket.recv(1)

    def is_fresh(self) -> bool:
        """Whether the connection was used lately, and the server has not hung up since."""
        try:
            self.socket.recv(1)
        except _NOT_READY:
            return time.monotonic() - self._last_used < _LONGEST_IDLE
        except OSError:
            pass
        return False

    def _send(self, data: memoryview) -> None:
        write, done = self._write, 0
        while done < len(data):
            parallel.check_cancelled()
            stop = min(done + MIB, len(data))
            try:
                while done < stop:
                    done += write(data[done:])
            except _NOT_READY as pause:
                self._wait(writing=not isinstance(pause, ssl.SSLWantReadError))

    @contextlib.contextmanager
    def _corked(self) -> Iterator[None]:
        """Has the system send whole packets, and not one for each record of TLS."""
        cork = getattr(socket, "TCP_CORK", None)
        if cork:
            self.socket.setsockopt(socket.IPPROTO_TCP, cork, True)
        yield  # After a failure, the connection is closed.
        if cork:
            self.socket.setsockopt(socket.IPPROTO_TCP, cork, False)

    def _receive(self, buffer: memoryview) -> int:
        """Reads what has come. A buffer larger than the reader's own is the caller's, to fill."""
        wanted = len(buffer) if len(buffer) > _SMALL_READ else 1
        read, done = self._read, 0
        while done < wanted:
            parallel.check_cancelled()
            stop = min(done + MIB, wanted)
            try:
                while done < stop:
                    if not (count := read(MIB, buffer[done:])):
                        return done
                    done += count
            except ssl.SSLEOFError:  # Many servers just hang up. HTTP tells if that was early.
                return done
            except _NOT_READY as pause:
                if not self._gathers(min(wanted - done - _TLS_RECORD, _WORTH_WAKING)):
                    self._wait(writing=isinstance(pause, ssl.SSLWantWriteError))
        self._last_used = time.monotonic()
        return done

    def _gathers(self, size: int) -> bool:
        """Waits a tick for `size` bytes at once, as waking for each packet costs more than TLS."""
        if size > 0:
            with contextlib.suppress(OSError):  # Not every system has the option.
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
                try:
                    return _is_ready(self.socket, writing=False)
                finally:
                    self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        return False

    def _wait(self, writing: bool) -> None:
        last_moved, queued = time.monotonic(), 0
        while not _is_ready(self.socket, writing):
            parallel.check_cancelled()
            if queued != (queued := _unacknowledged(self.socket)):
                last_moved = time.monotonic()
            if time.monotonic() - last_moved > retry.patience(self._timeout):
                raise TimeoutError

    def __del__(self) -> None:
        self.socket.close()


class _Incoming(io.RawIOBase):
    def __init__(self, receive: Callable[[memoryview], int]) -> None:
        self._receive = receive

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._receive(memoryview(buffer))


def _is_ready(connected: socket.socket, writing: bool) -> bool:
    """Waits for at most a tick."""
    if not hasattr(select, "poll"):  # Elsewhere, `select` cannot take descriptors above 1,023.
        one = [connected]
        return any(select.select([] if writing else one, one if writing else [], one, _TICK))
    poll = select.poll()
    poll.register(connected, select.POLLOUT if writing else select.POLLIN)
    return bool(poll.poll(_TICK * 1000))


def _unacknowledged(connected: socket.socket) -> int:
    """Returns the bytes that the system has yet to deliver: megabytes, which a slow link takes."""
    if sys.platform == "linux":
        import fcntl
        import termios

        with contextlib.suppress(OSError):
            return int.from_bytes(fcntl.ioctl(connected, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0
