"""Other people's Keras models give the answers that their Keras gave."""

import numpy as np
import pytest

from fsio import runtime
from tests.support import corpus

MODELS = [
    entry
    for name in ("corpus", "corpus-keras")
    for entry in corpus.entries(lambda e: e.get("runs") and "keras" in e["kind"], name)
]


@pytest.mark.parametrize(("folder", "expected"), MODELS)
def test_answers(folder, expected):
    path = folder / expected.get("graph", expected["open"])
    model = runtime.load(
        path, checkpoint=folder / expected["open"] if "graph" in expected else None
    )
    arrays, summary = np.load(folder / "io.npz"), runtime.summarize(path)
    assert (summary.kind, summary.unsupported) == ("keras", [])
    for run in expected["runs"] * 3:  # The third call is a replay.
        outputs = model(*(arrays[key] for key in run["inputs"].values()))
        outputs = outputs if isinstance(outputs, list) else [outputs]
        for actual, key in zip(outputs, run["outputs"].values(), strict=True):
            np.testing.assert_allclose(actual, arrays[key], rtol=1e-4, atol=1e-4, strict=True)
