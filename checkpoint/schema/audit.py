"""Holds tensors against a policy's rules, a stretch at a time."""

import math
import operator
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from fsio import uris
from fsio.checkpoint.schema import numeric
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.names import MAX_SUGGESTIONS, Patterns, suggestion
from fsio.checkpoint.schema.rules import Rule
from fsio.checkpoint.schema.table import Stored
from fsio.errors import DataLossError, InvalidArgumentError, printable

_MAX_LISTED = 20
_MAX_QUOTED = 80


class Finding(NamedTuple):
    """One thing that is wrong: with a tensor, or with the whole checkpoint if that is None."""

    tensor: str | None
    kind: Literal["damage", "non-finite", "rule", "unsafe"]
    message: str

    def __str__(self) -> str:
        return printable(self.message if self.tensor is None else f"{self.tensor}: {self.message}")


class RuleError(InvalidArgumentError):
    """A checkpoint breaks the policy's rules. `findings` has every breach in what was read."""

    findings: list[Finding]


class _Condition(NamedTuple):
    """One demand of a rule. `holds` says which elements of a block meet it."""

    rule: Rule
    failure: str
    on_strings: bool
    holds: Callable[[Array], Array]


class _Breach(NamedTuple):
    position: int
    value: object
    elements: int


class RuleBook:
    """Which rules apply to which tensors of one checkpoint."""

    def __init__(
        self,
        rules: Sequence[Rule],
        tensors: Mapping[str, Stored],
        descriptions: Mapping[str, Structure],
    ) -> None:
        self.tensors = tensors
        self.big_integers = {
            name
            for name, kind in descriptions.items()
            if (kind.get("kind") if isinstance(kind, dict) else kind) == "bigint"
        }
        """Stored as text, but loaded as numbers, and so judged as numbers."""
        self.unmatched: list[str] = []
        self.conditions: dict[str, list[_Condition]] = {}
        self.mistyped: dict[str, list[str]] = {}
        # Unlike in a selection, a tensor that is named as a glob is does not hide the others.
        matches = Patterns(rule.pattern for rule in rules).matches(tensors)
        for rule in rules:
            conditions = list(_conditions(rule))
            names = matches[rule.pattern]
            for name in names:
                self._apply(rule, conditions, name)
            if not (names or rule.optional):
                near = len(self.unmatched) < MAX_SUGGESTIONS and suggestion(rule.pattern, tensors)
                advice = near or "; make it optional if that is fine"
                self.unmatched.append(f"no tensor matches the rule {rule.pattern!r}{advice}")

    def _apply(self, rule: Rule, conditions: list[_Condition], name: str) -> None:
        dtype = self.tensors[name].dtype
        is_string = dtype.family == "string" and name not in self.big_integers
        is_number = numeric.holds_numbers(dtype) or name in self.big_integers
        fitting = [c for c in conditions if (is_string if c.on_strings else is_number)]
        if fitting:
            self.conditions.setdefault(name, []).extend(fitting)
        if rule.dtypes is not None and dtype.name not in rule.dtypes:
            expected = " or ".join(rule.dtypes) or "any allowed type"
        elif name == rule.pattern and len(fitting) < len(conditions):
            expected = "a string" if is_number else "a number"
        else:
            return
        found = "a Python int" if name in self.big_integers else dtype.name
        self.mistyped.setdefault(name, []).append(f"is {found}, not {expected} {_cited(rule)}")


class Audit:
    """Collects the breaches in what it is shown, from any thread."""

    def __init__(self, book: RuleBook) -> None:
        self._book = book
        self._breaches: dict[str, dict[_Condition, _Breach]] = {}
        self._lock = threading.Lock()

    def examine(self, names: Sequence[str], flat: Array, start: int = 0) -> bool:
        """Judges row-major elements from `start` of the one tensor that has all these names.

        Returns whether they passed.
        """
        book = self._book
        if not book.conditions:
            return True
        asking: dict[bool, dict[_Condition, list[str]]] = {}
        for name in names:
            for condition in book.conditions.get(name, ()):
                conditions = asking.setdefault(name in book.big_integers, {})
                conditions.setdefault(condition, []).append(name)
        for is_big_integer, conditions in asking.items():
            elements = _integers(flat) if is_big_integer else flat
            dtype = book.tensors[names[0]].dtype
            for condition, breach in _breaches(conditions, elements, dtype, start):
                for name in conditions[condition]:
                    self._note(name, condition, breach)
        return self._breaches.keys().isdisjoint(names)

    def _note(self, name: str, condition: _Condition, breach: _Breach) -> None:
        with self._lock:
            known = self._breaches.setdefault(name, {})
            if earlier := known.get(condition):
                first = min(earlier, breach, key=lambda breach: breach.position)
                breach = first._replace(elements=earlier.elements + breach.elements)
            known[condition] = breach

    def findings(self, names: Iterable[str], positions: bool = True) -> list[Finding]:
        """Returns the rules that match nothing, and what is wrong with `names`."""
        found = [Finding(None, "rule", problem) for problem in self._book.unmatched]
        for name in names:
            shape = self._book.tensors[name].shape if positions else ()
            with self._lock:
                breaches = list(self._breaches.get(name, {}).items())
            messages = [_describe(condition, breach, shape) for condition, breach in breaches]
            found += [
                Finding(name, "rule", m) for m in self._book.mistyped.get(name, []) + messages
            ]
        return found

    def enforce(self, names: Iterable[str], uri: str, positions: bool = True) -> None:
        """Raises one `RuleError` for all the findings, if there are any."""
        if findings := self.findings(names, positions):
            lines = [str(finding) for finding in findings[:_MAX_LISTED]]
            if len(findings) > _MAX_LISTED:
                lines.append(f"and {len(findings) - _MAX_LISTED:,} more")
            error = RuleError("\n  ".join(["it breaks the policy's rules:", *lines]), uri)
            error.findings = findings
            raise error


