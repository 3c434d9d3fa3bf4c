"""Writes of any kind that go on in the background, with a background save's promises."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures

from fsio.checkpoint.manager.background import Lane, resolved_now
from fsio.uris import UriLike


class WriteQueue:
    """Runs jobs in the background, in order. Use it from one thread at a time.

    A normal exit waits for them. A failure is logged, drops the jobs behind it, and is raised by
    the next `submit` or `wait`. If neither comes, the process exits with status 120.
    """

    def __init__(self) -> None:
        self._lanes: deque[Lane] = deque()
        self._has_failed = threading.Event()

    def submit(self, uri: UriLike, job: Callable[[], object]) -> futures.Future[None]:
        """Calls `job`, which works on `uri`, once the earlier jobs have succeeded."""
        self.wait(leaving=len(self._lanes))
        earlier, lane = list(self._lanes)[-1:], Lane()

        def run() -> None:
            if earlier:
                earlier.pop().drain()
            try:
                if not self._has_failed.is_set():
                    job()
            except BaseException:
                self._has_failed.set()
                raise

        self._lanes.append(lane)
        return lane.start(resolved_now(uri), run)

    def wait(self, leaving: int = 0) -> None:
        """Waits until only the `leaving` newest jobs may be unfinished."""
        while self._lanes:
            oldest = self._lanes[0].latest
            is_due = len(self._lanes) > leaving or self._has_failed.is_set()
            if oldest is not None and (is_due or oldest.done()):
                if failure := oldest.exception():
                    self._lanes[-1].drain()
                    self._lanes.clear()
                    self._has_failed.clear()
                    raise failure
            elif oldest is not None:
                return
            self._lanes.popleft()
        self._has_failed.clear()  # A forked child inherits no failure.
