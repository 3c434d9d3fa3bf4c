"""Other people's models give the answers that TensorFlow gave."""

import numpy as np
import pytest

from fsio import runtime
from tests.support import corpus

WITH_GRAPHS = corpus.entries(lambda entry: entry.get("runs") and "keras" not in entry["kind"])


def assert_close(actual, expected):
    if expected.dtype.kind == "S":
        assert (actual.dtype, actual.tolist()) == (object, expected.tolist())
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def outputs_of(model, run, arrays):
    inputs = {name: arrays[key] for name, key in run["inputs"].items()}
    if run["signature"] is None:
        return model.run({name: name for name in run["outputs"]}, inputs)
    return model.signatures[run["signature"]](inputs)


@pytest.mark.parametrize(("folder", "expected"), WITH_GRAPHS)
def test_runs_match_tensorflow(folder, expected):
    model = runtime.load(folder / expected.get("graph", "."))
    arrays = dict(np.load(folder / "io.npz"))
    repeats = 1 if expected.get("stateful") else 3  # The third call is a replay.
    for run in expected["runs"] * repeats:
        outputs = outputs_of(model, run, arrays)
        for name, key in run["outputs"].items():
            assert_close(outputs[name], arrays[key])


@pytest.mark.parametrize(("folder", "expected"), WITH_GRAPHS)
def test_variables_are_the_stored_ones(folder, expected):
    variables = runtime.load(folder / expected["open"]).variables
    stored = {k: v for k, v in expected["tensors"].items() if k != "_CHECKPOINTABLE_OBJECT_GRAPH"}
    assert {key: corpus.describe(np.asarray(v)) for key, v in variables.items()} == stored


@pytest.mark.parametrize(("folder", "expected"), WITH_GRAPHS)
def test_summary_finds_the_ops_and_no_threat(folder, expected):
    summary = runtime.summarize(folder / expected["open"])
    assert set(expected["ops"]) <= set(summary.op_counts)
    assert {run["signature"] for run in expected["runs"]} - {None} <= set(summary.signatures)
    assert not any(signature.unsupported for signature in summary.signatures.values())
    if summary.kind == "saved-model":
        assert set(summary.outside.values()) <= {"reads files"}
