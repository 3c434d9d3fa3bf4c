"""New names for tensors, by regular expressions that apply in order."""

import re
from collections.abc import Iterable, Iterator, Mapping
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from fsio.checkpoint.schema.names import LiteralIndex
from fsio.checkpoint.trees.flattening import check_names
from fsio.errors import InvalidArgumentError

Rename = Mapping[str, str] | Iterable[tuple[str, str]]


def listed(rename: Rename) -> list[tuple[str, str]]:
    """Returns the patterns with their replacements, as a list that can be gone through again."""
    return list(rename.items() if isinstance(rename, Mapping) else rename)


def matches_any(names: Iterable[str], renames: list[tuple[str, str]]) -> bool:
    """Whether the first rename would change one of the names."""
    return any(map(_compiled(*renames[0]).search, names))


def new_names(old_names: Iterable[str], renames: list[tuple[str, str]]) -> dict[str, str]:
    """Maps each name to what `re.sub` makes of it with each pattern and replacement in turn."""
    regexes = [_compiled(pattern, replacement) for pattern, replacement in renames]
    index = LiteralIndex(list(map(_literals, regexes)))
    unused = set(range(len(renames)))

    def renamed(name: str) -> str:
        waiting = sorted(index.candidates(name), reverse=True)
        while waiting:
            turn = waiting.pop()
            name, count = regexes[turn].subn(renames[turn][1], name)
            if count:
                unused.discard(turn)
                waiting = sorted((n for n in index.candidates(name) if n > turn), reverse=True)
        return name

    names = {name: renamed(name) if renames else name for name in old_names}
    if unused:
        pattern, _ = renames[min(unused)]
        raise InvalidArgumentError(f"the rename {pattern!r} matches no tensor's name")
    if renames:
        check_names(names.values())
    taken: dict[str, str] = {}
    for old, new in names.items():
        if old and not new:
            raise InvalidArgumentError(f"renaming leaves {old!r} with no name")
        if taken.setdefault(new, old) != old:
            raise InvalidArgumentError(f"{taken[new]!r} and {old!r} would both be named {new!r}")
    return names


def _compiled(pattern: str, replacement: str) -> re.Pattern[str]:
    try:
        regex = re.compile(pattern)
        regex.sub(replacement, "")  # This parses the replacement.
    except (re.error, IndexError) as error:
        message = f"cannot rename {pattern!r} to {replacement!r}: {error}"
        raise InvalidArgumentError(message) from None
    return regex


def _literals(regex: re.Pattern[str]) -> list[str]:
    """Returns texts that every match holds."""
    if regex.flags & re.IGNORECASE:
        return []
    return "".join(_spelled(_parser.parse(regex.pattern, regex.flags))).split("\0")


def _spelled(parsed: Any) -> Iterator[str]:
    """Yields each fixed character of a regular expression, and a NUL for anything else."""
    for operation, argument in parsed:
        if operation is _parser.SUBPATTERN and not argument[1]:  # A group that sets no flags.
            yield from _spelled(argument[-1])
        else:
            yield chr(argument) if operation is _parser.LITERAL else "\0"
