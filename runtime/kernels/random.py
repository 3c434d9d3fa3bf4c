"""Random numbers from TensorFlow's Philox generator, so that a seed gives TensorFlow's values.

Each distribution has up to three ops: one whose stream belongs to its node, one seeded by an input,
and one given a key and a counter.
"""

import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fsio.checkpoint.dtypes import Array
from fsio.errors import UnimplementedError
from fsio.runtime.kernels.common import FLOAT32, INT64, DType, integers, require, reserve, widen
from fsio.runtime.registry import op
from fsio.runtime.values import VariableCell

NodeState = dict[str, Any]

_UINT64 = np.dtype(np.uint64)
_LOW_32, _LOW_64 = (1 << 32) - 1, (1 << 64) - 1
_MULTIPLIERS = np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64)
_KEY_STEPS = np.array([[0x9E3779B9], [0xBB67AE85]], np.uint32)
_SCRAMBLING_KEY = 0x02461E29_3EC8F720
_PHILOX, _ANY_ALGORITHM = 1, 3
_BLOCKS_PER_SAMPLE = 256
_STREAMS_LOCK = threading.Lock()


@dataclass(frozen=True)
class _Stream:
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
        reserve([count], _UINT64)
        return self.blocks(np.arange(-(-count // 4))).ravel()[:count]


def _node_stream(state: NodeState, seed: int, seed2: int, blocks: int) -> _Stream:
    """Returns a node's stream, and moves the node on by `blocks`. Two zeros mean no seed."""
    if not seed and not seed2:
        return _Stream(int.from_bytes(os.urandom(8)), int.from_bytes(os.urandom(16)))
    with _STREAMS_LOCK:
        used = state.get("blocks", 0)
        state["blocks"] = used + blocks
    return _Stream(seed & _LOW_64, ((seed2 & _LOW_64) << 64) + used)


def _joined(halves: Array) -> int:
    low, high = halves.tolist()
    return int(low & _LOW_64 | (high & _LOW_64) << 64)


def _seeded_stream(seed: Array) -> _Stream:
    key, counter = _Stream(_SCRAMBLING_KEY, _joined(seed)).words(4).view(np.uint64).tolist()
    return _Stream(key, counter << 64)


def _keyed_stream(key: Array, counter: Array, algorithm: Array) -> _Stream:
    if algorithm.item() not in (_PHILOX, _ANY_ALGORITHM):
        raise UnimplementedError("Philox is the only random algorithm that is supported")
    return _Stream(key.item() & _LOW_64, _joined(counter[:2]))


@op("StatelessRandomGetKeyCounter", outputs=["key", "counter"], ignore=["Tseed"])
def _key_and_counter(seed: Array) -> list[Array]:
    stream = _seeded_stream(seed)
    return [np.array([stream.key], np.uint64), np.array([0, stream.counter >> 64], np.uint64)]


@op("StatelessRandomGetAlg")
def _algorithm() -> Array:
    return np.array(_PHILOX, np.int32)


@op("StatelessRandomGetKeyCounterAlg", outputs=["key", "counter", "alg"], ignore=["Tseed"])
def _key_counter_and_algorithm(seed: Array) -> list[Array]:
    return [*_key_and_counter(seed), _algorithm()]


@op("RngReadAndSkip", stateful=True)
def _read_and_skip(state: VariableCell, algorithm: Array, samples: Array) -> Array:
    """The state of a `tf.random.Generator` is its counter's two halves, and then its key."""
    with state.lock:
        before = state.read()
        stream = _keyed_stream(before[2], before, algorithm)
        counter = stream.counter + samples.item() * _BLOCKS_PER_SAMPLE
        after = before.copy()
        after[:2] = np.array([counter & _LOW_64, counter >> 64 & _LOW_64], np.uint64).view(np.int64)
        state.assign(after)
    return before[:3]


def _unit_interval(words: Array, dtype: DType) -> Array:
    """Puts random bits under the exponent of 1, giving [1, 2), and takes 1 away."""
    if dtype.itemsize == 8:
        words = words[..., ::2].astype(np.uint64) << np.uint64(32) | words[..., 1::2]
    one, two = np.array([1, 2], dtype).view(f"u{dtype.itemsize}")
    return (words.astype(one.dtype) & two - one - 1 | one).view(dtype) - dtype.type(1)


def _box_muller(words: Array, dtype: DType) -> Array:
    precision = np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    uniform = _unit_interval(words, precision)
    radius = np.sqrt(-2 * np.log(np.maximum(uniform[..., ::2], 1e-7)))
    angle = (2 * np.pi * uniform[..., 1::2].astype(np.float64)).astype(precision)
    return np.stack([np.sin(angle) * radius, np.cos(angle) * radius], -1).reshape(uniform.shape)


def _words_for(dtype: DType) -> int:
    return 2 if dtype.itemsize == 8 else 1


def _uniform(stream: _Stream, count: int, dtype: DType) -> Array:
    return _unit_interval(stream.words(count * _words_for(dtype)), dtype)


def _normal(stream: _Stream, count: int, dtype: DType) -> Array:
    words = stream.words((count + count % 2) * _words_for(dtype))
    return _box_muller(words, dtype)[:count].astype(dtype, copy=False)


def _truncated_normal(stream: _Stream, count: int, dtype: DType) -> Array:
    """Each small group of results has its own stretch of the stream, and keeps what is within 2."""
    size = 4 // _words_for(dtype)
    reserve([count, 8], _UINT64)
    starts = np.arange(-(-count // size)) * (size * _BLOCKS_PER_SAMPLE // 4)
    drawn = 32 // size  # Blocks. The odds that they hold too few values are below 1e-18.
    words = stream.blocks(starts[:, None] + np.arange(drawn)).reshape(len(starts), 4 * drawn)
    candidates = _box_muller(words, dtype)
    kept = (np.abs(candidates) >= 2).argsort(kind="stable")[:, :size]
    return np.take_along_axis(candidates, kept, 1).ravel()[:count].astype(dtype, copy=False)


def _bits(stream: _Stream, count: int, dtype: DType) -> Array:
    return stream.words(count * _words_for(dtype)).view(dtype)


def _integers(stream: _Stream, count: int, low: Array, high: Array) -> Array:
    require(not count or low.item() < high.item(), "the least value must be below the limit")
    unsigned = np.dtype(f"u{low.itemsize}")
    offsets = _bits(stream, count, unsigned) % unsigned.type(max(high.item() - low.item(), 1))
    return offsets.view(low.dtype) + low


def _shaped(draw: Callable[..., Array], stream: _Stream, shape: Array, *options: object) -> Array:
    sizes = integers(shape)
    reserve(sizes, FLOAT32)
    return draw(stream, math.prod(sizes), *options).reshape(sizes)


def _blocks_for(shape: Sequence[int]) -> int:
    return math.prod(shape) * _BLOCKS_PER_SAMPLE


def _register(draw: Callable[..., Array], stateful: str, stateless: str, default: DType) -> None:
    def of_node(
        shape: Array, *, dtype: DType, node_state: NodeState, seed: int = 0, seed2: int = 0
    ) -> Array:
        stream = _node_stream(node_state, seed, seed2, _blocks_for(integers(shape)))
        return _shaped(draw, stream, shape, dtype)

    def of_seed(shape: Array, seed: Array, *, dtype: DType = default) -> Array:
        return _shaped(draw, _seeded_stream(seed), shape, dtype)

    def of_key(
        shape: Array, key: Array, counter: Array, alg: Array, *, dtype: DType = default
    ) -> Array:
        return _shaped(draw, _keyed_stream(key, counter, alg), shape, dtype)

    if stateful:
        op(stateful, stateful=True)(of_node)
    op(stateless, ignore=["Tseed"])(of_seed)
    op(f"{stateless}V2")(of_key)


_register(_uniform, "RandomUniform", "StatelessRandomUniform", FLOAT32)
_register(_normal, "RandomStandardNormal", "StatelessRandomNormal", FLOAT32)
_register(_truncated_normal, "TruncatedNormal", "StatelessTruncatedNormal", FLOAT32)
_register(_bits, "", "StatelessRandomUniformFullInt", _UINT64)


@op("RandomUniformInt", stateful=True, ignore=["Tout"])
def _integers_of_node(
    shape: Array, low: Array, high: Array, *, node_state: NodeState, seed: int = 0, seed2: int = 0
) -> Array:
    stream = _node_stream(node_state, seed, seed2, _blocks_for(integers(shape)))
    return _shaped(_integers, stream, shape, low, high)


@op("StatelessRandomUniformInt", ignore=["Tseed", "dtype"])
def _integers_of_seed(shape: Array, seed: Array, low: Array, high: Array) -> Array:
    return _shaped(_integers, _seeded_stream(seed), shape, low, high)


@op("StatelessRandomUniformIntV2", ignore=["dtype"])
def _integers_of_key(
    shape: Array, key: Array, counter: Array, algorithm: Array, low: Array, high: Array
) -> Array:
    return _shaped(_integers, _keyed_stream(key, counter, algorithm), shape, low, high)


def _shuffled(stream: _Stream, x: Array) -> Array:
    if x.size <= 1 or len(x) <= 1:
        return x
    order = list(range(len(x)))
    for place, word in enumerate(stream.words(len(x) - 1).tolist()):
        other = place + word % (len(x) - place)
        order[place], order[other] = order[other], order[place]
    return x[order]


@op("RandomShuffle", stateful=True)
def _shuffle_of_node(x: Array, *, node_state: NodeState, seed: int = 0, seed2: int = 0) -> Array:
    blocks = (len(x) + 2) // 4 if x.size > 1 else 0
    return _shuffled(_node_stream(node_state, seed, seed2, blocks), x)


@op("StatelessShuffle")
def _shuffle_of_key(x: Array, key: Array, counter: Array, algorithm: Array) -> Array:
    return _shuffled(_keyed_stream(key, counter, algorithm), x)


def _categorical(stream: _Stream, logits: Array, count: int, dtype: DType) -> Array:
    require(logits.ndim == 2 and logits.shape[1], "logits must be a matrix with some classes")
    reserve((len(logits), count), dtype)
    scores = np.where(np.isfinite(logits), widen(logits), -np.inf).astype(np.float64)
    totals = np.nan_to_num(np.exp(scores - scores.max(1, keepdims=True))).cumsum(1)
    draws = _uniform(stream, len(logits) * count, np.dtype(np.float64)).reshape(len(logits), count)
    picks = [
        row.searchsorted(draw * row[-1], "right") for row, draw in zip(totals, draws, strict=True)
    ]
    return np.array(picks, dtype).reshape(draws.shape)


@op("Multinomial", stateful=True)
def _categorical_of_node(
    logits: Array,
    count: Array,
    *,
    node_state: NodeState,
    seed: int = 0,
    seed2: int = 0,
    output_dtype: DType = INT64,
) -> Array:
    words = -(-count.item() // 4) * 4 * 2
    stream = _node_stream(node_state, seed, seed2, _blocks_for([len(logits), words]))
    return _categorical(stream, logits, count.item(), output_dtype)


@op("StatelessMultinomial", ignore=["Tseed"])
def _categorical_of_seed(
    logits: Array, count: Array, seed: Array, *, output_dtype: DType = INT64
) -> Array:
    return _categorical(_seeded_stream(seed), logits, count.item(), output_dtype)
