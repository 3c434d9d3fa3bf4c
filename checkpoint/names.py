"""Choosing tensors by name, and helping with names that are nearly right."""

import fnmatch
import itertools
import re
from collections.abc import Collection, Iterable, Sequence

from fsio.errors import InvalidArgumentError, NotFoundError

Select = str | Iterable[str]

_MAX_LISTED = 20
_MAX_COMPARED = 300


class Selection:
    """Names or glob patterns. An exact name wins, and a path stands for all that is under it."""

    def __init__(self, select: Select, available: Collection[str], uri: str) -> None:
        terms = [select] if isinstance(select, str) else list(select)
        if not all(isinstance(term, str) for term in terms):
            raise InvalidArgumentError("select takes tensor names or glob patterns, as str")
        self._exact = {term for term in terms if term in available}
        self._patterns = []
        for term in terms:
            if term in self._exact:
                continue
            pattern = re.compile(f"{fnmatch.translate(term)}|{re.escape(term.rstrip('/'))}/")
            if not any(map(pattern.match, available)):
                raise no_such_tensor(term, available, uri)
            self._patterns.append(pattern)

    def __contains__(self, name: str) -> bool:
        return name in self._exact or any(pattern.match(name) for pattern in self._patterns)


def no_such_tensor(name: str, available: Collection[str], uri: str) -> NotFoundError:
    """Returns the error for an unknown name."""
    return NotFoundError(f"no tensor matches {name!r}{suggestion(name, available)}", uri)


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
