"""Moves a torch tensor's values to and from its device, a few megabytes at a time.

Copies go through a few pinned buffers, on a stream of their own. Each thread of a transfer takes a
buffer for one copy, so the others read, checksum and write meanwhile. A device that has no streams
is copied to directly.
"""

import contextlib
import functools
import queue
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fsio.checkpoint.schema import boxes, dtypes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.sinks import Inlet
from fsio.checkpoint.transfer.sources import Source
from fsio.plugin import MIB

_BUFFERS = 8
_BUFFER_SIZE = 8 * MIB
_STREAM_API = ("Stream", "stream", "current_stream", "device")


def is_on_device(tensor: Any) -> bool:
    """Whether it has values, and the host cannot address them."""
    return not (tensor.is_cpu or tensor.is_meta)


def _backend(device: Any) -> Any:
    """Returns `torch.cuda` or its counterpart, if that has streams."""
    backend = None if device.type == "cpu" else getattr(torch, device.type, None)
    return backend if all(hasattr(backend, name) for name in _STREAM_API) else None


def _pinned(size: int) -> Any:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _as_elements(raw: Any, like: Array) -> Any:
    """Views a tensor of bytes with an array's type and shape."""
    return raw.view(getattr(torch, dtypes.for_reading(like.dtype).name)).view(like.shape)


class _Link:
    """The way to a device that has no streams. Its library need not be safe across threads."""

    def __init__(self, device: Any) -> None:
        self._lock = contextlib.nullcontext() if device.type == "cpu" else threading.Lock()

    def mark(self) -> Any:
        """Returns an event that follows all that the calling thread has asked of the device."""
        return None

    def send(self, values: Array, target: Any, after: Any) -> None:
        """Starts a copy that waits for the event `after`. `values` may then be changed."""
        with self._lock, torch.inference_mode():
            target.copy_(self._shared(np.require(values, requirements=["C", "A", "W"])))

    def fetch(self, source: Any, out: Array, after: Any) -> None:
        """Fills a contiguous array, once the event `after` has come."""
        with self._lock, torch.inference_mode():
            self._shared(out).copy_(source)

    def wait(self) -> None:
        """Returns once all that was sent has arrived."""

    def _shared(self, array: Array) -> Any:
        return _as_elements(torch.from_numpy(array.reshape(-1).view(np.uint8)), array)


@dataclass
class _Buffer:
    memory: Any = None
    copied: Any = None
    """The event that follows the last copy to or from it."""

    def views(self, like: Array) -> tuple[Any, Array]:
        raw = self.memory[: like.nbytes]
        return _as_elements(raw, like), np.ndarray(like.shape, like.dtype, raw.numpy())


class _StreamLink(_Link):
    """One side stream, and buffers that are lent in turn."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._backend = _backend(device)
        self._stream = self._backend.Stream(device)
        self._free: queue.SimpleQueue[_Buffer] = queue.SimpleQueue()
        for _ in range(_BUFFERS):
            self._free.put(_Buffer())

    def mark(self) -> Any:
        return self._backend.current_stream(self._device).record_event()

    def send(self, values: Array, target: Any, after: Any) -> None:
        with self._buffer() as buffer:
            tensor, array = buffer.views(values)
            memory.copy(array, values)
            self._copy(target, tensor, buffer, after)

    def fetch(self, source: Any, out: Array, after: Any) -> None:
        with self._buffer() as buffer:
            tensor, array = buffer.views(out)
            self._copy(tensor, source, buffer, after)
            buffer.copied.synchronize()
            out[...] = array

    def wait(self) -> None:
        self._stream.synchronize()

    @contextlib.contextmanager
    def _buffer(self) -> Iterator[_Buffer]:
        """Lends a buffer that no copy is using, and makes the side stream the current one."""
        backend, buffer = self._backend, self._free.get()
        try:  # The device comes first, or else a new thread would start up device 0.
            with backend.device(self._device), backend.stream(self._stream), torch.inference_mode():
                if buffer.memory is None:
                    buffer.memory = _pinned(_BUFFER_SIZE)
                if buffer.copied is not None:
                    buffer.copied.synchronize()
                yield buffer
        finally:
            self._free.put(buffer)

    def _copy(self, target: Any, source: Any, buffer: _Buffer, after: Any) -> None:
        self._stream.wait_event(after)
        try:
            target.copy_(source, non_blocking=True)
        finally:
            buffer.copied = self._stream.record_event()


@functools.cache
def _link_to(device: Any) -> _Link:
    return _StreamLink(device) if _backend(device) else _Link(device)


def _tiles(tensor: Any, box: Box, array: Array) -> Iterator[tuple[Any, Array]]:
    """Cuts a box of a tensor, and an array of its shape, into parts that each fit a buffer."""
    most = boxes.block_within(array.shape, _BUFFER_SIZE // array.itemsize)
    for tile in boxes.tiles(array.shape, most):
        yield boxes.view(tensor, boxes.within(box, tile)), boxes.view(array, tile)


class TensorInlet(Inlet):
    """Fills a tensor of any layout, casting as `copy_` does. Make it on the caller's thread."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor.detach()
        self._link = _link_to(tensor.device)
        self._unused = self._link.mark()

    def put(self, box: Box, values: Array) -> None:
        for target, part in _tiles(self.tensor, box, values):
            self._link.send(part, target, self._unused)

    def wait(self) -> None:
        self._link.wait()


class TensorSource(Source):
    """A tensor's values, once all that the caller's thread has asked of the device is done."""

    def __init__(self, dtype: DType, tensor: Any) -> None:
        super().__init__(dtype, tuple(tensor.shape))
        self._tensor = tensor.detach()
        self._link = _link_to(tensor.device)
        self._computed = self._link.mark()

    def read(self, start: int, stop: int) -> Array:
        self.read_into(start, flat := np.empty(stop - start, self.dtype.numpy))
        return flat

    def read_into(self, start: int, flat: Array) -> None:
        for box, block in boxes.split(flat, self.shape, start):
            for source, part in _tiles(self._tensor, box, block):
                self._link.fetch(source, part, self._computed)
