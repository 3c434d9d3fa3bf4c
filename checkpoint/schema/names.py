"""Choosing tensors by name, and helping with names that are nearly right."""

import fnmatch
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from fsio.errors import InvalidArgumentError, NotFoundError

Select = str | Iterable[str]

MAX_SUGGESTIONS = 10
"""For one call, as each goes through every name."""

_MAX_LISTED = 20
_MAX_COMPARED = 300
_MAX_SEARCHED_SINGLY = 64
_WILDCARDS = re.compile(r"\[.*\]|[*?[]", re.DOTALL)


def terms_of(select: Select) -> list[str]:
    """Returns the names and patterns as a list, which can be gone through again."""
    terms = [select] if isinstance(select, str) or not isinstance(select, Iterable) else [*select]
    if not all(isinstance(term, str) for term in terms):
        raise InvalidArgumentError("select takes tensor names or glob patterns, as str")
    return terms


class LiteralIndex:
    """Tells which of thousands of patterns may match a name, at a cost that the name alone sets."""

    def __init__(self, literals: Sequence[Sequence[str]]) -> None:
        """Each pattern comes as texts that all its matches hold, and is filed under the rarest."""
        uses = Counter(itertools.chain.from_iterable(literals))
        self._filed: dict[str, list[int]] = {}
        for number, texts in enumerate(literals):
            rarest = min(filter(None, texts), key=lambda text: (uses[text], -len(text)), default="")
            self._filed.setdefault(rarest, []).append(number)
        self._lengths = set(map(len, self._filed))

    def candidates(self, name: str) -> list[int]:
        """Returns the numbers of the patterns that are worth trying, in any order."""
        filed = self._filed
        if len(filed) <= _MAX_SEARCHED_SINGLY:
            return [number for text in filed if text in name for number in filed[text]]
        parts = {name[i : i + n] for n in self._lengths for i in range(len(name) - n + 1)}
        return [number for text in filed.keys() & parts for number in filed[text]]


class Patterns:
    """Terms that each match as a name, as a glob, and as a path that goes on with "/" or "."."""

    def __init__(self, terms: Iterable[str]) -> None:
        self._terms = list(dict.fromkeys(terms))
        paths = [term.rstrip("/").removesuffix(".") for term in self._terms]
        self._folders = [(f"{path}/", f"{path}.") for path in paths]
        self._globs = {
            term: re.compile(fnmatch.translate(term))
            for term in filter(_WILDCARDS.search, self._terms)
        }
        self._index = LiteralIndex(list(map(_WILDCARDS.split, paths)))

    def matching(self, name: str) -> Iterator[str]:
        """Yields the terms that match `name`."""
        for number in self._index.candidates(name):
            term, folder = self._terms[number], self._folders[number]
            glob = self._globs.get(term)
            if (glob and glob.match(name)) or name == term or name.startswith(folder):
                yield term

    def matches(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Returns the names that each term matches, in their order."""
        found: dict[str, list[str]] = {term: [] for term in self._terms}
        for name in names if found else ():
            for term in self.matching(name):
                found[term].append(name)
        return found


class Selection:
    """Names or glob patterns. An exact name wins, and a path stands for all that is under it."""

    def __init__(self, select: Select, available: Collection[str], uri: str) -> None:
        terms = terms_of(select)
        self._exact = {term for term in terms if term in available}
        unmatched = dict.fromkeys(term for term in terms if term not in self._exact)
        self._patterns = Patterns(unmatched)
        for name in itertools.takewhile(lambda _: unmatched, available):
            for term in self._patterns.matching(name):
                unmatched.pop(term, None)
        if unmatched:
            raise no_match(next(iter(unmatched)), available, uri)

    def __contains__(self, name: str) -> bool:
        return name in self._exact or next(self._patterns.matching(name), None) is not None


class Filter:
    """The names that `select` takes, or else all, less those that `exclude` takes."""

    def __init__(self, select: Select | None = None, exclude: Select | None = None) -> None:
        self.select = None if select is None else terms_of(select)
        self.exclude = [] if exclude is None else terms_of(exclude)

    def among(self, available: Collection[str], uri: str) -> Callable[[str], bool]:
        """Returns the test for a name. A term that matches nothing is an error."""
        taken = None if self.select is None else Selection(self.select, available, uri)
        dropped = Selection(self.exclude, available, uri) if self.exclude else ()
        return lambda name: (taken is None or name in taken) and name not in dropped


def no_match(term: str, available: Collection[str], uri: str) -> InvalidArgumentError:
    """Returns the error for a mistyped term. It must not read as "start from scratch"."""
    return InvalidArgumentError(no_such_tensor(term, available, uri).message, uri)


def no_such_tensor(name: str, available: Collection[str], uri: str) -> NotFoundError:
    """Returns the error for looking up an unknown name in an open checkpoint."""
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
