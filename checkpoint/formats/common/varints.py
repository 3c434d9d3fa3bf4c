"""Protobuf's variable-length integers, one at a time and by the million."""

import numpy as np
import numpy.typing as npt

from fsio.errors import DataLossError
from fsio.plugin import Bytes

_MAX_BYTES = 10
_MAX_LENGTH_BYTES = 8  # Lengths under 2**56 cannot overflow.


def encode(value: int) -> bytes:
    """Encodes one non-negative integer."""
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def decode(data: Bytes, position: int) -> tuple[int, int]:
    """Returns the integer at `position`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + _MAX_BYTES]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise DataLossError("a length or offset is malformed")


def encode_all(values: npt.NDArray[np.int64]) -> bytes:
    """Encodes non-negative integers, one after another."""
    digits, used = encode_rows(values)
    return digits[used].tobytes()


def encode_rows(
    values: npt.NDArray[np.int64],
) -> tuple[npt.NDArray[np.uint8], npt.NDArray[np.bool]]:
    """Returns a row of bytes for each non-negative integer, and which of them are its encoding."""
    width = max(1, -(-int(values.max(initial=0)).bit_length() // 7))
    digits = np.empty((len(values), width), np.uint8)
    used = np.ones(digits.shape, bool)
    for place in range(width - 1):
        used[:, place + 1] = has_more = values > 0x7F
        digits[:, place] = values.astype(np.uint8) | has_more.view(np.uint8) << 7
        values = values >> 7
    digits[:, -1] = values
    return digits, used


def decode_all(data: Bytes, count: int) -> tuple[npt.NDArray[np.int64], int]:
    """Returns the first `count` integers, and the position after them."""
    content = np.frombuffer(data, np.uint8)[: count * _MAX_LENGTH_BYTES]
    if len(content) >= count and content[:count].max(initial=0) < 0x80:
        return content[:count].astype(np.int64), count
    ends = np.flatnonzero(content < 0x80)[:count] + 1
    widths = np.diff(ends, prepend=0)
    if len(ends) < count or widths.max() > _MAX_LENGTH_BYTES:
        raise DataLossError("its string lengths are malformed")
    values = np.zeros(count, np.int64)
    for place in range(widths.max()):
        has = widths > place
        values[has] |= (content[(ends - widths)[has] + place] & 0x7F).astype(np.int64) << 7 * place
    return values, int(ends[-1])
