import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.schema import dtypes, numeric
from fsio.checkpoint.tools import statistics
from fsio.checkpoint.tools.verification import Series
from tests.support.tampering import flip_tensor


def test_a_sound_checkpoint_has_no_findings(any_uri):
    checkpoint.save(f"{any_uri}/model", {"w": np.ones(4), "name": "x", "none": np.ones(0)})
    report = checkpoint.verify(f"{any_uri}/model")
    assert report and report.ok
    assert (report.format, report.tensors, report.unchecked) == ("tf-bundle", 3, [])


def test_every_damaged_tensor_is_named_and_the_rest_are_still_checked(tmp_path):
    large = np.ones(2_000_000)
    tree = {"large": large, "tied": large, "small": np.ones(3), "text": "abc", "fine": np.ones(3)}
    checkpoint.save(tmp_path / "model", tree | {"odd": np.array([np.nan, np.inf, -np.inf])})
    for name in "large", "small", "text":
        flip_tensor(tmp_path / "model", name)
    report = checkpoint.verify(tmp_path / "model")
    assert not report
    assert {finding.tensor: finding.kind for finding in report.findings} == {
        **dict.fromkeys(["large", "tied", "small", "text"], "damage"),
        "odd": "non-finite",
    }
    assert report.findings[-1].message == "holds 1 NaN and 2 infinite values"


def test_nan_can_be_allowed(tmp_path):
    checkpoint.save(tmp_path / "model", {"mask": np.array([-np.inf, np.nan])})
    assert checkpoint.verify(tmp_path / "model", finite=False).ok


def test_a_cut_shard_spares_the_tensors_before_the_cut(tmp_path):
    checkpoint.save(tmp_path / "model", {"a": np.ones(8), "b": np.zeros(8)})
    shard = tmp_path / "model.data-00000-of-00001"
    shard.write_bytes(shard.read_bytes()[:-1])
    (finding,) = checkpoint.verify(tmp_path / "model").findings
    assert finding.tensor == "b" and "cut short" in finding.message


def test_a_broken_index_is_a_finding_and_an_absent_one_an_error(tmp_path):
    (tmp_path / "model.index").write_bytes(b"\1" * 100)
    (finding,) = checkpoint.verify(tmp_path / "model").findings
    assert (finding.tensor, finding.kind) == (None, "damage")
    with pytest.raises(fsio.NotFoundError):
        checkpoint.verify(tmp_path / "absent")


def test_a_malformed_object_graph_is_damage(tmp_path):
    checkpoint.save(tmp_path / "model", {"_CHECKPOINTABLE_OBJECT_GRAPH": np.array(b"\xff", object)})
    (finding,) = checkpoint.verify(tmp_path / "model").findings
    assert "object graph is malformed" in finding.message


def test_tensors_without_checksums_are_listed(tmp_path):
    np.save(tmp_path / "plain.npy", np.ones(3))
    report = checkpoint.verify(tmp_path / "plain.npy")
    assert report.ok and len(report.unchecked) == 1


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_is_classed_as_numpy_classes_it(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float32)
    kind = dtypes.from_numpy(values.dtype)
    assert numeric.count_non_finite(values[np.isfinite(wide)], kind) == (0, 0)
    for i in np.flatnonzero(~np.isfinite(wide)):
        expected = np.isnan(wide[i]), np.isinf(wide[i])
        assert numeric.count_non_finite(values[i : i + 1], kind) == expected


def scan_statistics(uri):
    with checkpoint.open(uri) as reader:
        return statistics.of_tensors(reader)


@pytest.mark.parametrize(
    "job",
    [
        checkpoint.verify,
        scan_statistics,
        lambda uri: checkpoint.diff(uri, uri),
        lambda uri: checkpoint.convert(uri, f"{uri}.npz", cast="bfloat16"),
    ],
    ids=["verify", "statistics", "diff", "convert"],
)
def test_a_large_tensor_is_never_held_whole(large_checkpoint, job):
    uri, nbytes = large_checkpoint
    tracemalloc.start()
    try:
        job(uri)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < peak < nbytes * 0.75


@pytest.fixture(scope="module")
def large_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    weights = np.broadcast_to(np.arange(8192, dtype=np.float32), (8192, 8192))
    checkpoint.save(folder / "model", {"w": weights})
    yield folder / "model", weights.nbytes
    fsio.rmtree(folder)


@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.pt"])
def test_a_scalar_may_be_infinite_but_not_nan(tmp_path, name):
    fine = {"best": np.inf, "worst": np.float32(-np.inf), "kept": np.array(np.inf)}
    checkpoint.save(tmp_path / name, fine | {"loss": np.array(np.nan), "b": np.array([np.inf])})
    assert {f.tensor for f in checkpoint.verify(tmp_path / name).findings} == {"loss", "b"}


def test_a_series_reads_a_shared_file_once_and_blames_every_step_for_it(tmp_path):
    frozen = np.arange(1 << 20, dtype=np.float32)
    with checkpoint.Manager(tmp_path, incremental=True) as manager:
        for step in range(4):
            manager.save(step, {"frozen": frozen, "head": np.full(4, step)})
    steps, series, totals = [str(tmp_path / f"ckpt-{n}") for n in range(4)], Series(), []
    for step in steps:
        totals.append(0)
        report = series.verify(step, lambda done, total: totals.__setitem__(-1, done))
        assert report.ok and report.nbytes > frozen.nbytes
    assert frozen.nbytes < sum(totals) < 2 * frozen.nbytes
    with max(tmp_path.glob("ckpt-3.data*"), key=lambda f: f.stat().st_size).open("r+b") as shared:
        shared.seek(1 << 20)
        shared.write(b"flaw")
    series = Series()
    assert [[f.tensor for f in series.verify(step).findings] for step in steps] == [["frozen"]] * 4
