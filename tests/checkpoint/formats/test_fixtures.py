"""What earlier releases wrote still opens."""

import pytest

from fsio import checkpoint
from fsio.checkpoint.schema.manifest import FORMAT_VERSION
from scripts.make_fixtures import CHECKPOINTS, METADATA, ROOT, tree
from tests.support.trees import assert_same


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_committed_checkpoint_loads(version, name):
    uri = ROOT / f"version-{version}" / name
    assert_same(checkpoint.load(uri), tree())
    report = checkpoint.verify(uri)
    assert (report.findings, report.unchecked) == ([], [])
    with checkpoint.open(uri) as reader:
        assert reader.metadata == METADATA
