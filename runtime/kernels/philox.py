"""TensorFlow's source of random bits, and the ops that seed it and move it on."""

import os
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import UnimplementedError
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.values import VariableCell
from fsio.runtime.kernels.common import integers

NodeState = dict[str, Any]

UINT64 = np.dtype(np.uint64)
_LOW_32, _LOW_64 = (1 << 32) - 1, (1 << 64) - 1
_MULTIPLIERS = np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64)
_KEY_STEPS = np.array([[0x9E3779B9], [0xBB67AE85]], np.uint32)
_SCRAMBLING_KEY = 0x02461E29_3EC8F720
_PHILOX, _ANY_ALGORITHM = 1, 3
BLOCKS_PER_SAMPLE = 256
_STREAMS_LOCK = threading.Lock()


@dataclass(frozen=True)
class Stream:
    """Philox4x32-10: a 64-bit key turns each value of a 128-bit counter into four 32-bit words."""

    key: int
    counter: int

    def blocks(self, offsets: Array) -> Array:
        """Returns the four words at each of these distances from the counter."""
        low = offsets.astype(np.uint64).ravel() + np.uint64(self.counter & _LOW_64)
        high = np.uint64(self.counter >> 64 & _LOW_64) + (low < (self.counter & _LOW_64))
        wide = np.stack([low, high])
        even, odd = wide.astype(np.uint32), (wide >> np.uint64(32)).astype(np.uint32)
        key = np.array([[self.key & _LOW_32], [self.key >> 32 & _LOW_32]], np.uint32)
        for _ in range(10):
            halves = (even * _MULTIPLIERS).astype("<u8", copy=False).view("<u4")[::-1]
            even, odd = halves[:, 1::2] ^ odd ^ key, halves[:, ::2]
            key += _KEY_STEPS
        return np.stack([even[0], odd[0], even[1], odd[1]], 1).reshape(*offsets.shape, 4)

    def words(self, count: int) -> Array:
        """Returns the first `count` words."""
        reserve([count, 2], UINT64)
        return self.blocks(np.arange(-(-count // 4))).ravel()[:count]


def node_stream(state: NodeState, seed: int, seed2: int, blocks: int) -> Stream:
    """Returns a node's stream, and moves the node on by `blocks`. Two zeros mean no seed."""
    if not seed and not seed2:
        return Stream(int.from_bytes(os.urandom(8)), int.from_bytes(os.urandom(16)))
    with _STREAMS_LOCK:
        used = state.get("blocks", 0)
        state["blocks"] = used + blocks
    return Stream(seed & _LOW_64, ((seed2 & _LOW_64) << 64) + used)


def _joined(halves: Array) -> int:
    low, high = integers(halves)
    return low & _LOW_64 | (high & _LOW_64) << 64


def seeded_stream(seed: Array) -> Stream:
    """Returns the stream of a stateless op's pair of seeds."""
    key, counter = Stream(_SCRAMBLING_KEY, _joined(seed)).words(4).view(np.uint64).tolist()
    return Stream(key, counter << 64)


def keyed_stream(key: Array, counter: Array, algorithm: Array) -> Stream:
    """Returns the stream of a key and a counter that the graph supplies."""
    if algorithm.item() not in (_PHILOX, _ANY_ALGORITHM):
        raise UnimplementedError("Philox is the only random algorithm that is supported")
    return Stream(key.item() & _LOW_64, _joined(counter[:2]))


@op(
    "StatelessRandomGetKeyCounter",
    outputs=["key", "counter"],
    ignore=["Tseed"],
    sized_by_data=False,
)
def _key_and_counter(seed: Array) -> list[Array]:
    stream = seeded_stream(seed)
    return [np.array([stream.key], np.uint64), np.array([0, stream.counter >> 64], np.uint64)]


@op("StatelessRandomGetAlg", sized_by_data=False)
def _algorithm() -> Array:
    return np.array(_PHILOX, np.int32)


@op(
    "StatelessRandomGetKeyCounterAlg",
    outputs=["key", "counter", "alg"],
    ignore=["Tseed"],
    sized_by_data=False,
)
def _key_counter_and_algorithm(seed: Array) -> list[Array]:
    return [*_key_and_counter(seed), _algorithm()]


@op("RngReadAndSkip", stateful=True)
def _read_and_skip(state: VariableCell, algorithm: Array, samples: Array) -> Array:
    """The state of a `tf.random.Generator` is its counter's two halves, and then its key."""
    with state.lock:
        before = state.read()
        stream = keyed_stream(before[2], before, algorithm)
        counter = stream.counter + samples.item() * BLOCKS_PER_SAMPLE
        after = before.copy()
        after[:2] = np.array([counter & _LOW_64, counter >> 64 & _LOW_64], np.uint64).view(np.int64)
        state.assign(after)
    return before[:3]
