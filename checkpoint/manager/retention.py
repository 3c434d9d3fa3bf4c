"""Which steps of a run are worth their space."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass

from fsio.checkpoint.manager.steps import Metrics, whole_number
from fsio.errors import InvalidArgumentError


@dataclass(frozen=True)
class Retention:
    """A step stays if any rule keeps it. With no rule at all, every step stays."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    minimize: str | None = None
    maximize: str | None = None

    def __post_init__(self) -> None:
        for rule in ("keep_last", "keep_every", "keep_best"):
            if getattr(self, rule) is not None:
                whole_number(rule, getattr(self, rule), least=1)
        named = [metric for metric in (self.minimize, self.maximize) if metric is not None]
        if len(named) != (self.keep_best is not None):
            raise InvalidArgumentError(
                "keep_best goes with one metric: either minimize='loss' or maximize='accuracy'"
            )

    @property
    def metric(self) -> str | None:
        """The metric that ranks the steps, if any does."""
        return self.maximize if self.minimize is None else self.minimize

    def expired(self, sound: Mapping[int, Metrics], broken: set[int]) -> set[int]:
        """Returns the steps to delete. The newest sound one never is.

        A `broken` step takes no sound step's place, and goes once it is older than the last ones.
        """
        if not sound or not (self.keep_last or self.keep_every or self.keep_best):
            return set()
        oldest_of_last = heapq.nlargest(self.keep_last or 1, sound)[-1]
        old = {step for step in sound.keys() | broken if step < oldest_of_last}
        milestones = {step for step in old if self.keep_every and step % self.keep_every == 0}
        return old - milestones - set(self.ranked(sound)[: self.keep_best])

    def ranked(self, steps: Mapping[int, Metrics]) -> list[int]:
        """Returns the steps whose metric is there and not NaN, best first. Ties go to the newer."""
        if self.metric is None:
            return []
        sign = -1 if self.minimize is None else 1
        costs = {step: sign * found.get(self.metric, math.nan) for step, found in steps.items()}
        scored = [step for step, cost in costs.items() if not math.isnan(cost)]
        return sorted(scored, key=lambda step: (costs[step], -step))
