"""The arguments that TensorFlow declares for each op. Kernels need none of this, but callers do.

A line of op_defs.txt is `Op|inputs|outputs|attributes|renamed`.

- An argument is `name:type`, where the type is an attribute or `=dtype`. After it, `*attribute`
  sizes a list, and `&` marks a reference.
- An attribute is `name:kind`. The kind `index` is a type that must be an integer one.
- `python_name:name` is a name that `tf.raw_ops` changes.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from fsio.checkpoint.schema import dtypes

_ARGUMENT = re.compile(r"(\w+):(=?\w+)\*?(\w*)(&?)")


class Argument(NamedTuple):
    """An input or an output, which may be a list of tensors."""

    name: str
    type: str
    sized_by: str = ""
    is_reference: bool = False

    @property
    def fixed_type(self) -> dtypes.DType | None:
        """The type, if no attribute chooses it."""
        return dtypes.BY_NAME[self.type[1:]] if self.type.startswith("=") else None

    @property
    def is_mixed(self) -> bool:
        """Whether it is a list whose tensors each have a type of their own."""
        return self.type == self.sized_by


class OpDef(NamedTuple):
    """One op's arguments, and the kind of each of its attributes."""

    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    attributes: dict[str, str]
    renamed: dict[str, str]


def find(op: str) -> OpDef | None:
    """Returns None for an op that is not TensorFlow's own."""
    line = _lines().get(op)
    return None if line is None else _parse(line)


@cache
def _lines() -> dict[str, str]:
    text = resources.files(__package__).joinpath("op_defs.txt").read_text("ascii")
    return {line.partition("|")[0]: line for line in text.splitlines()}


@cache
def _parse(line: str) -> OpDef:
    _, inputs, outputs, *tables = line.split("|")
    kinds, renamed = (dict(pair.split(":") for pair in table.split()) for table in tables)
    return OpDef(_arguments(inputs), _arguments(outputs), kinds, renamed)


def _arguments(text: str) -> tuple[Argument, ...]:
    found = _ARGUMENT.findall(text)
    return tuple(Argument(name, type, size, bool(mark)) for name, type, size, mark in found)


def regroup(
    arguments: Sequence[Argument], flat: Sequence[Any], attributes: Mapping[str, Any]
) -> list[list[Any]]:
    """Cuts flattened tensors into a list for each argument. Lists of unstated size are equal."""
    stated = [attributes.get(a.sized_by) if a.sized_by else 1 for a in arguments]
    sizes = [len(size) if isinstance(size, tuple) else size for size in stated]
    share = (len(flat) - sum(filter(None, sizes))) // max(sizes.count(None), 1)
    groups, start = [], 0
    for size in sizes:
        groups.append(list(flat[start : start + (share if size is None else size)]))
        start += len(groups[-1])
    return groups


def implied(arguments: Sequence[Argument], types: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """Returns the attributes that follow from the types of each argument's tensors."""
    attributes: dict[str, Any] = {}
    for argument, own in zip(arguments, types, strict=True):
        if argument.is_mixed:
            attributes[argument.type] = tuple(own)
            continue
        if argument.sized_by:
            attributes[argument.sized_by] = len(own)
        if own and not argument.fixed_type:
            attributes[argument.type] = own[0]
    return attributes
