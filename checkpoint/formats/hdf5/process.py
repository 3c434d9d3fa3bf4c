"""Asks `worker` about a file, and serves it the file's bytes from any scheme."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from fsio.checkpoint.formats.hdf5.worker.channel import Channel
from fsio.checkpoint.schema.policy import Policy
from fsio.errors import (
    DataLossError,
    Error,
    FailedPreconditionError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnavailableError,
    UnimplementedError,
)
from fsio.plugin import MIB

ReadSpans = Callable[[Sequence[tuple[int, int]]], list[bytes]]

_SETTINGS = {"HDF5_PLUGIN_PRELOAD": "::", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_BASE_MEMORY = 64 * MIB
_MEMORY_PER_STORED_BYTE = 64  # An index of tiny chunks takes this much once it is parsed.
_CRASHES = {"SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL"}
_WINDOWS_CRASHES = 0xC0000000
_MOST_IDLE = 2


class _Worker:
    def __init__(self) -> None:
        import_path = os.pathsep.join([os.path.dirname(__file__), *filter(os.path.isabs, sys.path)])
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "worker.server"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | _SETTINGS | {"PYTHONPATH": import_path},
            )
        except OSError as error:
            raise _cannot_start(str(error)) from None
        try:
            assert self._process.stdout and self._process.stdin
            self.channel = Channel(self._process.stdout, self._process.stdin)
            self.channel.receive()
        except BaseException as error:
            self.stop()
            if isinstance(error, EOFError | OSError | MemoryError | OverflowError):
                raise _cannot_start("it ended, or printed something, as it started") from None
            raise

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        with contextlib.suppress(OSError), self._process:  # This closes the pipes, and waits.
            self._process.kill()

    def cause_of_death(self, uri: str) -> Error:
        """Of all the ways to stop answering, only a crash says anything of the file."""
        self._process.communicate()  # With its input closed, even a live one ends.
        status = self._process.returncode
        cause = {-number: number.name for number in signal.Signals}.get(status, f"status {status}")
        if cause in _CRASHES or status >= _WINDOWS_CRASHES:
            message = "the file is damaged: it made libhdf5 crash, in a process of its own"
            return DataLossError(message, uri)
        if cause == "SIGPROF":
            message = "libhdf5 was stopped for making no progress, as when damage makes it loop"
            return ResourceExhaustedError(f"{message}; try another copy", uri)
        message = f"the process that reads HDF5 files was ended from outside ({cause})"
        return UnavailableError(f"{message}; check that memory is free, and try again", uri)


def _cannot_start(cause: str) -> Error:
    return FailedPreconditionError(f"cannot start the process that reads HDF5 files: {cause}")


_idle: list[_Worker] = []


def _borrow() -> _Worker:
    with contextlib.suppress(IndexError):
        while not (worker := _idle.pop()).is_alive():
            worker.stop()
        return worker
    return _Worker()


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _idle.pop().stop()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle.clear)


class Hdf5File:
    """One untrusted HDF5 file. Safe across threads."""

    def __init__(self, uri: str, size: int, read_spans: ReadSpans, policy: Policy) -> None:
        self.uri = uri
        self.size = size
        self._read_spans = read_spans
        self._policy = policy
        self._token = os.urandom(16).hex()
        self._lock = threading.Lock()

    def ask(self, name: str, *arguments: object, work: int = 0) -> tuple[Any, bytes]:
        """Calls a method of the worker's `Session`, which decodes about `work` bytes."""
        memory = _BASE_MEMORY + self._policy.free_bytes + _MEMORY_PER_STORED_BYTE * self.size
        request = {"token": self._token, "size": self.size, "memory": memory + 6 * work}
        request |= {"work": work, "ask": name, "arguments": arguments}
        with self._lock:
            outcome = self._attempt(_borrow(), request)
            if isinstance(outcome, Error):  # Only what a fresh process repeats is the file's doing.
                outcome = self._attempt(_Worker(), request)
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def _attempt(self, worker: _Worker, request: dict[str, object]) -> tuple[Any, bytes] | Error:
        """Raises a refusal, but returns an error that the state of the worker may have caused."""
        try:
            reply, data = self._converse(worker, request)
        except BaseException as error:
            try:
                if isinstance(error, EOFError | OSError) and not isinstance(error, Error):
                    return worker.cause_of_death(self.uri)
                raise
            finally:
                worker.stop()
        if data is None and reply[0] == "free_bytes":
            worker.stop()
            return self._refusal(*reply)
        if len(_idle) < _MOST_IDLE:
            _idle.append(worker)
        else:
            worker.stop()
        if data is None:
            raise self._refusal(*reply)
        return reply, data

    def _converse(self, worker: _Worker, request: dict[str, object]) -> tuple[Any, bytes | None]:
        channel = worker.channel
        channel.send(json.dumps(request).encode())
        while (frame := channel.receive()).startswith(b"R"):
            spans = [(offset, size) for offset, size in json.loads(frame[1:])]
            if not all(0 <= offset <= offset + size <= self.size for offset, size in spans):
                raise self._refusal("damaged", "it points outside itself")
            for content in self._read_spans(spans):
                channel.send(content)
        return json.loads(frame[1:]), channel.receive() if frame[:1] == b"A" else None

    def _refusal(self, kind: str, message: str) -> Error:
        if kind in ("max_depth", "max_name_length", "free_bytes"):
            return self._policy.exceeded(kind, message, self.uri)
        if kind == "forbidden":
            return PermissionDeniedError(f"refused: {message}", self.uri)
        if kind == "unsupported":
            return UnimplementedError(message, self.uri)
        return DataLossError(f"this HDF5 file is damaged: {message}", self.uri)
