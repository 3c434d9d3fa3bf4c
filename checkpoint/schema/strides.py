"""Where the elements of an array lie in a flat storage."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Shape


class Strides(NamedTuple):
    """The element at `index` is number `offset + sum(index * steps)`. No step is negative."""

    offset: int
    shape: Shape
    steps: Shape

    @classmethod
    def row_major(cls, shape: Shape) -> "Strides":
        return cls(0, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @classmethod
    def column_major(cls, shape: Shape) -> "Strides":
        return cls(0, shape, tuple(math.prod(shape[:axis]) for axis in range(len(shape))))

    @property
    def reaches(self) -> list[int]:
        """How far each axis leads."""
        return [(size - 1) * step for size, step in zip(self.shape, self.steps, strict=True)]

    @property
    def stop(self) -> int:
        """One past the last element, if there are any."""
        return self.offset + sum(self.reaches) + 1

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in the storage. Those that lead nowhere come first."""
        reaches = self.reaches
        return sorted(range(len(reaches)), key=lambda a: (reaches[a] > 0, -self.steps[a]))

    def permutes(self, count: int) -> bool:
        """Whether it takes each of `count` elements just once."""
        shape = tuple(self.shape[axis] for axis in self.order)
        dense = Strides.row_major(shape).reaches
        return math.prod(shape) == count and dense == [self.reaches[a] for a in self.order]

    def sliced(self, box: Box) -> "Strides":
        """Returns the strides of the elements in `box`."""
        axes = list(zip(box, self.steps, strict=True))
        offset = self.offset + sum(span.start * step for span, step in axes)
        steps = tuple(span.step * step if len(span) > 1 else 0 for span, step in axes)
        return Strides(offset, boxes.shape_of(box), steps)

    def halves(self) -> Iterator[Box]:
        """Cuts across the axis that leads furthest."""
        reaches, whole = self.reaches, boxes.whole(self.shape)
        axis = reaches.index(max(reaches))
        middle = self.shape[axis] // 2
        for half in whole[axis][:middle], whole[axis][middle:]:
            yield *whole[:axis], half, *whole[axis + 1 :]

    def units(self, length: int) -> set[int]:
        """Cuts the storage into units of that length, and returns those that hold an element."""
        reaches, reach = self.reaches, 0
        for axis in reversed(self.order):
            if reaches[axis] and self.steps[axis] - reach > length:  # A unit could fit in the gap.
                return set().union(*(self.sliced(half).units(length) for half in self.halves()))
            reach += reaches[axis]
        return set(range(self.offset // length, (self.stop - 1) // length + 1))
