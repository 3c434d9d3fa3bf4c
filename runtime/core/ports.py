"""What a tensor of a graph accepts, and turning a caller's value into that."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.errors import InvalidArgumentError
from fsio.runtime.core.graph import Endpoint, Graph
from fsio.runtime.core.operands import Operand, first_operand
from fsio.runtime.core.values import fits

_LAST_PRODUCER_WITHOUT_SCALAR_PLACEHOLDERS = 21
_RESULT_TYPES = (
    "out_type",
    "output_type",
    "DstT",
    "dtype",
    "Tout",
    "output_types",
    "component_types",
    "Tparams",
    "T",
)
_PREDICATES = ("Equal", "NotEqual", "Less", "Greater", "Is", "InTopK", "ApproximateEqual")
_PLACEHOLDERS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")


class Port(NamedTuple):
    """A tensor that is fed or fetched."""

    tensor: str
    """Its name in the graph."""
    dtype: np.dtype[Any] | None
    """None if the graph does not say. Strings are `object`."""
    shape: Shape | None
    """-1 stands for an unknown size, and None for an unknown rank."""

    def accept(self, name: str, value: object) -> Array:
        """Returns `value` as this tensor, or says why the input `name` cannot be that."""
        array = value
        if type(array) is not np.ndarray or array.dtype != self.dtype or array.dtype.hasobject:
            if isinstance(value, list | tuple) and (found := first_operand(value)) is not None:
                value = found.stacked(value)
            if isinstance(value, Operand):
                return cast(Array, value.fed_to(self, name))
            array = convert(name, value, self.dtype)
        self.check_shape(name, array.shape)
        return array if array.flags.c_contiguous else array.copy()

    def check_shape(self, name: str, shape: Shape) -> None:
        """Refuses a shape that the input `name` cannot have."""
        if not fits(shape, self.shape):
            raise InvalidArgumentError(
                f"input {name!r} must have the shape {show_shape(self.shape)}, "
                f"not {show_shape(shape)}"
            )


def show_shape(shape: Shape | None) -> str:
    """Returns a shape as text, with `?` for what is unknown."""
    if shape is None:
        return "?"
    return f"[{', '.join('?' if size < 0 else str(size) for size in shape)}]"


def port_of(graph: Graph, tensor: Endpoint) -> Port:
    """Returns what a node's attributes say of one of its outputs."""
    node = graph.main[tensor.node]
    declared = next((node.attributes[a] for a in _RESULT_TYPES if a in node.attributes), None)
    if isinstance(declared, tuple):
        declared = declared[tensor.output] if tensor.output < len(declared) else None
    elif node.op.startswith(_PREDICATES):
        declared = np.dtype(bool)
    elif tensor.output and not node.op.startswith(("Split", "Unpack", "Switch")):
        declared = None
    elif node.op in ("Shape", "Size", "Rank", "ArgMax", "ArgMin", "Where"):
        default = np.int32 if node.op in ("Shape", "Size", "Rank") else np.int64
        declared = (
            declared if {"out_type", "output_type"} & {*node.attributes} else np.dtype(default)
        )
    shape = node.attributes.get("shape") if node.op in _PLACEHOLDERS else None
    if node.op == "Placeholder" and graph.producer <= _LAST_PRODUCER_WITHOUT_SCALAR_PLACEHOLDERS:
        shape = shape or None
    return Port(
        str(tensor),
        declared if isinstance(declared, np.dtype) else None,
        shape if isinstance(shape, tuple) else None,
    )


def convert(name: str, value: object, dtype: np.dtype[Any] | None) -> Array:
    """Returns an input as an array of `dtype`. Rounding a float is the only loss allowed."""
    is_text = dtype is not None and dtype.hasobject
    try:
        array = np.asarray(value, dtype=object if is_text else None)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidArgumentError(f"input {name!r} is not a tensor: {error}") from None
    if is_text or (dtype is None and array.dtype.kind in "OSUT"):
        return _as_strings(name, array.ravel().tolist()).reshape(array.shape)
    if dtype is None:
        return array
    is_whole = dtype.kind in "biu"
    if array.dtype.kind in ("biufV" if dtype.kind != "c" else "biufVc") and not array.dtype.names:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype, copy=False)
        if not is_whole or not array.size or np.array_equal(converted, array):
            return converted
        raise InvalidArgumentError(f"input {name!r} has values that its type {dtype} cannot hold")
    given = "string" if array.dtype.kind in "SUT" else array.dtype
    raise InvalidArgumentError(f"input {name!r} must have the type {dtype}, not {given}")


def _as_strings(name: str, items: Sequence[object]) -> Array:
    if not set(map(type, items)) <= {bytes}:
        for item in items:
            if not isinstance(item, bytes | bytearray | str):
                kind = type(item).__name__
                raise InvalidArgumentError(f"input {name!r} must hold strings, not {kind}")
        items = [_encoded(item) for item in items]
    return np.fromiter(items, object, len(items))


def _encoded(item: Any) -> bytes:
    return item.encode(errors="surrogateescape") if isinstance(item, str) else bytes(item)
