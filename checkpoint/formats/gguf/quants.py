"""GGML's block types. Each decoder takes a block to each row, and lists its fields in order.

The order of the multiplications is GGML's, so the values are the same to the last bit.
"""

import itertools
from collections.abc import Callable

import numpy as np

from fsio.checkpoint.formats.gguf.codebooks import codebook
from fsio.checkpoint.schema.blocks import BlockType
from fsio.checkpoint.schema.dtypes import BY_NAME, Array

BLOCK_TYPES: dict[int, BlockType] = {}
"""By GGML's number."""

_F32 = np.float32
_E2M1_DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], _F32)
_NONLINEAR = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], _F32
)
_SIGNS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, _F32(-1), _F32(1))
_EVEN_SIGNS = _SIGNS[[code | code.bit_count() % 2 << 7 for code in range(128)]]
"""Seven signs are stored, and the eighth makes the number of negative ones even."""

_Decoder = Callable[..., Array]


def _block(number: int, length: int, *sizes: int) -> Callable[[_Decoder], _Decoder]:
    """Registers a decoder of `length` elements, whose arguments are fields of those sizes."""
    bounds = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))

    def register(decoder: _Decoder) -> _Decoder:
        def decode(rows: Array) -> Array:
            with np.errstate(all="ignore"):
                return decoder(*(rows[:, start:stop] for start, stop in bounds))

        name = decoder.__name__[1:].upper()
        BLOCK_TYPES[number] = BlockType(name, BY_NAME["float32"], length, sum(sizes), decode)
        return decoder

    return register


def _half(field: Array) -> Array:
    return field.view("<f2").astype(_F32)


