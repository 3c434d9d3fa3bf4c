"""Each hostile file is refused for the right reason, with little work and memory."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.formats.bundle.objects import ObjectGraph
from fsio.checkpoint.schema.protos.objects_pb2 import TrackableObjectGraph
from tests.support.formats import WRITTEN
from tests.support.hostile import THREATS

# Work is counted in calls, of Python and of C, which no machine's speed or load can change.
_LOADER = """
import itertools, json, resource, sys, threading
import fsio
from fsio import checkpoint
from fsio.checkpoint.formats.hdf5 import process

counter = itertools.count()

def count(frame, event, argument):
    if event.endswith("call"):
        next(counter)

def peak():
    process._stop_idle()
    with open("/proc/self/status") as status:
        own = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) << 10

threading.setprofile(count)
sys.setprofile(count)
for path in sys.argv[1:]:
    start, said = next(counter), "loaded"
    try:
        checkpoint.load(path)
    except fsio.Error as error:
        said = error.message
    print(json.dumps([said, next(counter) - start, peak()]), flush=True)
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    paths = {name: build(tmp_path_factory.mktemp("file")) for name, (build, _) in THREATS.items()}
    command = [sys.executable, "-c", _LOADER, *paths.values()]
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    return {name: (paths[name], *json.loads(line)) for name, line in zip(paths, lines, strict=True)}


@pytest.mark.parametrize("name", THREATS)
def test_refused_within_a_million_calls_and_256_mib(outcomes, name):
    path, said, calls, peak = outcomes[name]
    assert re.search(THREATS[name][1], said), said
    assert 100 < calls < 1_000_000
    assert peak < 256 << 20
    assert not (path.parent / "executed").exists()


@pytest.mark.parametrize(("name", "options"), WRITTEN.values(), ids=WRITTEN)
@pytest.mark.parametrize(
    "field", ["max_tensors", "max_header_bytes", "max_total_bytes", "max_rank"]
)
def test_a_limit_names_its_field(tmp_path, name, options, field):
    checkpoint.save(tmp_path / name, [np.ones((3, 3)), np.ones(9)], **options)
    with pytest.raises(fsio.ResourceExhaustedError, match=f"Policy.{field} "):
        checkpoint.load(tmp_path / name, policy=checkpoint.Policy(**{field: 1}))


def graph_of(children):
    """The last node is a variable."""
    nodes = [{"children": [{"node_id": n, "local_name": "a"} for n in ids]} for ids in children]
    nodes.append({"attributes": [{"name": "VARIABLE_VALUE", "checkpoint_key": "k"}]})
    content = TrackableObjectGraph(nodes=nodes).SerializeToString()
    return ObjectGraph(content, {"k"}, checkpoint.Policy())


def test_an_object_graph_with_cycles_and_doubled_paths_is_walked_once():
    graph = graph_of([[0, level, level + 1, level + 1] for level in range(100)])
    assert graph.names == {"k": "/".join("a" * 100)}
    assert graph.find("/".join("a" * 150)) == "k"


def test_an_object_graph_that_is_too_deep_or_points_nowhere():
    with pytest.raises(fsio.ResourceExhaustedError, match="max_depth"):
        graph_of([[level + 1] for level in range(10_000)])
    with pytest.raises(fsio.DataLossError, match="node that it lacks"):
        graph_of([[-1]])
