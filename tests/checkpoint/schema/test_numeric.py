"""Every check on values sees every type of float."""

import json

import ml_dtypes
import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint import Policy, Rule
from fsio.checkpoint.tools import statistics

RECORD = np.dtype([("id", "S2"), ("inner", [("pair", ">f4", (2,))])], align=True)
KINDS = ["e8m0", "record", "longdouble", "clongdouble", ">f2", ">c8"]


def write(path, kind, values):
    """Returns the file in which another tool would have put four values."""
    if kind == "e8m0":
        entry = {"value": {"dtype": "F8_E8M0", "shape": [4], "data_offsets": [0, 4]}}
        header = json.dumps(entry).encode()
        data = np.array(values, ml_dtypes.float8_e8m0fnu).tobytes()
        path = path.with_suffix(".safetensors")
        path.write_bytes(len(header).to_bytes(8, "little") + header + data)
        return path
    array = np.zeros(2, RECORD) if kind == "record" else np.array(values, kind)
    if kind == "record":
        array["inner"]["pair"] = np.reshape(values, (2, 2))
    np.save(path, array)
    return path.with_suffix(".npy")


@pytest.mark.parametrize("kind", KINDS)
def test_nan_and_large_values_are_seen(tmp_path, kind):
    path = write(tmp_path / "a", kind, [1, 2, 64, np.nan])
    assert [finding.message for finding in checkpoint.verify(path).findings] == [
        "holds 1 NaN value"
    ]
    for rule, said in [(Rule("*", finite=True), "nan"), (Rule("value", max=3), "64")]:
        with pytest.raises(checkpoint.RuleError, match=said):
            checkpoint.load(path, policy=Policy(rules=[rule]))
    with checkpoint.open(path) as reader:
        found = statistics.of_tensors(reader)["value"]
    assert (found.size, found.nans, found.min, found.max) == (4, 1, 1, 64)
    other = write(tmp_path / "b", kind, [1, 4, 64, np.nan])
    assert checkpoint.diff(path, other).changed["value"][2:] == (2.0, 0.5)
    assert checkpoint.diff(path, other, atol=2).equal


@pytest.mark.parametrize("kind", ["e8m0", "longdouble"])
@pytest.mark.parametrize("target", ["float16", "float8_e4m3fn", "float4_e2m1fn"])
def test_a_cast_that_overflows_is_refused(tmp_path, kind, target):
    path = write(tmp_path / "a", kind, [1, 2, 4, 2.0**100])
    with pytest.raises(fsio.InvalidArgumentError, match="cannot; choose a wider"):
        checkpoint.convert(path, tmp_path / "b", cast=target)


@pytest.mark.skipif(np.finfo(np.longdouble).maxexp <= 1024, reason="it is only a double here")
def test_long_doubles_beyond_the_range_of_float64(tmp_path):
    huge, tiny = np.longdouble("1e4000"), np.longdouble("1e-4000")
    a = write(tmp_path / "a", "longdouble", [huge, tiny, 0, 0])
    b = write(tmp_path / "b", "longdouble", [huge, 2 * tiny, 0, 0])
    assert checkpoint.verify(a).ok and not checkpoint.diff(a, b).equal
    with checkpoint.open(a) as reader:
        found = statistics.of_tensors(reader)["value"]
    assert found.finite == found.histogram.counts.sum() == 4
