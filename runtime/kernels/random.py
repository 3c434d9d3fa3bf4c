"""Random numbers from TensorFlow's Philox generator, so that a seed gives TensorFlow's values.

Each distribution has up to three ops: one whose stream belongs to its node, one seeded by an input,
and one given a key and a counter.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import given_by, like
from fsio.runtime.kernels.common import (
    FLOAT32,
    INT64,
    DType,
    elements,
    integers,
    require,
    reserve_objects,
    widen,
)
from fsio.runtime.kernels.philox import (
    BLOCKS_PER_SAMPLE,
    UINT64,
    NodeState,
    Stream,
    keyed_stream,
    node_stream,
    seeded_stream,
)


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


def _uniform(stream: Stream, count: int, dtype: DType) -> Array:
    return _unit_interval(stream.words(count * _words_for(dtype)), dtype)


def _normal(stream: Stream, count: int, dtype: DType) -> Array:
    words = stream.words((count + count % 2) * _words_for(dtype))
    return _box_muller(words, dtype)[:count].astype(dtype, copy=False)


def _truncated_normal(stream: Stream, count: int, dtype: DType) -> Array:
    """Each small group of results has its own stretch of the stream, and keeps what is within 2."""
    size = 4 // _words_for(dtype)
    reserve([count, 8], UINT64)
    starts = np.arange(-(-count // size)) * (size * BLOCKS_PER_SAMPLE // 4)
    drawn = 32 // size  # Blocks. The odds that they hold too few values are below 1e-18.
    words = stream.blocks(starts[:, None] + np.arange(drawn)).reshape(len(starts), 4 * drawn)
    candidates = _box_muller(words, dtype)
    kept = (np.abs(candidates) >= 2).argsort(kind="stable")[:, :size]
    return np.take_along_axis(candidates, kept, 1).ravel()[:count].astype(dtype, copy=False)


def _bits(stream: Stream, count: int, dtype: DType) -> Array:
    return stream.words(count * _words_for(dtype)).view(dtype)


def _integers(stream: Stream, count: int, low: Array, high: Array) -> Array:
    require(not count or low.item() < high.item(), "the least value must be below the limit")
    unsigned = np.dtype(f"u{low.itemsize}")
    offsets = _bits(stream, count, unsigned) % unsigned.type(max(high.item() - low.item(), 1))
    return offsets.view(low.dtype) + low


_SCRATCH: dict[Callable[..., Array], int] = {_normal: 64, _truncated_normal: 400}
"""The bytes of temporaries for each sample, where they are more than most need."""


def _shaped(draw: Callable[..., Array], stream: Stream, shape: Array, *options: object) -> Array:
    sizes = integers(shape)
    reserve(sizes, FLOAT32)
    budgets.reserve_scratch(_SCRATCH.get(draw, 48) * math.prod(sizes))
    return draw(stream, math.prod(sizes), *options).reshape(sizes)


def _blocks_for(shape: Sequence[int]) -> int:
    return math.prod(shape) * BLOCKS_PER_SAMPLE


def _register(draw: Callable[..., Array], stateful: str, stateless: str, default: DType) -> None:
    def of_node(
        shape: Array, *, dtype: DType, node_state: NodeState, seed: int = 0, seed2: int = 0
    ) -> Array:
        stream = node_stream(node_state, seed, seed2, _blocks_for(integers(shape)))
        return _shaped(draw, stream, shape, dtype)

    def of_seed(shape: Array, seed: Array, *, dtype: DType = default) -> Array:
        return _shaped(draw, seeded_stream(seed), shape, dtype)

    def of_key(
        shape: Array, key: Array, counter: Array, alg: Array, *, dtype: DType = default
    ) -> Array:
        return _shaped(draw, keyed_stream(key, counter, alg), shape, dtype)

    if stateful:
        op(stateful, stateful=True, sizes=given_by(0))(of_node)
    op(stateless, ignore=["Tseed"], sizes=given_by(0))(of_seed)
    op(f"{stateless}V2", sizes=given_by(0))(of_key)


_register(_uniform, "RandomUniform", "StatelessRandomUniform", FLOAT32)
_register(_normal, "RandomStandardNormal", "StatelessRandomNormal", FLOAT32)
_register(_truncated_normal, "TruncatedNormal", "StatelessTruncatedNormal", FLOAT32)
_register(_bits, "", "StatelessRandomUniformFullInt", UINT64)


@op("RandomUniformInt", stateful=True, ignore=["Tout"], sizes=given_by(0))
def _integers_of_node(
    shape: Array, low: Array, high: Array, *, node_state: NodeState, seed: int = 0, seed2: int = 0
) -> Array:
    stream = node_stream(node_state, seed, seed2, _blocks_for(integers(shape)))
    return _shaped(_integers, stream, shape, low, high)


@op("StatelessRandomUniformInt", ignore=["Tseed", "dtype"], sizes=given_by(0))
def _integers_of_seed(shape: Array, seed: Array, low: Array, high: Array) -> Array:
    return _shaped(_integers, seeded_stream(seed), shape, low, high)


@op("StatelessRandomUniformIntV2", ignore=["dtype"], sizes=given_by(0))
def _integers_of_key(
    shape: Array, key: Array, counter: Array, algorithm: Array, low: Array, high: Array
) -> Array:
    return _shaped(_integers, keyed_stream(key, counter, algorithm), shape, low, high)


def _shuffled(stream: Stream, x: Array) -> Array:
    if x.size <= 1 or len(x) <= 1:
        return x
    reserve_objects(len(x))
    order = list(range(len(x)))
    for place, word in enumerate(elements(stream.words(len(x) - 1))):
        other = place + word % (len(x) - place)
        order[place], order[other] = order[other], order[place]
    return x[order]


@op("RandomShuffle", stateful=True, sizes=like(0))
def _shuffle_of_node(x: Array, *, node_state: NodeState, seed: int = 0, seed2: int = 0) -> Array:
    blocks = (len(x) + 2) // 4 if x.size > 1 else 0
    return _shuffled(node_stream(node_state, seed, seed2, blocks), x)


@op("StatelessShuffle", sizes=like(0))
def _shuffle_of_key(x: Array, key: Array, counter: Array, algorithm: Array) -> Array:
    return _shuffled(keyed_stream(key, counter, algorithm), x)


def _categorical(stream: Stream, logits: Array, count: int, dtype: DType) -> Array:
    require(logits.ndim == 2 and logits.shape[1], "logits must be a matrix with some classes")
    reserve((len(logits), count), dtype)
    scores = np.where(np.isfinite(logits), widen(logits), -np.inf).astype(np.float64)
    totals = np.nan_to_num(np.exp(scores - scores.max(1, keepdims=True))).cumsum(1)
    draws = _uniform(stream, len(logits) * count, np.dtype(np.float64)).reshape(len(logits), count)
    picks = [
        row.searchsorted(draw * row[-1], "right") for row, draw in zip(totals, draws, strict=True)
    ]
    return np.array(picks, dtype).reshape(draws.shape)


@op("Multinomial", stateful=True, sized_by_data=False)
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
    stream = node_stream(node_state, seed, seed2, _blocks_for([len(logits), words]))
    return _categorical(stream, logits, count.item(), output_dtype)


@op("StatelessMultinomial", ignore=["Tseed"], sized_by_data=False)
def _categorical_of_seed(
    logits: Array, count: Array, seed: Array, *, output_dtype: DType = INT64
) -> Array:
    return _categorical(seeded_stream(seed), logits, count.item(), output_dtype)


def _generator(stream: Stream) -> "np.random.Generator":
    """For distributions that TensorFlow samples by rejection: the same law, but other values."""
    return np.random.default_rng(stream.words(4))


def _gamma(stream: Stream, shape: Sequence[int], alpha: Array) -> Array:
    reserve(shape, UINT64)
    return _generator(stream).standard_gamma(alpha.astype(np.float64), shape).astype(alpha.dtype)


def _poisson(stream: Stream, shape: Sequence[int], rate: Array, dtype: DType) -> Array:
    reserve(shape, UINT64)
    return _generator(stream).poisson(rate.astype(np.float64), shape).astype(dtype)


@op("RandomGamma", stateful=True, ignore=["S"], sized_by_data=False)
def _gamma_of_node(
    shape: Array, alpha: Array, *, node_state: NodeState, seed: int = 0, seed2: int = 0
) -> Array:
    return _gamma(node_stream(node_state, seed, seed2, 1), [*integers(shape), *alpha.shape], alpha)


@op("StatelessRandomGammaV2", ignore=["Tseed", "dtype"], sized_by_data=False)
def _gamma_of_seed(shape: Array, seed: Array, alpha: Array) -> Array:
    return _gamma(seeded_stream(seed), integers(shape), alpha)


@op("StatelessRandomGammaV3", ignore=["dtype", "shape_dtype"], sized_by_data=False)
def _gamma_of_key(
    shape: Array, key: Array, counter: Array, algorithm: Array, alpha: Array
) -> Array:
    return _gamma(keyed_stream(key, counter, algorithm), integers(shape), alpha)


@op("RandomPoissonV2", stateful=True, ignore=["R", "S"], sized_by_data=False)
def _poisson_of_node(
    shape: Array,
    rate: Array,
    *,
    node_state: NodeState,
    seed: int = 0,
    seed2: int = 0,
    dtype: DType = INT64,
) -> Array:
    stream = node_stream(node_state, seed, seed2, 1)
    return _poisson(stream, [*integers(shape), *rate.shape], rate, dtype)


@op("StatelessRandomPoisson", ignore=["Rtype", "Tseed"], sized_by_data=False)
def _poisson_of_seed(shape: Array, seed: Array, rate: Array, *, dtype: DType) -> Array:
    return _poisson(seeded_stream(seed), integers(shape), rate, dtype)


@op("StatelessRandomBinomial", ignore=["S", "Tseed"], sized_by_data=False)
def _binomial(
    shape: Array, seed: Array, trials: Array, chance: Array, *, dtype: DType = INT64
) -> Array:
    reserve(integers(shape), INT64)
    generator = _generator(seeded_stream(seed))
    return generator.binomial(trials.astype(np.int64), widen(chance), integers(shape)).astype(dtype)
