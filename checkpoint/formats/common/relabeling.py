"""Tensors in formats that lack their type, or cannot share bytes between names.

A type of fixed size keeps its bytes under another label. Strings become bytes, encoded as in a
bundle. The seal records each true type and shape.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Mapping

from fsio import parallel
from fsio.checkpoint.formats.common import seals, strings
from fsio.checkpoint.schema import blocks, dtypes
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer.sources import ArraySource, Source, bytes_source
from fsio.errors import DataLossError, InvalidArgumentError

Carrier = Callable[[DType, Shape], tuple[DType, Shape]]
"""Gives the type and shape under which a format stores a tensor of a fixed-size type."""

_BYTE = dtypes.BY_NAME["uint8"]
_decode_strings = functools.partial(strings.decode_strings, None)


def check_names(names: Iterable[str]) -> None:
    """Refuses a name that UTF-8 cannot hold."""
    try:
        for name in itertools.filterfalse(str.isascii, names):
            name.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"the name {error.object!r} is not valid Unicode") from None


def untied(tensors: Mapping[str, Source]) -> dict[str, Source]:
    """Returns the tensors such that tied ones can each be written in full, in this order."""
    found = dict(tensors)
    if len(set(found.values())) < len(found):
        previous: dict[Source, _Turn] = {}
        for name, source in tensors.items():
            if not isinstance(source, ArraySource) and source.size:
                found[name] = previous[source] = _Turn(source, previous.get(source))
    return found


class _Turn(Source):
    """One of several passes over a source. Each waits for the one before, as they must not mix."""

    def __init__(self, source: Source, previous: "_Turn | None") -> None:
        super().__init__(source.dtype, source.shape)
        self._source = source
        self._previous = previous
        self._unread = math.prod(source.shape)
        self._lock = threading.Lock()
        self._done = threading.Event()

    def read(self, start: int, stop: int) -> Array:
        while self._previous and not self._previous._done.wait(0.05):
            parallel.check_cancelled()
        flat = self._source.read(start, stop)
        with self._lock:
            self._unread -= stop - start
            if not self._unread:
                self._done.set()
        return flat


class Float4Pairs(Source):
    """The bytes of a float4 tensor, with two values in each."""

    def __init__(self, source: Source) -> None:
        super().__init__(_BYTE, (source.size // 2,))
        self._source = source

    def read(self, start: int, stop: int) -> Array:
        return blocks.pack_float4(self._source.read(2 * start, 2 * stop))


def string_bytes(array: Array) -> Source:
    """Returns the bytes that carry an array of strings."""
    return bytes_source(strings.encode_strings(array)[0])


def label(source: Source) -> tuple[str, Shape]:
    """Returns what the seal records of a carried tensor."""
    return source.dtype.name, source.shape


def relabel(stored: Range, label: object) -> None:
    """Gives a carrier its true type and shape. Validation then checks that its size fits."""
    match label:
        case [str(name), list(shape)] if name in dtypes.BY_NAME and set(map(type, shape)) <= {int}:
            stored.dtype, stored.shape = dtypes.BY_NAME[name], tuple(shape)
            stored.decode = None if stored.dtype.itemsize else _decode_strings
        case _:
            raise DataLossError("fsio's record of a tensor's type is malformed")


def relabel_all(tensors: Mapping[str, Range], labels: object, carrier: Carrier) -> None:
    """Applies `relabel` by name, to tensors that are stored as fsio would carry their label."""
    if not isinstance(labels, dict) or labels.keys() - tensors.keys():
        raise DataLossError("fsio's record of types does not match the file's tensors")
    for name, label in labels.items():
        stored = tensors[name]
        shown = stored.dtype, stored.shape
        relabel(stored, label)
        claimed = stored.dtype, stored.shape
        if shown != (carrier(*claimed) if stored.dtype.itemsize else (_BYTE, (stored.size,))):
            raise seals.forged(f"other programs see {name!r} as {shown[0]} of shape {shown[1]}")
