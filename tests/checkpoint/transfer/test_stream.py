"""However a tensor is laid out, a pass reads it about once and holds little of it."""

import errno
import io
import os
import tempfile
import tracemalloc

import numpy as np
import pytest

import fsio
from fsio import checkpoint, parallel
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.tools import statistics
from fsio.checkpoint.transfer import bands
from fsio.checkpoint.transfer.files import FileSet
from tests.support.bundles import flip
from tests.support.layouts import LAYOUTS
from tests.support.v1 import v1_file

STEP = 250_001


def matrix(rows, columns):
    return np.resize(np.arange(251, dtype=np.float32), (rows, columns))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pass_is_bounded_and_linear(tmp_path, monkeypatch, layout):
    values = matrix(4000, 3600)
    path, flat = LAYOUTS[layout](tmp_path, values), values.reshape(-1)
    requests, readinto = [], FileSet.readinto

    def counting(files, uri, offset, buffer):
        requests.append(len(buffer))
        readinto(files, uri, offset, buffer)

    monkeypatch.setattr(FileSet, "readinto", counting)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    tracemalloc.start()
    try:
        with checkpoint.open(path) as reader:
            source = reader.sources(["value"])["value"]
            for start in range(0, flat.size, STEP):
                stop = min(start + STEP, flat.size)
                assert np.array_equal(source.read(start, stop), flat[start:stop])
            peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes / 2
    assert sum(requests) < 2.2 * sum(reader.files.values())
    assert len(requests) < 2000


@pytest.mark.parametrize(
    "layout", ["deflated", "big-endian deflated Fortran", "thin columns", "V1"]
)
def test_the_tools_agree_and_publish_nothing_damaged(tmp_path, layout):
    values = matrix(1500, 1600)
    (folder := tmp_path / "in").mkdir()
    path = LAYOUTS[layout](folder, values)
    checkpoint.convert(path, tmp_path / "copy.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "copy.npz")["value"], values)
    assert checkpoint.diff(path, tmp_path / "copy.npz").equal
    with checkpoint.open(path) as reader:
        assert statistics.of_tensors(reader)["value"].mean == pytest.approx(values.mean(dtype="f8"))

    largest = max(folder.iterdir(), key=lambda file: file.stat().st_size)
    flip(largest, largest.stat().st_size // 2)
    assert not checkpoint.verify(path)
    with pytest.raises(fsio.DataLossError):
        checkpoint.convert(path, tmp_path / "damaged.safetensors")
    assert not (tmp_path / "damaged.safetensors").exists()


@pytest.mark.parametrize("extra", [0, 1, -1])
@pytest.mark.parametrize(("dtype", "field"), [("int64", "int64_val"), ("float64", "double_val")])
def test_a_large_v1_list_streams_and_must_fit_its_shape(tmp_path, dtype, field, extra):
    values = np.random.default_rng(0).integers(-(2**40), 2**40, 1_200_000)
    tensors = {"a": ((1,), {None: [7]}), "b": ((values.size + extra,), {None: values.tolist()})}
    (tmp_path / "v1").write_bytes(v1_file(tensors, dtype, field))
    findings = checkpoint.verify(tmp_path / "v1").findings
    assert [finding.tensor for finding in findings] == ["b"] * abs(extra)
    if not extra:
        checkpoint.convert(tmp_path / "v1", tmp_path / "copy")
        np.testing.assert_equal(checkpoint.load(tmp_path / "copy"), {"a": [7], "b": values})


def test_bands_are_made_once_a_pass_whatever_the_order_of_reads():
    flat, made = np.arange(1000), []

    def begin():
        made.append(None)
        return bands.ready(np.array_split(flat, 7))

    source = bands.BandedSource(dtypes.BY_NAME["int64"], flat.shape, begin)
    for seed in range(3):
        found = np.empty_like(flat)

        def read(start, found=found):
            found[start : start + 50] = source.read(start, start + 50)

        parallel.for_each(read, (50 * np.random.default_rng(seed).permutation(20)).tolist(), 4)
        np.testing.assert_array_equal(found, flat)
    assert len(made) == 3


def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    path = LAYOUTS["Fortran"](tmp_path, matrix(1500, 1600))
    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    with pytest.raises(fsio.ResourceExhaustedError, match=r"No space.*TMPDIR"):
        checkpoint.verify(path)
