"""Regular expressions. RE2 runs them, as in TensorFlow, so no pattern can backtrack for ever."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Protocol

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import InvalidArgumentError
from fsio.runtime.core import budgets
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import like
from fsio.runtime.kernels.common import (
    library,
    map_elements,
    require,
    reserve_objects,
    total_length,
)

_ESCAPE = re.compile(rb"\\(.?)", re.DOTALL)
_LITERAL = rb"[\w !\"#%&',/:;<=>@`~-]"
_PUNCTUATION = rb"\\[!-/:-@\[-`{-~]"
_MEMBERS = rb"(?:(?!\[:)[ -\[^-~]|%b|\\[dsw])++" % _PUNCTUATION
# One set of ASCII characters, such as the punctuation that text layers strip.
_ASCII_SET = re.compile(rb"(?:\\[dsw]|\[(?!\^)%b\])\+?" % _MEMBERS)
_PLAIN_TEXT = re.compile(_LITERAL + b"{1,64}")
# One character, of which the pattern tells apart only those of ASCII, and how often it comes.
_TERM = re.compile(
    rb"(%b|%b|\[\^?+%b\]|\.|\\[dswDSW])([+*?]\??)?" % (_LITERAL, _PUNCTUATION, _MEMBERS)
)
_LONGEST_PATTERN = 128
_LONG_CHARACTER = re.compile(
    rb"[\xc2-\xdf]C|\xe0[\xa0-\xbf]C|[\xe1-\xef]CC"
    rb"|\xf0[\x90-\xbf]CC|[\xf1-\xf3]CCC|\xf4[\x80-\x8f]CC".replace(b"C", rb"[\x80-\xbf]")
)
_MOST_BACKTRACKING = 1 << 25
_SHORT_REWRITE = re.compile(rb"[^\\]{0,8}")
_RESERVE_EVERY = 1 << 20


class _Pattern(Protocol):
    """The part of `re`'s interface that RE2 is used through."""

    groups: int
    programsize: int

    def fullmatch(self, text: bytes) -> re.Match[bytes] | None: ...

    def finditer(self, text: bytes) -> Iterator[re.Match[bytes]]: ...


@lru_cache(maxsize=128)
def _compile(pattern: bytes) -> _Pattern:
    re2 = library("re2", "text")
    options = re2.Options()
    options.log_errors = False
    try:
        compiled: _Pattern = re2.compile(pattern, options)
    except re2.error as error:
        raise InvalidArgumentError(f"invalid regular expression {pattern[:200]!r}") from error
    return compiled


def _members(pattern: bytes) -> bytes:
    """Returns the ASCII characters that a pattern matches."""
    return bytes(code for code in range(128) if _compile(pattern).fullmatch(bytes([code])))


@lru_cache(maxsize=128)
def _translated(pattern: bytes) -> tuple[re.Pattern[str], float] | None:
    """Returns a pattern with no groups as Python's, and the longest text that is safe with that."""
    is_simple = len(pattern) <= _LONGEST_PATTERN and not _TERM.sub(b"", pattern).strip(b"|")
    if not is_simple or _compile(pattern).fullmatch(b""):
        return None

    def spelled_out(term: re.Match[bytes]) -> bytes:
        others = rb"\x80-\U0010ffff" if _compile(term[1]).fullmatch("é".encode()) else b""
        members = re.escape(_members(term[1])) + others
        return (b"[%b]" % members if members else rb"[^\s\S]") + (term[2] or b"")

    repeats = [repeat[:1] for _, repeat in _TERM.findall(pattern) if repeat]
    optional = repeats.count(b"?")
    longest = (_MOST_BACKTRACKING / len(pattern) / 2**optional) ** (
        1 / (1 + len(repeats) - optional)
    )
    return re.compile(_TERM.sub(spelled_out, pattern).decode()), longest


