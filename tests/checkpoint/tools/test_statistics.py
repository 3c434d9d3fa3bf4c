import statistics as exact

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fsio
from fsio import checkpoint
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.tools import statistics
from tests.support.tampering import flip_tensor


def of(array):
    return statistics.of_array(array, dtypes.from_numpy(array.dtype))


def test_a_streamed_tensor_has_numpys_statistics_and_exact_bins(tmp_path):
    values = np.random.default_rng(0).normal(1000, 1, 3_000_000) * np.linspace(0.01, 3, 3_000_000)
    values[[5, 6, 7, -1]] = np.nan, np.inf, 0, np.nan
    checkpoint.save(
        tmp_path / "model", {"w": values, "tied": values, "text": "a", "none": values[:0]}
    )
    with checkpoint.open(tmp_path / "model") as reader:
        found = statistics.of_tensors(reader)
    assert found.keys() == {"w", "tied", "none"} and found["none"].min is None
    stats, finite = found["tied"], values[np.isfinite(values)]
    assert stats[:6] == (values.size, 1, 2, 1, finite.min(), finite.max())
    assert (stats.mean, stats.std) == pytest.approx((finite.mean(), finite.std()), rel=1e-12)
    edges, counts = stats.histogram.grouped(16)
    assert len(counts) >= 14 and counts == np.histogram(finite, edges)[0].tolist()


@given(st.lists(st.floats(-1e308, 1e308).filter(lambda x: not 0 < abs(x) < 1e-280), min_size=1))
def test_floats_of_any_size(values):
    stats = of(np.array(values))
    scale = max(map(abs, values))
    assert (stats.min, stats.max) == (min(values), max(values))
    assert stats.mean == pytest.approx(exact.mean(values), abs=scale * 1e-12)
    assert stats.std == pytest.approx(exact.pstdev(values), abs=scale * 1e-12)
    assert stats.histogram.counts.sum() == len(values) and stats.histogram.counts.size <= 258


@pytest.mark.parametrize(
    "values",
    [
        np.array([2**63 - 1, -(2**63)]),
        np.array([2**63 - 1, 2**63 - 2]),
        np.array([2**64 - 1, 2**64 - 1], np.uint64),
        np.array([True, False]),
        np.array([-8, 7], ml_dtypes.int4),
        np.array([5e-324, 0]),
        np.array([-3e38, 3e38], ml_dtypes.bfloat16),
        np.repeat([0.0, 1e30, 1e-30], 2**17),
    ],
    ids=lambda values: values.dtype.name,
)
def test_extremes_are_exact(values):
    stats = of(values)
    assert (stats.min, stats.max) == (min(values.tolist()), max(values.tolist()))
    assert sum(stats.histogram.grouped(8)[1]) == values.size


def test_complex_numbers_count_as_their_magnitudes():
    assert of(np.array([3 + 4j, 0, complex(np.nan, 1)]))[:6] == (3, 1, 1, 0, 0, 5)


def test_damage_raises(tmp_path):
    checkpoint.save(tmp_path / "model", {"w": np.ones(4)})
    flip_tensor(tmp_path / "model", "w")
    with checkpoint.open(tmp_path / "model") as reader, pytest.raises(fsio.DataLossError):
        statistics.of_tensors(reader)


@pytest.mark.parametrize(("mean", "std"), [(0, 0.02), (1, 1e-4), (0, 1e-25), (3e20, 1e19)])
def test_rough_statistics_are_right_to_the_digits_that_are_shown(mean, std):
    values = np.random.default_rng(0).normal(mean, std, 400_000).astype(np.float32)
    values[7] = 0 if mean == 0 else mean + 50 * std
    rough = statistics.of_array(values, dtypes.from_numpy(values.dtype), rough=True)
    wide = values.astype(np.float64)
    assert (rough.min, rough.max, rough.zeros) == (wide.min(), wide.max(), mean == 0)
    assert (rough.mean, rough.std) == pytest.approx((wide.mean(), wide.std()), rel=1e-4, abs=0)
    edges, counts = rough.histogram.grouped(16)
    assert counts[0] and counts[-1]
    assert np.abs(counts - np.histogram(wide, edges)[0]).max() < 0.01 * values.size


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e5m2", "int8", "uint16", "bool"])
def test_narrow_types_are_counted_exactly(dtype):
    values = np.abs(np.random.default_rng(0).normal(0, 30, 300_000)).round(1).astype(dtype)
    if is_float := "float" in dtype:
        values[:5] = np.nan, np.nan, -np.inf, -0.0, -7
    stats, wide = of(values), values.astype(float)[3 * is_float :]
    counts = values.size, (wide == 0).sum(), 2 * is_float, int(is_float)
    assert stats[:8] == pytest.approx((*counts, wide.min(), wide.max(), wide.mean(), wide.std()))
    edges, bins = stats.histogram.grouped(16)
    assert bins == np.histogram(wide, edges)[0].tolist()
    assert of(np.full(100_000, np.nan, np.float16))[:5] == (100_000, 0, 100_000, 0, None)
