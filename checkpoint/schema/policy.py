"""What an untrusted file may ask for."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from fsio import reading, store, uris
from fsio.checkpoint.schema.names import suggestion
from fsio.checkpoint.schema.rules import Rule, is_number
from fsio.errors import InvalidArgumentError, ResourceExhaustedError
from fsio.plugin import MIB
from fsio.uris import UriLike

GIB = 1024 * MIB
_MAX_TOML = 16 * MIB
_NO_LIMIT = 2**62
_BYTES_PER_VALUE, _BYTES_PER_CONTAINER = 64, 96


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Limits that are checked before anything is allocated. The defaults admit any honest file."""

    max_header_bytes: int = GIB
    """An index, header or other metadata, once decompressed."""
    max_tensors: int = 10_000_000
    max_name_length: int = 16_384
    max_rank: int = 64
    max_depth: int = 200
    """Nesting of trees, metadata and groups."""
    max_expansion: int = 1_100
    """Decoded bytes for each stored byte. Deflate reaches 1,032 on zeros."""
    free_bytes: int = 64 * MIB
    """Decoded bytes that are allowed whatever the stored size, and as many again of metadata."""
    max_total_bytes: int | None = None
    """The memory that a checkpoint takes once loaded. For arrays of numbers, their `nbytes`."""
    rules: Sequence[Rule] = ()
    """What the values must be. `load`, `Reader.read` and `convert` refuse; `verify` reports."""

    max_graph_bytes: int = 2 * GIB
    """A graph's file."""
    max_graph_nodes: int = 1_000_000
    """Nodes, once functions are expanded."""
    max_tensor_bytes: int = 2 * GIB
    """One tensor that a graph computes."""
    max_run_bytes: int = 8 * GIB
    """The tensors that one call holds at once."""
    max_loop_iterations: int = 1_000_000
    """All the loops of one call together."""
    max_run_seconds: float | None = None
    """CPU time for one call. None is 10 s, and more for large models, inputs and long loops."""
    max_call_depth: int = 64
    """Nesting of functions, branches and loops."""
    readable: tuple[UriLike, ...] = ()
    """Folders, beside the model's own, whose files a graph may read."""

    def __post_init__(self) -> None:
        rules = (self.rules,) if isinstance(self.rules, Rule) else tuple(self.rules)
        if not all(isinstance(rule, Rule) for rule in rules):
            raise InvalidArgumentError("Policy.rules takes a list of checkpoint.Rule")
        object.__setattr__(self, "rules", rules)
        is_one = isinstance(self.readable, str | os.PathLike)  # Its letters would include "/".
        object.__setattr__(self, "readable", (self.readable,) if is_one else tuple(self.readable))
        for name, value in vars(self).items():
            is_unset = value is None and name in ("max_total_bytes", "max_run_seconds")
            if is_unset or name in ("rules", "readable"):
                continue
            if not is_number(value) or value < 0:
                raise InvalidArgumentError(f"{name} must be a number, 0 or more, not {value!r}")
            if name != "max_run_seconds":
                object.__setattr__(self, name, int(min(value, _NO_LIMIT)))

    @staticmethod
    def from_toml(uri: UriLike) -> "Policy":
        """Reads limits and `[[rules]]` from a TOML file. Unknown keys are refused."""
        import tomllib  # It is slow to import.

        uri = uris.expanded(uri)
        if store.stat(uri).size > _MAX_TOML:
            raise InvalidArgumentError(f"a policy file cannot be over {_MAX_TOML:,} bytes", uri)
        try:
            return _policy(tomllib.loads(reading.read_bytes(uri).decode("utf-8-sig")))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(error.message, uri) from None
        except UnicodeDecodeError:
            raise InvalidArgumentError("a policy file is TOML; save it as UTF-8", uri) from None
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"this is not valid TOML: {error}", uri) from None

    def exceeded(self, field: str, what: str, uri: str | None = None) -> ResourceExhaustedError:
        """Returns the error for `what` being over the limit `field`."""
        return ResourceExhaustedError(
            f"{what} is over the limit Policy.{field} = {getattr(self, field):,}; "
            "raise it if you trust this file",
            uri,
        )

    def check_total(self, nbytes: int, what: str, uri: str | None = None) -> None:
        """Refuses `what` if it takes more memory than the whole checkpoint may."""
        if self.max_total_bytes is not None and nbytes > self.max_total_bytes:
            raise self.exceeded("max_total_bytes", what, uri)

    def check_metadata(self, nbytes: int, what: str) -> None:
        """Refuses metadata before it is parsed, if it alone would be over the total."""
        if self.max_total_bytes is not None and nbytes - self.free_bytes > self.max_total_bytes:
            raise self.exceeded("max_total_bytes", f"{what}, about {nbytes:,} bytes once parsed,")

    def check_json(self, text: bytes, what: str) -> None:
        """Does `check_metadata` for JSON."""
        if self.max_total_bytes is not None:
            self.check_metadata(parsed_size(text), what)

    def check_chunk(self, nbytes: int) -> None:
        """Refuses a chunk that must be decoded whole, if it alone would be over the total."""
        self.check_total(nbytes - self.free_bytes, f"a chunk of {nbytes:,} bytes")

    def check_expansion(self, decoded: int, stored: int, what: str, uri: str | None = None) -> None:
        """Refuses `what` if `stored` bytes would decode to more than they plausibly can."""
        if decoded > self.free_bytes + stored * self.max_expansion:
            what = f"{what}, {decoded:,} bytes decoded from {stored:,} stored,"
            raise self.exceeded("max_expansion", what, uri)


DEFAULT = Policy()


def parsed_size(text: bytes) -> int:
    """Returns about the memory that JSON takes once it is parsed."""
    values, containers = text.count(b",") + text.count(b":"), text.count(b"[") + text.count(b"{")
    return len(text) + _BYTES_PER_VALUE * values + _BYTES_PER_CONTAINER * containers


def _policy(content: dict[str, Any]) -> Policy:
    if not content:
        raise InvalidArgumentError("this policy is empty; give it a limit or a [[rules]] table")
    _check_keys(content, Policy, "a policy")
    rules, readable = content.pop("rules", []), content.pop("readable", [])
    if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
        raise InvalidArgumentError("start each rule with [[rules]], in double brackets")
    if not isinstance(readable, list) or not all(isinstance(item, str) for item in readable):
        raise InvalidArgumentError("readable must be a list of folders")
    parsed = [_rule(rule, number) for number, rule in enumerate(rules, 1)]
    return Policy(**content, rules=parsed, readable=tuple(readable))


def _rule(content: dict[str, Any], number: int) -> Rule:
    _check_keys(content, Rule, f"rule {number}")
    if "pattern" not in content:
        raise InvalidArgumentError(f'rule {number} has no pattern; "*" matches every tensor')
    return Rule(**content)


def _check_keys(keys: Iterable[str], kind: Any, where: str) -> None:
    known = [field.name for field in fields(kind)]
    for key in keys:
        if key not in known:
            advice = suggestion(key.lower(), known) or f"; it takes {', '.join(known)}"
            raise InvalidArgumentError(f"{where} has no key {key!r}{advice}")
