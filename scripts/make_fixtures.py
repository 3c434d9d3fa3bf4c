"""Writes a small checkpoint in each format, which every later release must still open.

Run `python -m scripts.make_fixtures` when the format version rises. Never rewrite older folders.
"""

from pathlib import Path

import ml_dtypes
import numpy as np

from fsio import checkpoint
from fsio.checkpoint.schema.manifest import FORMAT_VERSION

ROOT = Path(__file__).parents[1] / "tests" / "fixtures"
METADATA = {"format": "np", "history": [1, 2.5, None]}
CHECKPOINTS = {
    "bundle": {},
    "objects": {"format": "tf-object"},
    "single.safetensors": {},
    "sharded.safetensors": {"max_shard_size": 64},
    "model.h5": {},
    "model.npz": {},
    "model.pt": {},
}


def tree() -> dict:
    """One of each kind of leaf and container that a file records."""
    return {
        "dense": {"kernel": np.arange(6, dtype=np.float32).reshape(2, 3), 7: np.ones(2, ">i2")},
        "narrow": [np.array([1.5], ml_dtypes.bfloat16), np.array([-3], ml_dtypes.int4)],
        "strings": (np.array([b"a\0", b""], object), np.array(["é"]), "text", b"bytes"),
        "numbers": [1, 2**70, 0.5, 2j, True, np.uint8(3), np.datetime64("2020-01-02"), None],
    }


if __name__ == "__main__":
    for name, options in CHECKPOINTS.items():
        uri = ROOT / f"version-{FORMAT_VERSION}" / name
        checkpoint.save(uri, tree(), metadata=METADATA, **options)
