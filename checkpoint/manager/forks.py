"""Holds a fork back while a thread of ours has a lock that the child would wait on for ever.

Locks of our own are made anew in the child. Those of the interpreter cannot be: the lock of each
module that is being imported, and before Python 3.12 that of each `cached_property`.
"""

import _imp
import os
import sys
import threading
import time
import traceback

_POLL_SECONDS = 0.001
_LONGEST_WAIT_SECONDS = 30  # The import may itself be waiting for the thread that forks.
_LOCK_HOLDERS = ("_find_and_load", "_lock_unlock_module", "cached_property.__get__")


def _is_a_lock_held() -> bool:
    frames, this = sys._current_frames(), threading.current_thread()
    ours = (t.ident for t in threading.enumerate() if t.name.startswith("fsio-") and t is not this)
    stacks = (traceback.walk_stack(frames[ident]) for ident in ours if ident in frames)
    return any(frame.f_code.co_qualname in _LOCK_HOLDERS for stack in stacks for frame, _ in stack)


def _before_fork() -> None:
    """Returns with the interpreter's import lock, so that no other import can start."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    _imp.acquire_lock()
    while _is_a_lock_held() and time.monotonic() < deadline:
        _imp.release_lock()
        try:
            time.sleep(_POLL_SECONDS)
        finally:
            _imp.acquire_lock()


def guard() -> None:
    """Makes every later fork wait. Call it once."""
    if hasattr(os, "register_at_fork"):
        release = _imp.release_lock
        os.register_at_fork(before=_before_fork, after_in_parent=release, after_in_child=release)
