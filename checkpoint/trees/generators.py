"""The states of random number generators: Python's and numpy's as JSON, and torch's as bytes."""

import json
import random
import sys
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.trees.opaque import StandIn
from fsio.errors import InvalidArgumentError

PYTHON, NUMPY, OLD_NUMPY = "random.Random", "numpy.Generator", "numpy.RandomState"
TORCH = "torch.Generator"
"""Its kind is this, a space and its device."""

_ALGORITHMS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_MOST_SEED_WORDS = 1024


def spell(generator: Any) -> str:
    """Returns the state of one of Python's or numpy's."""
    if isinstance(generator, random.Random):
        return json.dumps(generator.getstate(), separators=(",", ":"))
    if isinstance(generator, np.random.RandomState):
        state = dict(generator.get_state(legacy=False))
    else:
        seeds = generator.bit_generator.seed_seq  # `spawn` goes on from these.
        state = generator.bit_generator.state | {"seeds": getattr(seeds, "state", None)}
    if state["bit_generator"] not in _ALGORITHMS:
        raise InvalidArgumentError(f"{state['bit_generator']} is not one of numpy's own generators")
    return json.dumps(state, separators=(",", ":"), default=_as_list)


def _as_list(numbers: Any) -> object:
    return np.asarray(numbers).tolist()


def parse(kind: str, text: str) -> Any:
    """Undoes `spell`."""
    state = json.loads(text)
    if kind == PYTHON:
        version, words, spare = state
        made = random.Random(0)
        made.setstate((version, tuple(words), spare))
        return made
    seeds = state.pop("seeds", None) or {"entropy": 0}
    if (
        state["bit_generator"] not in _ALGORITHMS
        or not 0 <= state["state"].get("pos", 0) <= 624  # numpy would read memory at any place.
        or not 0 <= state.get("buffer_pos", 0) <= 4
        or seeds.get("pool_size", 0) > _MOST_SEED_WORDS
    ):
        raise ValueError
    bits = getattr(np.random, state["bit_generator"])(np.random.SeedSequence(**seeds))
    if kind == NUMPY:
        bits.state = state
        return np.random.Generator(bits)
    old = np.random.RandomState(bits)
    old.set_state(state)
    return old


def torch_generator(kind: str, state: Array) -> object:
    """Returns a generator in that state, or a stand-in where torch or the device is lacking."""
    device = kind.removeprefix(f"{TORCH} ")
    if torch := sys.modules.get("torch"):
        try:
            return torch.Generator(device).set_state(torch.from_numpy(state.copy()))
        except RuntimeError:
            if device == "cpu":
                raise ValueError from None
    return StandIn(TORCH, (device,), state, stored=(kind, state))


def copy_state(source: Any, target: Any) -> None:
    """Makes `target` go on as `source` would. Both are of one class."""
    if isinstance(target, random.Random):
        target.setstate(source.getstate())
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = source.bit_generator.state
    elif isinstance(target, np.random.RandomState):
        target.set_state(source.get_state(legacy=False))
    else:
        target.set_state(source.get_state())
