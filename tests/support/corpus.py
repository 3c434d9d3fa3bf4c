"""Other people's models with TensorFlow's answers. They live outside the project."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[3] / "shared" / "corpus"


def entries(wanted=lambda expected: True, name=ROOT.name):
    """Parameters `(folder, expected)` for the entries that `wanted` accepts; a skip if absent."""
    root = ROOT.with_name(name)
    if not root.is_dir():
        return [pytest.param(None, None, marks=pytest.mark.skip(reason="the corpus is absent"))]
    found = [(p.parent, json.loads(p.read_text())) for p in sorted(root.glob("*/expected.json"))]
    return [pytest.param(*entry, id=entry[0].name) for entry in found if wanted(entry[1])]


def describe(array):
    """An array as `expected.json` records it."""
    if array.dtype == object:
        dtype, data = "string", b"".join(len(s).to_bytes(8, "little") + s for s in array.flat)
    else:
        dtype, data = array.dtype.name, np.ascontiguousarray(array).tobytes()
    return {"dtype": dtype, "shape": list(array.shape), "sha256": hashlib.sha256(data).hexdigest()}
