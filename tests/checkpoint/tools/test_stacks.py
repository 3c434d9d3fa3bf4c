"""Small tensors go through the tools together, and each must come out as it would alone."""

import ml_dtypes
import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.tools import stacks, statistics
from tests.support.tampering import flip_tensor

TYPES = [np.float32, ml_dtypes.bfloat16, np.float64, np.int16]


def tree(seed):
    chance = np.random.default_rng(seed)
    return {
        f"t{n}": (chance.normal(size=(n % 3 + 1, 5)) * (n + 1) * 9).astype(TYPES[n % 4])
        for n in range(120)
    }


@pytest.fixture
def both(tmp_path, monkeypatch):
    monkeypatch.setattr(stacks, "_BATCH_BYTES", 100_000)
    monkeypatch.setattr(stacks, "_LARGEST_STACK", 40)
    a, b = tree(0), tree(1)
    a["t12"][0, 1], a["t24"][:], b["t36"] = np.nan, 0, a["t36"].copy()
    a["tied"], b["tied"] = a["t4"], b["t4"]
    checkpoint.save(tmp_path / "a", a)
    checkpoint.save(tmp_path / "b.safetensors", b)
    return tmp_path / "a", tmp_path / "b.safetensors", a, b


def test_statistics(both):
    uri, _, a, _ = both
    with checkpoint.open(uri) as reader:
        found = statistics.of_tensors(reader)
    assert list(found) == list(reader.tensors)
    for name, array in a.items():
        values = array.astype(float)[np.isfinite(array)]
        counts = array.size, (values == 0).sum(), array.size - values.size, 0
        spread = values.min(), values.max(), values.mean(), values.std()
        assert found[name][:8] == pytest.approx((*counts, *spread))
        edges, bins = found[name].histogram.grouped(8)
        assert bins == np.histogram(values, edges)[0].tolist()


def test_diff(both):
    *uris, a, b = both
    told = []
    found = checkpoint.diff(*uris, progress=lambda *state: told.append(state))
    assert found.identical == ["t36"] and told[-1][0] == told[-1][1] > 0
    assert found.changed["t12"].max_abs == found.rel_l2["t24"] == np.inf
    for name in a.keys() - {"t12", "t24", "t36"}:
        x, y = a[name].astype(float), b[name].astype(float)
        assert found.changed[name][:3] == pytest.approx(((x != y).sum(), x.size, abs(x - y).max()))
        assert found.rel_l2[name] == pytest.approx(np.linalg.norm(x - y) / np.linalg.norm(x))


def test_average(both, tmp_path):
    *uris, a, b = both
    checkpoint.average(uris, tmp_path / "mean", [1, 3])
    for name, mean in checkpoint.load(tmp_path / "mean").items():
        exact = (a[name].astype(float) + 3 * b[name].astype(float)) / 4
        expected = b[name] if mean.dtype == np.int16 else exact.astype(mean.dtype)
        np.testing.assert_array_equal(mean.astype(float), expected.astype(float), strict=True)


def test_damage_names_its_tensor_and_its_file(both):
    a, b, *_ = both
    flip_tensor(a, "t77")
    with pytest.raises(fsio.DataLossError, match=r"a\.data.*'t77' is damaged"):
        checkpoint.diff(b, a)
