"""`like` and `into`: matching a caller's tree against a checkpoint, and filling it."""

from functools import cache, partial
from typing import Any

import numpy as np

from fsio.checkpoint.access.reader import Reader
from fsio.checkpoint.schema import boxes, dtypes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.names import MAX_SUGGESTIONS, Selection, suggestion
from fsio.checkpoint.schema.table import Stored, TensorInfo
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.read import Transfer, empty
from fsio.checkpoint.trees import frameworks, leaves, objects
from fsio.checkpoint.trees.frameworks.foreign import Foreign
from fsio.checkpoint.trees.templates import Template
from fsio.errors import InvalidArgumentError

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
    stored_tree = cache(partial(_stored_template, reader, chosen))
    parsed = Template(template, stored_tree, partial(_admit_blanks, reader))
    wanted, descriptions = parsed.leaves, reader.descriptions()
    if chosen is not None:
        wanted = {name: leaf for name, leaf in wanted.items() if name in chosen}
        descriptions = {name: kind for name, kind in descriptions.items() if name in chosen}
    restoration = _Restoration(reader, wanted, descriptions, in_place)
    restoration.check()
    restoration.read(transfer)
    return parsed.rebuild(restoration.values(), in_place)


def _stored_template(reader: Reader, chosen: Selection | None) -> object:
    def as_scalar(name: str, description: Structure, info: object) -> object:
        return _SCALARS_BY_NAME.get(str(description), info)

    infos = {n: info for n, info in reader.tensors.items() if chosen is None or n in chosen}
    return reader.build_tree(infos, as_scalar, pruning=chosen is not None)


