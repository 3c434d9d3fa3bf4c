"""`like` and `into`: matching a caller's tree against a checkpoint, and filling it."""

from functools import cache, partial
from typing import Any

import numpy as np

from fsio.checkpoint import boxes, dtypes, frameworks
from fsio.checkpoint.dtypes import Array
from fsio.checkpoint.frameworks.foreign import Foreign
from fsio.checkpoint.manifest import Structure
from fsio.checkpoint.names import Selection, suggestion
from fsio.checkpoint.reader import Reader
from fsio.checkpoint.table import Stored
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.read import Transfer, empty
from fsio.checkpoint.trees import flattening, leaves
from fsio.checkpoint.trees.outlines import Outline
from fsio.errors import InvalidArgumentError

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"

_MAX_SUGGESTIONS = 10
_SCALAR_KINDS = {bool: "b", int: "iu", float: "f", complex: "c", str: "O", bytes: "O"}
_SCALARS_BY_NAME = {kind.__name__: kind() for kind in _SCALAR_KINDS} | {"bigint": 0}


def restore(
    reader: Reader,
    transfer: Transfer,
    template: object,
    chosen: Selection | None,
    in_place: bool,
) -> object:
    """Returns `template` with the stored values. Leaves that are not `chosen` stay as they are."""
    outline = Outline(template, cache(partial(_stored_template, reader, chosen)))
    wanted, descriptions = outline.leaves, reader.descriptions()
    if chosen is not None:
        wanted = {name: leaf for name, leaf in wanted.items() if name in chosen}
        descriptions = {name: kind for name, kind in descriptions.items() if name in chosen}
    restoration = _Restoration(reader, wanted, descriptions, in_place)
    restoration.check()
    restoration.read(transfer)
    return outline.rebuild(restoration.values(), in_place)


def _stored_template(reader: Reader, chosen: Selection | None) -> object:
    def leaf(name: str, description: Structure) -> object:
        if chosen is not None and name not in chosen:
            return flattening.LEFT_OUT
        return _SCALARS_BY_NAME.get(str(description), reader.tensors[name])

    return reader.build_tree(leaf, pruning=chosen is not None)


