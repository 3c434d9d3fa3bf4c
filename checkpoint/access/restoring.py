"""`like` and `into`: matching a caller's tree against a checkpoint, and filling it."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from fsio.checkpoint.access.matching import as_type_of, mismatch, stands_for_python_number
from fsio.checkpoint.access.reader import Reader
from fsio.checkpoint.access.streaming import ArrayInlet, Streams, have_equal_bits
from fsio.checkpoint.schema import boxes, gc_pause
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.names import MAX_SUGGESTIONS, Selection, suggestion
from fsio.checkpoint.schema.table import Stored
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.read import Transfer, empty
from fsio.checkpoint.transfer.sinks import SinkTransfer
from fsio.checkpoint.trees import frameworks, leaves, objects, random_state
from fsio.checkpoint.trees.frameworks.foreign import Foreign
from fsio.checkpoint.trees.quantized import Quantized
from fsio.checkpoint.trees.states.stored import AsStored, Cast, StoredTree
from fsio.checkpoint.trees.templates import Template
from fsio.errors import InvalidArgumentError


def restore(
    reader: Reader,
    transfer: SinkTransfer,
    template: object,
    chosen: Selection | None,
    in_place: bool,
) -> object:
    """Returns `template` with the stored values. Leaves that are not `chosen` stay as they are."""
    with gc_pause.paused():
        descriptions, tensors = reader.descriptions(), dict(reader.stored.items())
        read = partial(_read_leaves, reader, descriptions)
        structure = reader.table.manifest.structure
        stored = StoredTree(structure, tensors, chosen, read, partial(_admit, reader))
        parsed = Template(template, stored)
        wanted = parsed.leaves
        if chosen is not None:
            wanted = {name: leaf for name, leaf in wanted.items() if name in chosen}
            descriptions = {name: kind for name, kind in descriptions.items() if name in chosen}
        if wanted.keys() != descriptions.keys():
            for name in stored.others_own(wanted):
                descriptions.pop(name, None)
            missing = {name: leaf for name, leaf in wanted.items() if name not in descriptions}
            present = {name: leaf for name, leaf in wanted.items() if name in descriptions}
            tied = frameworks.twins(missing, present) if in_place else {}
            wanted = {name: leaf for name, leaf in wanted.items() if name not in tied}
        restoration = Restoration(reader, wanted, descriptions, in_place)
        restoration.check(parsed.problems)
        restoration.read(transfer)
        values = restoration.values()
    with random_state.undisturbed(wanted.values() if in_place else ()):
        return parsed.rebuild(values, in_place)


def _read_leaves(
    reader: Reader, kinds: dict[str, Structure], names: list[str]
) -> dict[str, object]:
    transfer, decode, tensors = reader.transfer(), reader.decoder(), reader.table.tensors
    transfer.load([tensors[name] for name in names])
    arrays = transfer.run()
    return {name: decode(name, kinds[name], arrays[tensors[name]]) for name in names}


def _admit(reader: Reader, nbytes: int) -> None:
    """The file alone decides how many tensors an unused optimizer gets, tied or not."""
    what = "an optimizer's state"
    reader.policy.check_total(nbytes, f"{what} of {nbytes:,} bytes")
    reader.policy.check_expansion(nbytes, sum(reader.files.values()), what)


class Restoration:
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
        self._streamed: dict[str, bool] = {}
        """The leaves that are filled in parts: is each cast and checked on the way?"""
        self._adopted: dict[tuple[int, str], object] = {}

    def check(self, known: Iterable[str] = ()) -> None:
        """Raises one error that lists every mismatch, with those that are `known`."""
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
        problems += known
        for name, leaf in wanted.items():
            if name in descriptions and (problem := self._examine(name, leaf)):
                problems.append(f"{name!r} {problem}")
        if problems:
            argument = "into" if self._in_place else "like"
            advice = "select= restores a part; " if missing or extra else ""
            advice += "checkpoint.warm_start fills what fits"
            heading = f"the checkpoint does not match `{argument}` ({advice}):"
            raise InvalidArgumentError("\n  ".join([heading, *problems]), self._reader.uri)

    def _examine(self, name: str, leaf: Any) -> str | None:
        """Notes how the leaf is to be restored, and returns why it cannot be."""
        writable, description = None, self._descriptions[name]
        cast = leaf if type(leaf) is Cast and self._in_place else None
        if isinstance(leaf, np.ndarray):
            writable = leaf if self._in_place else None
        elif type(leaf) is AsStored:
            return None
        elif description in ("int", "float") and stands_for_python_number(leaf):
            leaf = self._wanted[name] = np.zeros((), leaf.dtype).item()
        else:
            try:
                leaf = leaf.leaf if type(leaf) is Cast else leaf
                if foreign := leaf if isinstance(leaf, Foreign) else frameworks.adapt(leaf):
                    leaf = self._foreign[name] = foreign
                    if cast or (foreign.is_remote and description == leaves.ARRAY):
                        self._streamed[name] = bool(cast and cast.is_checked)
                    writable = foreign.memory() if self._in_place else None
            except InvalidArgumentError as error:
                return f"cannot be restored: {error.message}"
        if writable is not None:
            if not writable.flags.writeable:
                return "is read-only, so it cannot be filled"
            if not cast:
                self._memory[name] = writable
        if cast:
            return None
        return mismatch(leaf, self._tensors[name], description, writable is not None)

    def read(self, transfer: SinkTransfer) -> None:
        """Reads straight into the caller's memory where it can, and only the boxes it needs."""
        untied = self._untied()
        self._reader.check_untying({name: self._descriptions[name] for name in untied.values()})
        self._ask_in_place(transfer)
        streams = self._ask_in_parts(transfer)
        for name, foreign in self._foreign.items():
            if foreign.boxes is not None and name not in self._arrays:
                self._arrays[name] = [self._ask_for(name, box, transfer) for box in foreign.boxes]
        whole = [name for name in self._wanted if name not in self._arrays]
        transfer.load([self._tensors[name] for name in whole])
        with streams.flowing():
            loaded = transfer.run()
        self._arrays |= {name: [loaded[self._tensors[name]]] for name in whole}
        copied = [name for name in whole if name in untied]
        copies = {first: self._arrays[first][0].copy() for first in {untied[n] for n in copied}}
        self._arrays |= {name: [copies[untied[name]]] for name in copied}
        if self._reader.policy.rules:
            in_parts = {name for name, leaf in self._foreign.items() if leaf.boxes is not None}
            held = {n: a for n, a in self._arrays.items() if n not in self._streamed}
            self._reader.enforce({n: a[0] for n, a in held.items() if n not in in_parts})
            for name in in_parts & held.keys():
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
            if name not in self._memory and not (self._in_place and name in self._streamed):
                stored, identity = self._tensors[name], self._identity(name)
                if owners.setdefault(stored, identity) != identity:
                    untied[name] = firsts.setdefault((stored, identity), name)
        return untied

    def _identity(self, name: str) -> object:
        if foreign := self._foreign.get(name):
            return foreign.identity()
        leaf = self._wanted[name]
        if type(leaf) is AsStored:
            return leaf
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

    def _ask_in_parts(self, transfer: SinkTransfer) -> Streams:
        """Fills the leaves that are on a device or of another type, tied ones once."""
        streams, groups = Streams(self._reader, transfer), dict[object, list[str]]()
        for name in self._streamed:
            apart = None if self._in_place else self._tensors[name]
            groups.setdefault((self._identity(name), apart), []).append(name)
        for first, *others in groups.values():
            for name in others:
                if not have_equal_bits(self._reader, first, name):
                    raise self._disagreement(name)
            own, arrays = self._foreign[first], list[Array]()
            if not self._in_place:
                own = frameworks.adapt(own.blank()) or own
            dtype = own.dtype if self._streamed[first] or not own.takes_parts else None
            extents = [boxes.whole(own.shape)] if own.boxes is None else own.boxes
            if not own.takes_parts:
                new = (np.empty(boxes.shape_of(box), dtype) for box in extents)
                arrays = list(new) if (array := own.memory()) is None else [array]
            inlets = own.inlets() if own.takes_parts else list(map(ArrayInlet, arrays))
            for box, inlet in zip(extents, inlets, strict=True):
                streams.add([first, *others], inlet, box, dtype)
            for name in (first, *others):
                self._foreign[name], self._arrays[name] = own, arrays
        return streams

    def _disagreement(self, name: str) -> InvalidArgumentError:
        message = f"{name!r} is tied to other memory of `into`, but stored values differ"
        return InvalidArgumentError(message, self._reader.uri)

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
                raise self._disagreement(name)
        return {name: self._value(name, leaf) for name, leaf in self._wanted.items()}

    def _value(self, name: str, leaf: object) -> object:
        arrays, foreign, own = self._arrays[name], self._foreign.get(name), self._memory.get(name)
        if type(leaf) is AsStored:
            return self._as_stored(name, leaf.framework)
        if foreign and name in self._streamed:
            return foreign.fill(arrays)
        if foreign is None and own is None and objects.kind_of(leaf):
            return objects.restored(name, leaf, self._decode(name, arrays[0]), self._in_place)
        if foreign is None:
            return leaf if own is not None else as_type_of(leaf, self._decode(name, arrays[0]))
        if own is not None:
            arrays = [own]
        elif foreign.dtype != self._tensors[name].dtype.numpy:
            arrays = [np.asarray(self._decode(name, array)) for array in arrays]
        return foreign.fill(arrays) if self._in_place else foreign.like(arrays)

    def _as_stored(self, name: str, framework: str | None) -> object:
        value, stored = self._decode(name, self._arrays[name][0]), self._tensors[name]
        if framework is None or not isinstance(value, np.ndarray):
            return value
        if (key := (id(value), framework)) not in self._adopted:
            target = frameworks.named(framework)
            if target.has_quantized and isinstance(stored, Quantized):
                return stored.for_torch()
            self._adopted[key] = target.adopt(value)
        return self._adopted[key]

    def _decode(self, name: str, array: Array) -> object:
        description = self._descriptions[name]
        return array if description == leaves.ARRAY else self._decoder(name, description, array)


def _holds(array: Array, value: object) -> bool:
    """Compares bits, as a NaN is equal to nothing."""
    expected = np.asarray(value, array.dtype)
    if array.dtype.kind in "OT":
        return bool((array == expected).all())
    return array.tobytes() == expected.tobytes()
