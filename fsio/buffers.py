"""Memory for reads and writes, with as few copies as can be."""

import functools
import io
import mmap
from collections.abc import Callable
from typing import TYPE_CHECKING

from fsio.errors import InvalidArgumentError
from fsio.plugin import MIB

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


def flat_view(buffer: "WriteableBuffer") -> memoryview:
    """Views a contiguous buffer of any shape and item type as bytes."""
    view = memoryview(buffer)
    if not view.c_contiguous:
        raise InvalidArgumentError("the buffer is not contiguous")
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def copy_from(data: memoryview, start: int, view: memoryview) -> int:
    """Fills `view` with what `data` holds from `start`, and returns the count."""
    if start < 0:
        return 0
    part = data[start : start + len(view)]
    view[: len(part)] = part
    return len(part)


def allocate(size: int) -> memoryview:
    """Large buffers ask for huge pages: faulting small ones in costs as much as a fast network."""
    if size < 2 * MIB:
        return memoryview(bytearray(size))
    import ctypes

    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    prefer_huge_pages(ctypes.addressof(ctypes.c_char.from_buffer(pages)), size)
    return memoryview(pages)


def prefer_huge_pages(address: int, size: int) -> None:
    """Asks that every page of this memory be huge, where the system has such. Only a hint."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        before = address % mmap.PAGESIZE
        _madvise()(address - before, size + before, mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Callable[[int, int, int], object]:
    import ctypes

    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function


def filled_bytes(size: int, fill: Callable[[memoryview], int]) -> bytes:
    """Returns the bytes that `fill` writes. BytesIO hands its buffer over without a copy."""
    holder = io.BytesIO(bytes(size))
    with holder.getbuffer() as view:
        count = fill(view)
    try:
        holder.truncate(count)
    except BufferError:  # A plugin's thread has yet to drop its view.
        return holder.read(count)
    return holder.getvalue()
