"""What a kernel may ask of the run that it is part of: memory, and files."""

import math
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from fsio.checkpoint.dtypes import Array
from fsio.errors import InvalidArgumentError, ResourceExhaustedError

_SMALL = 1 << 16


def reserve(shape: Iterable[int], dtype: npt.DTypeLike = np.uint8) -> None:
    """Refuses an array that the policy does not allow. Call it before allocating one."""
    sizes = [int(size) for size in shape]
    if any(size < 0 for size in sizes):
        raise InvalidArgumentError(f"a shape cannot have a negative size, as {sizes} has")
    if math.prod(sizes) * np.dtype(dtype).itemsize > 1 << 32:
        raise ResourceExhaustedError(f"a tensor of shape {sizes} is too large")


def reserve_broadcast(x: Array, y: Array) -> None:
    """Does `reserve` for the broadcast of two arrays; nearly free unless they are large."""
    if x.size * y.size > _SMALL and x.shape != y.shape:
        reserve(np.broadcast_shapes(x.shape, y.shape), x.dtype)


def read_file(path: bytes) -> bytes:
    """Returns the contents of a file that the graph names, if the graph may read it."""
    import fsio

    return fsio.read_bytes(path.decode())
