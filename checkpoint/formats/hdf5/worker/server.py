"""The worker's main program."""

import contextlib
import gc
import json
import os
import re
import signal
import sys

from .channel import Channel, Json, RefusedError
from .limits import allow, limit_memory, set_clock
from .parent_file import ParentFile
from .session import NEWER_MESSAGE, Session

_BEYOND_LIBHDF5 = re.compile(
    "driver should be used|already open for write|bad superblock version|conversion path"
)


class Server:
    """Answers requests until the parent goes. The last file stays open, as more may be asked."""

    def __init__(self, parent: Channel) -> None:
        self._parent = parent
        self._sessions: dict[str, Session] = {}

    def run(self) -> None:
        self._parent.send(b"ready")
        while True:
            self._reply(json.loads(self._parent.receive()))
            gc.collect()  # Between requests, where a pause cannot be taken for a loop.

    def _reply(self, request: Json) -> None:
        limit_memory(request["memory"])
        try:
            answer, data = getattr(self._session(request), request["ask"])(*request["arguments"])
            set_clock(0)
            frames = [b"A" + json.dumps(answer).encode(), data]
        except Exception as error:  # h5py reports damage as nearly every built-in exception.
            set_clock(0)
            self._sessions.clear()
            frames = [b"E" + json.dumps(_failure(error)).encode()]
        for frame in frames:
            self._parent.send(frame)

    def _session(self, request: Json) -> Session:
        if request["token"] not in self._sessions:
            self._sessions.clear()
            allow()
            self._sessions[request["token"]] = Session(ParentFile(self._parent, request["size"]))
        allow(request["work"])
        return self._sessions[request["token"]]


def _failure(error: Exception) -> tuple[str, ...]:
    if isinstance(error, RefusedError):
        return error.args
    if isinstance(error, MemoryError) or "memory allocation failed" in str(error):
        return "free_bytes", "the memory that libhdf5 asks for"
    if _BEYOND_LIBHDF5.search(str(error)) or NEWER_MESSAGE.search(str(error)):
        return "unsupported", f"libhdf5 cannot read this file: {error}"
    return "damaged", str(error)[:300]


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    if sys.platform != "win32":
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
    gc.disable()
    gc.freeze()
    with contextlib.suppress(EOFError, OSError):
        Server(Channel(sys.stdin.buffer, sys.stdout.buffer)).run()
    os._exit(0)  # libhdf5's own clean-up would call back into an interpreter that has gone.
