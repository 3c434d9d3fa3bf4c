"""Choosing tensors by name, and helping with names that are nearly right."""

import bisect
import fnmatch
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from fsio.errors import InvalidArgumentError, NotFoundError

Select = str | Iterable[str]

_MAX_LISTED = 20
_MAX_COMPARED = 300
_WILDCARD = re.compile(r"[*?[]")


class NoSuchTensorError(NotFoundError):
    """The checkpoint is there, and a name or a pattern matches nothing in it."""


def terms_of(select: Select) -> list[str]:
    """Returns the names and patterns as a list, which can be gone through again."""
    terms = [select] if isinstance(select, str) or not isinstance(select, Iterable) else [*select]
    if not all(isinstance(term, str) for term in terms):
        raise InvalidArgumentError("select takes tensor names or glob patterns, as str")
    return terms


class Selection:
    """Names or glob patterns. An exact name wins, and a path stands for all that is under it.

    A name is tried only on the patterns that start as it does, so thousands of them cost little.
    """

    def __init__(self, select: Select, available: Collection[str], uri: str) -> None:
        terms = terms_of(select)
        self._exact = {term for term in terms if term in available}
        self._patterns: dict[str, list[re.Pattern[str]]] = {}
        inexact = [term for term in terms if term not in self._exact]
        names = sorted(available) if inexact else []
        for term in inexact:
            path = term.rstrip("/")
            lead = _WILDCARD.split(path)[0]
            pattern = re.compile(f"{fnmatch.translate(term)}|{re.escape(path)}/")
            if not any(map(pattern.match, _starting_with(lead, names))):
                raise no_such_tensor(term, available, uri)
            self._patterns.setdefault(lead, []).append(pattern)
        self._lead_lengths = set(map(len, self._patterns))

    def __contains__(self, name: str) -> bool:
        return name in self._exact or any(
            pattern.match(name)
            for length in self._lead_lengths
            for pattern in self._patterns.get(name[:length], ())
        )


def _starting_with(lead: str, names: list[str]) -> Iterator[str]:
    position = bisect.bisect_left(names, lead)
    while position < len(names) and names[position].startswith(lead):
        yield names[position]
        position += 1


def no_such_tensor(name: str, available: Collection[str], uri: str) -> NoSuchTensorError:
    """Returns the error for an unknown name."""
    return NoSuchTensorError(f"no tensor matches {name!r}{suggestion(name, available)}", uri)


def suggestion(name: str, available: Collection[str]) -> str:
    """Returns "; did you mean ...?", or nothing if no name is near."""
    import difflib
    import heapq

    # Comparing is slow, so only the names that share the most letter pairs are compared.
    pairs = _pairs(name)
    likely = heapq.nlargest(_MAX_COMPARED, available, key=lambda other: len(pairs & _pairs(other)))
    near = difflib.get_close_matches(name, likely) or [n for n in likely if name and name in n][:3]
    return f"; did you mean {' or '.join(map(repr, near))}?" if near else ""


def _pairs(name: str) -> set[tuple[str, str]]:
    return set(itertools.pairwise(name))


def listed(names: Sequence[str]) -> str:
    """Quotes names for a message, as many as can be read."""
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(repr, names[:_MAX_LISTED])) + more
