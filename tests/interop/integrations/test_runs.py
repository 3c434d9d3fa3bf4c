"""Whole runs and groups of ranks, in processes of their own."""

import functools
import signal

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from tests.support import lives

torch = pytest.importorskip("torch")
trainings = pytest.importorskip("tests.support.trainings")
dcp_ranks = pytest.importorskip("tests.support.dcp_ranks")

WAYS = [("plain_loop", 1), ("with_lightning", 1), ("with_trainer", 1)]
WAYS += [("with_trainer", 2), ("with_fsdp", 2)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @functools.cache
    def weights(way, ranks):
        folder = tmp_path_factory.mktemp(way)
        arguments = f"{folder}/run", f"{folder}/out", False
        assert lives.run(getattr(trainings, way), *arguments, ranks=ranks) == [0] * ranks
        began, found = torch.load(folder / "out")
        assert began == 0
        return found

    return weights


@pytest.mark.parametrize("store", ["file", pytest.param("minio", marks=pytest.mark.real_server)])
@pytest.mark.parametrize(("way", "ranks"), WAYS)
def test_a_killed_run_ends_as_the_unbroken_one(way, ranks, store, unbroken, request, tmp_path):
    uri, out = request.getfixturevalue(f"{store}_uri") + "/run", f"{tmp_path}/out"
    train = getattr(trainings, way)
    assert -signal.SIGKILL in lives.run(train, uri, out, True, ranks=ranks)
    assert lives.run(train, uri, out, False, ranks=ranks) == [0] * ranks
    began, weights = torch.load(out)
    assert began in (2, 4)
    torch.testing.assert_close(weights, unbroken(way, ranks), rtol=0, atol=0)
    assert not weights["lm_head.weight"].equal(trainings.new_model().lm_head.weight)


def test_three_ranks_save_through_dcp_and_two_load(tmp_path):
    assert lives.run(dcp_ranks.save_every_way, str(tmp_path), ranks=3) == [0, 0, 0]
    assert lives.run(dcp_ranks.lose_a_rank, str(tmp_path), ranks=2) == [0, -signal.SIGKILL]
    assert lives.run(dcp_ranks.load_both, str(tmp_path), ranks=2) == [0, 0]
    tree = checkpoint.load(tmp_path / "ours", framework="torch")
    assert tree.pop("own") == {"0": "rank 0", "1": "rank 1", "2": "rank 2"}
    torch.testing.assert_close(tree, dcp_ranks.whole(2), rtol=0, atol=0)
    assert checkpoint.load(tmp_path / "pair") == {"r1": 1, "r2": 2}
    np.testing.assert_equal(checkpoint.load(tmp_path / "alone"), {"r0": 0})
    assert all(name.startswith("state.") for name in fsio.listdir(tmp_path / "ours"))
