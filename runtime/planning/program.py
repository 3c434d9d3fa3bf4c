"""A flat list of numpy calls on fixed buffers, laid out to reuse memory once it is dead."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.runtime.core.values import owner
from fsio.runtime.planning.stages import Call, is_elementwise, leaves, schedule

CACHE_LINE = 64
# Regions that all began at multiples of a power of two would compete for the same cache sets.
_STAGGER = 5 * CACHE_LINE


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory of one array that a recording saw allocated."""

    nbytes: int
    lane: int | None = None
    """The lane that alone uses it."""


@dataclass(frozen=True, slots=True)
class View:
    """An array, as a place in a buffer."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]


class Program:
    """The calls that turn inputs of certain shapes into outputs. It runs in `nbytes` of memory."""

    def __init__(self, inputs: list[View], recorded: list[Call], outputs: list[Any]) -> None:
        self.inputs = inputs
        self.calls = recorded
        self._outputs = outputs
        layout = _Layout(inputs, recorded, outputs)
        self._offsets, self.nbytes = layout.offsets, layout.nbytes

    def is_worthwhile(self) -> bool:
        """Returns whether the work outweighs copying the inputs in. Reading a few rows does not."""
        copied = sum(view.buffer.nbytes for view in self.inputs)
        produced = sum(view.buffer.nbytes for call in self.calls for view in _views(call.out))
        return copied <= 4 * produced + (1 << 16)

    def constants(self) -> Iterator[Array]:
        """Yields the arrays that the program keeps alive."""
        for item in (*(call.arguments for call in self.calls), self._outputs):
            yield from map(owner, leaves(item, np.ndarray))

    def bind(self, memory: Array) -> Callable[[Sequence[Array]], list[Array]]:
        """Returns the program as a function that works in `memory`, and returns new arrays."""

        offsets = self._offsets  # The function must not keep the program alive.

        @cache
        def array(view: View) -> Array:
            offset = offsets[view.buffer] + view.offset
            return np.ndarray(view.shape, view.dtype, memory, offset, view.strides)

        def resolve(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return type(item)(map(resolve, item))
            return array(item) if isinstance(item, View) else item

        inputs, outputs = resolve(self.inputs), resolve(self._outputs)
        ready = schedule(
            Call(function, resolve(arguments), resolve(out), lane)
            for function, arguments, out, lane in self.calls
        )

        def run(arguments: Sequence[Array]) -> list[Array]:
            for buffer, argument in zip(inputs, arguments, strict=True):
                buffer[...] = argument
            for call in ready:
                call()
            return [np.array(output) for output in outputs]

        return run


def _views(item: Any) -> Iterator[View]:
    return leaves(item, View)


class _Layout:
    """Gives each buffer a region whose size is a power of two: the one most recently vacated."""

    def __init__(self, inputs: list[View], recorded: list[Call], outputs: list[Any]) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.nbytes = 0
        self._occupied: dict[Buffer, int] = {}
        self._vacant: defaultdict[tuple[int | None, int], list[int]] = defaultdict(list)
        used = [list(_views((call.arguments, call.out))) for call in recorded]
        last_use = {view.buffer: turn for turn, views in enumerate(used) for view in views}
        last_use |= {view.buffer: len(recorded) for view in _views(outputs)}
        for view in [*inputs, *(view for view in _views(outputs) if not view.buffer.nbytes)]:
            self._place(view.buffer)
        for turn, (call, views) in enumerate(zip(recorded, used, strict=True)):
            dying = dict.fromkeys(v.buffer for v in views if last_use[v.buffer] == turn)
            if donor := self._donor(call, dying):
                self.offsets[call.out.buffer] = self.offsets[donor]
                self._occupied[call.out.buffer] = self._occupied.pop(donor)
            for view in views:
                self._place(view.buffer)
            for buffer in dying:
                if buffer in self._occupied:
                    size = self._occupied.pop(buffer)
                    self._vacant[buffer.lane, size].append(self.offsets[buffer])

    def _donor(self, call: Call, dying: dict[Buffer, None]) -> Buffer | None:
        """Returns the buffer of a dying input that an elementwise call can overwrite as it goes."""
        out = call.out
        if not is_elementwise(call.function) or out.buffer in self.offsets:
            return None
        sources = list(_views(call.arguments))
        for buffer in dying:
            twin = View(buffer, out.offset, out.shape, out.strides, out.dtype)
            on_buffer = {view for view in sources if view.buffer is buffer}
            fits = buffer.nbytes >= out.buffer.nbytes and buffer.lane == out.buffer.lane
            if on_buffer == {twin} and fits:
                return buffer
        return None

    def _place(self, buffer: Buffer) -> None:
        if buffer in self.offsets:
            return
        least = 1 << (max(buffer.nbytes, CACHE_LINE) - 1).bit_length()
        vacant = {size: self._vacant[buffer.lane, size] for size in (least, 2 * least, 4 * least)}
        size = next((size for size in vacant if vacant[size]), least)
        if not vacant[size]:
            vacant[size].append(self.nbytes)
            self.nbytes += size + _STAGGER
        self.offsets[buffer] = vacant[size].pop()
        self._occupied[buffer] = size
