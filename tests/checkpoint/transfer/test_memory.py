"""Arrays that were read together live and go apart."""

import mmap

import numpy as np
import psutil
import pytest

from fsio import checkpoint
from fsio.plugin import MIB


@pytest.fixture(params=["m", "m.safetensors"])
def saved(request, tmp_path):
    sizes = np.random.default_rng(0).integers(1, 60_000, 1500)
    tree = [np.full(size, i % 250 + 1, np.uint8) for i, size in enumerate(sizes)]
    checkpoint.save(tmp_path / request.param, tree)
    return tmp_path / request.param, tree


@pytest.mark.parametrize("has_huge_pages", [True, False])
def test_dropping_arrays_leaves_their_neighbours_whole(saved, monkeypatch, has_huge_pages):
    path, tree = saved
    if not has_huge_pages:
        monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    kept = [array[::-1].data for array in checkpoint.load(path)[::23]]
    assert [view.tobytes() for view in kept] == [array.tobytes() for array in tree[::23]]


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="malloc may keep what is freed")
def test_dropped_arrays_give_their_memory_back(saved):
    loaded = checkpoint.load(saved[0])
    before = psutil.Process().memory_info().rss
    loaded = loaded[::100]  # One or more of each read.
    assert before - psutil.Process().memory_info().rss > 30 * MIB
