"""A run of Orbax's own manager is listed as that manager lists it."""

import json

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.manager.listing import describe_folder

ocp = pytest.importorskip("orbax.checkpoint")


@pytest.mark.parametrize("naming", [{}, {"step_prefix": "ckpt", "step_format_fixed_length": 4}])
def test_its_steps_metrics_and_items(tmp_path, naming):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"], **naming)
    with ocp.CheckpointManager(tmp_path, options=options) as theirs:
        for number in (5, 10):
            item = ocp.args.StandardSave({"w": np.full(2, number)})
            theirs.save(number, args=ocp.args.Composite(a=item, b=item), metrics={"loss": number})
    (tmp_path / "15.orbax-checkpoint-tmp-1/a").mkdir(parents=True)
    steps = checkpoint.list_steps(tmp_path)
    assert [(s.number, s.metrics, s.problem) for s in steps] == [
        (number, {"loss": number}, None) for number in sorted(theirs.all_steps())
    ]
    items = [item.uri for item in describe_folder(steps[-1].uri)]
    assert items == [f"{steps[-1].uri}/a", f"{steps[-1].uri}/b"]
    assert checkpoint.load(items[0])["w"].tolist() == [10, 10]
    with pytest.raises(fsio.FailedPreconditionError):
        checkpoint.Manager(tmp_path).restore()

    unfinished = json.dumps({"commit_timestamp_nsecs": None}).encode()
    fsio.write_bytes(f"{steps[-1].uri}/_CHECKPOINT_METADATA", unfinished)
    assert [item.latest for item in describe_folder(tmp_path)] == [True, False]
