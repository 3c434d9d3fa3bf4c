"""Splitting, joining and trimming strings, and converting them to and from numbers."""

import math
import re
from collections.abc import Callable
from itertools import chain, pairwise
from typing import Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import InvalidArgumentError
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import like
from fsio.runtime.kernels.common import (
    FLOAT32,
    INT32,
    STRING,
    DType,
    axis_index,
    check_indices,
    elements,
    integers,
    lengths_of,
    map_elements,
    require,
    reserve_objects,
    sparse_rows,
    splits_of,
    strings,
    total_length,
    widen,
)

Unit = Literal["BYTE", "UTF8_CHAR"]

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_CHARACTER = re.compile(rb".[\x80-\xbf]*", re.DOTALL)
_NEEDS_ESCAPE = re.compile(rb"[\0-\x1f\x7f\"'\\]")
_ESCAPES = {b"\n": rb"\n", b"\r": rb"\r", b"\t": rb"\t", b'"': rb"\"", b"'": rb"\'", b"\\": rb"\\"}


def _join_rows(rows: Array, separator: bytes) -> Array:
    """Joins along the last axis."""
    count, width = math.prod(rows.shape[:-1]), rows.shape[-1]
    reserve_objects(count, total_length(rows) + rows.size * len(separator))
    return strings(map(separator.join, rows.reshape(count, width).tolist()), rows.shape[:-1])


@op("StringJoin")
def _join(*inputs: Array, separator: bytes = b"") -> Array:
    require(len({x.shape for x in inputs} - {()}) <= 1, "inputs must be scalars or of one shape")
    reserve([len(inputs), max(x.size for x in inputs)], STRING)
    return _join_rows(np.stack(np.broadcast_arrays(*inputs), -1), separator)


@op("ReduceJoin")
def _reduce_join(
    x: Array, indices: Array, *, keep_dims: bool = False, separator: bytes = b""
) -> Array:
    """The axis that is listed first is joined first."""
    axes = [axis_index(axis, x.ndim) for axis in integers(indices.ravel())]
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape, width = [x.shape[axis] for axis in kept], math.prod(x.shape[axis] for axis in axes)
    joined = _join_rows(x.transpose(kept + axes[::-1]).reshape(*shape, width), separator)
    return np.expand_dims(joined, axes) if keep_dims else joined


@op("UnsortedSegmentJoin", ignore=["Tnumsegments"])
def _join_segments(x: Array, ids: Array, count: Array, *, separator: bytes = b"") -> Array:
    require(x.shape[: ids.ndim] == ids.shape, "the ids' shape must begin the data's")
    check_indices(ids, count.item(), "segment id")
    shape = (count.item(), *x.shape[ids.ndim :])
    reserve(shape, STRING)
    reserve_objects(math.prod(shape), total_length(x) + x.size * len(separator))
    width = math.prod(shape[1:])
    cells: list[list[bytes]] = [[] for _ in range(math.prod(shape))]
    for position, text in enumerate(elements(x)):
        row, column = divmod(position, width)
        cells[int(ids.flat[row]) * width + column].append(text)
    return strings(map(separator.join, cells), shape)