def _admit_blanks(reader: Reader, infos: list[TensorInfo]) -> None:
    """The file alone decides how many tensors an unused optimizer gets, tied or not."""
    nbytes, what = sum(info.nbytes for info in infos), "an optimizer's state"
    reader.policy.check_total(nbytes, f"{what} of {nbytes:,} bytes")
    reader.policy.check_expansion(nbytes, sum(reader.files.values()), what)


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
        self._tensors = dict(reader.stored.items())
        self._wanted = wanted
        self._descriptions = descriptions
        self._in_place = in_place
        self._decoder = reader.decoder()
        self._foreign: dict[str, Foreign] = {}
        self._memory: dict[str, Array] = {}
        """The caller's arrays that can be written to directly."""
        self._overlapping: list[str] = []
        """Those that share memory, and so are only right if their stored values agree."""
        self._arrays: dict[str, list[Array]] = {}
        """What is read for each leaf: the whole tensor, or an array for each of its boxes."""

    def check(self) -> None:
        """Raises one error that lists every mismatch."""
        wanted, descriptions = self._wanted, self._descriptions
        extra = [
            n for n in descriptions if n not in wanted and n not in self._reader.table.internal
        ]
        missing = [name for name in wanted if name not in descriptions]
        problems = [
            f"missing from the checkpoint: {name!r}"
            + (suggestion(name, extra or descriptions) if i < MAX_SUGGESTIONS else "")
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
        untied = self._untied()
        self._reader.check_untying({name: self._descriptions[name] for name in untied.values()})
        self._ask_in_place(transfer)
        for name, foreign in self._foreign.items():
            if foreign.boxes is not None and name not in self._arrays:
                self._arrays[name] = [self._ask_for(name, box, transfer) for box in foreign.boxes]
        whole = [name for name in self._wanted if name not in self._arrays]
        transfer.load([self._tensors[name] for name in whole])
        loaded = transfer.run()
        self._arrays |= {name: [loaded[self._tensors[name]]] for name in whole}
        copied = [name for name in whole if name in untied]
        copies = {first: self._arrays[first][0].copy() for first in {untied[n] for n in copied}}
        self._arrays |= {name: [copies[untied[name]]] for name in copied}
        if self._reader.policy.rules:
            in_parts = {name for name, leaf in self._foreign.items() if leaf.boxes is not None}
            self._reader.enforce({n: a[0] for n, a in self._arrays.items() if n not in in_parts})
            for name in in_parts:
                for part in self._arrays[name]:
                    self._reader.enforce({name: part}, whole=False)

    def _untied(self) -> dict[str, str]:
        """Finds the leaves that the file ties to another, and the template does not.

        Maps each to the first of the leaves that share its copy.
        """
        if len(set(self._tensors.values())) == len(self._tensors):
            return {}
        owners: dict[Stored, object] = {}
        firsts: dict[tuple[Stored, object], str] = {}
        untied = {}
        for name in self._wanted:
            if name not in self._memory:
                stored, identity = self._tensors[name], self._identity(name)
                if owners.setdefault(stored, identity) != identity:
                    untied[name] = firsts.setdefault((stored, identity), name)
        return untied

    def _identity(self, name: str) -> object:
        if foreign := self._foreign.get(name):
            return foreign.identity()
        leaf = self._wanted[name]
        return memory.identity(leaf) if isinstance(leaf, np.ndarray) else name

    def _ask_in_place(self, transfer: Transfer) -> None:
        """Fills the caller's arrays that need no decoding and overlap no other, tied ones once."""
        jobs = {
            name: (memory.identity(own), self._tensors[name], self._own_box(name))
            for name, own in self._memory.items()
        }
        overlapping = memory.overlapping({job: self._memory[name] for name, job in jobs.items()})
        asked = set()
        for name, job in jobs.items():
            if job in overlapping:
                self._overlapping.append(name)
            elif self._descriptions[name] == leaves.ARRAY:
                own, (_, stored, box) = self._memory[name], job
                self._arrays[name] = [own]
                if job not in asked:
                    asked.add(job)
                    transfer.fill(stored, own, box)

    def _own_box(self, name: str) -> Box | None:
        foreign = self._foreign.get(name)
        return foreign.boxes[0] if foreign and foreign.boxes else None

    def _ask_for(self, name: str, box: Box, transfer: Transfer) -> Array:
        part = empty(self._tensors[name], boxes.shape_of(box))
        transfer.fill(self._tensors[name], part, box)
        return part

    def values(self) -> dict[str, object]:
        """Returns each leaf's restored value, which for a leaf that was filled is itself."""
        for name, own in self._memory.items():
            if self._arrays[name][0] is not own:
                own[...] = self._decode(name, self._arrays[name][0])
        for name in self._overlapping:
            if not _holds(self._memory[name], self._decode(name, self._arrays[name][0])):
                message = f"{name!r} is tied to other memory of `into`, but stored values differ"
                raise InvalidArgumentError(message, self._reader.uri)
        return {name: self._value(name, leaf) for name, leaf in self._wanted.items()}

    def _value(self, name: str, leaf: object) -> object:
        arrays, foreign, own = self._arrays[name], self._foreign.get(name), self._memory.get(name)
        if foreign is None and own is None and objects.kind_of(leaf):
            return objects.restored(name, leaf, self._decode(name, arrays[0]), self._in_place)
        if foreign is None:
            return leaf if own is not None else _as_type_of(leaf, self._decode(name, arrays[0]))
        if own is not None:
            arrays = [own]
        elif foreign.dtype != self._tensors[name].dtype.numpy:
            arrays = [np.asarray(self._decode(name, array)) for array in arrays]
        return foreign.fill(arrays) if self._in_place else foreign.like(arrays)

    def _decode(self, name: str, array: Array) -> object:
        description = self._descriptions[name]
        return array if description == leaves.ARRAY else self._decoder(name, description, array)


def _holds(array: Array, value: object) -> bool:
    """Compares bits, as a NaN is equal to nothing."""
    expected = np.asarray(value, array.dtype)
    if array.dtype.kind in "OT":
        return bool((array == expected).all())
    return array.tobytes() == expected.tobytes()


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
        try:
            dtype, shape = np.dtype(leaf.dtype), tuple(leaf.shape)
        except TypeError:
            return f"has the dtype {leaf.dtype!r} and the shape {leaf.shape!r}, unknown to numpy"
        fits = shape == stored.shape and _same_dtype(dtype, has, fills)
        expected = "" if fits else f"{dtype} {shape}"  # Printing a dtype is slow.
    elif own := objects.kind_of(leaf):
        return objects.mismatch(own, leaves.form(description).kind)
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
