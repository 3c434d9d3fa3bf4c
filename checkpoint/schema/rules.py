"""Rules for the values that a checkpoint may hold."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real

from fsio.checkpoint.schema.dtypes import BY_NAME
from fsio.checkpoint.schema.names import suggestion
from fsio.errors import InvalidArgumentError

_ONLY_READ = ("float128", "complex256")


@dataclass(frozen=True)
class Rule:
    """What must hold for the tensors that `pattern` matches: a name, a glob, or a path above them.

    A glob passes over the tensors that a condition cannot judge, such as strings for `max`. A
    tensor that is named exactly must be of a type that every condition can judge.
    """

    pattern: str
    _: KW_ONLY
    finite: bool = False
    """No NaN and no infinity."""
    min: float | None = None
    """The least value allowed. NaN is within no range; a complex number goes by its magnitude."""
    max: float | None = None
    dtypes: Sequence[str] | None = None
    """The names of the types allowed, such as "float32" and "string"."""
    max_length: int | None = None
    """The most bytes in each string."""
    regex: str | None = None
    """What each string, as UTF-8, must match in full."""
    safe_path: bool = False
    """Each string is a relative path that stays inside its folder, as for `fsio.safe_join`."""
    optional: bool = False
    """The pattern may match nothing. Otherwise that is a breach, so that a typo cannot pass."""

    def __post_init__(self) -> None:
        if self.dtypes is not None:
            several = isinstance(self.dtypes, list | tuple | set | frozenset)
            object.__setattr__(self, "dtypes", tuple(self.dtypes) if several else (self.dtypes,))
        if problem := self._problem():
            raise InvalidArgumentError(f"the rule for {self.pattern!r}: {problem}")

    def _problem(self) -> str | None:
        if not isinstance(self.pattern, str) or not self.pattern:
            return "its pattern must be a tensor's name or a glob"
        for field in ("finite", "safe_path", "optional"):
            if not isinstance(getattr(self, field), bool):
                return f"{field} must be true or false, not {getattr(self, field)!r}"
        for field, bound in (("min", self.min), ("max", self.max)):
            if bound is not None and not is_number(bound):
                return f"{field} must be a number, not {bound!r}"
        if self.min is not None and self.max is not None and self.min > self.max:
            return f"min = {self.min} is above max = {self.max}"
        length = self.max_length
        if length is not None and (type(length) is not int or length < 0):
            return f"max_length must be a whole number, not {length!r}"
        for name in self.dtypes or ():
            if not isinstance(name, str) or not (name in BY_NAME or name in _ONLY_READ):
                return f"{name!r} is not the name of a dtype{suggestion(str(name), BY_NAME)}"
        try:
            re.compile("" if self.regex is None else self.regex).match("")
        except (re.error, TypeError, OverflowError) as error:
            return f"{self.regex!r} is not a regular expression: {error}"
        return None


def is_number(value: object) -> bool:
    """Whether a value can be a limit."""
    return isinstance(value, Real) and not isinstance(value, bool) and value == value
