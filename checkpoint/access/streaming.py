"""Brings tensors, a stretch at a time, to leaves that are on a device or of another type."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fsio.checkpoint.access.reader import Reader
from fsio.checkpoint.schema import boxes, dtypes
from fsio.checkpoint.schema.audit import Audit
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer import casts
from fsio.checkpoint.transfer.sinks import Inlet, Sink, SinkTransfer
from fsio.plugin import MIB


class ArrayInlet(Inlet):
    """An array on the host."""

    def __init__(self, array: Array) -> None:
        self.tensor = array

    def put(self, box: Box, values: Array) -> None:
        boxes.view(self.tensor, box)[...] = values


class Streams:
    """The inlets of one transfer. `add` them all, then run it inside `flowing`."""

    def __init__(self, reader: Reader, transfer: SinkTransfer) -> None:
        self._reader = reader
        self._transfer = transfer
        self._audit = Audit(reader.rule_book) if reader.policy.rules else None
        self._names: list[str] = []
        self._inlets: list[Inlet] = []

    def add(
        self,
        names: list[str],
        inlet: Inlet,
        box: Box | None = None,
        dtype: np.dtype[Any] | None = None,
    ) -> None:
        """Asks for a box of the tensor that has those names, checked as it is cast to `dtype`."""
        stored, audit = self._reader.table.tensors[names[0]], self._audit
        new: DType = stored.dtype if dtype is None else dtypes.for_reading(dtype)

        def put(place: Box, values: Array) -> None:
            if audit:
                audit.examine(names, np.ravel(values))
            if new is not stored.dtype:
                flat = casts.cast(names[0], np.ravel(values), stored.dtype, new)
                values = flat.reshape(values.shape)
            inlet.put(place, values)

        self._names += names
        self._inlets.append(inlet)
        shape = stored.shape if box is None else boxes.shape_of(box)
        self._transfer.fill(stored, Sink(put, boxes.whole(shape)), box)

    @contextlib.contextmanager
    def flowing(self) -> Iterator[None]:
        """However the transfer ends, no copy outlasts it."""
        try:
            yield
        finally:
            for inlet in self._inlets:
                inlet.wait()
        if self._audit:
            self._audit.enforce(self._names, self._reader.uri, positions=False)


def have_equal_bits(reader: Reader, first: str, second: str) -> bool:
    """Compares two stored tensors of one shape in bounded memory."""
    a, b = reader.table.tensors[first], reader.table.tensors[second]
    if a is b or a.dtype is not b.dtype:
        return a is b
    if (
        type(a) is type(b) is Range
        and a.crc is not None
        and (a.crc, a.checksum) == (b.crc, b.checksum)
    ):
        return True
    x, y = reader.sources([first, second]).values()
    count = math.prod(a.shape)
    stretches = [(start, min(start + MIB, count)) for start in range(0, count, MIB)]
    # To the end, where damage shows: it must not be taken for a difference.
    return all([x.read(*span).tobytes() == y.read(*span).tobytes() for span in stretches])  # noqa: C419
