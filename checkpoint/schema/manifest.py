"""What fsio stores beside the tensors, in every format: its version, the tree and the metadata."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fsio.checkpoint.schema.policy import DEFAULT, Policy, parsed_size
from fsio.errors import DataLossError, InvalidArgumentError, UnimplementedError

FORMAT_VERSION = 1

_MAX_DIGITS = 4300  # Python's default limit on converting between int and text.
_TOO_LARGE = 10**_MAX_DIGITS

Structure = str | dict[str, Any]
"""A tree without its tensors, as JSON. `trees` defines it."""


@dataclass(frozen=True)
class Manifest:
    """The structure is None for another tool's file, which loads as a flat dict."""

    structure: Structure | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    footprint: int = field(default=0, compare=False)
    """About how many bytes it took to parse, if it came from a file."""

    def encode(self) -> str:
        """Returns ASCII JSON."""
        content = {"version": FORMAT_VERSION, "tree": self.structure, "metadata": self.metadata}
        text = json.dumps(content, separators=(",", ":"), check_circular=False)
        check_header_share(len(text), "the tree's structure and the metadata")
        return text

    @classmethod
    def decode(cls, text: str | bytes, policy: Policy = DEFAULT) -> "Manifest":
        """Parses what `encode` gave, in this release or an earlier one."""
        footprint = parsed_size(text.encode(errors="replace") if isinstance(text, str) else text)
        policy.check_metadata(footprint, "the stored tree and metadata")
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DataLossError(f"fsio's manifest is not valid JSON: {error}") from None
        match content:
            case {"version": int(version)} if version > FORMAT_VERSION:
                raise UnimplementedError(
                    f"written in fsio's format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}; upgrade fsio-checkpoint"
                )
            case {"version": int(), "tree": str() | dict() | None as tree, "metadata": dict(data)}:
                _check_depth(tree, policy)
                try:
                    return cls(tree, checked_metadata(data), footprint)
                except InvalidArgumentError as error:
                    raise DataLossError(error.message) from None
        raise DataLossError("fsio's manifest is malformed")


def _check_depth(tree: Structure | None, policy: Policy) -> None:
    level: list[Any] = [tree]
    for _ in range(policy.max_depth + 1):
        containers = [n for n in level if type(n) is dict and type(n.get("items")) is list]
        if not containers:
            return
        level = [child for node in containers for child in node["items"] if type(child) is dict]
    raise policy.exceeded("max_depth", "the nesting of the stored tree")


def check_header_share(nbytes: int, what: str) -> None:
    """Refuses to write a part of a header that could take the whole over the default limit."""
    if nbytes > (most := DEFAULT.max_header_bytes // 4):
        raise InvalidArgumentError(
            f"{what} take {nbytes:,} bytes, and at most {most:,} can be stored; "
            "keep bulky data in arrays, or save several checkpoints"
        )


def check_digits(number: object, what: str) -> None:
    """Refuses an int that JSON would not give back."""
    if isinstance(number, int) and abs(number) >= _TOO_LARGE:
        raise InvalidArgumentError(
            f"{what} is an int of over {_MAX_DIGITS:,} digits, which only a leaf of the tree can be"
        )


def checked_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns a copy of `metadata`, refusing whatever JSON would not give back equal."""
    if metadata is not None and not isinstance(metadata, Mapping):
        raise InvalidArgumentError(f"metadata must be a dict, not {type(metadata).__name__}")
    copy: dict[str, Any] = _copy_json(dict(metadata or {}), ())
    return copy


def _copy_json(value: object, path: tuple[object, ...]) -> Any:
    if len(path) > DEFAULT.max_depth:
        raise InvalidArgumentError(f"metadata is nested more than {DEFAULT.max_depth} deep")
    if value is None or type(value) in (str, int, bool) or isinstance(value, float):
        check_digits(value, "a value in the metadata")
        return value
    if isinstance(value, list):
        return [_copy_json(item, (*path, i)) for i, item in enumerate(value)]
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: _copy_json(item, (*path, key)) for key, item in value.items()}
    where = "".join(f"[{key!r}]" for key in path)
    what = "dict with other keys" if isinstance(value, dict) else type(value).__name__
    raise InvalidArgumentError(
        f"metadata{where} is a {what}; metadata holds only None, bool, int, float, str, lists "
        "and dicts with str keys, so convert it or put it in the tree"
    )
