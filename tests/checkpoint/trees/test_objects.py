"""Paths, enums, sets, times, generators and their like, with no torch."""

import argparse
import collections
import copy
import datetime as dt
import enum
import pickle
import random
import sys
import types
import zoneinfo

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.trees.opaque import StandIn
from tests.support.formats import WRITTEN
from tests.support.objects import Parts, Phase, described, python_objects
from tests.support.runs import on_ranks
from tests.support.torch_files import archive, spelt, tensor


@pytest.mark.parametrize(("name", "options"), [("model", {}), *WRITTEN.values()])
def test_they_come_back_from_every_format(tmp_path, name, options):
    tree = python_objects()
    tree["late"] = dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("CET"))
    checkpoint.save(tmp_path / name, tree, **options)
    assert described(checkpoint.load(tmp_path / name)) == described(tree)
    assert checkpoint.verify(tmp_path / name).findings == []
    checkpoint.convert(tmp_path / name, tmp_path / "other")
    assert described(checkpoint.load(tmp_path / "other")) == described(tree)
    assert not checkpoint.diff(tmp_path / name, tmp_path / "other")


def test_a_background_save_and_a_group(tmp_path):
    tree = python_objects()
    saving = checkpoint.save_async(tmp_path / "a", tree)
    tree["seen"].clear()
    saving.result()
    on_ranks(2, lambda group: checkpoint.save(tmp_path / "b", python_objects(), group=group))
    for name in "ab":
        assert described(checkpoint.load(tmp_path / name)) == described(python_objects())


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_gives_the_same(tmp_path, protocol):
    tree = python_objects()
    (tmp_path / "m.pt").write_bytes(archive({"data.pkl": pickle.dumps(tree, protocol)}))
    assert described(checkpoint.load(tmp_path / "m.pt")) == described(tree)
    checkpoint.save(tmp_path / "ours", tree)
    assert not checkpoint.diff(tmp_path / "m.pt", tmp_path / "ours")
    checkpoint.convert(tmp_path / "m.pt", tmp_path / "again.pt")
    assert described(checkpoint.load(tmp_path / "again.pt")) == described(tree)


def test_leaves_of_a_pickle_whose_paths_collide_keep_their_keys(tmp_path):
    tree = {0: 1, "0": 2, "0#1": 3, "a/b": 4, "a": {"b": 5}, "l/0": 6, "l": [7, [8]], (1,): 9}
    tree["(1,)"] = np.int8(10)
    (tmp_path / "m.pt").write_bytes(archive({"data.pkl": pickle.dumps(tree)}))
    assert checkpoint.load(tmp_path / "m.pt") == tree
    for name in ("bundle", "again.pt"):
        checkpoint.convert(tmp_path / "m.pt", tmp_path / name)
        assert checkpoint.load(tmp_path / name) == tree

    one = tensor(1, 0, (1,), (1,))
    both = b"}(" + spelt(0) + one + spelt("0") + one + b"u."
    (tmp_path / "m.pt").write_bytes(archive({"data.pkl": both, "data/0": b"\7"}))
    assert checkpoint.load(tmp_path / "m.pt") == {0: [7], "0": [7]}
    assert checkpoint.load(tmp_path / "m.pt", select="0#1") == {"0": [7]}


def test_a_selection_and_a_diff(tmp_path):
    tree = python_objects()
    checkpoint.save(tmp_path / "a", tree)
    found = checkpoint.load(tmp_path / "a", select=["args/lr", "recent/1", "counts"])
    assert vars(found["args"]) == {"lr": 0.5} and found["counts"] == tree["counts"]
    assert repr(found["recent"]) == "deque([None, [1]], maxlen=3)"
    tree |= {"phase": Phase.WARMUP, "recent": collections.deque(tree["recent"], 4)}
    tree["args"].out = "out"
    checkpoint.save(tmp_path / "b", tree)
    found = checkpoint.diff(tmp_path / "a", tmp_path / "b")
    assert list(found.changed) == ["phase"]
    assert found.retyped == {"recent": ("deque(3)", "deque(4)"), "args/out": ("PosixPath", "str")}


def generators():
    bits = [np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64]
    return [random.Random(1), np.random.RandomState(2), *(np.random.Generator(b(3)) for b in bits)]


def draw(generator):
    if isinstance(generator, random.Random):
        return generator.gauss()
    spawned = generator.spawn(1)[0].normal() if hasattr(generator, "spawn") else None
    return generator.normal(), spawned


def test_generators_go_on_where_they_were(tmp_path):
    saved = generators()
    list(map(draw, saved))
    checkpoint.save(tmp_path / "m", [*saved, saved[0]])
    *loaded, again = checkpoint.load(tmp_path / "m")
    assert again is loaded[0] and list(map(draw, loaded)) == list(map(draw, saved))


def stored_as(kind, text):
    return StandIn("", stored=(kind, text))