def _bits(field: Array, width: int, run: int = 1, count: int = 0) -> Array:
    """Unpacks numbers of `width` bits: the lowest of each of `run` words, then the next lowest."""
    shifts = np.arange(count or 8 * field.itemsize // width, dtype=field.dtype) * width
    codes = np.ascontiguousarray(field).reshape(len(field), -1, 1, run) >> shifts[:, None]
    codes &= (1 << width) - 1
    unpacked: Array = codes.reshape(len(field), -1)
    return unpacked


def _centred(codes: Array, zero: int) -> Array:
    return codes.view(np.int8) - np.int8(zero)


def _scaled(scales: Array, codes: Array, offsets: Array | None = None, sign: int = 1) -> Array:
    """Gives each scale, and each offset, an equal share of a row's codes."""
    values = codes.astype(_F32, copy=False).reshape(*scales.shape, -1)
    values *= scales[..., None]
    if offsets is not None:
        (np.add if sign > 0 else np.subtract)(values, offsets[..., None], out=values)
    return values.reshape(len(codes), -1)


def _points(name: str, low: Array, high: Array | None = None) -> Array:
    """Looks up a codebook by the low byte of each index, and any higher bits."""
    indices = low if high is None else low | high.astype(np.uint16) << 8
    return codebook(name).take(indices, axis=0).reshape(len(low), -1)


def _signed(scales: Array, points: Array, signs: Array, table: Array = _SIGNS) -> Array:
    values = _scaled(scales, points)
    values *= table.take(signs, axis=0).reshape(values.shape)
    return values


def _odd(scales: Array) -> Array:
    odd: Array = 2 * scales.astype(_F32) + 1
    return odd


@_block(2, 32, 2, 16)
def _q4_0(scale: Array, codes: Array) -> Array:
    return _scaled(_half(scale), _centred(_bits(codes, 4, 16), 8))


@_block(3, 32, 2, 2, 16)
def _q4_1(scale: Array, least: Array, codes: Array) -> Array:
    return _scaled(_half(scale), _bits(codes, 4, 16), _half(least))


@_block(6, 32, 2, 4, 16)
def _q5_0(scale: Array, high: Array, low: Array) -> Array:
    return _scaled(_half(scale), _centred(_bits(low, 4, 16) | _bits(high, 1) << 4, 16))


@_block(7, 32, 2, 2, 4, 16)
def _q5_1(scale: Array, least: Array, high: Array, low: Array) -> Array:
    return _scaled(_half(scale), _bits(low, 4, 16) | _bits(high, 1) << 4, _half(least))


@_block(8, 32, 2, 32)
def _q8_0(scale: Array, codes: Array) -> Array:
    return _scaled(_half(scale), codes.view(np.int8))


@_block(10, 256, 16, 64, 2, 2)
def _q2_k(groups: Array, codes: Array, scale: Array, drop: Array) -> Array:
    scales, drops = _half(scale) * (groups & 15), _half(drop) * (groups >> 4)
    return _scaled(scales, _bits(codes, 2, 32), drops, -1)


@_block(11, 256, 32, 64, 8, 4, 2)
def _q3_k(high: Array, low: Array, groups_low: Array, groups_high: Array, scale: Array) -> Array:
    groups = _centred(_bits(groups_low, 4, 8) | _bits(groups_high, 2, 4) << 4, 32)
    return _scaled(_half(scale) * groups, _centred(_bits(low, 2, 32) | _bits(high, 1, 32) << 2, 4))


def _in_eight_groups(scale: Array, drop: Array, groups: Array, codes: Array) -> Array:
    """Twelve bytes hold six bits of scale and six of drop for each group."""
    scales, drops, rest = groups[:, :4], groups[:, 4:8], groups[:, 8:]
    scales = np.hstack([scales & 63, rest & 15 | scales >> 6 << 4])
    drops = np.hstack([drops & 63, rest >> 4 | drops >> 6 << 4])
    return _scaled(_half(scale) * scales, codes, _half(drop) * drops, -1)


@_block(12, 256, 2, 2, 12, 128)
def _q4_k(scale: Array, drop: Array, groups: Array, codes: Array) -> Array:
    return _in_eight_groups(scale, drop, groups, _bits(codes, 4, 32))


@_block(13, 256, 2, 2, 12, 32, 128)
def _q5_k(scale: Array, drop: Array, groups: Array, high: Array, low: Array) -> Array:
    return _in_eight_groups(scale, drop, groups, _bits(low, 4, 32) | _bits(high, 1, 32) << 4)


@_block(14, 256, 128, 64, 16, 2)
def _q6_k(low: Array, high: Array, groups: Array, scale: Array) -> Array:
    codes = _centred(_bits(low, 4, 64) | _bits(high, 2, 32) << 4, 32)
    return _scaled(_half(scale) * groups.view(np.int8), codes)


@_block(16, 256, 2, 64)
def _iq2_xxs(scale: Array, groups: Array) -> Array:
    indices, words = groups.reshape(-1, 8, 8)[..., :4], groups.view("<u4")[:, 1::2]
    scales = _half(scale) * _odd(words >> 28) / 8
    return _signed(scales, _points("IQ2_XXS", indices), _bits(words, 7), _EVEN_SIGNS)


@_block(17, 256, 2, 64, 8)
def _iq2_xs(scale: Array, codes: Array, groups: Array) -> Array:
    words, scales = codes.view("<u2"), _half(scale) * _odd(_bits(groups, 4)) / 8
    return _signed(scales, _points("IQ2_XS", words & 511), words >> 9, _EVEN_SIGNS)


@_block(22, 256, 2, 32, 32, 8, 8)
def _iq2_s(scale: Array, low: Array, signs: Array, high: Array, groups: Array) -> Array:
    scales = _half(scale) * _odd(_bits(groups, 4)) / 8
    return _signed(scales, _points("IQ2_S", low, _bits(high, 2)), signs)


@_block(18, 256, 2, 64, 32)
def _iq3_xxs(scale: Array, indices: Array, groups: Array) -> Array:
    words = groups.view("<u4")
    scales = _half(scale) * _odd(words >> 28) / 4
    return _signed(scales, _points("IQ3_XXS", indices), _bits(words, 7), _EVEN_SIGNS)


@_block(21, 256, 2, 64, 8, 32, 4)
def _iq3_s(scale: Array, low: Array, high: Array, signs: Array, groups: Array) -> Array:
    scales = _half(scale) * _odd(_bits(groups, 4))
    return _signed(scales, _points("IQ3_S", low, _bits(high, 1)), signs)


def _shifted(scales: Array, points: Array, is_down: Array) -> Array:
    shifts = np.where(is_down, _F32(-0.125), _F32(0.125))
    return _scaled(scales, points.reshape(*shifts.shape, -1) + shifts[..., None])


@_block(19, 256, 2, 32, 16)
def _iq1_s(scale: Array, low: Array, groups: Array) -> Array:
    words = groups.view("<u2")
    points = _points("IQ1_S", low, _bits(words, 3, count=4))
    return _shifted(_half(scale) * _odd(words >> 12 & 7), points, words >> 15)


@_block(29, 256, 32, 16, 8)
def _iq1_m(low: Array, high: Array, groups: Array) -> Array:
    """The top four bits of each word of `groups` together make the scale."""
    words, nibbles = groups.view("<u2"), _bits(high, 4)
    scale = ((words >> 12) << np.arange(0, 16, 4)).sum(axis=1, keepdims=True).astype("<u2")
    scales = _half(scale) * _odd(_bits(words, 3, count=4))
    return _shifted(scales, _points("IQ1_S", low, nibbles & 7), nibbles >> 3)


@_block(20, 32, 2, 16)
def _iq4_nl(scale: Array, codes: Array) -> Array:
    return _scaled(_half(scale), _NONLINEAR.take(_bits(codes, 4, 16)))


@_block(23, 256, 2, 2, 4, 128)
def _iq4_xs(scale: Array, groups_high: Array, groups_low: Array, codes: Array) -> Array:
    groups = _centred(_bits(groups_low, 4) | _bits(groups_high, 2) << 4, 32)
    return _scaled(_half(scale) * groups, _NONLINEAR.take(_bits(codes, 4, 16)))


def _trits(field: Array, count: int) -> Array:
    """A byte is a fraction of 256, whose first digits in base 3 are the codes."""
    moved = field[:, None] * 3 ** np.arange(count, dtype=np.uint8)[:, None]
    digits: Array = (moved > 85).view(np.int8) + (moved > 170)
    return digits.reshape(len(field), -1)


@_block(34, 256, 32, 16, 4, 2)
def _tq1_0(first: Array, second: Array, third: Array, scale: Array) -> Array:
    codes = np.hstack([_trits(first, 5), _trits(second, 5), _trits(third, 4)])
    return _scaled(_half(scale), _centred(codes, 1))


@_block(35, 256, 64, 2)
def _tq2_0(codes: Array, scale: Array) -> Array:
    return _scaled(_half(scale), _centred(_bits(codes, 2, 32), 1))


@_block(39, 32, 1, 16)
def _mxfp4(exponent: Array, codes: Array) -> Array:
    scales = np.ldexp(_F32(1), exponent.astype(np.int32) - 128)
    return _scaled(scales, _E2M1_DOUBLED.take(_bits(codes, 4, 16)))


@_block(40, 64, 4, 32)
def _nvfp4(groups: Array, codes: Array) -> Array:
    """Each scale is an unsigned E4M3, whose NaN counts as 0."""
    exponent = (groups >> 3 & 15).astype(np.int32)
    mantissa = (groups & 7 | (exponent > 0) << 3) * (groups != 0x7F)
    scales = np.ldexp(mantissa.astype(_F32), np.maximum(exponent, 1) - 11)
    return _scaled(scales, _E2M1_DOUBLED.take(_bits(codes, 4, 8)))
