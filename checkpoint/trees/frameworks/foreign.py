"""What fsio needs to know of a tensor that is not numpy's."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.table import Stored
from fsio.checkpoint.transfer.sinks import Inlet
from fsio.checkpoint.transfer.sources import Source


class Device(abc.ABC):
    """Where `device=` puts a framework's tensors."""

    is_host = False

    @abc.abstractmethod
    def receive(self, stored: Stored) -> Inlet | None:
        """Returns a new tensor to be filled, or None if that one cannot be filled in parts."""

    @abc.abstractmethod
    def move(self, leaf: object) -> object:
        """Moves what `Framework.adopt` returned, if it is a tensor."""


class Framework(NamedTuple):
    """How arrays become a framework's tensors where there is no template."""

    adopt: Callable[[Array], object]
    """Returns a tensor that may keep the array's memory, or the array if no tensor can hold it."""
    device: Callable[[Any], Device]
    """Takes the value of `device=`, or raises `InvalidArgumentError`."""
    needs_alignment: bool = False
    """Whether it copies an array that is aligned only to its elements."""
    has_quantized: bool = False
    """Whether it takes PyTorch's quantized tensors as they are."""


class Foreign(abc.ABC):
    """Wraps one leaf. Lists of arrays go with `boxes`, or else hold the one whole array."""

    dtype: np.dtype[Any]
    shape: Shape
    """That of the whole tensor, whichever processes hold it."""
    boxes: list[Box] | None = None
    """The parts that this process holds, or None if it holds the tensor in one piece."""
    takes_parts = False
    """Whether it has `inlets`."""
    is_remote = False
    """Whether it is streamed to and from its device, by `sources`, `inlets` and `blank`."""
    is_placed = False
    """Whether a tensor on the host could not stand in for it."""

    @abc.abstractmethod
    def read(self) -> list[Array]:
        """Returns the values, without a copy where they are in the host's memory."""

    def identity(self) -> object:
        """Returns a key that only tied leaves share, for as long as this wrapper lives."""
        return self

    def memory(self) -> Array | None:
        """Returns the leaf's only piece as a writable array, if it is in the host's memory.

        Raises `InvalidArgumentError` if the leaf ought to be filled in place and cannot be.
        """
        return None

    @abc.abstractmethod
    def like(self, arrays: list[Array]) -> object:
        """Returns a new leaf of the same kind and placement. It may keep `arrays`."""

    def fill(self, arrays: list[Array]) -> object:
        """Puts `arrays` in the leaf and returns it. A leaf that cannot change gives a new one."""
        return self.like(arrays)

    def sources(self, dtype: DType) -> list[Source]:
        """Does `read` without bringing the values to the host."""
        raise NotImplementedError

    def inlets(self) -> list[Inlet]:
        """Returns a way to fill each piece. `fill` is then given no arrays."""
        raise NotImplementedError

    def blank(self) -> object:
        """Does `like`, and leaves the values unset."""
        raise NotImplementedError
