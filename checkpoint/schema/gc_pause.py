"""Keeps Python's cycle collector out of work that makes many objects and no garbage.

It raises the collector's threshold, and so leaves `gc.enable` and `gc.disable` to the program.
Only a caller that found the usual threshold puts it back, so overlapping pauses need no lock.
"""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator

_OUT_OF_REACH = 2**31 - 2
_usual = gc.get_threshold()[0]


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Searching a long table's entries for cycles would take as long as making them."""
    global _usual
    found = gc.get_threshold()[0]
    if found == _OUT_OF_REACH:
        yield
        return
    _usual = found
    try:
        gc.set_threshold(_OUT_OF_REACH)
        yield
    finally:
        _resume()


def _resume() -> None:
    if gc.get_threshold()[0] == _OUT_OF_REACH:  # Or else the program has set its own meanwhile.
        gc.set_threshold(_usual)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_resume)  # The thread that paused is not in the child.
