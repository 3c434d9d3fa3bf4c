"""Numbers as short text and small pictures."""

import time
from collections.abc import Sequence
from functools import lru_cache

_EIGHTHS = " ▏▎▍▌▋▊▉"
_LEVELS = " ▁▂▃▄▅▆▇█"


@lru_cache(4096)
def size(nbytes: float) -> str:
    """Returns bytes in binary units, to about three digits."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):  # noqa: B007
        if nbytes < 1024:
            break
        nbytes /= 1024
    return f"{nbytes:.{0 if unit == 'B' or nbytes >= 99.95 else 1}f} {unit}"


def counted(count: int, noun: str) -> str:
    """Returns "1 tensor" or "1,024 tensors"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def first(items: list[str], most: int) -> list[str]:
    """Returns at most `most` items, the last of which counts those left out."""
    if len(items) <= most:
        return items
    return [*items[: most - 1], f"and {len(items) - most + 1:,} more (see --json)"]


def number(value: float | None, digits: int = 3) -> str:
    """Returns a float to a few digits, an integer in full, and nothing for None."""
    if value is None:
        return ""
    if isinstance(value, int):
        return str(value)
    return f"{value:.0f}" if 10**digits - 1 <= abs(value) < 1e6 else f"{value:.{digits}g}"


def share(part: int, whole: int) -> str:
    """Returns a percentage that says 0% and 100% only when that is exact."""
    if part in (0, whole):
        return "100%" if part else "0%"
    percent = round(100 * part / whole)
    return "<1%" if percent < 1 else ">99%" if percent > 99 else f"{percent}%"


@lru_cache(4096)
def shape(dimensions: Sequence[int | None] | None) -> str:
    """Returns a shape, with "?" for what is unknown."""
    if dimensions is None:
        return "any shape"
    return f"[{', '.join('?' if n is None or n < 0 else str(n) for n in dimensions)}]"


def moment(seconds: float | None) -> str:
    """Returns a time since the epoch in the local zone, or nothing if the store has none."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds)) if seconds else ""


@lru_cache(4096)
def bar(part: float, whole: float, width: int) -> str:
    """Returns a bar that is `width` long for the whole, and empty only for nothing."""
    full, rest = divmod(max(round(8 * width * part / whole), 1) if part else 0, 8)
    return ("█" * full + _EIGHTHS[rest]).rstrip()


def sparkline(counts: Sequence[int]) -> str:
    """Returns a histogram on one line, with a gap only where a bin is empty."""
    tallest = max(counts)
    return "".join([_LEVELS[-(-8 * count // tallest)] for count in counts])
