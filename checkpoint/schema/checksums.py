"""The kinds of CRC that a table can name."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from awscrt import checksums as _crt
from zlib_ng import zlib_ng

from fsio.checkpoint.schema.dtypes import Array
from fsio.plugin import Bytes


class Checksum(NamedTuple):
    """A CRC whose values for adjacent pieces can be joined. Both kinds release the GIL."""

    update: Callable[[Bytes | Array, int], int]
    combine: Callable[[int, int, int], int]
    initial: int = 0
    """The CRC of any bytes that the stored checksum covers ahead of the tensor's own."""


CRC32C = Checksum(_crt.crc32c, _crt.combine_crc32c)
CRC32 = Checksum(cast(Any, zlib_ng.crc32), _crt.combine_crc32)  # awscrt's is 6x slower on x86.
