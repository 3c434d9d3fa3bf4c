"""Converting between encoded text and code points."""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import InvalidArgumentError, UnimplementedError
from fsio.runtime.core import budgets
from fsio.runtime.core.registry import op
from fsio.runtime.kernels.common import (
    INT64,
    DType,
    lengths_of,
    map_elements,
    require,
    reserve_objects,
    splits_of,
    strings,
    total_length,
    with_attributes_of,
)

Errors = Literal["strict", "replace", "ignore"]
OutputEncoding = Literal["UTF-8", "UTF-16-BE", "UTF-32-BE"]

# A graph may not name just any of Python's codecs: some are not text encodings at all.
_CODECS = {
    "utf8": "utf-8",
    "utf16be": "utf-16-be",
    "utf16le": "utf-16-le",
    "utf32be": "utf-32-be",
    "utf32le": "utf-32-le",
    "usascii": "ascii",
    "ascii": "ascii",
    "iso88591": "latin-1",
    "latin1": "latin-1",
}
_LAST_CONTROL = 0x1F
_WINDOW = 256


def _codec(encoding: str) -> str:
    codec = _CODECS.get(encoding.lower().replace("-", "").replace("_", ""))
    if codec is None:
        raise UnimplementedError(f"the text encoding {encoding!r} is not supported")
    return codec


def _characters(data: bytes, codec: str) -> Iterator[tuple[int, int | None]]:
    """Yields each character's offset and code point, which is None for a malformed one."""
    offset = 0
    while offset < len(data):
        budgets.check_time()
        window = data[offset : offset + _WINDOW]  # Keeps text with many errors to linear time.
        is_last = offset + _WINDOW >= len(data)
        try:
            text, malformed = codecs.getincrementaldecoder(codec)().decode(window, is_last), 0
        except UnicodeDecodeError as error:
            text, malformed = window[: error.start].decode(codec), error.end - error.start
        for character in text:
            yield offset, ord(character)
            offset += len(character.encode(codec))
        if malformed:
            yield offset, None
            offset += malformed


def _decode(
    data: bytes, codec: str, errors: Errors, replacement: int, replace_controls: bool
) -> list[tuple[int, int]]:
    """Returns the offset and the code point of each character that is kept."""
    decoded = []
    for offset, point in _characters(data, codec):
        if point is None and errors == "strict":
            raise InvalidArgumentError(f"a string is not valid {codec}")
        if point is not None and not (replace_controls and point <= _LAST_CONTROL):
            decoded.append((offset, point))
        elif errors != "ignore":
            decoded.append((offset, replacement))
    return decoded


def _decode_valid_utf8(items: list[bytes], split_type: DType) -> tuple[Array, Array, Array]:
    """The usual case, with no Python work per character."""
    texts = [data.decode() for data in items]
    lengths = np.array(list(map(len, texts)), np.int64)
    points = np.frombuffer("".join(texts).encode("utf-32-le"), "<i4")
    starts = np.flatnonzero(np.frombuffer(b"".join(items), np.uint8) & 0xC0 != 0x80)
    offsets = starts - splits_of(list(map(len, items)))[:-1].repeat(lengths)
    return splits_of(lengths, split_type), points, offsets


@op("UnicodeDecodeWithOffsets", outputs=["row_splits", "char_values", "char_to_byte_starts"])
def _decode_with_offsets(
    x: Array,
    *,
    input_encoding: str,
    errors: Errors = "replace",
    replacement_char: int = 0xFFFD,
    replace_control_characters: bool = False,
    Tsplits: DType = INT64,
) -> tuple[Array, Array, Array]:
    reserve_objects(total_length(x))
    options = (_codec(input_encoding), errors, replacement_char, replace_control_characters)
    if options[0] == "utf-8" and not replace_control_characters:
        with suppress(UnicodeDecodeError):
            return _decode_valid_utf8(x.ravel().tolist(), Tsplits)
    rows = [_decode(data, *options) for data in x.ravel().tolist()]
    offsets, points = np.array([pair for row in rows for pair in row], np.int64).reshape(-1, 2).T
    return splits_of(list(map(len, rows)), Tsplits), points.astype(np.int32), offsets


@op("UnicodeDecode", outputs=["row_splits", "char_values"])
@with_attributes_of(_decode_with_offsets)
def _decode_points(x: Array, **attributes: Any) -> tuple[Array, ...]:
    return _decode_with_offsets(x, **attributes)[:2]


@op("UnicodeTranscode")
def _transcode(
    x: Array,
    *,
    input_encoding: str,
    output_encoding: OutputEncoding,
    errors: Errors = "replace",
    replacement_char: int = 0xFFFD,
    replace_control_characters: bool = False,
) -> Array:
    reserve_objects(total_length(x))
    options = (_codec(input_encoding), errors, replacement_char, replace_control_characters)

    def transcode(data: bytes) -> bytes:
        return "".join(chr(point) for _, point in _decode(data, *options)).encode(output_encoding)

    return map_elements(transcode, x)


@op("UnicodeEncode", ignore=["Tsplits"])
def _encode(
    points: Array,
    splits: Array,
    *,
    output_encoding: OutputEncoding,
    errors: Errors = "replace",
    replacement_char: int = 0xFFFD,
) -> Array:
    lengths_of(splits, points.size)
    reserve_objects(splits.size, points.nbytes)
    valid = (points >= 0) & (points < 0xD800) | (points >= 0xE000) & (points <= 0x10FFFF)
    require(errors != "strict" or valid.all(), "a code point is not valid")
    if errors == "ignore":
        points, splits = points[valid], splits_of(valid)[splits]
    else:
        points = np.where(valid, points, replacement_char)
    text = points.astype("<u4").tobytes().decode("utf-32-le")
    return strings(text[a:b].encode(output_encoding) for a, b in pairwise(splits.tolist()))
