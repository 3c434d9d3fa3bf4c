"""Memory for reads and writes, with as few copies as can be."""

import contextlib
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
    return memoryview(bytearray(size) if size < 2 * MIB else fresh_pages(size))


def fresh_pages(size: int) -> mmap.mmap:
    """Returns zeros on huge pages, where there are any, that go back to the system when dropped."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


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
