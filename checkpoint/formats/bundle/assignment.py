"""Decides which rank writes which piece of a checkpoint.

Each rank makes an `Offer` of the pieces that it holds. Rank 0's `Assignment` gives every piece a
duty. A piece that several ranks hold is written by one, and compared by all. Of a model's
buffers, which each rank updates by itself, the first rank's are written.
"""

import functools
import json
import math
import zlib
from collections import defaultdict
from typing import NamedTuple

from fsio.checkpoint.formats.bundle import fingerprints
from fsio.checkpoint.formats.bundle.write import encode_shape, keys_of
from fsio.checkpoint.formats.common import slice_keys
from fsio.checkpoint.formats.common.format import Contents
from fsio.checkpoint.formats.common.sstable import Record
from fsio.checkpoint.schema import boxes, tf_types
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Shape
from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.schema.protos.bundle_pb2 import BundleEntryProto
from fsio.checkpoint.schema.validation import tiles
from fsio.checkpoint.transfer.sources import PiecedSource, Source
from fsio.checkpoint.trees import flattening, notes, random_state, structures
from fsio.errors import InvalidArgumentError

WRITE, COMPARE, AS_WHOLE = 1, 2, 4
"""The bits of a duty."""

_Bounds = str
"""A box as text, such as "0:4,2:3", which is quick to send and to compare."""


class Offer:
    """The pieces that one rank holds, in an order that duties and fingerprints follow."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._keys = keys_of(contents.tensors)
        self._tensors = list(contents.tensors.values())
        self._pieces = [
            (number, box, piece)
            for number, tensor in enumerate(self._tensors)
            for box, piece in _pieces_of(tensor)
        ]

    def encode(self) -> bytes:
        """Returns two lines: the tree, which most ranks have in common, then the pieces."""
        tensors = [[n, tf_types.CODES[t.dtype], t.shape] for n, t in self._contents.tensors.items()]
        ties: dict[Source, int] = {}
        pieces = [
            [number, _bounds(box), ties.setdefault(piece, len(ties))]
            for number, box, piece in self._pieces
        ]
        tree = json.dumps([self._contents.manifest.structure, tensors])
        return zlib.compress(f"{tree}\n{json.dumps(pieces)}".encode(), 1)

    def to_write(self, duties: bytes) -> dict[bytes, Source]:
        """Returns this rank's share of the checkpoint, by key in the index."""
        share = {}
        for (number, box, piece), duty in zip(self._pieces, duties, strict=True):
            if duty & WRITE:
                key, shape = self._keys[number], self._tensors[number].shape
                if piece.shape != shape and not duty & AS_WHOLE:
                    key = slice_keys.key(key, slice_keys.listed(box, shape))
                share[key] = piece
        return share

    def fingerprints(self, duties: bytes) -> bytes:
        """Returns the hash of each piece that is to be compared, and zeros for the others."""
        pieces = [piece for _, _, piece in self._pieces]
        wanted = (piece for piece, duty in zip(pieces, duties, strict=True) if duty & COMPARE)
        found = fingerprints.fingerprints(wanted)
        return b"".join(found.get(piece, bytes(fingerprints.SIZE)) for piece in pieces)


def _pieces_of(tensor: Source) -> list[tuple[Box, Source]]:
    if isinstance(tensor, PiecedSource):
        return tensor.pieces
    return [(boxes.whole(tensor.shape), tensor)]


def _bounds(box: Box) -> _Bounds:
    return ",".join(f"{span.start}:{span.stop}" for span in box)


def _box(bounds: _Bounds) -> Box:
    return tuple(range(*map(int, span.split(":"))) for span in bounds.split(",") if span)


_Holder = tuple[int, int, int]
"""A rank, the piece's position in that rank's offer, and a number that tied pieces share."""


class _Tensor(NamedTuple):
    name: str
    code: int
    shape: Shape
    holders: dict[_Bounds, list[_Holder]]


