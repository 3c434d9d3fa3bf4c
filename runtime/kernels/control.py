"""Checks, markers and optional values. Lowering handles calls, conditionals and loops itself."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import InvalidArgumentError, printable
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import like, scalar
from fsio.runtime.core.traits import FIRST
from fsio.runtime.core.values import Opaque, Value
from fsio.runtime.kernels.common import DType, require, widen, zeros
from fsio.runtime.kernels.lists import added, zeroed

_MAX_SHOWN = 1000
_Console = Literal["stdout", "stderr", "log(info)", "log(warning)", "log(error)"]


def is_true(x: Array) -> bool:
    """A scalar is true unless it is zero or empty, and any other tensor if it has elements."""
    return bool(x.size if x.ndim else x)


@op("ToBool", sizes=scalar, scratch=0)
def _to_bool(x: Array) -> Array:
    return np.array(is_true(x))


@op(
    "StopGradient",
    "Snapshot",
    "DeepCopy",
    "GuaranteeConst",
    sizes=like(0),
    moves=FIRST,
    replays=FIRST,
)
@op("PreventGradient", ignore=["message"], sizes=like(0), moves=FIRST, replays=FIRST)
def _unchanged(x: Value) -> Value:
    return x


@op("FakeParam", ignore=["shape"], sized_by_data=False)
def _unused_output(*, dtype: DType) -> Array:
    """Stands, in one branch, for a value that only the other branch's gradient reads."""
    return zeros((), dtype)


def _show(tensors: tuple[Array, ...], summarize: int) -> str:
    shown = []
    for tensor in tensors:
        items = tensor.flat[: summarize if 0 <= summarize < _MAX_SHOWN else _MAX_SHOWN].tolist()
        words = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in items]
        shown.append(f"[{' '.join(words)}{'...' * (len(items) < tensor.size)}]")
    return " ".join(shown)


@op("Assert", outputs=[], stateful=True, only_checks=True, scratch=0)
def _assert(condition: Array, *data: Array, summarize: int = 3) -> None:
    if not condition.item():
        raise InvalidArgumentError(f"assertion failed: {_show(data, summarize)}")


@op("CheckNumerics", "CheckNumericsV2", stateful=True, only_checks=True, sizes=like(0), scratch=1)
def _check_numerics(x: Array, *, message: str) -> Array:
    require(np.isfinite(widen(x)).all(), f"{message}: the tensor has an infinity or a NaN")
    return x


def _log(text: str) -> None:
    """A graph does not get to write to the terminal: what it prints goes to a logger."""
    import logging

    logging.getLogger("fsio.runtime").info("%s", printable(text))


@op("Print", stateful=True, ignore=["U"], sizes=like(0), scratch=0)
def _print(
    x: Array,
    *data: Array,
    message: str = "",
    first_n: int = -1,
    summarize: int = 3,
    node_state: dict[str, int],
) -> Array:
    node_state["calls"] = node_state.get("calls", 0) + 1
    if first_n < 0 or node_state["calls"] <= first_n:
        _log(message + _show(data, summarize))
    return x


@op("PrintV2", outputs=[], stateful=True, ignore=["end"])
def _print_text(text: Array, *, output_stream: _Console = "stderr") -> None:
    _log(text.item().decode(errors="replace"))


@dataclass
class _Optional(Opaque):
    values: tuple[Value, ...] | None

    def __post_init__(self) -> None:
        self.nbytes = sum(value.nbytes for value in self.values or ())

    def zeroed(self) -> "_Optional":
        return _Optional(self.values and tuple(map(zeroed, self.values)))

    def plus(self, other: "_Optional") -> "_Optional":
        pairs = zip(self.values or (), other.values or (), strict=True)
        return _Optional(tuple(added(*pair) for pair in pairs) or self.values)


@op("OptionalFromValue", ignore=["Toutput_types"], scratch=0)
def _some(*values: Value) -> _Optional:
    return _Optional(values)


@op("OptionalNone")
def _none() -> _Optional:
    return _Optional(None)


@op("OptionalHasValue")
def _has_value(optional: _Optional) -> Array:
    return np.array(optional.values is not None)


@op("OptionalGetValue", outputs=["components*output_types"], ignore=["output_shapes"])
def _get_value(optional: _Optional) -> tuple[Value, ...]:
    if optional.values is None:
        raise InvalidArgumentError("the optional has no value")
    return optional.values
