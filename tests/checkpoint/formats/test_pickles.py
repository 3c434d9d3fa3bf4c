"""The interpreter gives what `pickle` would for plain values, and runs nothing."""

import argparse
import collections
import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fsio
from fsio.checkpoint import Opaque, Policy
from fsio.checkpoint.formats.common.pickles import CutShortError, Interpreter

PROTOCOLS = range(6)
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.complex_numbers(allow_nan=False)
    | st.text()
    | st.binary()
)
KEYS = SCALARS | st.tuples(SCALARS, SCALARS)
VALUES = st.recursive(
    SCALARS | st.sets(KEYS) | st.frozensets(KEYS),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(KEYS, inner)
        | st.dictionaries(KEYS, inner).map(collections.OrderedDict)
    ),
    max_leaves=12,
)


def interpreted(data):
    return Interpreter(Policy()).load(data)[0]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_plain_values_come_back(value):
    for protocol in PROTOCOLS:
        found = interpreted(pickle.dumps([value, value], protocol))
        assert found == [value, value] and type(found[0]) is type(value)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_objects_are_inert(tmp_path, protocol):
    value = [Payload(str(tmp_path / "x")), argparse.Namespace(a=1), collections.deque([2]), len]
    interpreter = Interpreter(Policy())
    (call, space, queue, function), _ = interpreter.load(pickle.dumps(value, protocol))
    assert isinstance(call, Opaque) and call.args == (str(tmp_path / "x"),)
    assert (space.name, space.state, queue.items) == ("argparse.Namespace", {"a": 1}, [2])
    assert (function.name, function.args) == ("builtins.len", None)
    assert f"{os.name}.mkdir" in interpreter.names and not list(tmp_path.iterdir())


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_prefix_is_cut_short(protocol):
    data = pickle.dumps({"a": [1, 2.5, "é", b"b", (300, 70_000)], "b": Payload("x")}, protocol)
    for size in range(len(data)):
        with pytest.raises(CutShortError):
            interpreted(data[:size])


COLLIDING = b"".join(pickle.dumps(k * (2**61 - 1), 2)[2:-1] + b"N" for k in range(1, 9999))
HOSTILE = {
    "a key that doubles": b"})" + b"2\x86" * 90 + b"Ns.",
    "a deep key": b"})" + b"\x85" * 200_000 + b"Ns.",
    "colliding keys": b"}(" + COLLIDING + b"u.",
    "marks": b"(" * 100_000,
    "a huge string": b"\x8d" + (2**62).to_bytes(8, "little"),
    "copies": b"cbuiltins\nset\nq\0(" + b"N" * 9999 + b"t\x85q\1" + b"h\0h\1R" * 9999 + b".",
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_pickles_are_refused(name):
    with pytest.raises((fsio.DataLossError, fsio.ResourceExhaustedError)):
        interpreted(HOSTILE[name])