def _tokens(x: Array, split: Callable[[bytes], list[bytes]]) -> tuple[Array, Array, Array]:
    require(x.ndim == 1, "the strings to split must be a vector")
    reserve_objects(total_length(x) // 2)
    rows = list(map(split, elements(x)))
    return sparse_rows(list(map(len, rows)), strings(chain.from_iterable(rows)))


@op("StringSplit", outputs=["indices", "values", "shape"])
def _split_at_any(x: Array, delimiters: Array, *, skip_empty: bool = True) -> tuple[Array, ...]:
    """Each byte of `delimiters` is a delimiter. With none, each byte of the text is a token."""
    marks: bytes = delimiters.item()
    unify = bytes.maketrans(marks, marks[:1] * len(marks))

    def split(text: bytes) -> list[bytes]:
        if not marks or not text:
            return [text[i : i + 1] for i in range(len(text))]
        tokens = text.translate(unify).split(marks[:1])
        return list(filter(None, tokens)) if skip_empty else tokens

    return _tokens(x, split)


@op("StringSplitV2", outputs=["indices", "values", "shape"])
def _split(x: Array, separator: Array, *, maxsplit: int = -1) -> tuple[Array, ...]:
    """An empty separator stands for runs of white space."""
    mark: bytes = separator.item()

    def split(text: bytes) -> list[bytes]:
        tokens = text.split(mark or None, maxsplit) if maxsplit else [text]
        return [*tokens, b""] if not mark and len(tokens) == maxsplit else tokens

    return _tokens(x, split)


@op("StringNGrams", outputs=["ngrams", "ngrams_splits"], ignore=["Tsplits"])
def _n_grams(
    data: Array,
    splits: Array,
    *,
    separator: bytes,
    ngram_widths: tuple[int, ...],
    left_pad: bytes,
    right_pad: bytes,
    pad_width: int,
    preserve_short_sequences: bool,
) -> tuple[Array, Array]:
    lengths_of(splits, data.size)
    require(min(ngram_widths, default=1) > 0, "n-gram widths must be positive")
    tokens = data.tolist()
    margins = [width - 1 if pad_width < 0 else min(pad_width, width - 1) for width in ngram_widths]
    fillers = len(splits) * 2 * sum(margins, max(pad_width, 0))
    size = total_length(data) + fillers * len(left_pad + right_pad)
    count = len(tokens) + fillers
    reserve_objects(count * len(margins), (size + count * len(separator)) * (sum(ngram_widths) + 1))

    def grams(row: list[bytes], width: int, margin: int) -> list[bytes]:
        padded = [left_pad] * margin + row + [right_pad] * margin
        return [separator.join(padded[i : i + width]) for i in range(len(padded) - width + 1)]

    rows = []
    for start, stop in pairwise(elements(splits)):
        row = tokens[start:stop]
        pairs = zip(ngram_widths, margins, strict=True) if tokens else ()
        found = [gram for width, margin in pairs for gram in grams(row, width, margin)]
        if preserve_short_sequences and row and not found:
            found = grams(row, len(row) + 2 * pad_width, pad_width)
        rows.append(found)
    return strings(chain.from_iterable(rows)), splits_of(list(map(len, rows)), splits.dtype)


@op("StringStrip", sizes=like(0), on_strings=True)
def _strip(x: Array) -> Array:
    return map_elements(bytes.strip, x)


def _recase(
    ascii_only: Callable[[bytes], bytes], full: Callable[[str], str]
) -> Callable[..., Array]:
    def convert(text: bytes) -> bytes:
        before_nul, _, _ = text.partition(b"\0")  # TensorFlow hands ICU a C string.
        return full(before_nul.decode(errors="replace")).encode()

    def kernel(x: Array, *, encoding: Literal["", "utf-8"] = "") -> Array:
        return map_elements(convert if encoding else ascii_only, x)

    return kernel


op("StringLower", sizes=like(0), on_strings=True)(_recase(bytes.lower, str.lower))
op("StringUpper", sizes=like(0), on_strings=True)(_recase(bytes.upper, str.upper))


@op("StringLength", sizes=like(0), on_strings=True)
def _length(x: Array, *, unit: Unit = "BYTE") -> Array:
    if unit == "BYTE":
        return map_elements(len, x, INT32)
    return map_elements(lambda text: len(text.translate(None, _CONTINUATION_BYTES)), x, INT32)


@op("Substr")
def _substring(x: Array, positions: Array, lengths: Array, *, unit: Unit = "BYTE") -> Array:
    def cut(text: bytes, position: int, length: int) -> bytes:
        characters = [] if unit == "BYTE" else _CHARACTER.findall(text)
        size = len(text if unit == "BYTE" else characters)
        require(-size <= position <= size, "a position is outside its string")
        start = position + size if position < 0 else position
        if unit == "BYTE":
            return text[start : start + length if length >= 0 else None]
        return b"".join(characters[start : start + max(length, 0)])

    require(positions.shape == lengths.shape, "positions and lengths must have the same shape")
    reserve(np.broadcast_shapes(x.shape, positions.shape), STRING)
    columns = np.broadcast_arrays(x, positions, lengths)
    reserve_objects(columns[0].size, total_length(x) * (columns[0].size // max(x.size, 1)))
    return strings(map(cut, *map(elements, columns)), columns[0].shape)


def parse_numbers(texts: Array, dtype: DType) -> Array:
    """Returns the numbers that strings spell. White space around a number is allowed."""

    def parse(text: bytes) -> float:
        if b"_" in text:  # Python's own digit separator.
            raise ValueError(f"{text[:40]!r} is not a number")
        if dtype.kind in "iu":
            return int(text)
        return float.fromhex(text.decode()) if b"x" in text.lower() else float(text)

    try:
        return map_elements(parse, texts, dtype)
    except (ValueError, OverflowError) as error:
        raise InvalidArgumentError(f"cannot convert a string to {dtype}: {error}") from error


@op("StringToNumber", sizes=like(0), on_strings=True)
def _to_number(x: Array, *, out_type: DType = FLOAT32) -> Array:
    return parse_numbers(x, out_type)


@op("AsString", sizes=like(0), on_strings=True)
def as_string(
    x: Array,
    *,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: Literal["", " ", "0", "+", "-", "#"] = "",
) -> Array:
    """Formats each element as C's printf does; `fill` is printf's flag."""
    reserve_objects(x.size, x.size * 2 * (max(width, 0) + max(precision, 0)))
    if x.dtype.kind == "b":
        return map_elements((b"false", b"true").__getitem__, x)
    if x.dtype.hasobject:
        return map_elements(lambda text: text.rjust(width), x) if width > 0 else x
    whole = x.dtype.kind in "iu"
    require(not (whole and (scientific or shortest or precision >= 0)), "integers take no format")
    require(not (scientific and shortest), "a format cannot be both scientific and shortest")
    letter = "d" if whole else "g" if shortest else "e" if scientific else "f"
    digits = f".{precision}" if precision >= 0 else ""
    template = f"%{fill}{width if width >= 0 else ''}{digits}{letter}".encode()
    if x.dtype.kind == "c":
        return map_elements(lambda z: b"(%s,%s)" % (template % z.real, template % z.imag), x)
    return map_elements(template.__mod__, widen(x))


def _literal(x: Array) -> bytes:
    """Writes a scalar: a string quoted as in C, a float briefly if that loses nothing."""
    if x.dtype.hasobject:
        escape = _NEEDS_ESCAPE.sub
        return b'"%s"' % escape(lambda m: _ESCAPES.get(m[0], b"\\%03o" % ord(m[0])), x.item())
    if x.dtype.kind in "iub":
        return b"%d" % x.item()
    brief, full = (b"%.15g", b"%.17g") if x.itemsize == 8 else (b"%.6g", b"%.9g")
    value = widen(x).item()
    return (brief if x.dtype.type(float(brief % value)) == x else full) % value


def _summary(x: Array, edge: int, depth: int = 1) -> bytes:
    """Writes a tensor as `tf.print` does, with `edge` entries from both ends of each axis."""
    if not x.ndim:
        return _literal(x)
    if 0 <= 2 * edge < len(x):
        shown = [*range(edge), None, *range(len(x) - edge, len(x))]
    else:
        shown = [*range(len(x))]
    gap = b"\n" * (x.ndim - 1) + b" " * depth if x.ndim > 1 else b" "
    parts = (b"..." if i is None else _summary(x[i, ...], edge, depth + 1) for i in shown)
    return b"[" + gap.join(parts) + b"]"


@op("StringFormat")
def _format(
    *inputs: Array, template: bytes = b"%s", placeholder: bytes = b"%s", summarize: int = 3
) -> bytes:
    for x in inputs:
        text_size = total_length(x) if x.dtype.hasobject else 0
        reserve_objects(math.prod(size or 1 for size in x.shape), text_size * len(inputs))
    first, *pieces = template.split(placeholder)
    pairs = zip(inputs, pieces, strict=True)
    return first + b"".join(_summary(x, summarize) + piece for x, piece in pairs)
