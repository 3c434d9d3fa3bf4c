"""Watches one run of a block, and notes the numpy calls that depend on its inputs' values.

Everything else follows from the inputs' shapes, so it is left out: arithmetic on shapes, loop
counters, views and tensor lists. Whatever might have gone another way on other values, such as a
branch or the shape of a result, is checked again when the calls are repeated.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.runtime.core import calls
from fsio.runtime.core.traits import unbudgeted
from fsio.runtime.core.values import Opaque, VariableCell, owner
from fsio.runtime.planning.executor import Executor
from fsio.runtime.planning.program import Buffer, Program, View
from fsio.runtime.planning.stages import Call, Elementwise, join, leaves
from fsio.runtime.planning.steps import Block, Slot, Step

MAX_CALLS = 100_000
_SMALL = 1 << 16
_FEW = 1 << 13
_MAX_BROADCASTS = 16
_ARITHMETIC = (np.add, np.subtract, np.multiply)
_MAX_CONSTANT_BYTES = 256 << 20


class DivergedError(Exception):
    """The new inputs do not take the path that was recorded."""


class Recorder(Executor):
    """Runs a block as usual, and keeps the calls to repeat. Some runs cannot be followed."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Call] = []
        self._buffers: dict[int, tuple[weakref.ref[Array], Buffer, int]] = {}
        self._broadcasts: dict[Hashable, Array] = {}
        self._constant_bytes = 0
        self._following = True
        self._lane: int | None = None

    def record(
        self, block: Block, slots: Sequence[Slot], inputs: Sequence[Array]
    ) -> tuple[list[Any], Program | None]:
        """Returns the results of a block that reads `slots`, and the program if there is one."""
        copies = [self._tracked_copy(value) for value in inputs]
        views = self._describe(copies)
        self.values.update(zip(slots, copies, strict=True))
        results = self.run(block, ())
        if not self._following or any(isinstance(value, Opaque) for value in results):
            return results, None
        return results, Program(views, self._calls, self._describe(results))

    def apply(self, step: Step, inputs: list[Any]) -> Sequence[Any]:
        if len(self._calls) > MAX_CALLS or self._constant_bytes > _MAX_CONSTANT_BYTES:
            self._following = False
        if not self._following:
            return super().apply(step, inputs)
        varying = [index for index, value in enumerate(inputs) if self._varies(value)]
        allowed = range(len(inputs))[step.traits.replays]
        is_transparent = all(index in allowed for index in varying)
        if step.traits.container:
            self._following = is_transparent
            return self._listen(step, inputs)
        if any(isinstance(x, Opaque) and not isinstance(x, VariableCell) for x in inputs):
            self._following = False
        if not varying or step.traits.measures:
            outputs = super().apply(step, inputs)
            self._constant_bytes += sum(value.nbytes for value in outputs)
            return outputs
        if is_transparent:
            start = len(self._calls)
            outputs = self._listen(step, inputs)
            if all(map(self._varies, outputs)):
                return outputs
            del self._calls[start:]
        return self._record_whole(step, inputs)

    def decide(self, step: Step, predicate: Any) -> int:
        answer = super().decide(step, predicate)
        if self._varies(predicate):
            check = partial(_expect, step.kernel, answer)
            self._calls.append(Call(check, self._describe([predicate]), []))
        return answer

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        token = calls.listener.set(self)
        try:
            yield
        finally:
            calls.listener.reset(token)

    def _listen(self, step: Step, inputs: list[Any]) -> Sequence[Any]:
        with self.between_steps():
            return super().apply(step, inputs)

    def _record_whole(self, step: Step, inputs: list[Any]) -> Sequence[Any]:
        outputs = super().apply(step, inputs)
        if any(isinstance(value, Opaque) or value.dtype.hasobject for value in outputs):
            self._following = False
            return outputs
        outputs = [self._tracked_copy(value) for value in outputs]
        ufunc = step.traits.ufunc
        if ufunc and (ufunc is not np.divide or outputs[0].dtype.kind == "f"):
            self.called(ufunc, tuple(inputs), outputs[0], is_new=False)
        else:
            is_small = all(value.nbytes < _SMALL for value in (*inputs, *outputs))
            kernel = unbudgeted(step.kernel) if is_small else step.kernel
            kind = Elementwise if step.traits.elementwise else partial
            refill = kind(_refill, kernel, step.returns_sequence)
            self._calls.append(Call(refill, self._describe(inputs), self._describe(outputs)))
        return outputs

    def allocated(self, array: Array) -> None:
        """Takes a new array as one of the program's buffers."""
        root = owner(array)
        self._following &= not root.dtype.hasobject
        buffer = Buffer(root.nbytes, self._lane)
        self._buffers[id(root)] = weakref.ref(root), buffer, root.ctypes.data

    def called(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], out: Array, is_new: bool
    ) -> None:
        """Keeps a call, unless it made a constant out of constants."""
        if self._varies(arguments):
            if is_new:
                self.allocated(out)
            self._following &= self._varies(out)
        if self._varies(out):
            if function in _ARITHMETIC and out.size <= _FEW and out.flags.c_contiguous:
                arguments = tuple(self._in_full(x, out.shape) for x in arguments)
            described = self._describe(arguments), self._describe(out)
            self._calls.append(Call(function, *described, self._lane))

    def _in_full(self, x: Any, shape: Shape) -> Any:
        """Broadcasts a constant in advance: on a small array, that takes longer than the sum."""
        if not np.ndim(x) or x.size == math.prod(shape) or self._varies(x):
            return x
        key = x.tobytes(), x.dtype, x.shape, shape
        if key not in self._broadcasts and len(self._broadcasts) < _MAX_BROADCASTS:
            self._broadcasts[key] = np.broadcast_to(x, shape).copy()
        return self._broadcasts.get(key, x)

    def side_by_side(self, jobs: Sequence[Callable[[], object]]) -> None:
        """Keeps each job's calls as a lane, and then a `join` that keeps alive what they share."""
        start = len(self._calls)
        try:
            for lane, job in enumerate(jobs):
                self._lane = lane
                job()
        finally:
            self._lane = None
            views = leaves([(call.arguments, call.out) for call in self._calls[start:]], View)
            shared = {view.buffer: view for view in views if view.buffer.lane is None}
            self._calls.append(Call(join, list(shared.values()), []))

    def _tracked_copy(self, value: Array) -> Array:
        copy = np.array(value)
        self.allocated(copy)
        return copy

    def _buffer_of(self, array: Array) -> tuple[Buffer, int] | None:
        root = owner(array)
        known = self._buffers.get(id(root))
        return known[1:] if known and known[0]() is root else None

    def _varies(self, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(self._varies, value))
        return isinstance(value, np.ndarray) and self._buffer_of(value) is not None

    def _describe(self, value: Any) -> Any:
        """Replaces the arrays that vary by their places, so that the recording holds no data."""
        if isinstance(value, list | tuple):
            return type(value)(map(self._describe, value))
        if isinstance(value, np.ndarray) and (found := self._buffer_of(value)):
            buffer, address = found
            offset = value.ctypes.data - address if value.size else 0
            return View(buffer, offset, value.shape, value.strides, value.dtype)
        return value


def _expect(decide: Callable[[Array], int], answer: int, predicate: Array, out: object) -> None:
    if decide(predicate) != answer:
        raise DivergedError


def _refill(
    kernel: Callable[..., Any], returns_sequence: bool, *inputs: Any, out: list[Array]
) -> None:
    result = kernel(*inputs)
    if out:
        for buffer, value in zip(out, result if returns_sequence else [result], strict=True):
            if np.shape(value) != buffer.shape:
                raise DivergedError
            buffer[...] = value
