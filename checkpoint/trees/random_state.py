"""`RandomState`: a tensor of bytes with a row for each rank.

row = rank, number of ranks, deflated JSON of the states, zeros
"""

import contextlib
import contextvars
import json
import logging
import os
import random
import struct
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.trees import generators
from fsio.errors import DataLossError, InvalidArgumentError

KIND = "RandomState"
ROW_BYTES = 16 * 1024
"""Three Mersenne twisters take about 11 KiB."""

_HEADER = struct.Struct("<II")
_MOST_JSON = 1 << 20
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_log = logging.getLogger("fsio")


class Place(NamedTuple):
    """A process among those of its job."""

    rank: int
    size: int


_in_group = contextvars.ContextVar[Place | None]("place", default=None)


class RandomState:
    """A leaf that stands for this process's global generators: Python's, numpy's and torch's.

    `save` stores them as they are then, and `into=` sets them. Any other `load` gives a
    `RandomState` that holds the stored states, and changes nothing until `restore` is called.
    """

    def __init__(self, rank: int | None = None) -> None:
        """`rank` is whose states to restore, where neither a manager nor the job tells."""
        self.rank = rank
        self.rows: Array | None = None
        """The stored states, if it was loaded."""

    def __repr__(self) -> str:
        return "RandomState()" if self.rows is None else f"<RandomState of {len(self.rows)} ranks>"

    def restore(self, rank: int | None = None) -> None:
        """Sets the global generators to the states that were loaded for this rank."""
        if self.rows is None:
            raise InvalidArgumentError("this RandomState was not loaded; give it to load as into=")
        places = [Place(*_HEADER.unpack_from(row.tobytes())) for row in self.rows]
        here = _in_group.get() or _place_in_job()
        if rank is None:
            rank = (here or places[0]).rank
            if (now := here.size if here else 1) != places[0].size:
                _log.warning(
                    "RandomState was saved by %d ranks, and is restored by rank %d of %d",
                    *(places[0].size, rank, now),
                )
        ranks = [place.rank for place in places]
        if rank not in ranks:
            _log.warning("RandomState has no rank %d, so its generators stay as they are", rank)
            return
        try:
            setters = _setters(self.rows[ranks.index(rank), _HEADER.size :].tobytes())
        except (*_MALFORMED, zlib.error):
            raise DataLossError(f"the RandomState of rank {rank} is malformed") from None
        for setter in setters:
            setter()


@contextlib.contextmanager
def in_group(rank: int, size: int) -> Iterator[None]:
    """Tells the leaves that are saved or restored meanwhile of the caller's group, if any."""
    token = _in_group.set(Place(rank, size) if size > 1 else None)
    try:
        yield
    finally:
        _in_group.reset(token)


@contextlib.contextmanager
def undisturbed(restored: Iterable[object]) -> Iterator[None]:
    """If a `RandomState` is among those leaves, undoes any draws that are made meanwhile."""
    now = holding(own_row()) if RandomState in map(type, restored) else None
    yield
    if now:
        now.restore()


def group_place() -> Place | None:
    """Returns what `in_group` was told."""
    return _in_group.get()


def _place_in_job() -> Place | None:
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return Place(torch.get_rank(), torch.get_world_size())
    if (jax := sys.modules.get("jax._src.distributed")) and jax.global_state.client:
        return Place(jax.global_state.process_id, jax.global_state.num_processes)
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return Place(int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else None


def own_row() -> Array:
    """Returns this process's generators as they are now, in an array of one row."""
    states: dict[str, object] = {kind: generators.spell(own) for kind, own in _globals().items()}
    if torch := sys.modules.get("torch"):
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        states["torch"] = [
            state.numpy().tobytes().hex() for state in (torch.get_rng_state(), *cuda)
        ]
    place = _in_group.get() or _place_in_job() or Place(0, 1)
    row = _HEADER.pack(*place) + zlib.compress(json.dumps(states).encode())
    if len(row) > ROW_BYTES:
        raise InvalidArgumentError("the generators' states are too large; save each by itself")
    return np.frombuffer(row.ljust(ROW_BYTES, b"\0"), np.uint8)[None]


def holding(rows: Array) -> RandomState:
    """Returns the leaf of an untrusted tensor, or raises `ValueError`."""
    if rows.dtype != np.uint8 or rows.shape[1:] != (ROW_BYTES,) or not len(rows):
        raise ValueError
    leaf = RandomState()
    leaf.rows = rows
    return leaf


def _globals() -> dict[str, Any]:
    """The modules' functions are methods of these."""
    functions: dict[str, Any] = {
        generators.PYTHON: random.getstate,
        generators.OLD_NUMPY: np.random.get_state,
    }
    return {kind: function.__self__ for kind, function in functions.items()}


def _setters(data: bytes) -> list[Callable[[], object]]:
    """Checks all the states, so that a malformed one sets none."""
    states = json.loads(zlib.decompressobj().decompress(data, _MOST_JSON))
    python, numpy = (generators.parse(kind, states[kind]) for kind in _globals())
    setters: list[Callable[[], object]] = [
        lambda: random.setstate(python.getstate()),
        lambda: _set_numpy(numpy.get_state(legacy=False)),
    ]
    if (torch := sys.modules.get("torch")) and "torch" in states:
        arrays = (np.frombuffer(bytearray.fromhex(text), np.uint8) for text in states["torch"])
        cpu, *cuda = map(torch.from_numpy, arrays)
        torch.Generator().set_state(cpu)
        setters += lambda: torch.set_rng_state(cpu), lambda: _set_cuda(torch.cuda, cuda)
    return setters


def _set_numpy(state: Any) -> None:
    if type(np.random.mtrand.get_bit_generator()).__name__ != state["bit_generator"]:
        np.random.mtrand.set_bit_generator(getattr(np.random, state["bit_generator"])())
    np.random.set_state(state)


def _set_cuda(cuda: Any, states: list[Any]) -> None:
    """Where CUDA has not started, an earlier `manual_seed` would undo a plain `set_rng_state`."""

    def set_all() -> None:
        for generator, state in zip(cuda.default_generators, states, strict=False):
            generator.set_state(state)

    if states:
        cuda._lazy_call(set_all, seed=True)
