"""Reads into what is not an array on the host, such as a GPU's tensor, in bounded memory."""

import abc
import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.table import Range, Sliced, Stored
from fsio.checkpoint.transfer import stream
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.read import Transfer
from fsio.checkpoint.transfer.sources import Source
from fsio.plugin import MIB
from fsio.progress import Progress

_STRETCH = 4 * MIB

Put = Callable[[Box, Array], None]
"""Takes the values of a box, on any thread. The array is the caller's again once it returns."""


class Inlet(abc.ABC):
    """A tensor that is filled a box at a time."""

    tensor: Any
    """It holds the values once all have been put, and `wait` has returned."""

    @abc.abstractmethod
    def put(self, box: Box, values: Array) -> None:
        """As `Put`. The values may still be on their way when it returns."""

    def wait(self) -> None:  # noqa: B027
        """Returns once all that was put has arrived."""


class Sink:
    """Stands for an array that can only be cut with `boxes.view`, and assigned to."""

    flags = SimpleNamespace(c_contiguous=False)

    def __init__(self, put: Put, box: Box) -> None:
        self._put, self._box = put, box
        self.size = math.prod(boxes.shape_of(box))

    def __getitem__(self, index: tuple[Any, ...]) -> "Sink":
        return Sink(
            self._put, tuple(span[cut] for span, cut in zip(self._box, index, strict=False))
        )

    def __setitem__(self, _: object, values: Array) -> None:
        self._put(self._box, np.asarray(values))


class SinkTransfer(Transfer):
    """Also fills sinks: from a range as it would an array, and from other forms as a stream."""

    def __init__(self, files: FileSet, mmap: bool = False, progress: Progress | None = None):
        super().__init__(files, mmap, progress)
        self._streamed: dict[Stored, list[tuple[Box, Any]]] = {}

    def fill(self, stored: Stored, out: Any, box: Box | None = None) -> None:
        if type(out) is not Sink or isinstance(stored, Range | Sliced):
            super().fill(stored, out, box)
        elif out.size:
            self._streamed.setdefault(stored, []).append((box or boxes.whole(stored.shape), out))

    def run(self) -> dict[Stored, Array]:
        for stored, source in stream.sources(self._files, self._streamed).items():
            count, step = math.prod(source.shape), _STRETCH // source.dtype.itemsize
            for start in range(0, count, step):
                stop = min(start + step, count)
                pour = partial(_pour, source, start, stop, self._streamed[stored])
                self._add(pour, (stop - start) * source.dtype.itemsize)
        return super().run()


def _pour(source: Source, start: int, stop: int, targets: list[tuple[Box, Any]]) -> None:
    for block, part in boxes.split(source.read(start, stop), source.shape, start):
        for box, out in targets:
            if common := boxes.overlap(box, block):
                boxes.view(out, common[0])[...] = boxes.view(part, common[1])
