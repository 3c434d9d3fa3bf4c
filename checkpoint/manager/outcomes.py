"""Makes the process's exit status tell of a background save whose failure nobody collected."""

import atexit
import contextlib
import os
import sys
import threading
from concurrent import futures
from typing import Any

_STATUS = 120  # What Python gives when its own clean-up fails.
_WATCHER = "fsio-exit"

_uncollected: set[object] = set()
_is_fork = False


class Outcome(futures.Future[None]):
    """The future of a save. Asking it for its result or its exception collects a failure."""

    def __init__(self) -> None:
        super().__init__()
        self._token = object()  # The future itself would keep the save's memory.
        self.set_running_or_notify_cancel()

    def fail(self, failure: BaseException) -> None:
        """Ends the save with `failure`."""
        _uncollected.add(self._token)
        self.set_exception(failure)
        if not threading.main_thread().is_alive():  # The exit handlers may have run.
            _watch_last_flush()
        if _is_fork and (module := sys.modules.get("multiprocessing")) and module.parent_process():
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=_watch_worker, name=_WATCHER, daemon=False).start()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        _uncollected.discard(self._token)
        return failure

    def result(self, timeout: float | None = None) -> None:
        if threading.current_thread().is_alive():  # Python ignores what an exit handler raises.
            self.exception(timeout)
        super().result(timeout)


class _Stderr:
    """An exit handler cannot set the status, but the last flush of a standard stream can.

    That comes after every handler, and the interpreter's clean-up goes on as usual.
    """

    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        if self._stream is not None and not getattr(self._stream, "closed", False):
            self._stream.flush()
        if _uncollected and sys.is_finalizing():
            _uncollected.clear()
            raise OSError("a background save failed")


@atexit.register
def _watch_last_flush() -> None:
    if _uncollected and not isinstance(sys.stderr, _Stderr):
        sys.stderr = _Stderr(sys.stderr)


def _watch_worker() -> None:
    """A forked worker of `multiprocessing` waits for its threads, then leaves by `os._exit`."""
    threading.main_thread().join()
    while others := [t for t in threading.enumerate() if _is_awaited(t)]:
        others[0].join()
    if _uncollected:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(_STATUS)


def _is_awaited(thread: threading.Thread) -> bool:
    return thread.is_alive() and not thread.daemon and thread.name != _WATCHER


def _forget_parent() -> None:
    global _is_fork
    _is_fork = True
    _uncollected.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
