"""The memory that tensors are read into and written from."""

import threading

import numpy as np

from fsio.buffers import fresh_pages
from fsio.checkpoint.dtypes import Array
from fsio.errors import ResourceExhaustedError

PAGE = 4096
_LEAST_MAPPED = 256 * 1024


def allocate(size: int, phase: int = 0) -> Array:
    """Returns uninitialised bytes that go back to the system when they are dropped.

    Large blocks ask for huge pages, and start `phase` bytes into a page: memory that lines up with
    a file offset can be filled by the disk directly.
    """
    try:
        if size < _LEAST_MAPPED:
            return np.empty(size, np.uint8)
        phase %= PAGE
        block = fresh_pages(phase + size)
    except (OSError, MemoryError, OverflowError):
        raise ResourceExhaustedError(
            f"out of memory for {size:,} more bytes; load fewer tensors with select=, or use mmap="
        ) from None
    return np.frombuffer(block, np.uint8, size, phase)


class Scratch(threading.local):
    """One reused block for each thread, as fresh pages cost more than the read that fills them."""

    _block = memoryview(b"")

    def take(self, size: int) -> memoryview:
        """Returns `size` bytes that are this thread's until it calls again."""
        if len(self._block) < size:
            self._block = allocate(size).data
        return self._block[:size]


def flat_bytes(array: Array) -> memoryview:
    """Returns the memory of a C-contiguous array, whatever its dtype."""
    return array.reshape(-1).view(np.uint8).data


def swap_bytes(array: Array) -> None:
    """Turns a C-contiguous array's elements from one byte order to the other, in place."""
    width = array.itemsize // 2 if array.dtype.kind == "c" else array.itemsize
    array.reshape(-1).view(f"u{width}").byteswap(inplace=True)


def identity(array: Array) -> object:
    """Returns a key that is equal for arrays that are the same view of the same memory."""
    if array.nbytes < 4 * PAGE:  # Asking for the address costs more than storing these twice.
        return id(array)
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype
