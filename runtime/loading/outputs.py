"""Guesses what a graph with no signature is for."""

import contextlib
import graphlib
import re
from typing import NamedTuple

from fsio.runtime.core.graph import Body

_INPUT = re.compile("Placeholder.*|IteratorGetNext.*|QueueDequeue.*")
_UPKEEP = re.compile(".*(Assign|Apply|Summary|Save|Restore|Enqueue|Initializ|Assert).*|NoOp")
_GRADIENT = re.compile(r"(.*/)?gradients(_[0-9]+)?/")
_MEASURE = re.compile("Shape.*|Size|Rank|TensorArraySize.*")
_NAMED_AS_ONE = re.compile("outputs?|predictions?|probabilities|logits", re.IGNORECASE)
_BEFORE_A_LOSS = {"Reshape", "Log", "Cast", "Neg", "ArgMax"}
_COMPARISON = re.compile("Sub|SquaredDifference|.*CrossEntropyWithLogits")
_IN_A_LOOP = {"Switch", "Enter", "NextIteration"}
_MOST = 8
_MOST_INPUTS = 256


class _Work(NamedTuple):
    """What a node does with the graph's inputs."""

    inputs: int
    """A bit for each that it needs."""
    depth: int
    sources: list[str]


def likely(body: Body) -> list[str]:
    """Returns where the work on the inputs ends, leaving out training and bookkeeping.

    In a graph that trains, that includes what the last input to join, the labels, is held against.
    """
    work = _work(body)
    used = {source for node in work.values() for source in node.sources}
    ends = [name for name in work if name not in used and work[name].sources]
    ends = [name for name in ends if body[name].op not in _IN_A_LOOP]
    if any(_GRADIENT.match(node.name) for node in body):
        ends += [found for end in ends if (found := _before_the_labels(body, work, end))]
    ends = [name for name in work if _NAMED_AS_ONE.fullmatch(name) and work[name].sources] + ends
    deepest = max((work[name].depth for name in ends), default=0)
    ends = [name for name in dict.fromkeys(ends) if 3 * work[name].depth >= deepest]
    return sorted(ends, key=lambda name: (work[name].inputs.bit_count(), -work[name].depth))[:_MOST]


def _work(body: Body) -> dict[str, _Work]:
    sources = {
        node.name: [s.node for s in node.inputs if body[s.node].op != "NextIteration"]
        for node in body
    }
    work: dict[str, _Work] = {}
    upkeep: set[str] = set()
    inputs = 0
    with contextlib.suppress(graphlib.CycleError):  # Running it will say what is wrong.
        for name in graphlib.TopologicalSorter(sources).static_order():
            op, own = body[name].op, [source for source in sources[name] if source in work]
            if _UPKEEP.fullmatch(op) or _GRADIENT.match(name) or upkeep.intersection(sources[name]):
                upkeep.add(name)
            elif _INPUT.fullmatch(op) and not name.startswith("save"):
                work[name], inputs = _Work(1 << inputs % _MOST_INPUTS, 0, []), inputs + 1
            elif own and not _MEASURE.fullmatch(op):
                needed = 0
                for source in own:
                    needed |= work[source].inputs
                work[name] = _Work(needed, 1 + max(work[s].depth for s in own), own)
    return work


def _before_the_labels(body: Body, work: dict[str, _Work], end: str) -> str | None:
    """The labels may be the input itself, or be near it, as in an autoencoder."""
    name, is_past = end, False
    while (work[name].inputs == work[end].inputs and not is_past) or (
        body[name].op in _BEFORE_A_LOSS
    ):
        if not (sources := sorted(work[name].sources, key=lambda source: -work[source].depth)):
            return None
        is_lopsided = 3 * work[sources[-1]].depth < work[sources[0]].depth
        is_past |= is_lopsided and bool(_COMPARISON.fullmatch(body[name].op))
        name = sources[0]
    return name if work[name].sources else None
