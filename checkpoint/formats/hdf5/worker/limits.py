"""The worker's time and memory. Windows limits neither.

Nothing but a clock can see a loop inside libhdf5, so the system kills the process if one small step
computes for far too long. Time is counted in starts, the CPU time that this process took to start,
so it stretches with whatever slows the process down.
"""

import contextlib
import functools
import mmap
import os
import signal
import sys
import time

BLOCK = 32 * 1024

_STARTS_PER_STEP = 2  # An honest step takes a thousandth of that.
_BYTES_PER_START = 256 * 1024  # The slowest filters and conversions are ten times as fast.
_SPARE_MEMORY = 16 << 20

_reached: set[int] = set()


@functools.cache
def _start_seconds() -> float:
    return max(time.process_time(), 0.1)


def set_clock(seconds: float) -> float:
    """Ends this process after that much CPU time, or never for 0. Returns what had been left."""
    return 0.0 if sys.platform == "win32" else signal.setitimer(signal.ITIMER_PROF, seconds)[0]


def allow(size: int = 0) -> None:
    """Makes sure of the memory and the time for one step that handles `size` bytes."""
    try:  # If libhdf5 itself ran out, it might crash or report damage.
        mmap.mmap(-1, _SPARE_MEMORY + 4 * size, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise MemoryError from None
    _reached.clear()
    set_clock(_start_seconds() * (_STARTS_PER_STEP + size / _BYTES_PER_START))


def note_progress(blocks: range) -> None:
    """A step earns time to parse each block of the file that it reaches for the first time."""
    if fresh := len(set(blocks) - _reached):
        _reached.update(blocks)
        set_clock(set_clock(0) + _start_seconds() * fresh * BLOCK / _BYTES_PER_START)


def limit_memory(extra: int) -> None:
    """Allows that much more than the process had at its start. Also forbids a core dump."""
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_DATA: _first_data_size() + extra}
        for kind, value in limits.items():
            with contextlib.suppress(ValueError, OSError, OverflowError):
                resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


@functools.cache
def _first_data_size() -> int:
    with contextlib.suppress(OSError), open("/proc/self/statm") as pages:
        return int(pages.read().split()[5]) * os.sysconf("SC_PAGE_SIZE")
    return 1 << 30
