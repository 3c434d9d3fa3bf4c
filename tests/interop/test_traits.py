"""What each op declares of itself holds on TensorFlow's cases, and on others made from them."""

import importlib
import pkgutil
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
import tensorflow as tf

import fsio
from fsio import runtime
from fsio.checkpoint import Policy
from fsio.runtime.core import budgets
from fsio.runtime.core.registry import OPS
from fsio.runtime.core.sandbox import Sandbox
from fsio.runtime.eager import symbols
from fsio.runtime.eager.binding import step_of
from fsio.runtime.eager.tensor import run, wrap
from tests.interop import op_cases
from tests.support import differential
from tests.support.op_cases import Case

CASES = defaultdict(list)
for family in pkgutil.iter_modules(op_cases.__path__):
    for entry in importlib.import_module(f"{op_cases.__name__}.{family.name}").CASES:
        if isinstance(entry, Case) and not entry.fails:
            CASES[entry.name].append(entry)
SMALL = Policy(max_tensor_bytes=1 << 22)


def calls(name, most):
    """Yields the step and the inputs of some cases, the last ones being the oddest."""
    for case in CASES[name][:: -max(1, len(CASES[name]) // most)]:
        with tf.Graph().as_default():
            node, inputs = differential.build_node(case)
        attributes = {k: differential.attribute_value(v) for k, v in node.node_def.attr.items()}
        yield step_of(OPS[name], *attributes.items()), list(map(differential.plain, inputs))


def outcome(step, inputs, policy=SMALL):
    try:
        with budgets.Run(policy, Sandbox()):
            return run(step, inputs)
    except fsio.Error:
        return None


def resized(x, sizes):
    return np.resize(x, [sizes.get(size, size) for size in x.shape]) if x.size else x


def varied(x, random):
    if x.dtype.kind in "if":
        return np.asarray(x + random.integers(-1, 2, x.shape)).astype(x.dtype)
    return np.asarray(x ^ (random.random(x.shape) < 0.5)) if x.dtype == bool else x


def test_a_size_that_is_called_fixed_or_equal_is_so():
    random, wrong, checked = np.random.default_rng(0), set(), 0
    for name in (n for n in CASES if OPS[n].traits.sizes or not OPS[n].traits.sized_by_data):
        for step, inputs in calls(name, 4):
            samples = outcome(step, inputs)
            for _ in range(8 if samples else 0):
                own = sorted({size for x in inputs if x.size for size in x.shape})
                sizes = {size: int(random.integers(0, 12)) for size in own if random.random() < 0.3}
                is_fed = random.random(len(inputs)) < [0.9 if x.ndim > 1 else 0.4 for x in inputs]
                given, others, values = [], [], {}
                for x, fed in zip(inputs, is_fed, strict=True):
                    known = symbols.of_shape(
                        [None if s in sizes and x.size else s for s in x.shape]
                    )
                    given.append(symbols.Symbol(x.dtype, known) if fed else wrap(x))
                    others.append(varied(resized(x, sizes), random) if fed else x)
                    values.update(zip(known.sizes, others[-1].shape, strict=True))
                claims = symbols.outputs_of(step, given, samples)
                for claim, actual in zip(claims, outcome(step, others) or (), strict=False):
                    if claim.known.is_ranked and not claim.is_opaque:
                        checked += 1
                        pairs = zip(claim.known.sizes, actual.shape, strict=False)
                        if actual.ndim != len(claim.known.sizes) or any(
                            size != real
                            if isinstance(size, int)
                            else values.get(size, real) != real
                            for size, real in pairs
                        ):
                            wrong.add(name)
    assert not wrong, " ".join(sorted(wrong))
    assert checked > 5000


def test_a_large_elementwise_op_gives_in_pieces_what_it_gives_whole(monkeypatch):
    for name in (n for n in CASES if OPS[n].traits.elementwise):
        for step, inputs in calls(name, 2):
            whole = outcome(step, inputs)
            with monkeypatch.context() as patch:
                patch.setattr("fsio.runtime.core.traits._SCRATCH_AT_ONCE", 0)
                patch.setattr("fsio.runtime.core.traits._PIECE", 2)
                differential.assert_same(outcome(step, inputs), whole)


def test_no_op_takes_much_more_room_than_the_run_has():
    """Each case is stretched along one size until its inputs take a quarter of the budget."""
    limit, greedy = 1 << 21, {}
    for name in CASES:
        for step, inputs in calls(name, 1):
            largest = max(inputs, key=np.size, default=np.empty(0))
            if largest.size < 2 or any(x.dtype.hasobject for x in inputs):
                continue
            times = limit // 4 // largest.nbytes
            stretched = [
                np.resize(x, (times * len(x), *x.shape[1:]))
                if x.shape[:1] == largest.shape[:1]
                else x
                for x in inputs
            ]
            tracemalloc.start()
            outcome(step, stretched, Policy(max_run_bytes=limit, max_run_seconds=0.2))
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            if peak > 3 * limit:
                greedy[name] = round(peak / limit)
    assert not greedy, str(greedy)


@pytest.mark.parametrize("name", ["Svd", "SelfAdjointEigV2", "MatrixInverse", "Qr"])
def test_a_factorization_that_cannot_end_in_time_does_not_start(name):
    with pytest.raises(fsio.ResourceExhaustedError, match="max_run_seconds"):
        runtime.ops[name](np.zeros((6000, 6000), np.float32))
