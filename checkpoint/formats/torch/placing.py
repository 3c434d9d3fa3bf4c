"""Turns what a pickle says of its tensors into the table's ranges and views."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from fsio.checkpoint.formats.torch.tensors import Derived, Storage, Tensor
from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.blocks import BlockType
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.strides import Strides
from fsio.checkpoint.schema.table import Encoded, Piece, Range, Stored, Unreadable, View
from fsio.checkpoint.transfer import ranges
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.read import Transfer
from fsio.checkpoint.trees.quantized import Quantized
from fsio.errors import DataLossError

Leaf = Tensor | Derived | Encoded
Locate = Callable[[Storage, DType, Shape], Range | Encoded]
"""Returns all of a storage's bytes, as a tensor of that type and shape."""

_REREADS = 16  # Each derived tensor reads its storages for itself.


class Placer:
    """Places the tensors of one file."""

    def __init__(self, uri: str, files: FileSet, policy: Policy, locate: Locate) -> None:
        self.uri = uri
        self._files = files
        self.policy = policy
        self._locate = locate
        self._size = files.size(uri)
        self._flat: dict[tuple[Storage, DType], Range | Encoded] = {}
        self._placed: dict[object, Stored] = {}
        self._reread = 0

    def know(self, placed: Mapping[Derived, Stored]) -> None:
        """Takes stand-ins for tensors that have their places already."""
        self._placed.update(placed.items())

    def place(self, leaves: Mapping[str, Leaf]) -> dict[str, Stored]:
        """Equal views are tied. A storage that has several is read once for all of them."""
        plain = [leaf for leaf in leaves.values() if type(leaf) is Tensor]
        firsts = {leaf.storage: leaf for leaf in plain}
        shared = {
            leaf.storage
            for leaf in plain
            if not leaf.is_whole
            or ((first := firsts[leaf.storage]) is not leaf and _key(first) != _key(leaf))
        }
        wholes = {
            storage: self._locate(storage, leaf.dtype, leaf.shape)
            for storage, leaf in firsts.items()
            if storage not in shared
        }
        return {
            name: (type(leaf) is Tensor and wholes.get(leaf.storage)) or self._other(name, leaf)
            for name, leaf in leaves.items()
        }

    def _other(self, name: str, leaf: Leaf) -> Stored:
        if isinstance(leaf, Encoded):
            return leaf
        key = _key(leaf) if isinstance(leaf, Tensor) else leaf
        if key not in self._placed:
            self._placed[key] = (
                self._view(leaf) if isinstance(leaf, Tensor) else self._derived(name, leaf)
            )
        return self._placed[key]

    def _view(self, tensor: Tensor) -> View:
        storage, dtype = key = tensor.storage, tensor.dtype
        if key not in self._flat:
            self._flat[key] = self._locate(storage, dtype, (storage.nbytes // dtype.itemsize,))
        return View(self._flat[key], Strides(tensor.offset, tensor.shape, tensor.steps))

    def _part(self, name: str, part: Tensor | Derived) -> Piece:
        """No table lists a part, so it is judged here."""
        if isinstance(part, Derived):
            return self._derived(name, part)
        policy, view = self.policy, self._view(part)
        view.check()
        self._reread += max(part.storage.nbytes, view.nbytes)
        policy.check_total(view.nbytes, f"a part of {name!r}")
        policy.check_expansion(_REREADS * self._reread, self._size, "its encoded tensors")
        return self._locate(part.storage, part.dtype, part.shape) if part.is_whole else view

    def _derived(self, name: str, tensor: Derived) -> Piece:
        dtype, shape, compute = tensor.dtype, tensor.shape, tensor.compute
        if compute is None:
            return Unreadable(name, f"fsio does not know its type, {dtype}", dtype, shape)
        parts = [self._part(name, part) for part in tensor.parts]
        nbytes = math.prod(shape) * dtype.itemsize
        most = self.policy.free_bytes + self.policy.max_expansion * self._size
        if tensor.is_sparse and nbytes > most:
            reason = f"it is sparse, and {nbytes:,} bytes in full are over Policy.max_expansion"
            return Unreadable(name, reason, dtype, shape, sum(part.nbytes for part in parts))
        files, uri = self._files, self.uri

        def read() -> list[Array]:
            transfer = Transfer(files)
            transfer.load([*parts])
            return list(map(transfer.run().__getitem__, parts))

        def decode(box: Box) -> Array:
            try:
                with np.errstate(all="ignore"):
                    values = np.asarray(compute(*read())).reshape(shape)
            except DataLossError as error:
                raise ranges.damaged(stored, error.message, uri) from None
            except (ArithmeticError, LookupError, TypeError, ValueError):
                raise ranges.damaged(stored, "its parts do not fit together", uri) from None
            return values if box == boxes.whole(shape) else boxes.view(values, box)

        facts = dtype, shape, nbytes, decode, all(part.checksummed for part in parts)
        codes = tensor.codes
        stored = Quantized(*facts, codes=lambda: codes(*read())) if codes else Encoded(*facts)
        if tensor.stored_as:
            label, length, size = tensor.stored_as
            stored.blocks = BlockType(label, dtype, length, size, np.asarray)
        return stored


def _key(tensor: Tensor) -> object:
    return tensor.storage, tensor.dtype, tensor.offset, tensor.shape, tensor.steps
