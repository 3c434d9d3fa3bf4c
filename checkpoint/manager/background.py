"""Saves that go on while the caller does."""

import dataclasses
import logging
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any

from fsio import store, uris
from fsio.checkpoint.access import saving
from fsio.checkpoint.formats.common.team import Group, Team
from fsio.checkpoint.manager import forks
from fsio.checkpoint.manager.outcomes import Outcome
from fsio.checkpoint.manager.snapshots import Snapshots
from fsio.errors import printable, redacted
from fsio.progress import Progress
from fsio.uris import UriLike

_log = logging.getLogger("fsio")


class Lane:
    """Runs one save at a time, from one snapshot's worth of memory."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.latest: futures.Future[None] | None = None
        self._snapshots = Snapshots()
        _every_lane.add(self)

    def drain(self) -> None:
        """Waits for the save in flight, whose outcome stays in its future."""
        if self.latest is not None:
            futures.wait([self.latest])

    def snapshot(self, save: saving.Prepared) -> saving.Prepared:
        """Returns the same save of a copy of the tensors. The lane must be drained."""
        tensors = self._snapshots.take(save.contents.tensors)
        return save._replace(contents=dataclasses.replace(save.contents, tensors=tensors))

    def start(self, uri: str, write: Callable[[], None]) -> futures.Future[None]:
        """Calls `write` on a thread that a normal exit waits for. The lane must be drained."""
        future = Outcome()
        claim = threading.Lock()

        def run() -> None:
            if not claim.acquire(blocking=False):
                return
            try:
                write()
            except BaseException as failure:
                # Nobody may ever ask the future, and an exit handler is too late for a killed job.
                _log.error(
                    "The background save of %s failed: %s", printable(redacted(uri)), failure
                )
                future.fail(failure)
            else:
                future.set_result(None)

        # Ctrl-C can come while the thread starts. The save must then be on record, or never run.
        try:
            self.latest = future
            if not _start_thread(run):
                run()
        except BaseException:
            if claim.acquire(blocking=False):
                self.latest = None
            raise
        return future


_every_lane: weakref.WeakSet[Lane] = weakref.WeakSet()
_shared_lane = Lane()


def _after_fork() -> None:
    """The child has no thread to finish a save in flight."""
    for lane in _every_lane:
        lane.lock, lane.latest = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
forks.guard()


def _start_thread(run: Callable[[], None]) -> bool:
    if not threading.main_thread().is_alive():  # The interpreter is exiting, and may not wait.
        return False
    try:
        threading.Thread(target=run, name="fsio-save", daemon=False).start()
    except RuntimeError:
        return False
    return True


def resolved_now(uri: UriLike) -> str:
    """Finds a URI's folder and its plugin, which may be out of reach when a save gets to them."""
    store.tuning(text := uris.anchored(uris.expanded(uri)))
    return text


def save_async(
    uri: UriLike,
    tree: object,
    format: str | None = None,
    overwrite: bool = False,
    metadata: Mapping[str, Any] | None = None,
    group: Group | None = None,
    *,
    copy: bool = True,
    max_shard_size: int | None = None,
    progress: Progress | None = None,
) -> futures.Future[None]:
    """Starts `save`, and returns as soon as `tree` may be changed again.

    A tree that cannot be stored is refused at once. Any later failure is logged, and raised by the
    future's `result`. If nobody asks the future, it makes the process exit with status 120. Saves
    run in order: this first waits for the one before. A normal exit waits for the last.

    With `copy=False` no snapshot is taken, and the arrays must not change until the future is done.
    """
    uri = resolved_now(uri)
    team, lane = Team(group), _shared_lane

    def prepare() -> saving.Prepared:
        ready = saving.prepare(uri, tree, format, metadata, team, max_shard_size)
        ready.format.import_writer()
        return lane.snapshot(ready) if copy else ready

    with lane.lock:
        lane.drain()
        prepared = team.each(prepare)
        return lane.start(uri, lambda: prepared.write(overwrite, progress))
