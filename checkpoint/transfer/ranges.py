"""Turns the bytes of one stored range into verified elements."""

from collections.abc import Iterable, Iterator

import numpy as np

from fsio import parallel, store
from fsio.checkpoint.schema.checksums import Checksum
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.table import Encoded, Range, Stored
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE, Tally
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError
from fsio.plugin import Bytes


class DamagedTensorError(DataLossError):
    """Damage to the bytes of `stored`. Only the caller knows the tensor's name."""

    stored: Stored


def damaged(
    stored: Stored, cause: str = "its checksum does not match", file: str | None = None
) -> DamagedTensorError:
    """Returns the error for damage inside `stored`."""
    error = DamagedTensorError(cause, stored.file if isinstance(stored, Range) else file)
    error.stored = stored
    return error


def scanned(stored: Encoded) -> Iterator[Array]:
    """Yields what its `scan` does."""
    assert stored.scan
    try:
        for flat in stored.scan():
            parallel.check_cancelled()
            yield flat
    except DataLossError as error:
        raise damaged(stored, error.message, error.uri) from None


def new_tally(stored: Range) -> Tally:
    """Returns an empty tally that is cut as the stored checksums are."""
    return Tally(stored.size, stored.checksum, stored.chunk_size or CHUNK_SIZE)


def check(stored: Range, tally: Tally, complete: bool) -> None:
    """Compares what was read with every stored checksum that it covers."""
    if stored.chunk_size and any(stored.chunk_crcs[n] != crc for n, crc in tally.chunks().items()):
        raise damaged(stored)
    if complete and stored.crc is not None and tally.sums().crc != stored.crc:
        raise damaged(stored)


def verify(files: FileSet, stored: Range) -> Tally:
    """Checks all the bytes, in bounded memory."""
    tuning, tally, scratch = store.tuning(stored.file), new_tally(stored), memory.Scratch()

    def add(start: int) -> None:
        buffer = scratch.take(min(tuning.read_size, stored.size - start))
        files.readinto(stored.file, stored.offset + start, buffer)
        tally.add(start, buffer)

    parallel.for_each(add, range(0, stored.size, tuning.read_size), tuning.workers(stored.size))
    check(stored, tally, complete=True)
    return tally


def checked(pieces: Iterable[Bytes], checksum: Checksum, expected: int) -> Iterator[Bytes]:
    """Passes the pieces on, and raises after the last unless they have that checksum."""
    crc = checksum.initial
    for piece in pieces:
        crc = checksum.update(piece, crc)
        yield piece
    if crc != expected:
        raise DataLossError("its checksum does not match")


def read_elements(
    files: FileSet, stored: Range, start: int, buffer: memoryview, tally: Tally
) -> Array:
    """Fills `buffer` from byte `start` of a tensor, tallies it, and views it as elements."""
    files.readinto(stored.file, stored.offset + start, buffer)
    if stored.checksummed:
        tally.add(start, buffer)
    flat = np.frombuffer(buffer, stored.dtype.numpy)
    if stored.big_endian:
        memory.swap_bytes(flat)
    return flat


def decode_range(stored: Range, data: memoryview) -> Array:
    """Returns a new array from all the bytes of `stored`, verified."""
    if stored.crc is not None or stored.chunk_size:
        tally = new_tally(stored)
        tally.add(0, data)
        check(stored, tally, complete=True)
    if stored.decode:
        try:
            return stored.decode(stored, data)
        except DataLossError as error:
            raise damaged(stored, error.message) from None
    array = np.ndarray(stored.shape, stored.dtype.numpy, data).copy()
    if stored.big_endian:
        memory.swap_bytes(array)
    return array
