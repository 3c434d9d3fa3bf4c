"""An array's values as text or JSON."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fsio.checkpoint.schema import dtypes, numeric
from fsio.checkpoint.schema.dtypes import Array
from fsio.cli import terminal
from fsio.errors import printable

_MOST_IN_FULL = 1000
_PIPED_WIDTH = 100


def plain(array: Array) -> Array:
    """Returns the same values in one of numpy's own types: bfloat16 becomes float32."""
    dtype = dtypes.from_numpy(array.dtype)
    is_numpys = array.dtype.type.__module__ == "numpy"
    return array if dtype is None or is_numpys else numeric.computable(array, dtype)


def lines(array: Array, in_full: bool = False) -> list[str]:
    """Returns the values as numpy prints them. Strings are quoted, with escapes spelled out."""
    if not array.ndim and array.dtype != object:
        return [printable(str(plain(array)[()]))]
    width = terminal.width()
    longest = None if in_full or width is None else 4 * width

    def quoted(item: Any) -> str:
        return repr(_text(item[:longest])) + "…" * (longest is not None and len(item) > longest)

    text = np.array2string(
        plain(array),
        max_line_width=width or _PIPED_WIDTH,
        precision=None if in_full or array.size <= _MOST_IN_FULL else 4,
        threshold=sys.maxsize if in_full else _MOST_IN_FULL,
        formatter={"object": quoted},
    )
    return list(map(printable, text.split("\n")))


def as_json(array: Array) -> object:
    """Returns nested lists. A complex number is a pair, and a byte that is not UTF-8 an escape."""
    if not array.size:  # Its other sizes may be enormous.
        return []
    if dtypes.from_numpy(array.dtype) is None:  # Dates and records.
        return _each(str, array)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1).tolist()
    if array.dtype.kind == "O":
        return _each(_text, array)
    return plain(array).tolist()


def _each(spell: Callable[[Any], str], array: Array) -> object:
    return np.array(list(map(spell, array.flat)), object).reshape(array.shape).tolist()


def _text(item: bytes) -> str:
    return item.decode(errors="backslashreplace")
