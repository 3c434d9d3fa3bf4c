"""The memory that tensors are read into and written from."""

import collections
import contextlib
import mmap
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fsio.buffers import prefer_huge_pages
from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import ResourceExhaustedError
from fsio.plugin import Bytes

K = TypeVar("K")

PAGE = 4096
_WIDEST = 64  # Bytes of the widest alignment that an element or a vector load asks for.
_HUGE_PAGE = 512 * PAGE
LEAST_ALIGNED = 256 * 1024


def allocate(size: int, phase: int = 0) -> Array:
    """Returns uninitialised bytes from numpy, which reuses what the process has freed.

    Large blocks ask for huge pages, and start `phase` bytes into a page: memory that lines up with
    a file offset can be filled by the disk directly.
    """
    try:
        block = np.empty(size + (phase % _WIDEST if size < LEAST_ALIGNED else PAGE), np.uint8)
    except (MemoryError, ValueError):
        raise ResourceExhaustedError(
            f"out of memory for {size:,} more bytes; load fewer tensors with select=, or use mmap="
        ) from None
    if size < LEAST_ALIGNED:
        return block[phase % _WIDEST :]  # What is aligned in the file is aligned in memory.
    address = block.__array_interface__["data"][0]
    # numpy's own advice skips a block's first page, so no huge page could span two neighbours.
    prefer_huge_pages(address, block.size)
    return block[(phase - address) % PAGE :][:size]


def allocate_fresh(size: int, phase: int = 0) -> Array:
    """Does `allocate` with pages of its own. Ask for all such blocks before touching any.

    Untouched mappings join up, so huge pages can span them, and yet each is given back by itself.
    malloc touches the start of each block, which leaves the 2 MiB around it in small pages.
    """
    if size < LEAST_ALIGNED or not (pages := _map(phase % PAGE + size)):
        return allocate(size, phase)
    return np.frombuffer(pages, np.uint8, size, phase % PAGE)


def allocate_parts(spans: list[tuple[int, int]]) -> tuple[memoryview, list[Array]] | None:
    """Returns fresh memory for a stretch of a file, and a view of each span, if the system can.

    The spans are in order and do not overlap. Each gives back its pages when its last view goes.
    """
    import ctypes

    origin = spans[0][0] - spans[0][0] % PAGE
    if not (pages := _map(spans[-1][1] - origin)):
        return None
    parts = []
    for start, stop in spans:
        owner = (ctypes.c_char * (stop - start)).from_buffer(pages, start - origin)
        weakref.finalize(owner, _give_back, pages, start - origin, stop - origin).atexit = False
        parts.append(np.frombuffer(memoryview(owner), np.uint8))
    return memoryview(pages)[spans[0][0] - origin :], parts


def _map(size: int) -> mmap.mmap | None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError, OverflowError):
            pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            pages.madvise(mmap.MADV_HUGEPAGE)
            return pages
    return None


def _give_back(pages: mmap.mmap, start: int, stop: int) -> None:
    """Spares a page that is partly a neighbour's."""
    start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
    if start < stop:
        with contextlib.suppress(OSError):  # Locked pages stay.
            pages.madvise(mmap.MADV_NOHUGEPAGE)  # Or the kernel would fill the hole again.
            pages.madvise(mmap.MADV_DONTNEED, start, stop - start)


class Scratch(threading.local):
    """One reused block for each thread, as fresh pages cost more than the read that fills them."""

    _block = memoryview(b"")

    def take(self, size: int, phase: int = 0) -> memoryview:
        """Returns `size` bytes that are this thread's until it calls again."""
        phase %= PAGE
        if len(self._block) < (end := phase + size):
            if end < _HUGE_PAGE:
                self._block = allocate(size + PAGE).data
            else:  # What numpy reuses may be in small pages, which split a disk's requests in four.
                self._block = allocate_fresh(end + -end % _HUGE_PAGE).data
        return self._block[phase:end]


def flat_bytes(array: Array) -> memoryview:
    """Returns the memory of a C-contiguous array, whatever its dtype."""
    return array.reshape(-1).view(np.uint8).data


def copy(target: Array, source: Array) -> None:
    """Copies in strips where the source is transposed, so that each cache line is fetched once."""
    strip = 64
    if source.ndim < 2 or abs(source.strides[-1]) <= abs(source.strides[-2]) or source.size < 65536:
        target[...] = source
        return
    strip = max(strip, 16384 * source.shape[-1] // source.size)
    for start in range(0, source.shape[-1], strip):
        target[..., start : start + strip] = source[..., start : start + strip]


def recut(pieces: Iterable[Bytes], sizes: Iterable[int]) -> Iterator[bytes]:
    """Yields the same bytes in pieces of those sizes, while they last, and passes over the rest."""
    pieces, rest = iter(pieces), memoryview(b"")
    for size in sizes:
        parts = [rest[:size]]
        size, rest = size - len(parts[0]), rest[size:]
        while size and (piece := next(pieces, None)) is not None:
            parts.append(memoryview(piece)[:size])
            size, rest = size - len(parts[-1]), memoryview(piece)[size:]
        if data := b"".join(parts):
            yield data
        if size:
            return
    collections.deque(pieces, 0)  # A stream is verified at its end.


def swap_bytes(array: Array) -> None:
    """Turns a C-contiguous array's elements from one byte order to the other, in place."""
    width = array.itemsize // 2 if array.dtype.kind == "c" else array.itemsize
    array.reshape(-1).view(f"u{width}").byteswap(inplace=True)


def identity(array: Array) -> object:
    """Returns a key that is equal for arrays that are the same view of the same memory."""
    if array.nbytes < 4 * PAGE:  # Asking for the address costs more than storing these twice.
        return id(array)
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def overlapping(arrays: Mapping[K, Array]) -> set[K]:
    """Returns the arrays whose elements may share memory with each other's, or among themselves."""
    owners = {id(array) for array in arrays.values() if array.base is None}
    if len(owners) == len(arrays):
        return set()
    found = set()
    bounds = {key: byte_bounds(array) for key, array in arrays.items() if array.size}
    reach, furthest = 0, list[K]()
    for key in sorted(bounds, key=bounds.__getitem__):
        start, stop = bounds[key]
        if start < reach:
            found.update([key, *furthest])
        if stop > reach:
            reach, furthest = stop, [key]
        if _overlaps_itself(arrays[key]):
            found.add(key)
    return found


def _overlaps_itself(array: Array) -> bool:
    if array.flags.forc:
        return False
    extent = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False