def test_an_enum_is_never_imported(tmp_path, monkeypatch):
    asked, lazy = [], types.ModuleType("lazy")
    lazy.__getattr__ = asked.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    texts = ["this:Zen.A", "lazy:Phase.A", "os:system.A", "tests.support.objects:Phase.GONE"]
    checkpoint.save(tmp_path / "a", [stored_as("Enum", text) for text in texts])
    found = checkpoint.load(tmp_path / "a")
    assert all(isinstance(leaf, checkpoint.Opaque) for leaf in found)
    assert (found[0].name, found[0].args) == ("this.Zen", ("A",))
    assert "this" not in sys.modules and "Phase" not in asked
    checkpoint.save(tmp_path / "b", copy.deepcopy(found))
    assert not checkpoint.diff(tmp_path / "a", tmp_path / "b")


def test_a_time_zone_is_no_path(tmp_path):
    checkpoint.save(tmp_path / "m", stored_as("ZoneInfo", "../../../etc/localtime"))
    assert isinstance(checkpoint.load(tmp_path / "m"), checkpoint.Opaque)


def _twister(position):
    state = f'{{"key":{[1] * 624},"pos":{position}}}'
    return f'{{"bit_generator":"MT19937","state":{state}}}'


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("datetime", "yesterday"),
        ("timedelta", f"{10**30}d 0.000000s"),
        ("torch.dtype", "load"),
        ("random.Random", "[" * 9999),
        ("numpy.Generator", '{"bit_generator":"seed","state":{}}'),
        ("numpy.Generator", _twister(10**9)),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_one_is_damage(tmp_path, kind, text):
    checkpoint.save(tmp_path / "m", {"x": stored_as(kind, text)})
    with pytest.raises(fsio.DataLossError, match="'x'"):
        checkpoint.load(tmp_path / "m")
    assert [finding.kind for finding in checkpoint.verify(tmp_path / "m").findings] == ["damage"]


def fresh_objects():
    """What a script has before it resumes."""
    return python_objects() | {
        "phase": Phase.WARMUP,
        "args": argparse.Namespace(lr=None, old=1),
        "seen": set(),
        "nothing": [{1}, frozenset({2}), collections.deque([3])],
        "recent": collections.deque(maxlen=3),
        "counts": collections.Counter(stale=1),
        "groups": collections.defaultdict(list),
    }


@pytest.mark.parametrize("name", ["m", "m.pt", "pickled.pt"])
def test_a_template_takes_collections_of_any_size(tmp_path, name):
    if name == "pickled.pt":
        (tmp_path / name).write_bytes(archive({"data.pkl": pickle.dumps(python_objects())}))
    else:
        checkpoint.save(tmp_path / name, python_objects())
    tree = fresh_objects()
    assert described(checkpoint.load(tmp_path / name, like=tree)) == described(python_objects())
    assert described(tree) == described(fresh_objects())
    before = dict(tree)
    checkpoint.load(tmp_path / name, into=tree)
    assert described(tree) == described(python_objects())
    assert all(tree[key] is before[key] for key in ("args", "seen", "recent", "counts", "groups"))


class Tracker:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("before", [{}, fresh_objects()], ids=["empty", "fresh"])
def test_they_reach_a_stateful_object(tmp_path, before):
    checkpoint.save(tmp_path / "m", [Tracker(python_objects())])
    [tracker] = checkpoint.load(tmp_path / "m", into=[Tracker(before)])
    assert described(tracker.state) == described(python_objects())


def test_a_template_gives_the_classes_that_no_file_can(tmp_path):
    class Mode(enum.Enum):
        FAST, SLOW = range(2)

    def tree(mode, **counts):
        return {
            "mode": mode,
            "counts": collections.defaultdict(lambda: 1, counts),
            "args": argparse.Namespace(mode=mode),
            "tracker": Tracker({"mode": mode}),
        }

    checkpoint.save(tmp_path / "m", tree(Mode.SLOW, a=5))
    found = checkpoint.load(tmp_path / "m", into=tree(Mode.FAST))
    assert found["mode"] is found["args"].mode is found["tracker"].state["mode"] is Mode.SLOW
    assert (found["counts"]["a"], found["counts"]["b"]) == (5, 1)


@pytest.mark.parametrize(
    ("stored", "template"),
    [
        ("text", dt.date.min),
        (dt.date.min, "text"),
        (Phase.DECAY, Parts.BODY),
        ([1], set()),
        (1, collections.deque()),
    ],
    ids=repr,
)
def test_another_kind_is_a_mismatch(tmp_path, stored, template):
    checkpoint.save(tmp_path / "m", {"x": stored})
    with pytest.raises(fsio.InvalidArgumentError, match="'x'"):
        checkpoint.load(tmp_path / "m", like={"x": template})


def test_a_namespace_of_arrays_and_objects_is_filled(tmp_path):
    def run(number):
        return types.SimpleNamespace(w=np.full(2, number), log=Tracker([number]), shape=1, dtype=2)

    checkpoint.save(tmp_path / "m", run(7))
    weights, log = (fresh := run(0)).w, fresh.log
    checkpoint.load(tmp_path / "m", into=fresh)
    assert (weights.tolist(), log.state) == ([7, 7], [7])


def test_into_sets_a_generator_in_place(tmp_path):
    saved, fresh = generators(), generators()
    [generator.random() for generator in saved]
    checkpoint.save(tmp_path / "m", saved)
    checkpoint.load(tmp_path / "m", into=list(fresh))
    assert [generator.random() for generator in fresh] == [own.random() for own in saved]
