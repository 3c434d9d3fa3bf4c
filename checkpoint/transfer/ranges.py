"""Turns the bytes of one stored range into verified elements."""

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE, Tally
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError


class DamagedTensorError(DataLossError):
    """Damage to the bytes of `stored`. Only the caller knows the tensor's name."""

    stored: Range


def damaged(stored: Range, cause: str = "its checksum does not match") -> DamagedTensorError:
    """Returns the error for damage inside `stored`."""
    error = DamagedTensorError(cause, stored.file)
    error.stored = stored
    return error


def new_tally(stored: Range) -> Tally:
    """Returns an empty tally that is cut as the stored checksums are."""
    return Tally(stored.size, stored.checksum, stored.chunk_size or CHUNK_SIZE)


def check(stored: Range, tally: Tally, complete: bool) -> None:
    """Compares what was read with every stored checksum that it covers."""
    if stored.chunk_size and any(stored.chunk_crcs[n] != crc for n, crc in tally.chunks().items()):
        raise damaged(stored)
    if complete and stored.crc is not None and tally.sums().crc != stored.crc:
        raise damaged(stored)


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
