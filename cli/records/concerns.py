"""The tensors that deserve a look: damaged, not finite, dead, or far from their like."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from fsio.checkpoint.tools.statistics import Statistics
from fsio.cli.records.listing import Listing

_DIGITS = re.compile("[0-9]+")
_STARTS_AT_ZERO = re.compile(r"bias|beta|mean|offset|(^|[/._])b$", re.IGNORECASE)
_MOMENT = re.compile(r"optim|opt_state|exp_avg|moment|adam|rms|_var|variance", re.IGNORECASE)
_LEAST_PEERS = 3
_LEAST_SIZE = 8
_FAR_FROM_ITS_ROLE = 10
_FAR_FROM_ALL = 100


class Concern(NamedTuple):
    tensor: str
    kind: Literal["damaged", "non-finite", "dead", "outlying"]
    message: str


def of(listing: Listing) -> list[Concern]:
    """Returns the gravest kinds first."""
    found = listing.statistics or {}
    weights = {
        name: stats
        for name, stats in found.items()
        if stats.size > 1 and listing.tensors[name].type.family == "floating-point"
    }
    return [
        *(Concern(n, "damaged", why) for n, why in listing.damaged.items() if n in listing.tensors),
        *(
            Concern(name, "non-finite", _non_finite(stats))
            for name, stats in found.items()
            if stats.nans or (stats.infinities and listing.tensors[name].shape)
        ),
        *_dead(listing, weights),
        *_outlying(listing, weights),
    ]


def _non_finite(stats: Statistics) -> str:
    counts = {"NaN": stats.nans, "infinite": stats.infinities}
    found = " and ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return f"{found} of {stats.size:,}"


def _dead(listing: Listing, weights: dict[str, Statistics]) -> Iterator[Concern]:
    for name, stats in weights.items():
        is_matrix = len(listing.tensors[name].shape) > 1
        if stats.zeros == stats.size and (is_matrix or not _STARTS_AT_ZERO.search(name)):
            yield Concern(name, "dead", f"all {stats.size:,} values are zero")
        elif is_matrix and stats.finite == stats.size and stats.min == stats.max:
            yield Concern(name, "dead", f"all {stats.size:,} values are {stats.min:.3g}")


def _outlying(listing: Listing, weights: dict[str, Statistics]) -> list[Concern]:
    """A tensor's peers have its name but for the numbers. With too few, they are all matrices."""
    scales = {
        name: (math.hypot(stats.mean or 0, stats.std), max(-(stats.min or 0), stats.max or 0))
        for name, stats in weights.items()
        if stats.std and stats.size >= _LEAST_SIZE and not _MOMENT.search(name)
    }
    roles: defaultdict[str, list[str]] = defaultdict(list)
    for name in scales:
        roles[_DIGITS.sub("*", name)].append(name)
    matrices = [name for name in scales if len(listing.tensors[name].shape) > 1]
    lonely = [name for name in matrices if len(roles[_DIGITS.sub("*", name)]) < _LEAST_PEERS]
    groups = [(names, names, _FAR_FROM_ITS_ROLE, "its peers'") for names in roles.values()]
    found: dict[str, tuple[float, str]] = {}
    for names, peers, far, whose in [*groups, (lonely, matrices, _FAR_FROM_ALL, "other matrices'")]:
        for i, what in enumerate(["typical", "largest"] if len(peers) >= _LEAST_PEERS else []):
            usual = statistics.median(scales[peer][i] for peer in peers)
            for name in names:
                ratio = scales[name][i] / usual
                if name not in found and (ratio > far or (not i and ratio < 1 / far)):
                    message = f"its {what} value is {ratio:.3g} times {whose} ({usual:.3g})"
                    found[name] = abs(math.log(ratio or math.ulp(0))), message
    return [Concern(n, "outlying", found[n][1]) for n in sorted(found, key=lambda n: -found[n][0])]
