"""Running the pieces of one transfer on several threads, and stopping them together."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from fsio.errors import CancelledError

T = TypeVar("T")

_POLL_SECONDS = 0.05

_current = threading.local()


class _Stop:
    """Says that a transfer has stopped, as it has when the one that it is part of has."""

    def __init__(self, outer: "_Stop | None" = None) -> None:
        self._outer = outer
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set or (self._outer is not None and self._outer.is_set())


def for_each(work: Callable[[T], object], items: Sequence[T], workers: int) -> None:
    """Calls `work` on each item, starting them in order, on at most `workers` threads.

    The caller's thread is one of them. The first failure, Ctrl-C included, stops new items and is
    raised once no thread is still using the caller's buffers.
    """
    if workers <= 1 or len(items) <= 1:
        for item in items:
            work(item)
        return

    pending = iter(items)
    outer_stop = getattr(_current, "stop", None)
    stop = _Stop(outer_stop)
    failures: list[BaseException] = []

    def drain() -> None:
        _current.stop = stop
        try:
            for item in pending:
                check_cancelled()
                work(item)
        except BaseException as failure:
            failures.append(failure)
            stop.set()

    threads: list[threading.Thread] = []
    try:
        for _ in range(min(workers, len(items)) - 1):
            thread = threading.Thread(target=drain, name="fsio-transfer")
            try:
                thread.start()
            except RuntimeError:  # Out of threads, or the interpreter is exiting.
                break
            threads.append(thread)
        drain()
        for thread in threads:
            thread.join()
    except BaseException:
        stop.set()
        for thread in threads:
            thread.join()
        raise
    finally:
        _current.stop = outer_stop
    if failures:
        try:
            raise min(failures, key=lambda failure: isinstance(failure, Exception))
        finally:
            failures.clear()  # Or the traceback's frames keep every buffer in a cycle.


class Background:
    """Work that goes on while its caller produces more. Used from one thread at a time."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._stop = _Stop()
        self._failures: list[BaseException] = []

    def start(self, work: Callable[[], object]) -> None:
        """Calls `work` on a thread of its own."""

        def run() -> None:
            _current.stop = self._stop
            try:
                work()
            except BaseException as failure:
                self._failures.append(failure)
                self._stop.set()

        thread = threading.Thread(target=run, name="fsio-transfer")
        try:
            thread.start()
        except RuntimeError:  # Out of threads, or the interpreter is exiting.
            work()
        else:
            self._threads.append(thread)

    def wait(self, leaving: int = 0) -> None:
        """Waits until only the `leaving` newest may still run, and raises the first failure."""
        while len(self._threads) > leaving:
            self._threads[0].join()
            del self._threads[0]
        if self._failures:
            raise self._failures[0]

    def cancel(self) -> None:
        """Stops the work, and waits for it."""
        self._stop.set()
        for thread in self._threads:
            if thread is not threading.current_thread():  # A finalizer runs on any thread.
                thread.join()


def check_cancelled() -> None:
    """Raises `CancelledError` if the transfer that this thread works for has been stopped."""
    stop = getattr(_current, "stop", None)
    if stop is not None and stop.is_set():
        raise CancelledError("the transfer was stopped")


@contextlib.contextmanager
def uncancellable() -> Iterator[None]:
    """Lets a thread clean up after the transfer that it works for has been stopped."""
    stop, _current.stop = getattr(_current, "stop", None), None
    try:
        yield
    finally:
        _current.stop = stop


def sleep(seconds: float) -> None:
    """Waits, but no longer than the transfer that this thread works for goes on."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, _POLL_SECONDS))
        check_cancelled()