class _Restoration:
    """Brings stored tensors to the `wanted` leaves: `check`, then `read`, then `values`."""

    def __init__(
        self,
        reader: Reader,
        wanted: dict[str, Any],
        descriptions: dict[str, Structure],
        in_place: bool,
    ) -> None:
        self._reader = reader
        self._tensors = reader.table.tensors
        self._wanted = wanted
        self._descriptions = descriptions
        self._in_place = in_place
        self._foreign: dict[str, Foreign] = {}
        self._memory: dict[str, Array] = {}
        """The caller's arrays that can be written to directly."""
        self._filled: dict[object, Stored] = {}
        self._arrays: dict[str, list[Array]] = {}
        """What is read for each leaf: the whole tensor, or an array for each of its boxes."""

    def check(self) -> None:
        """Raises one error that lists every mismatch."""
        wanted, descriptions = self._wanted, self._descriptions
        extra = [n for n in descriptions if n not in wanted and n != OBJECT_GRAPH]
        missing = [name for name in wanted if name not in descriptions]
        problems = [
            f"missing from the checkpoint: {name!r}"
            + (suggestion(name, extra or descriptions) if i < _MAX_SUGGESTIONS else "")
            for i, name in enumerate(missing)
        ]
        problems += [f"extra in the checkpoint: {name!r}" for name in extra]
        for name, leaf in wanted.items():
            if name in descriptions and (problem := self._examine(name, leaf)):
                problems.append(f"{name!r} {problem}")
        if problems:
            argument = "into" if self._in_place else "like"
            advice = " (select= restores a part)" if missing or extra else ""
            heading = f"the checkpoint does not match `{argument}`{advice}:"
            raise InvalidArgumentError("\n  ".join([heading, *problems]), self._reader.uri)

    def _examine(self, name: str, leaf: Any) -> str | None:
        """Notes how the leaf is to be restored, and returns why it cannot be."""
        writable, description = None, self._descriptions[name]
        if isinstance(leaf, np.ndarray):
            writable = leaf if self._in_place else None
        elif description in ("int", "float") and _stands_for_python_number(leaf):
            leaf = self._wanted[name] = np.zeros((), leaf.dtype).item()
        else:
            try:
                if foreign := frameworks.adapt(leaf):
                    leaf = self._foreign[name] = foreign
                    writable = foreign.memory() if self._in_place else None
            except InvalidArgumentError as error:
                return f"cannot be restored: {error.message}"
        if writable is not None:
            if not writable.flags.writeable:
                return "is read-only, so it cannot be filled"
            self._memory[name] = writable
        return _mismatch(leaf, self._tensors[name], description, writable is not None)

    def read(self, transfer: Transfer) -> None:
        """Reads straight into the caller's memory where it can, and only the boxes it needs."""
        whole = [name for name in self._wanted if not self._ask_in_place(name, transfer)]
        transfer.load([self._tensors[name] for name in whole])
        loaded = transfer.run()
        self._arrays |= {name: [loaded[self._tensors[name]]] for name in whole}
        if self._reader.policy.rules:
            in_parts = {name for name, leaf in self._foreign.items() if leaf.boxes is not None}
            self._reader.enforce({n: a[0] for n, a in self._arrays.items() if n not in in_parts})
            for name in in_parts:
                for part in self._arrays[name]:
                    self._reader.enforce({name: part}, whole=False)

    def _ask_in_place(self, name: str, transfer: Transfer) -> bool:
        """Asks for the leaf's tensor to be put in arrays. False if it must be loaded instead."""
        stored, foreign, own = self._tensors[name], self._foreign.get(name), self._memory.get(name)
        if foreign is not None and foreign.boxes is not None:
            parts = self._arrays[name] = []
            for box in foreign.boxes:
                parts.append(empty(stored, boxes.shape_of(box)) if own is None else own)
                transfer.fill(stored, parts[-1], box)
            return True
        if own is None or self._descriptions[name] != leaves.ARRAY:
            return False
        key = memory.identity(own)
        if key not in self._filled:
            self._filled[key] = stored
            transfer.fill(stored, own)
        self._arrays[name] = [own]
        return self._filled[key] is stored

    def values(self) -> dict[str, object]:
        """Returns each leaf's restored value, which for a leaf that was filled is itself."""
        return {name: self._value(name, leaf) for name, leaf in self._wanted.items()}

    def _value(self, name: str, leaf: object) -> object:
        arrays, foreign, own = self._arrays[name], self._foreign.get(name), self._memory.get(name)
        if own is not None and arrays[0] is not own:
            self._copy_in(name, own, arrays[0])
            arrays = [own]
        if foreign is not None:
            return foreign.fill(arrays) if self._in_place else foreign.like(arrays)
        return leaf if own is not None else _as_type_of(leaf, self._decode(name, arrays[0]))

    def _copy_in(self, name: str, own: Array, loaded: Array) -> None:
        value = self._decode(name, loaded)
        if memory.identity(own) in self._filled and own.tobytes() != np.asarray(value).tobytes():
            message = f"{name!r} is tied to another array of `into`, but their stored values differ"
            raise InvalidArgumentError(message, self._reader.uri)
        own[...] = value

    def _decode(self, name: str, array: Array) -> object:
        description = self._descriptions[name]
        return (
            array if description == leaves.ARRAY else self._reader.decode(name, description, array)
        )


def _stands_for_python_number(leaf: Any) -> bool:
    """JAX turns a Python number into a weakly typed scalar, as in `eval_shape` of a new state."""
    return bool(getattr(leaf, "weak_type", False)) and leaf.shape == ()


def _mismatch(leaf: Any, stored: Stored, description: Structure, fills: bool) -> str | None:
    has = leaves.numpy_dtype(description, stored.dtype)
    if type(leaf) in _SCALAR_KINDS:
        kind = "i" if description == "bigint" else has.kind
        fits = not stored.shape and kind in _SCALAR_KINDS[type(leaf)]
        expected = f"a Python {type(leaf).__name__}"
    elif hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        dtype, shape = np.dtype(leaf.dtype), tuple(leaf.shape)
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
