"""`like` and `into`: matching a caller's tree against a checkpoint, and filling it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fsio.checkpoint import containers, dtypes, leaves, trees
from fsio.checkpoint.dtypes import Array
from fsio.checkpoint.manifest import Structure
from fsio.checkpoint.names import Selection, suggestion
from fsio.checkpoint.policy import DEFAULT
from fsio.checkpoint.reader import Reader
from fsio.checkpoint.table import Stored, TensorInfo
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.read import Transfer
from fsio.errors import InvalidArgumentError

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"

_MAX_SUGGESTIONS = 10
_SCALAR_KINDS = {bool: "b", int: "iu", float: "f", complex: "c", str: "O", bytes: "O"}


def restore(
    reader: Reader,
    transfer: Transfer,
    template: object,
    chosen: Selection | None,
    in_place: bool,
) -> object:
    """Returns `template` with the stored values. Leaves that are not `chosen` stay as they are."""
    wanted, descriptions = _leaves(template), reader.descriptions()
    if chosen is not None:
        wanted = {name: leaf for name, leaf in wanted.items() if name in chosen}
        descriptions = {name: kind for name, kind in descriptions.items() if name in chosen}
    _check(reader, wanted, descriptions, in_place)

    tensors = reader.table.tensors
    filled: dict[object, Stored] = {}
    direct = set()
    for name, leaf in wanted.items():
        if in_place and isinstance(leaf, np.ndarray) and descriptions[name] == leaves.ARRAY:
            key = memory.identity(leaf)
            if key not in filled:
                filled[key] = tensors[name]
                transfer.fill(tensors[name], leaf)
            if filled[key] is tensors[name]:
                direct.add(name)
    transfer.load([tensors[name] for name in wanted if name not in direct])
    arrays = transfer.run()
    if reader.policy.rules:
        reader.enforce(
            {n: np.asarray(wanted[n]) if n in direct else arrays[tensors[n]] for n in wanted}
        )

    def value_of(name: str, leaf: object) -> object:
        if name not in wanted or name in direct:
            return leaf
        value = reader.decode(name, descriptions[name], arrays[tensors[name]])
        if not (in_place and isinstance(leaf, np.ndarray)):
            return _as_type_of(leaf, value)
        if memory.identity(leaf) in filled and leaf.tobytes() != np.asarray(value).tobytes():
            message = f"{name!r} is tied to another array of `into`, but their stored values differ"
            raise InvalidArgumentError(message, reader.uri)
        leaf[...] = value
        return leaf

    return _map(template, value_of, in_place)


def _leaves(template: object) -> dict[str, object]:
    found: dict[str, object] = {}

    def note(name: str, leaf: object) -> object:
        if name in found:
            raise InvalidArgumentError(f"two leaves are both named {name!r}")
        found[name] = leaf
        return leaf

    _map(template, note, in_place=True)
    return found


def _map(template: object, change: Callable[[str, object], object], in_place: bool) -> object:
    def visit(node: object, name: str | None, depth: int) -> object:
        if node is None:
            return None
        parts = None if isinstance(node, np.ndarray | TensorInfo) else containers.take_apart(node)
        if parts is None:
            return change(trees.ROOT_NAME if name is None else name, node)
        if depth >= DEFAULT.max_depth:
            raise InvalidArgumentError(f"the tree holds itself, or is nested over {depth} deep")
        names = trees.child_names(name, parts.keys or range(len(parts.values)))
        values = [visit(v, n, depth + 1) for n, v in zip(names, parts.values, strict=True)]
        return containers.with_values(node, parts, values, in_place)

    return visit(template, None, 0)


def _check(
    reader: Reader,
    wanted: dict[str, object],
    descriptions: dict[str, Structure],
    in_place: bool,
) -> None:
    """Raises one error that lists every mismatch."""
    extra = [n for n in descriptions if n not in wanted and n != OBJECT_GRAPH]
    missing = [name for name in wanted if name not in descriptions]
    problems = [
        f"missing from the checkpoint: {name!r}"
        + (suggestion(name, extra or descriptions) if i < _MAX_SUGGESTIONS else "")
        for i, name in enumerate(missing)
    ]
    problems += [f"extra in the checkpoint: {name!r}" for name in extra]
    for name, leaf in wanted.items():
        if name in descriptions:
            problem = _mismatch(leaf, reader.table.tensors[name], descriptions[name], in_place)
            problems += [f"{name!r} {problem}"] if problem else []
    if problems:
        argument = "into" if in_place else "like"
        advice = " (select= restores a part)" if missing or extra else ""
        heading = f"the checkpoint does not match `{argument}`{advice}:"
        raise InvalidArgumentError("\n  ".join([heading, *problems]), reader.uri)


def _mismatch(leaf: Any, stored: Stored, description: Structure, in_place: bool) -> str | None:
    has = leaves.numpy_dtype(description, stored.dtype)
    if type(leaf) in _SCALAR_KINDS:
        kind = "i" if description == "bigint" else has.kind
        fits = not stored.shape and kind in _SCALAR_KINDS[type(leaf)]
        expected = f"a Python {type(leaf).__name__}"
    elif hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        dtype, shape = np.dtype(leaf.dtype), tuple(leaf.shape)
        fills = in_place and isinstance(leaf, np.ndarray)
        if fills and not leaf.flags.writeable:
            return "is read-only, so it cannot be filled"
        fits = shape == stored.shape and _same_dtype(dtype, has, fills)
        expected = f"{dtype} {shape}"
    else:
        return f"is a {type(leaf).__name__}, which no checkpoint can hold"
    return None if fits else f"is stored as {stored.dtype} {stored.shape}, not {expected}"


def _same_dtype(wanted: np.dtype[Any], has: np.dtype[Any], fills: bool) -> bool:
    if dtypes.from_numpy(has) is dtypes.STRING:  # Filling a narrower array would cut strings.
        return wanted in (has, object) if fills else dtypes.from_numpy(wanted) is dtypes.STRING
    return wanted == has or wanted.newbyteorder() == has


def _as_type_of(leaf: object, value: Any) -> object:
    """Gives a value that matched `leaf` the same Python type."""
    if type(value) is type(leaf):
        return value
    if type(leaf) in _SCALAR_KINDS or isinstance(leaf, np.generic):
        value = value[()] if isinstance(value, np.ndarray) else value
        if isinstance(leaf, str) and isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        elif isinstance(leaf, bytes) and isinstance(value, str):
            value = value.encode(errors="surrogatepass")
        return value if type(value) is type(leaf) else type(leaf)(value)  # type: ignore[call-arg]
    array: Array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    return array
