"""Which steps of a run are worth their space."""

import bisect
import math
from dataclasses import dataclass

from fsio.checkpoint.manager.stamps import Metrics, whole_number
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
        if [isinstance(metric, str) for metric in named] != [True] * (self.keep_best is not None):
            raise InvalidArgumentError(
                "keep_best goes with one metric: either minimize='loss' or maximize='accuracy'"
            )

    @property
    def metric(self) -> str | None:
        """The metric that ranks the steps, if any does."""
        return self.maximize if self.minimize is None else self.minimize

    @property
    def deletes(self) -> bool:
        """Whether there is a rule."""
        return bool(self.keep_last or self.keep_every or self.keep_best)

    def is_milestone(self, step: int) -> bool:
        """Whether `keep_every` keeps the step."""
        return bool(self.keep_every and step % self.keep_every == 0)

    def rank(self, step: int, metrics: Metrics) -> tuple[float, int] | None:
        """Returns what sorts the best step first, and ties newest first. NaN has no rank."""
        value = math.nan if self.metric is None else metrics.get(self.metric, math.nan)
        return None if math.isnan(value) else (value * (1 if self.maximize is None else -1), -step)


class Sieve:
    """Takes a run's steps, and gives those that expire, without going over the ones that stay."""

    def __init__(self, retention: Retention) -> None:
        self._retention = retention
        self._last: list[int] = []
        self._best: list[tuple[float, int]] = []
        self._best_steps: set[int] = set()
        self._broken: set[int] = set()

    def add(self, step: int, metrics: Metrics) -> None:
        """Takes a sound step, once."""
        if self._retention.deletes:
            bisect.insort(self._last, step)
        if rank := self._retention.rank(step, metrics):
            bisect.insort(self._best, rank)
            self._best_steps.add(step)

    def add_broken(self, step: int) -> None:
        """Takes one that has no sound step's place, and goes once it is older than the last."""
        self._broken.add(step)

    def take_expired(self) -> set[int]:
        """Returns the steps to delete, each once. The newest sound one never is."""
        if not self._last:
            return set()
        last, best = self._retention.keep_last or 1, self._retention.keep_best or 0
        outdone = {-rank[1] for rank in self._best[best:]}
        dropped = {*self._last[:-last], *outdone, *self._broken}
        del self._last[:-last], self._best[best:]
        self._best_steps -= outdone
        old = {step for step in dropped if step < self._last[0]}
        self._broken -= old
        return {step for step in old - self._best_steps if not self._retention.is_milestone(step)}
