"""Glob, in TensorFlow's dialect, listing only the directories that a pattern needs."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from fsio import parallel, store, uris
from fsio.errors import Error, NotDirectoryError, NotFoundError
from fsio.uris import UriLike

_TOKEN = re.compile(r"\\(?P<escaped>.)|\[(?P<set>[!^]?+(?:\\.|.)(?:\\.|[^]\\])*+)]|.", re.DOTALL)
_SET_MEMBER = re.compile(r"\\?(.)(?:-\\?(.))?", re.DOTALL)
# About as many listed names as take the time of one more request.
_NAMES_PER_REQUEST = 50
_FEW_FOLDERS = 4
_BACKSLASH_DIVIDES = os.name == "nt"

Passed = tuple[type[Error], ...]


class _Step(NamedTuple):
    """The pattern for one name of a path."""

    prefix: str
    """The text before the first wildcard."""
    matches: Callable[[str], object]
    is_literal: bool


def glob(pattern: UriLike) -> list[str]:
    """Returns the sorted URIs that match `pattern`.

    `*` is any run of characters within one name, `?` is one character, `[a-c]` one of a set and
    `[^a-c]` or `[!a-c]` one outside it. A backslash makes the next character literal.
    """
    return matches(uris.text(pattern))


def matches(text: str, passed: Passed = ()) -> list[str]:
    """As `glob`, taking a path that raises one of `passed` for one that is not there."""
    if _BACKSLASH_DIVIDES and not uris.has_scheme(text):  # It still escapes a pair of brackets.
        text = re.sub(r"(\\\[[^\\]*\\])|\\", lambda found: found[1] or "/", text)
    scheme, separator, path = text.partition("://") if uris.has_scheme(text) else ("", "", text)
    directories_only = path.endswith("/") and bool(path.strip("/"))
    steps = [_compile(name) for name in (path.rstrip("/") if directories_only else path).split("/")]
    fixed = next((i for i, step in enumerate(steps) if not step.is_literal), len(steps))
    base = scheme + separator + "".join(f"{step.prefix}/" for step in steps[:fixed])
    if fixed == len(steps):
        literal = base if directories_only else base[:-1]
        try:
            return [literal] if store.find(literal) else []
        except passed:
            return []
    wild = [step for step in steps[fixed:] if step.prefix or not step.is_literal]
    found = _search(base, wild, passed)
    if directories_only:
        return sorted({f"{uri}/" for uri, is_dir in found if is_dir})
    return sorted({uri for uri, _ in found})


def _search(base: str, steps: list[_Step], passed: Passed) -> list[tuple[str, bool]]:
    """Returns each match under `base`, and whether it is a directory.

    Where many folders match, one flat listing is tried, until it costs more than theirs would.
    """
    workers = 1 if store.capabilities(base).directories else store.tuning(base).concurrency
    found = _advance([base], steps[0], workers, passed)
    for step in steps[1:]:
        folders = [f"{uri}/" for uri, is_dir in found if is_dir]
        if len(folders) > _FEW_FOLDERS:
            tree = store.flat_entries(base, steps[0].prefix, len(folders) * _NAMES_PER_REQUEST)
            if tree is not None:
                return [m for e in tree if (m := _match_path(base, steps, e.name, e.is_dir))]
        found = _advance(folders, step, workers, passed)
    return found


def _match_path(base: str, steps: list[_Step], path: str, is_dir: bool) -> tuple[str, bool] | None:
    names = path.split("/")
    if len(names) < len(steps) or not all(s.matches(n) for s, n in zip(steps, names, strict=False)):
        return None
    return base + "/".join(names[: len(steps)]), is_dir or len(names) > len(steps)


def _advance(
    folders: list[str], step: _Step, workers: int, passed: Passed
) -> list[tuple[str, bool]]:
    found: list[tuple[str, bool]] = []
    absent: Passed = (NotFoundError, NotDirectoryError, *passed)

    def search(folder: str) -> None:
        try:
            if step.is_literal:
                found.append((folder + step.prefix, store.stat(folder + step.prefix).is_dir))
            else:
                entries = store.entries(folder or ".", step.prefix)
                found.extend([(folder + e.name, e.is_dir) for e in entries if step.matches(e.name)])
        except absent:
            pass

    parallel.for_each(search, folders, workers)
    return found


def _compile(pattern: str) -> _Step:
    prefix, is_literal = "", True
    runs = [""]  # The expressions between the stars.
    for token in _TOKEN.finditer(pattern):
        if token[0] in ("*", "?") or token["set"]:
            is_literal = False
        elif is_literal:
            prefix += token[0][-1]
        if token[0] == "*":
            runs.append("")
        elif token["set"]:
            runs[-1] += _set_expression(token["set"])
        else:
            runs[-1] += "." if token[0] == "?" else re.escape(token[0][-1])
    # Atomic groups take the first fit of each inner run, so many stars cannot blow up the search.
    inner = "".join(f"(?>.*?{run})" for run in runs[1:-1])
    expression = runs[0] + inner + (f".*{runs[-1]}" if len(runs) > 1 else "")
    return _Step(prefix, re.compile(f"(?=.){expression}", re.DOTALL).fullmatch, is_literal)


def _set_expression(members: str) -> str:
    negated = members[0] in "!^"
    spans = [(low, high or low) for low, high in _SET_MEMBER.findall(members[negated:])]
    ranges = "".join(f"{re.escape(low)}-{re.escape(high)}" for low, high in spans if low <= high)
    if not ranges:
        return "." if negated else "(?!)"
    return f"[^{ranges}]" if negated else f"[{ranges}]"
