"""The kinds of CRC that a table can name."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from fsio.checkpoint.schema.dtypes import Array
from fsio.plugin import Bytes

_Update = Callable[[Bytes | Array, int], int]
_Combine = Callable[[int, int, int], int]


class Checksum(NamedTuple):
    """A CRC whose values for adjacent pieces can be joined. Both kinds release the GIL."""

    functions: Callable[[], tuple[_Update, _Combine]]
    """Imports its library. awscrt alone takes longer to load than numpy."""
    initial: int = 0
    """The CRC of any bytes that the stored checksum covers ahead of the tensor's own."""

    @property
    def update(self) -> _Update:
        return self.functions()[0]

    @property
    def combine(self) -> _Combine:
        return self.functions()[1]


@cache
def _crc32c() -> tuple[_Update, _Combine]:
    from awscrt import checksums

    return checksums.crc32c, checksums.combine_crc32c


@cache
def _crc32() -> tuple[Any, _Combine]:
    from zlib_ng import zlib_ng  # awscrt's is 6x slower on x86.

    return zlib_ng.crc32, zlib_ng.crc32_combine


CRC32C, CRC32 = Checksum(_crc32c), Checksum(_crc32)
