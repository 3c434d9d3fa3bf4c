"""What a manager records in each step: its number, time and metrics."""

import numbers
import operator
import time
from collections.abc import Mapping
from typing import Any, SupportsIndex

import numpy as np

from fsio.errors import InvalidArgumentError

STAMP = "fsio.step"
"""The key of a step's metadata that holds the stamp."""

Metrics = Mapping[str, float]


def new_stamp(number: int, metrics: Mapping[str, object] | None) -> dict[str, Any]:
    """Returns what is kept under `STAMP` for a step that is saved now."""
    if not isinstance(metrics, Mapping | None):
        raise InvalidArgumentError(f"metrics must be a dict, not a {type(metrics).__name__}")
    plain = {name: _metric(name, value) for name, value in (metrics or {}).items()}
    return {"number": number, "time": time.time(), "metrics": plain}


def _metric(name: object, value: Any) -> float:
    if getattr(value, "shape", None) in ((), (1,)):  # A scalar of numpy or of a framework.
        value = (value if hasattr(value, "item") else np.asarray(value)).item()
    if not isinstance(name, str) or not isinstance(value, numbers.Real):
        raise InvalidArgumentError(f"the metric {name!r} must have a str name and be one number")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def whole_number(what: str, value: SupportsIndex, least: int) -> int:
    """Returns `value` as an int. It may be an integer scalar of any framework."""
    try:
        number = operator.index(value)
    except TypeError:
        number = least - 1
    if isinstance(value, bool) or not least <= number < 2**63:
        raise InvalidArgumentError(f"{what} must be a whole number from {least} up, not {value!r}")
    return number
