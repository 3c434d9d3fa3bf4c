"""Leaves and containers that are known only by their methods."""

import numpy as np
import pytest

import fsio
from fsio import checkpoint


class Labelled:
    """Converts to an array, as a table does, and has no way back."""

    def __init__(self, values):
        self.values = np.asarray(values)
        self.dtype, self.shape = self.values.dtype, self.values.shape

    def __array__(self, dtype=None, copy=None):
        return self.values


class Constant(Labelled):
    def __fsio_like__(self, array):
        return Constant(array)


class Variable(Labelled):
    def assign(self, array):
        self.values = array


class Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.fixture
def saved(tmp_path):
    checkpoint.save(tmp_path / "a", [Constant([1, 2]), Variable([3.0]), Counter(4)])
    return tmp_path / "a"


def blank():
    return [Constant([0, 0]), Variable([0.0]), Counter(0)]


def test_like_makes_new_leaves_and_changes_nothing(saved):
    like = blank()
    constant, array, state = checkpoint.load(saved, like=like)
    assert (constant.values.tolist(), array.tolist(), state) == ([1, 2], [3.0], {"count": 4})
    assert (like[0].values.tolist(), like[1].values.tolist(), like[2].count) == ([0, 0], [0.0], 0)


def test_into_assigns_what_it_can_and_replaces_the_rest(saved):
    into = _, variable, counter = blank()
    checkpoint.load(saved, into=into)
    assert (into[0].values.tolist(), variable.values.tolist(), counter.count) == ([1, 2], [3.0], 4)


def test_damage_leaves_objects_as_they_were(saved):
    (data,) = saved.parent.glob("*.data-*")
    data.write_bytes(bytes(data.stat().st_size))
    into = blank()
    with pytest.raises(fsio.DataLossError):
        checkpoint.load(saved, into=into)
    assert (into[1].values.tolist(), into[2].count) == ([0.0], 0)


def test_conversion_to_an_array_is_not_enough(tmp_path):
    with pytest.raises(fsio.InvalidArgumentError, match="Labelled"):
        checkpoint.save(tmp_path / "a", Labelled([1]))