def _breaches(
    conditions: Iterable[_Condition], flat: Array, dtype: DType, start: int
) -> Iterator[tuple[_Condition, _Breach]]:
    for block in numeric.blocks(flat):
        for column, inner in numeric.columns(block, dtype):
            if inner is not dtype and not numeric.is_number(inner):
                continue
            values = numeric.computable(column, inner)
            for condition in conditions:
                with np.errstate(all="ignore"):
                    holds = condition.holds(values)
                if not holds.all():
                    first = int(holds.argmin())
                    position = start + first * block.size // column.size
                    count = holds.size - int(np.count_nonzero(holds))
                    yield condition, _Breach(position, values[first], count)
        start += block.size


def _conditions(rule: Rule) -> Iterator[_Condition]:
    if rule.finite:
        yield _Condition(rule, "is not finite", False, _is_finite)
    for bound, word, relation in (rule.min, "least", operator.ge), (rule.max, "most", operator.le):
        if bound is not None:
            holds = partial(_compared, relation, bound)
            yield _Condition(rule, f"is not at {word} {bound}", False, holds)
    if (longest := rule.max_length) is not None:
        failure = f"is longer than {longest:,} bytes"
        yield _Condition(rule, failure, True, _each(lambda item: len(item) <= longest))
    if rule.regex is not None:
        match = re.compile(rule.regex).fullmatch
        failure = f"does not match {rule.regex!r}"
        yield _Condition(rule, failure, True, _each(lambda item: bool(match(_text(item)))))
    if rule.safe_path:
        is_safe = _each(lambda item: uris.path_problem(_text(item)) is None)
        yield _Condition(rule, "is not a safe relative path", True, is_safe)


def _is_finite(values: Array) -> Array:
    return np.ones(values.size, bool) if values.dtype == object else np.isfinite(values)


def _compared(relation: Callable[[Any, Any], Array], bound: float, values: Array) -> Array:
    """A bound is rounded as the values were, so that float32's 0.1 is at most 0.1."""
    if values.dtype.kind == "c":
        values = np.abs(values)
    if values.dtype.kind == "f" and abs(bound) > float(np.finfo(values.dtype).max):
        values = values.astype(np.float64)
    elif values.dtype.kind in "iu" and abs(bound) < math.inf:  # A float would round 64-bit values.
        bound = math.ceil(bound) if relation is operator.ge else math.floor(bound)
    return relation(values, bound)


def _each(test: Callable[[bytes], bool]) -> Callable[[Array], Array]:
    return lambda strings: np.fromiter(map(test, strings), bool, strings.size)


def _text(item: bytes) -> str:
    return item.decode(errors="surrogateescape")


def _integers(flat: Array) -> Array:
    try:
        return np.array([int(item, 16) for item in flat], object)
    except (TypeError, ValueError):
        raise DataLossError("its tensor is not what the stored tree says it is") from None


def _describe(condition: _Condition, breach: _Breach, shape: tuple[int, ...]) -> str:
    value = breach.value
    if isinstance(value, bytes):
        shown = repr(_text(value[:_MAX_QUOTED])) + "..." * (len(value) > _MAX_QUOTED)
    else:
        shown = f"{value:#x}"[:_MAX_QUOTED] if isinstance(value, int) else str(value)
    where = f" at {list(map(int, np.unravel_index(breach.position, shape)))}" if shape else ""
    others = f", like {breach.elements - 1:,} more" if breach.elements > 1 else ""
    return f"{shown}{where} {condition.failure}{others} {_cited(condition.rule)}"


def _cited(rule: Rule) -> str:
    return f"(rule {rule.pattern!r})"
