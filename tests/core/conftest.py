import collections
import uuid

import pytest

import fsio
from fsio.plugin import MIB, Capabilities, Tuning
from fsio.plugins.memory import MemoryFileSystem


class Remote(MemoryFileSystem):
    """A far store with no shortcuts. It logs its calls, and raises the `faults` queued for each."""

    capabilities = Capabilities(directories=True, conditional_writes=True)
    tuning = Tuning(concurrency=4, read_size=MIB, read_gap=MIB // 4, part_size=1024, max_parts=40)

    def __init__(self):
        self.uri = f"remote://{uuid.uuid4().hex}"
        self.calls = collections.defaultdict(list)
        self.faults = collections.defaultdict(list)
        self._watch(self, "stat", "list", "delete", "mkdir")

    def open(self, path):
        return self._watch(super().open(path), "readinto")

    def upload(self, path, options):
        return self._watch(super().upload(path, options), "write", "commit", "abort")

    def _watch(self, target, *names):
        def watched(name, method):
            def call(*given):
                self.calls[name].append([len(g) if type(g) is memoryview else g for g in given])
                result = method(*given)
                if self.faults[name]:  # After the work, as when a reply is lost.
                    raise self.faults[name].pop(0)
                return result

            return call

        vars(target).update({name: watched(name, getattr(target, name)) for name in names})
        return target


@pytest.fixture
def remote():
    filesystem = Remote()
    fsio.register("remote", lambda: filesystem)
    fsio.mkdir(filesystem.uri)
    filesystem.calls.clear()
    yield filesystem
    filesystem.faults.clear()
    fsio.rmtree(filesystem.uri)


@pytest.fixture
def grown():
    """`grown(figure)` is how much that figure of the remote scheme has grown since last asked."""
    last = collections.Counter(fsio.metrics().get("remote"))

    def since(figure):
        before, last[figure] = last[figure], fsio.metrics()["remote"][figure]
        return last[figure] - before

    return since
