"""What fsio stores beside the tensors, in every format: its version, the tree and the metadata."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fsio.checkpoint.schema.policy import DEFAULT
from fsio.errors import DataLossError, InvalidArgumentError, UnimplementedError

FORMAT_VERSION = 1

Structure = str | dict[str, Any]
"""A tree without its tensors, as JSON. `trees` defines it."""


@dataclass(frozen=True)
class Manifest:
    """The structure is None for another tool's file, which loads as a flat dict."""

    structure: Structure | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    def encode(self) -> str:
        """Returns ASCII JSON."""
        content = {"version": FORMAT_VERSION, "tree": self.structure, "metadata": self.metadata}
        return json.dumps(content, separators=(",", ":"), check_circular=False)

    @classmethod
    def decode(cls, text: str | bytes) -> "Manifest":
        """Parses what `encode` gave, in this release or an earlier one."""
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
                try:
                    return cls(tree, checked_metadata(data))
                except InvalidArgumentError as error:
                    raise DataLossError(error.message) from None
        raise DataLossError("fsio's manifest is malformed")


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
