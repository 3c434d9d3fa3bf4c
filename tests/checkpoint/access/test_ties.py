"""Which loaded arrays share memory, and how much each keeps alive."""

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from tests.support.formats import WRITTEN


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("size", [1, 300_000])
@pytest.mark.parametrize("dtype", ["f4", ">f4", "M8[s]", "U1"])
def test_like_ties_only_what_the_template_ties(tmp_path, mmap, size, dtype):
    value = np.ones(size, "i8").astype(dtype)
    checkpoint.save(tmp_path / "m", [value] * 5)
    first, second = np.empty_like(value), np.empty_like(value)
    like = [first, second, first, second, np.empty_like(value)]
    loaded = checkpoint.load(tmp_path / "m", like=like, mmap=mmap)
    for i, j in np.ndindex(5, 5):
        assert np.shares_memory(loaded[i], loaded[j]) == (like[i] is like[j])
    assert all((leaf == value).all() for leaf in loaded)


class Spec:
    shape, dtype = (1000,), np.float64


@pytest.mark.parametrize("argument", ["like", "into"])
def test_a_description_of_an_array_is_tied_to_nothing_and_its_copy_counts(tmp_path, argument):
    checkpoint.save(tmp_path / "m", [np.ones(1000)] * 3)

    def load(limit):
        policy = checkpoint.Policy(max_total_bytes=limit)
        return checkpoint.load(tmp_path / "m", policy=policy, **{argument: [Spec()] * 3})

    a, b, c = load(24_000)
    assert not (np.shares_memory(a, b) or np.shares_memory(b, c) or np.shares_memory(a, c))
    with pytest.raises(fsio.ResourceExhaustedError, match="copies of its tied"):
        load(23_999)


def kept_alive(array):
    while True:
        base = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
        if base is None:
            return memoryview(array).nbytes
        array = base


@pytest.mark.parametrize(("name", "options"), WRITTEN.values(), ids=WRITTEN)
@pytest.mark.parametrize("place", ["tmp_path", "s3_uri"])
def test_a_small_array_keeps_little_alive(request, name, options, place):
    uri = f"{request.getfixturevalue(place)}/{name}"
    tree = [np.ones(size) for size in (2, 30_000, 100_000) * 6]
    checkpoint.save(uri, tree, **options)
    with checkpoint.open(uri) as reader:
        small = [reader.read("0"), reader.read("2", np.s_[:2])]
    for loaded in (checkpoint.load(uri), checkpoint.load(uri, like=tree)):
        small += loaded[::3]
    assert max(map(kept_alive, small)) < 600_000
