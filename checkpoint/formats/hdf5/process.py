"""Asks `worker` about a file, and serves it the file's bytes from any scheme."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from fsio.checkpoint.schema.policy import Policy
from fsio.errors import (
    DataLossError,
    Error,
    FailedPreconditionError,
    PermissionDeniedError,
    UnimplementedError,
)
from fsio.plugin import MIB

ReadSpans = Callable[[Sequence[tuple[int, int]]], list[bytes]]

_SCRIPT = os.path.join(os.path.dirname(__file__), "worker.py")
_SETTINGS = {"HDF5_PLUGIN_PRELOAD": "::", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_BASE_MEMORY = 128 * MIB
_MOST_IDLE = 2


class _Worker:
    def __init__(self) -> None:
        import_path = os.pathsep.join(entry for entry in sys.path if os.path.isabs(entry))
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", _SCRIPT],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | _SETTINGS | {"PYTHONPATH": import_path},
            )
        except OSError as error:
            raise _cannot_start(str(error)) from None
        try:
            from fsio.checkpoint.formats.hdf5.worker import Channel  # Slow, so while it starts.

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

    def ask(self, name: str, *arguments: object, memory: int = 0) -> tuple[Any, bytes]:
        """Calls a method of the worker's `Session`, allowing it that much more `memory`."""
        memory += _BASE_MEMORY + self._policy.free_bytes + 16 * self.size
        request = {"token": self._token, "size": self.size, "memory": memory}
        with self._lock:
            worker = _borrow()
            try:
                reply, data = self._converse(
                    worker, request | {"ask": name, "arguments": arguments}
                )
            except BaseException:
                worker.stop()
                raise
            if len(_idle) < _MOST_IDLE:
                _idle.append(worker)
            else:
                worker.stop()
        if data is None:
            raise self._refusal(*reply)
        return reply, data

    def _converse(self, worker: _Worker, request: dict[str, object]) -> tuple[Any, bytes | None]:
        channel = worker.channel
        try:
            channel.send(json.dumps(request).encode())
            while (frame := channel.receive()).startswith(b"R"):
                spans = [(offset, size) for offset, size in json.loads(frame[1:])]
                if not all(0 <= offset <= offset + size <= self.size for offset, size in spans):
                    raise ValueError
                for content in self._read_spans(spans):
                    channel.send(content)
            return json.loads(frame[1:]), channel.receive() if frame[:1] == b"A" else None
        except Error:
            raise
        except (EOFError, OSError, ValueError):
            message = "the file is damaged: it made libhdf5 crash or loop, in a process of its own"
            raise DataLossError(message, self.uri) from None

    def _refusal(self, kind: str, message: str) -> Error:
        if kind in ("max_depth", "max_name_length", "free_bytes"):
            return self._policy.exceeded(kind, message, self.uri)
        if kind == "forbidden":
            return PermissionDeniedError(f"refused: {message}", self.uri)
        if kind == "unsupported":
            return UnimplementedError(message, self.uri)
        return DataLossError(f"this HDF5 file is damaged: {message}", self.uri)
