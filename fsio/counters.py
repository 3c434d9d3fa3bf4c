"""Running totals of the work done for each scheme."""

import os
import threading
from typing import Literal, get_args

Name = Literal["requests", "bytes_read", "bytes_written", "retries", "buffer_hits"]


class Counters:
    """The totals of one scheme. Safe across threads."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Starts again from zero."""
        self._lock = threading.Lock()
        self.totals: dict[str, int] = dict.fromkeys(get_args(Name), 0)

    def add(self, name: Name, amount: int = 1) -> None:
        """Raises one total."""
        with self._lock:
            self.totals[name] += amount


_by_scheme: dict[str, Counters] = {}


def of(scheme: str) -> Counters:
    """Returns the totals of `scheme`."""
    return _by_scheme.setdefault(scheme, Counters())


def metrics() -> dict[str, dict[str, int]]:
    """Returns a copy of this process's totals, for each scheme that it has used.

    They are `requests`, `bytes_read`, `bytes_written`, `retries` and `buffer_hits`.
    """
    return {scheme: dict(counters.totals) for scheme, counters in sorted(_by_scheme.items())}


def _reset_all() -> None:
    for counters in _by_scheme.values():
        counters.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
