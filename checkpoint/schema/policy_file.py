"""A policy as TOML: limits at the top, and a `[[rules]]` table for each rule."""

import dataclasses
import tomllib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from fsio import reading, store, uris
from fsio.checkpoint.schema.names import suggestion
from fsio.checkpoint.schema.rules import Rule
from fsio.errors import InvalidArgumentError
from fsio.uris import UriLike

P = TypeVar("P")

_MAX_BYTES = 16 << 20


def read_policy(uri: UriLike, kind: Callable[..., P]) -> P:
    """Parses the file at `uri`. A key that fsio does not know is an error, never ignored."""
    uri = uris.expanded(uri)
    if store.stat(uri).size > _MAX_BYTES:
        raise InvalidArgumentError(f"a policy file cannot be over {_MAX_BYTES:,} bytes", uri)
    try:
        return _policy(tomllib.loads(reading.read_bytes(uri).decode("utf-8-sig")), kind)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(error.message, uri) from None
    except UnicodeDecodeError:
        raise InvalidArgumentError("a policy file is TOML; save it as UTF-8", uri) from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"this is not valid TOML: {error}", uri) from None


def _policy(content: dict[str, Any], kind: Callable[..., P]) -> P:
    if not content:
        raise InvalidArgumentError("this policy is empty; give it a limit or a [[rules]] table")
    _check_keys(content, kind, "a policy")
    rules, readable = content.pop("rules", []), content.pop("readable", [])
    if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
        raise InvalidArgumentError("start each rule with [[rules]], in double brackets")
    if not isinstance(readable, list) or not all(isinstance(item, str) for item in readable):
        raise InvalidArgumentError("readable must be a list of folders")
    for key, value in content.items():
        if type(value) not in (int, float) or not value >= 0:
            raise InvalidArgumentError(f"{key} must be a number, 0 or more, not {value!r}")
    parsed = [_rule(rule, number) for number, rule in enumerate(rules, 1)]
    return kind(**content, rules=parsed, readable=tuple(readable))


def _rule(content: dict[str, Any], number: int) -> Rule:
    _check_keys(content, Rule, f"rule {number}")
    if "pattern" not in content:
        raise InvalidArgumentError(f'rule {number} has no pattern; "*" matches every tensor')
    return Rule(**content)


def _check_keys(keys: Iterable[str], kind: Any, where: str) -> None:
    known = [field.name for field in dataclasses.fields(kind)]
    for key in keys:
        if key not in known:
            advice = suggestion(key.lower(), known) or f"; it takes {', '.join(known)}"
            raise InvalidArgumentError(f"{where} has no key {key!r}{advice}")
