"""Strided views of a storage, against numpy's."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from numpy.lib.stride_tricks import as_strided

import fsio
from fsio import checkpoint
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.checksums import CRC32
from fsio.checkpoint.schema.strides import Strides
from fsio.checkpoint.schema.table import Range, View
from tests.support.forms import problem, sliced, streamed

VALUES = np.arange(3_000_000, dtype=np.int32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("views") / "storage"
    VALUES.tofile(path)
    return path


def storage(path, count=VALUES.size, checksummed=True):
    crc = zlib.crc32(VALUES[:count]) if checksummed else None
    return Range(dtypes.BY_NAME["int32"], (count,), str(path), 0, 4 * count, crc, checksum=CRC32)


def expected(offset, shape, steps):
    return as_strided(VALUES[offset:], shape, [4 * step for step in steps])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_any_slice_of_any_view(path, data):
    shape = data.draw(st.lists(st.integers(1, 30), max_size=3).map(tuple))
    steps = tuple(data.draw(st.sampled_from([0, 1, 2, 29, 1000, 30_000])) for _ in shape)
    strides = Strides(data.draw(st.sampled_from([0, 7, 262_140])), shape, steps)
    count = data.draw(st.sampled_from([strides.stop, VALUES.size]))
    view = View(storage(path, count, data.draw(st.booleans())), strides)
    index = data.draw(basic_indices(shape))
    assert problem(view, path) is None
    np.testing.assert_array_equal(sliced(view, index)[0], expected(*strides)[index])


@pytest.mark.parametrize(
    "strides",
    [
        (0, (1500, 2000), (2000, 1)),
        (0, (1500, 2000), (1, 1500)),
        (0, (100, 150, 200), (1, 20_000, 100)),
        (5, (1000, 1400), (2, 2100)),
        (9, (1000, 700), (3000, 3)),
        (3, (40, 100_000), (0, 1)),
        (3, (100_000, 100), (1, 0)),
        (0, (2000, 1000), (1000, 2)),
    ],
    ids=str,
)
def test_a_large_view_streams_in_few_passes(path, strides):
    [found], read = streamed([View(storage(path), Strides(*strides))])
    np.testing.assert_array_equal(found, expected(*strides))
    assert read < 3.5 * VALUES.nbytes


def test_views_that_share_a_storage_do_not_each_read_it(path):
    shared = storage(path)
    places = [Strides(start, (100, 100), (1, 100)) for start in range(0, VALUES.size, 10_000)]
    found, read = streamed([View(shared, strides) for strides in places])
    np.testing.assert_array_equal(found, [expected(*strides) for strides in places])
    assert read < 2.5 * VALUES.nbytes


def test_damage_anywhere_in_a_storage_fails_its_views(path):
    damaged = storage(path)
    damaged.crc ^= 1
    view = View(damaged, Strides(0, (2,), (2,)))
    for read in (lambda: sliced(view), lambda: streamed([view])):
        with pytest.raises(fsio.DataLossError, match="checksum"):
            read()


@pytest.mark.parametrize(
    "strides",
    [(1, (10,), (1,)), (-1, (2,), (1,)), (5, (2,), (-1,)), (0, (2, 2), (1,)), (0, (2,), (2**70,))],
    ids=str,
)
def test_a_view_must_lie_inside_its_storage(path, strides):
    assert isinstance(problem(View(storage(path, 10), Strides(*strides)), path), fsio.DataLossError)


def test_a_storage_is_judged_and_an_expanded_view_is_budgeted(path):
    outside = storage(path)
    outside.offset = 4
    assert "cut short" in str(problem(View(outside, Strides(0, (), ())), path))
    with pytest.raises(fsio.ResourceExhaustedError, match="max_expansion"):
        problem(View(storage(path), Strides(0, (10**6, 10**6), (0, 0))), path)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["<f4", ">i2", ">M8[s]", "i1,>f2"])
@pytest.mark.parametrize("shape", [(3, 4, 5), (700, 30, 40), (0, 2, 2)], ids=str)
def test_fortran_order_arrays(tmp_path, save, dtype, shape):
    array = np.asfortranarray((np.arange(np.prod(shape)) % 101).astype(dtype).reshape(shape))
    file = tmp_path / ("a.npy" if save is np.save else "a.npz")
    save(file, array)
    [(name, loaded)] = checkpoint.load(file).items()
    assert loaded.flags.c_contiguous
    np.testing.assert_array_equal(loaded, array)
    into = {name: np.zeros_like(loaded)}
    checkpoint.load(file, into=into)
    np.testing.assert_array_equal(into[name], array)
    with checkpoint.open(file) as reader:
        np.testing.assert_array_equal(reader.read(name, np.s_[1::2, -1]), array[1::2, -1])
        np.testing.assert_array_equal(reader.sources([name])[name].read_all(), array)