class Assignment:
    """The whole checkpoint, checked: ranks agree on each tensor, and cover it exactly once."""

    def __init__(self, offers: list[bytes]) -> None:
        self.duties: list[bytearray] = []
        """For each rank, the duty of each piece in its offer."""
        self.slice_lists: list[Record] = []
        """The index's entries for the tensors that are stored in slices."""
        self._tensors: dict[str, _Tensor] = {}
        self._replicated: list[tuple[_Tensor, _Bounds, list[_Holder]]] = []
        self._read_offers(offers)
        self._settle_own_generators()
        self._list_slices()
        self._share_out()

    def _read_offers(self, offers: list[bytes]) -> None:
        structures = []
        trees_seen: dict[bytes, list[_Tensor]] = {}
        for rank, offer in enumerate(offers):
            tree, _, listed = zlib.decompress(offer).partition(b"\n")
            if tree not in trees_seen:
                structure, tensors = json.loads(tree)
                structures.append(structure)
                trees_seen[tree] = [self._tensor(rank, *tensor) for tensor in tensors]
            tensors, pieces = trees_seen[tree], json.loads(listed)
            self.duties.append(bytearray(len(pieces)))
            for position, (number, bounds, tie) in enumerate(pieces):
                tensors[number].holders[bounds].append((rank, position, tie))
        self.structure = flattening.merge(structures)
        for name in notes.buffer_names(self.structure) & self._tensors.keys():
            for holders in self._tensors[name].holders.values():
                del holders[1:]

    def _tensor(self, rank: int, name: str, code: int, shape: list[int]) -> _Tensor:
        known = self._tensors.setdefault(name, _Tensor(name, code, tuple(shape), defaultdict(list)))
        if (known.code, known.shape) != (code, tuple(shape)):
            raise InvalidArgumentError(
                f"{name!r} is {tf_types.BY_CODE[code]} {tuple(shape)} on rank {rank}, but "
                f"{tf_types.BY_CODE[known.code]} {known.shape} on an earlier rank; "
                "give a rank's part of a tensor as a checkpoint.Shard"
            )
        return known

    def _settle_own_generators(self) -> None:
        """A `RandomState` under a name that only one rank has is just that rank's row."""
        rows = (t for t in self._tensors.values() if t.shape[1:] == (random_state.ROW_BYTES,))
        lone = [t for t in rows if sum(map(len, t.holders.values())) == 1]
        kinds = dict(structures.descriptions(self.structure, DEFAULT)) if lone else {}
        for tensor in lone:
            if kinds[tensor.name] == random_state.KIND:
                [[(rank, position, _)]] = self._tensors.pop(tensor.name).holders.values()
                self.duties[rank][position] = WRITE | AS_WHOLE

    def _list_slices(self) -> None:
        @functools.cache  # Tensors of one shape are usually cut alike.
        def entry_of(shape: Shape, cuts: tuple[_Bounds, ...]) -> bytes | None:
            extents = list(map(_box, cuts))
            if not tiles(extents, shape):
                return None
            slices = [slice_keys.listed(extent, shape) for extent in extents]
            return BundleEntryProto(shape=encode_shape(shape), slices=slices).SerializeToString()

        for name, code, shape, holders in self._tensors.values():
            if list(holders) == [_bounds(boxes.whole(shape))]:
                continue
            entry = entry_of(shape, tuple(holders))
            if entry is None:
                pieces = " ".join(f"[{bounds}]" for bounds in list(holders)[:8])
                raise InvalidArgumentError(
                    f"the ranks' pieces of {name!r} overlap or leave holes in {shape}: {pieces}"
                )
            dtype = BundleEntryProto(dtype=code).SerializeToString()
            self.slice_lists.append((name.encode(), dtype + entry))

    def _share_out(self) -> None:
        """Gives each replicated piece, largest first, to the holder with the least to write."""
        count = functools.cache(lambda bounds: math.prod(boxes.shape_of(_box(bounds))))
        loads = [0] * len(self.duties)
        contested = []
        for tensor in self._tensors.values():
            itemsize = tf_types.BY_CODE[tensor.code].itemsize
            for bounds, holders in tensor.holders.items():
                size = count(bounds) * itemsize
                if len(holders) > 1:
                    contested.append((size, holders))
                    self._replicated.append((tensor, bounds, holders))
                else:
                    rank, position, _ = holders[0]
                    self.duties[rank][position] = WRITE
                    loads[rank] += size

        writing: set[tuple[int, int]] = set()
        for size, holders in sorted(contested, key=lambda piece: -piece[0]):
            for rank, position, _ in holders:
                self.duties[rank][position] = COMPARE
            tied = [holder for holder in holders if (holder[0], holder[2]) in writing]
            rank, position, tie = min(tied or holders, key=lambda holder: loads[holder[0]])
            self.duties[rank][position] |= WRITE
            loads[rank] += 0 if tied else size
            writing.add((rank, tie))

    def check_replicas(self, hashes: list[bytes]) -> None:
        """Refuses a piece whose copies differ, given each rank's `Offer.fingerprints`."""
        size = fingerprints.SIZE
        for tensor, bounds, holders in self._replicated:
            ranks = {hashes[rank][i * size : (i + 1) * size]: rank for rank, i, _ in holders[::-1]}
            if len(ranks) > 1:
                first, second = sorted(ranks.values())[:2]
                raise InvalidArgumentError(
                    f"{tensor.name!r}{f' [{bounds}]' if bounds else ''} differs between ranks "
                    f"{first} and {second}, and only one copy would be stored; make them equal, "
                    "or give each rank's value a name of its own"
                )