@lru_cache(maxsize=128)
def _quick(pattern: bytes, rewrite: bytes) -> Callable[[bytes], bytes] | None:
    """Returns a replacer that runs no Python for each match, if the pattern cannot backtrack."""
    if _PLAIN_TEXT.fullmatch(pattern):
        return lambda text: text.replace(pattern, rewrite)
    if not _ASCII_SET.fullmatch(pattern):
        return None
    members = _members(pattern)
    if not rewrite:
        return lambda text: text.translate(None, members)
    repeat = b"+" * pattern.endswith(b"+")
    return partial(re.compile(b"[%b]%b" % (re.escape(members), repeat)).sub, rewrite)


def _is_inside_character(text: bytes, position: int) -> bool:
    nearby = _LONG_CHARACTER.finditer(text, max(position - 3, 0), position + 3)
    return any(character.start() < position < character.end() for character in nearby)


def _matches(pattern: _Pattern, text: bytes) -> Iterator[re.Match[bytes]]:
    """Leaves out an empty match that touches the one before it or falls inside a character."""
    previous_end = -1
    for match in pattern.finditer(text):
        budgets.check_time()
        start, end = match.span()
        if start < end or not (start == previous_end or _is_inside_character(text, end)):
            previous_end = end
            yield match


def _template(rewrite: bytes, groups: int) -> list[bytes | int]:
    """Returns a rewrite as literal text and group numbers."""
    parts: list[bytes | int] = []
    for position, part in enumerate(_ESCAPE.split(rewrite)):
        if position % 2 == 0 or part == b"\\":
            parts.append(part)
        else:
            require(part.isdigit() and int(part) <= groups, "the rewrite names no such group")
            parts.append(int(part))
    return parts


@op("StaticRegexReplace", sizes=like(0), on_strings=True)
def _replace(x: Array, *, pattern: bytes, rewrite: bytes, replace_global: bool = True) -> Array:
    compiled = _compile(pattern)
    budgets.reserve_work(total_length(x) * compiled.programsize)
    template = _template(rewrite, compiled.groups)
    translated = None
    if replace_global and _SHORT_REWRITE.fullmatch(rewrite):
        reserve_objects(x.size, total_length(x) * len(rewrite))
        if quick := _quick(pattern, rewrite):
            return map_elements(quick, x)
        translated = _translated(pattern)
    written = reserved = 0

    def replace(text: bytes) -> bytes:
        nonlocal written, reserved
        if translated and len(text) <= translated[1]:  # RE2's wrapper runs Python for each match.
            budgets.check_time()
            with suppress(UnicodeDecodeError):
                return translated[0].sub(rewrite.decode(), text.decode()).encode()
        pieces, position = [], 0
        for match in _matches(compiled, text):
            start, end = match.span()
            written += len(rewrite) + len(template) * (8 + end - start)
            if written > reserved + _RESERVE_EVERY:
                reserve_objects(x.size, reserved := written)
            pieces.append(text[position:start])
            pieces += [match[part] or b"" if isinstance(part, int) else part for part in template]
            position = end
            if not replace_global:
                break
        return b"".join([*pieces, text[position:]])

    return map_elements(replace, x)


@op("RegexReplace", sizes=like(0), on_strings=True)
def _replace_by_inputs(
    x: Array, pattern: Array, rewrite: Array, *, replace_global: bool = True
) -> Array:
    return _replace(
        x, pattern=pattern.item(), rewrite=rewrite.item(), replace_global=replace_global
    )


@op("StaticRegexFullMatch", sizes=like(0), on_strings=True)
def _full_match(x: Array, *, pattern: bytes) -> Array:
    compiled = _compile(pattern)
    budgets.reserve_work(total_length(x) * compiled.programsize)
    return map_elements(lambda text: compiled.fullmatch(text) is not None, x, np.dtype(bool))


@op("RegexFullMatch", sizes=like(0), on_strings=True)
def _full_match_by_input(x: Array, pattern: Array) -> Array:
    return _full_match(x, pattern=pattern.item())
