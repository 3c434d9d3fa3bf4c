"""Every interleaving of the commit in `common/claims.py`, as a model.

A crash is a writer that takes no more steps, so checking each state covers them all. Any claim may
be revoked at any time, as its writer may be slow. Only one thing is asked of time: a request does
not outlast the claim that was left for it.
"""

from typing import NamedTuple

import pytest

DONE = "done"


class Rules(NamedTuple):
    """The store, and then the ways to break the protocol."""

    renames: bool = False
    stale_listings: bool = False
    """A listing is as old as the save. Then claims must not lapse."""
    with_swapper: bool = False
    """One of the writers has conditional writes, and makes no claim."""

    spares_claimed_data: bool = True
    looks_for_own_claim: bool = True
    stages_before_looking: bool = True
    lists_before_landing: bool = True
    keeps_staged_heads: bool = True
    heeds_lost_replies: bool = True
    swapper_heeds_claims: bool = True


class World(NamedTuple):
    head: int = 0
    files: frozenset = frozenset({("data", 0)})
    on_their_way: frozenset = frozenset()

    def plus(self, *file):
        return self._replace(files=self.files | {file})

    def minus(self, files):
        return self._replace(files=self.files - set(files))


def data_in(files):
    return frozenset(file for file in files if file[0] == "data")


def unclaimed(listing, rules):
    claimed = {owner for kind, owner in listing if kind != "data" and rules.spares_claimed_data}
    return frozenset(file for file in data_in(listing) if file[1] not in claimed)


def claimant(me, step, old, world, rules):
    """Yields each way to take `step`: the next step, the files in mind, and the world after."""
    match step:
        case "start":
            old = unclaimed(world.files, rules) if rules.stale_listings else old
            yield "write", old, world.plus("claim", me)
        case "write":
            yield "stage" if rules.stages_before_looking else "look", old, world.plus("data", me)
        case "stage":
            yield "look" if rules.stages_before_looking else "land", old, world.plus("staged", me)
        case "look" if ("claim", me) not in world.files and rules.looks_for_own_claim:
            yield "release", frozenset(), world.minus([("data", me)])
        case "look":
            old = old if rules.stale_listings else unclaimed(world.files, rules) - {("data", me)}
            yield "land" if rules.stages_before_looking else "stage", old, world
        case "land" if rules.renames and ("staged", me) not in world.files:
            yield "release", frozenset(), world
        case "land" if rules.renames:
            yield "release", old, world.minus([("staged", me)])._replace(head=me)
        case "land":
            yield "release", old, world._replace(head=me)
            unanswered = world._replace(on_their_way=world.on_their_way | {me})
            yield "give up", frozenset(), unanswered
            yield "send again", old, unanswered
        case "send again":
            yield "give up", old, world._replace(head=me)
        case "give up":
            yield "release", old, world.plus("late", me) if rules.heeds_lost_replies else world
        case "release":
            following = "collect" if rules.lists_before_landing else "look again"
            yield following, old, world.minus([("staged", me), ("claim", me)])
        case "look again":
            yield "collect", unclaimed(world.files, rules) - {("data", me)}, world
        case "collect":
            yield DONE, frozenset(), world.minus(old)


def swapper(me, step, old, world, rules):
    """It would become a claimant on seeing a claim, which the other writers stand for."""
    match step:
        case "start" if world.files == data_in(world.files) or not rules.swapper_heeds_claims:
            yield "write", data_in(world.files) | {("version", world.head)}, world
        case "write":
            yield "swap", old, world.plus("data", me)
        case "swap" if ("version", world.head) in old:
            yield "collect", old, world._replace(head=me)
        case "collect":
            yield DONE, frozenset(), world.minus(old)


def successors(state, rules):
    world, writers = state
    for late in world.on_their_way:
        yield world._replace(head=late, on_their_way=world.on_their_way - {late}), writers
    for kind, owner in () if rules.stale_listings else world.files - data_in(world.files):
        is_kept = kind == "staged" and not rules.renames and rules.keeps_staged_heads
        if not (is_kept or (kind == "late" and owner in world.on_their_way)):
            yield world.minus([(kind, owner)]), writers
    for i, (step, old) in enumerate(writers):
        program = swapper if rules.with_swapper and i == 0 else claimant
        for *writer, after in program(i + 1, step, old, world, rules):
            yield after, (*writers[:i], tuple(writer), *writers[i + 1 :])
        if step == "start" and program is claimant:  # The claimants are alike, so start in order.
            break


def explore(rules, writers):
    """Returns whether the head can name data that is gone, and the number of states seen."""
    waiting = [(World(), (("start", frozenset()),) * writers)]
    seen = set(waiting)
    for state in waiting:
        if ("data", state[0].head) not in state[0].files:
            return True, len(seen)
        found = set(successors(state, rules)) - seen
        seen |= found
        waiting += found
    return False, len(seen)


def describe(value):
    if not isinstance(value, Rules):
        return value
    return "-".join(name for name, v in value._asdict().items() if v != getattr(Rules(), name))


@pytest.mark.parametrize(
    ("rules", "writers"),
    [
        (Rules(), 2),
        (Rules(renames=True), 3),
        (Rules(renames=True, stale_listings=True), 3),
        (Rules(stale_listings=True), 2),
        (Rules(renames=True, with_swapper=True), 3),
    ],
    ids=describe,
)
def test_the_head_always_has_its_data(rules, writers):
    is_lost, states = explore(rules, writers)
    assert (is_lost, states > 200) == (False, True)


@pytest.mark.parametrize(
    "rules",
    [
        Rules(renames=True, spares_claimed_data=False),
        Rules(renames=True, looks_for_own_claim=False),
        Rules(renames=True, stages_before_looking=False),
        Rules(renames=True, lists_before_landing=False),
        Rules(keeps_staged_heads=False),
        Rules(heeds_lost_replies=False),
        Rules(renames=True, with_swapper=True, swapper_heeds_claims=False),
    ],
    ids=describe,
)
def test_each_rule_is_needed(rules):
    assert explore(rules, writers=2)[0]
