"""A tree with each kind of Python object that a checkpoint can hold."""

import argparse
import collections
import datetime as dt
import enum
import pathlib
import types
import zoneinfo


class Phase(enum.Enum):
    WARMUP = "warmup"
    DECAY = 2


class Parts(enum.IntFlag):
    BODY = 1
    HEAD = 4


def python_objects():
    paris, east = zoneinfo.ZoneInfo("Europe/Paris"), dt.timezone(dt.timedelta(hours=5.5), "I T")
    return {
        "paths": [pathlib.Path("/data/é x"), pathlib.Path(), pathlib.PureWindowsPath("C:/runs")],
        "phase": Phase.DECAY,
        "milestones": range(30, -90, -7),
        "parts": [Parts.BODY | Parts.HEAD, Parts(0)],
        "args": argparse.Namespace(lr=0.5, out=pathlib.Path("out"), inner=types.SimpleNamespace()),
        "seen": {3, 1, "a", (1, "b"), frozenset({2}), Phase.WARMUP, None},
        "nothing": [set(), frozenset(), collections.deque()],
        "recent": collections.deque([0.5, [1]], maxlen=3),
        "counts": collections.Counter({30: 1, ("a", b"\xff"): 2}),
        "groups": collections.defaultdict(list, a=[1]),
        "sums": collections.defaultdict(int),
        "times": [
            dt.datetime(2024, 2, 29, 1, 2, 3, 4),
            dt.datetime(2024, 10, 27, 2, 30, tzinfo=paris),
            dt.datetime(1, 1, 1, tzinfo=dt.UTC),
            dt.time(23, 59, tzinfo=east),
            dt.date(1999, 12, 31),
            dt.timedelta(microseconds=-1),
            paris,
            dt.timezone(-dt.timedelta(minutes=1)),
        ],
    }


def described(tree):
    """Equal only for equal values of the same types, whatever the order inside a set."""
    if isinstance(tree, set | frozenset):
        return type(tree), sorted(repr(described(member)) for member in tree)
    if isinstance(tree, dict):
        factory = getattr(tree, "default_factory", None)
        return type(tree), factory, [(key, described(value)) for key, value in tree.items()]
    return repr(tree)
