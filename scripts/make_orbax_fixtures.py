"""Has Orbax write the folders in tests/fixtures/orbax: `python scripts/make_orbax_fixtures.py`."""

import os
import shutil
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

import jax
import numpy as np
import orbax.checkpoint as ocp

ROOT = Path(__file__).resolve().parent.parent / "tests/fixtures/orbax"


def main():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x", "y"))
    weights = np.random.RandomState(0).rand(40, 40).astype("f4")
    weights[:20] = 0
    tree = {"w": jax.device_put(weights, sharding), "a/b": [np.arange(3), None], "n": 7, "s": "é"}
    shutil.rmtree(ROOT, ignore_errors=True)
    for name, ocdbt, zarr3 in [("ocdbt", True, False), ("zarr3", False, True)]:
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)
        ocp.Checkpointer(handler).save(ROOT / name, tree)
        (ROOT / name / "commit_success.txt").write_text("")  # It gives the absolute path.


if __name__ == "__main__":
    main()
