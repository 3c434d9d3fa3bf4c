"""`Manager`: the numbered checkpoints of one training run."""

import dataclasses
import logging
import re
import threading
from collections.abc import Mapping
from typing import Any, Self, SupportsIndex

from fsio import uris
from fsio.checkpoint.access import saving
from fsio.checkpoint.access.loading import load
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.team import Group, Team
from fsio.checkpoint.manager.background import Lane, resolved_now
from fsio.checkpoint.manager.resuming import Resumer
from fsio.checkpoint.manager.retention import Retention
from fsio.checkpoint.manager.stamps import STAMP, new_stamp, whole_number
from fsio.checkpoint.manager.steps import Step, is_damaged
from fsio.checkpoint.manager.upkeep import Upkeep
from fsio.checkpoint.schema.manifest import checked_metadata
from fsio.checkpoint.schema.names import Select, terms_of
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.trees import random_state
from fsio.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
)
from fsio.uris import UriLike

_log = logging.getLogger("fsio")


def _is_plain(name: str) -> bool:
    is_odd = uris.path_problem(name) or registry.name_problem(f"{name}-0", is_file=False)
    return not (is_odd or re.search(r"[/\\\ud800-\udfff]", name))


class Manager:
    """Saves a run's steps in the background, deletes expired ones, and resumes from the newest.

    Use it from one thread, and as a context manager. A step stays if any `keep_` rule keeps it, and
    the newest always does. With no rule, nothing is deleted.

    Args:
        directory: The run's folder. The first save creates it.
        keep_last: Keep this many of the highest steps.
        keep_every: Keep the steps that are multiples of this.
        keep_best: Keep this many with the best value of the metric `minimize` or `maximize`.
        save_every: Let `save` skip the steps that are not multiples of this.
        incremental: Share unchanged tensors with the step before, and do not write them again.
        group: The processes that save together. Each makes the same calls to its own manager.
        name: What files are called ahead of their number. By default `ckpt`, or the name that
            TensorFlow's manager used in this folder. Managers with different names can share one.
    """

    def __init__(
        self,
        directory: UriLike,
        keep_last: int | None = None,
        *,
        keep_every: int | None = None,
        keep_best: int | None = None,
        minimize: str | None = None,
        maximize: str | None = None,
        save_every: int = 1,
        incremental: bool = False,
        group: Group | None = None,
        name: str | None = None,
    ) -> None:
        if name is not None and not (isinstance(name, str) and _is_plain(name)):
            raise InvalidArgumentError(f"name={name!r} must be a plain file name")
        self.directory = resolved_now(directory)
        self._retention = Retention(keep_last, keep_every, keep_best, minimize, maximize)
        self._save_every = whole_number("save_every", save_every, least=1)
        self._incremental = incremental
        self._group = group
        self._is_named = name is not None
        self._alone = Team(group).size == 1
        self._lane = Lane()
        self._upkeep = Upkeep(self.directory, name, self._retention)
        self._next_save_waits = threading.Event()
        self._last: int | None = None
        """The step that was last saved or restored."""
        self._base: int | None = None
        """The step that was restored by its number, until a later one has been saved."""
        self._has_warned = False

    def should_save(self, step: SupportsIndex) -> bool:
        """Whether `save` would take this step without `force`."""
        return whole_number("step", step, least=0) % self._save_every == 0

    def save(
        self,
        step: SupportsIndex,
        tree: object,
        metrics: Mapping[str, object] | None = None,
        *,
        metadata: Mapping[str, Any] | None = None,
        force: bool = False,
        overwrite: bool = False,
        copy: bool = True,
    ) -> bool:
        """Starts saving `tree` if the step is due, and says whether it did.

        It first waits for the save before, and raises if that failed. Steps must rise. After
        `restore(step=n)` they rise from `n`, and the first of them sets the later steps aside.

        Args:
            step: The step's number.
            tree: As for `checkpoint.save`. It may be changed as soon as this returns.
            metrics: Numbers by name, for `keep_best` and `list_steps`.
            metadata: JSON values to keep with it.
            force: Save whatever `save_every` says.
            overwrite: Replace this step if it exists. A damaged one is replaced without this.
            copy: If false, take no snapshot: the arrays must not change until `wait` returns.
        """
        number = whole_number("step", step, least=0)
        if not (force or self.should_save(number)):
            # Ranks would learn of a failure at different steps, so they wait for a common one.
            if self._alone and self._lane.latest and self._lane.latest.done():
                self._finish()
            return False
        self._next_save_waits.set()
        try:
            self._finish()
        finally:
            self._next_save_waits.clear()
        team = Team(self._group)

        def prepare() -> tuple[saving.Prepared, Step, bool]:
            prefix, stamp = self._upkeep.listing.prefix(number), new_stamp(number, metrics)
            stamped = checked_metadata(metadata) | {STAMP: stamp}
            ready = saving.prepare(prefix, tree, registry.DEFAULT.name, stamped, team)
            record = Step(number, prefix, stamp["time"], metrics=stamp["metrics"], stamped=True)
            replaces = team.rank == 0 and self._admit(number, overwrite)
            self._warn_of_missing_metric(record)
            return self._lane.snapshot(ready) if copy else ready, record, replaces

        prepared, record, replaces = team.each(prepare)
        self._lane.start(record.uri, lambda: self._write(prepared, record, replaces))
        return True

    def _goes_back(self, number: int) -> bool:
        return self._base is not None and number > self._base

    def _admit(self, number: int, overwrite: bool) -> bool:
        """Raises if the step may not be saved. Returns whether it may replace what is there."""
        listing = self._upkeep.listing
        newest = max([*listing.numbers[-1:], *listing.lost], default=-1)
        if self._goes_back(number) or number > newest:
            return overwrite
        listing = self._upkeep.relist()
        prefix, is_there = listing.prefix(number), number in listing.history
        if is_there and overwrite:
            return True
        advice = "to go back, first call restore(step=...); to start afresh, use another folder"
        if number in listing.numbers and not is_damaged(prefix):
            message = f"this step already exists. Pass overwrite=True to replace it; {advice}"
            raise AlreadyExistsError(message, prefix)
        if (later := self._upkeep.sound_after(number)) is not None:
            message = f"step {number} is below the run's newest, {later}; {advice}"
            raise FailedPreconditionError(message, self.directory)
        return is_there or overwrite

    def _warn_of_missing_metric(self, step: Step) -> None:
        metric = self._retention.metric
        if metric and step.metrics and metric not in step.metrics and not self._has_warned:
            self._has_warned = True
            _log.warning("Steps without the metric %r are never kept as the best.", metric)

    def _write(self, prepared: saving.Prepared, step: Step, overwrite: bool) -> None:
        team, upkeep, number = prepared.contents.team, self._upkeep, step.number

        if self._incremental:
            listing = upkeep.listing
            before = max(listing.numbers, default=None) if self._last is None else self._last
            base = None if before is None else listing.prefix(before)
            contents = dataclasses.replace(prepared.contents, incremental=True, base=base)
            prepared = prepared._replace(contents=contents)

        def make_way() -> None:
            if self._goes_back(number):
                upkeep.relist()
                upkeep.make_room(number, self._base)
            else:
                upkeep.refresh()
                self._admit(number, overwrite)  # Another manager may have been here since.
                upkeep.make_room(number, number if upkeep.is_behind_damage(number) else None)
            if team.size > 1 and number in upkeep.listing.unsettled:  # It has no second try.
                upkeep.delete_unfinished(number)

        def tidy() -> None:
            upkeep.note(step)
            delay = upkeep.seconds_to_wait()
            if not (delay and self._next_save_waits.wait(delay)):  # Or else that save will tidy.
                upkeep.tidy()

        try:
            team.lead(make_way)
            try:
                is_vacant = not overwrite and number not in upkeep.listing.taken
                prepared.write(overwrite, is_vacant=is_vacant, is_step=True)
            except ResourceExhaustedError:
                if team.size > 1 or not (
                    upkeep.delete_unfinished(number) | upkeep.delete_damaged(number)
                ):
                    raise
                prepared.write(overwrite, is_step=True)
        except Exception as failure:
            upkeep.forget_listing()
            if isinstance(failure, NotFoundError):  # From `restore`, it would read as "no run".
                raise AbortedError(f"it vanished while being saved: {failure}", step.uri) from None
            raise
        self._last = number
        if self._goes_back(number):
            self._base = None
        team.lead(tidy)

    def wait(self) -> None:
        """Returns once every save is durable, and raises if the last one failed."""
        try:
            self._finish()
        finally:
            if self._lane.latest is None:
                self._upkeep.tidy()

    def _finish(self) -> None:
        self._lane.drain()
        finished, self._lane.latest = self._lane.latest, None
        if finished is not None:
            finished.result()

    def steps(self) -> list[int]:
        """Waits, then lists the folder's steps, rising. `checkpoint.list_steps` tells more."""
        self.wait()
        return list(self._upkeep.relist().numbers)

    def best_step(self) -> int | None:
        """Waits, then returns the step with the best value of the metric, if any step has one."""
        if self._retention.metric is None:
            raise InvalidArgumentError("best_step needs keep_best, with minimize or maximize")
        self.wait()
        return self._upkeep.best_step()

    def restore(
        self,
        step: SupportsIndex | None = None,
        select: Select | None = None,
        like: object = None,
        into: object = None,
        policy: Policy | None = None,
        mmap: bool = False,
        *,
        framework: str | None = None,
        device: Any = None,
    ) -> tuple[int, Any]:
        """Returns a step's number and tree. The other arguments are those of `checkpoint.load`.

        By default it takes the newest step that is not damaged, and logs those that it passes over.
        Nothing else is passed over: a failed request, or a tree that does not match, is raised.

        Raises:
            NotFoundError: There is no run yet, or it has not this step.
            DataLossError: This step is damaged or lost, or every step is.
            FailedPreconditionError: Something else is there, such as another tool's run.
        """
        self.wait()
        terms = None if select is None else terms_of(select)

        def read(prefix: str) -> Any:
            with random_state.in_group(team.rank, team.size):
                return load(
                    prefix, terms, like, into, policy, mmap, framework=framework, device=device
                )

        asked = None if step is None else whole_number("step", step, least=0)
        team = Team(self._group)
        if len(set(team.gather(lambda: str(asked).encode()))) > 1:
            raise InvalidArgumentError("every rank must restore the same step", self.directory)
        resumer = Resumer(self._upkeep, read, team, self._is_named)
        number, tree = resumer.newest() if asked is None else (asked, resumer.chosen(asked))
        self._last, self._base = number, asked
        if terms is None:
            self._upkeep.proven = number
        return number, tree

    def close(self) -> None:
        """Waits, and frees the snapshot's memory."""
        try:
            self.wait()
        finally:
            if self._lane.latest is None:
                self._lane = Lane()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
