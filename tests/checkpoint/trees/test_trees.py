"""Exact or refused."""

import collections
import dataclasses
import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import fsio
from fsio import checkpoint
from tests.support import bundles
from tests.support.depth import trials
from tests.support.trees import FIXED_WIDTH, assert_same, random_array


@pytest.fixture
def round_trip(memory_uri):
    def run(tree, **options):
        checkpoint.save(f"{memory_uri}/model", tree, overwrite=True)
        return checkpoint.load(f"{memory_uri}/model", **options)

    return run


@pytest.mark.parametrize("dtype", FIXED_WIDTH, ids=repr)
def test_every_dtype_keeps_its_bits(round_trip, dtype):
    tree = [random_array(dtype, shape) for shape in [(), (0, 3), (5, 7), (1_100_003,)]]
    tree += [tree[0][()], tree[2].T, tree[3][::-1]]
    assert_same(round_trip(tree), tree)


arrays = hnp.arrays(
    hnp.scalar_dtypes() | hnp.byte_string_dtypes() | hnp.unicode_string_dtypes(),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers()
keys = st.text("ab é.", min_size=1, max_size=3) | st.integers(0, 9)
any_tree = st.recursive(
    scalars | st.text() | st.binary() | arrays | arrays.map(lambda array: array.T[()]),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=8,
)


@settings(max_examples=trials(40))
@given(tree=any_tree)
def test_any_tree_comes_back(round_trip, tree):
    assert_same(round_trip(tree), tree)
    if tree is not None:
        assert_same(round_trip(tree, like=tree), tree)


@pytest.mark.parametrize(
    "tree",
    [
        collections.OrderedDict(b=1, a=2),
        {"big": -(2**200), "surrogate": "\ud800", "nul": b"a\0", "np": np.bytes_(b"a\0")},
        np.array([b"", b"a\0", b"x" * 20_000], object),
        np.array([["é", ""]], object),
        np.array(["a", "bb"], np.dtypes.StringDType()),
        np.zeros((0, 2), object),
        np.array([1, -2], [("qint8", np.int8)]),
        np.arange(400_000).astype(">c8"),
        np.broadcast_to(np.float32(3), (700, 1000)),
        np.asfortranarray(np.arange(3_000_000, dtype=np.int32).reshape(30, 100, 1000)),
    ],
    ids=lambda tree: str(getattr(tree, "dtype", "dict")),
)
def test_unusual_leaves_come_back(round_trip, tree):
    assert_same(round_trip(tree), tree)


@pytest.mark.parametrize(
    "leaf",
    [
        object(),
        {dataclasses.make_dataclass("Point", ["x"], frozen=True)(1)},
        np.ma.masked_array([1, 2], mask=[0, 1]),
        np.array([1, "a"], object),
        np.zeros(2, [("x", "f4"), ("y", "f4")]),
        {(1, 2j): 3},
    ],
    ids=lambda leaf: type(leaf).__name__,
)
def test_anything_else_is_refused_by_path_and_writes_nothing(tmp_path, leaf):
    with pytest.raises(fsio.InvalidArgumentError, match="'outer/1'"):
        checkpoint.save(tmp_path / "model", {"outer": [0, leaf]})
    assert not list(tmp_path.iterdir())


def test_two_leaves_of_one_name_and_cycles_are_refused(tmp_path):
    with pytest.raises(fsio.InvalidArgumentError, match="'a/b'"):
        checkpoint.save(tmp_path / "model", {"a/b": 1, "a": {"b": 2}})
    cycle = []
    cycle.append(cycle)
    with pytest.raises(fsio.InvalidArgumentError, match="holds itself"):
        checkpoint.save(tmp_path / "model", cycle)


def test_the_deepest_tree_that_saves_also_loads(round_trip):
    tree = 1
    for _ in range(checkpoint.Policy().max_depth):
        tree = [tree]
    assert round_trip(tree) == round_trip(tree, like=tree) == tree


Pair = collections.namedtuple("Pair", "mean count")


@dataclasses.dataclass(frozen=True)
class State:
    pair: Pair
    step: int


def test_classes_come_back_plain_or_through_like(round_trip):
    state = State(Pair(1.5, 2), 7)
    assert_same(round_trip(state), {"pair": (1.5, 2), "step": 7})
    restored = round_trip(state, like=State(Pair(0.0, 0), 0))
    assert restored == state
    assert type(restored.pair) is Pair


def test_tied_arrays_are_stored_once_and_stay_tied(tmp_path):
    table = np.arange(100_000.0)
    checkpoint.save(tmp_path / "model", {"in": table, "out": table[:], "twin": table.copy()})
    assert bundles.data_file(tmp_path / "model").stat().st_size < 2.1 * table.nbytes
    loaded = checkpoint.load(tmp_path / "model")
    assert loaded["in"] is loaded["out"]
    assert not np.shares_memory(loaded["in"], loaded["twin"])


def test_dropping_a_large_array_frees_it_at_once(round_trip):
    gc.disable()
    try:
        loaded = round_trip({"a": np.zeros(1 << 20), "b": np.ones(1 << 20)})
        memory = weakref.ref(loaded["a"].base)
        del loaded["a"]
        assert memory() is None
    finally:
        gc.enable()


def test_metadata_comes_back_or_is_refused(tmp_path):
    metadata = {"run": "é", "loss": float("inf"), "sizes": [1, {"x": None}]}
    checkpoint.save(tmp_path / "model", {}, metadata=metadata)
    with checkpoint.open(tmp_path / "model") as reader:
        assert reader.metadata == metadata
    with pytest.raises(fsio.InvalidArgumentError, match=r"metadata\['a'\]\[0\]"):
        checkpoint.save(tmp_path / "other", {}, metadata={"a": [{1: 2}]})
