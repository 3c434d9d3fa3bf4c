"""JSON that cannot mean one thing here and another elsewhere."""

import json
from collections import Counter
from typing import Any

from fsio.errors import DataLossError


def parse(content: bytes, what: str) -> dict[str, Any]:
    """Returns the JSON object in `content`, refusing a key that occurs twice."""
    try:
        value = json.loads(content.decode("utf-8-sig"), object_pairs_hook=_object)
    except (ValueError, RecursionError) as error:
        raise DataLossError(f"{what} is cut short or malformed: {error}") from None
    if not isinstance(value, dict):
        raise DataLossError(f"{what} is not a JSON object")
    return value


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the duplicate name {key[:200]!r}")
    return found
