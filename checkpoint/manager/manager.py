"""`Manager`: the numbered checkpoints of one training run."""

import dataclasses
import logging
import threading
from collections.abc import Mapping
from typing import Any, Self, SupportsIndex

from fsio import store, uris
from fsio.checkpoint.access import saving
from fsio.checkpoint.access.loading import load
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.bundle.names import INDEX
from fsio.checkpoint.formats.common.destination import already_exists
from fsio.checkpoint.formats.common.team import Group, Team
from fsio.checkpoint.manager.background import Lane, anchored
from fsio.checkpoint.manager.pruning import Pruner
from fsio.checkpoint.manager.resuming import resume
from fsio.checkpoint.manager.retention import Retention
from fsio.checkpoint.manager.steps import STAMP, Listing, Step, list_folder, new_stamp, whole_number
from fsio.checkpoint.schema.manifest import checked_metadata
from fsio.checkpoint.schema.names import NoSuchTensorError, Select, terms_of
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.tools.verification import verify
from fsio.errors import InvalidArgumentError
from fsio.uris import UriLike

_log = logging.getLogger("fsio")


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
            TensorFlow's manager used in this folder.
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
        if name is not None and (uris.path_problem(name) or "/" in name or "\\" in name):
            raise InvalidArgumentError(f"name={name!r} must be a plain file name")
        self.directory = anchored(directory)
        self._retention = Retention(keep_last, keep_every, keep_best, minimize, maximize)
        self._save_every = whole_number("save_every", save_every, least=1)
        self._incremental = incremental
        self._group = group
        self._name = name
        self._alone = Team(group).size == 1
        self._lane = Lane()
        self._pruner = Pruner(self.directory, self._retention)
        self._next_save_waits = threading.Event()
        self._listing: Listing | None = None
        self._highest_saved = -1
        """Since the listing was made."""
        self._last: int | None = None
        """The step that was last saved or restored."""
        self._warned: set[str] = set()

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

        It first waits for the save before, and raises if that failed.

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
            listing = self._listing or self._list()
            prefix, stamp = listing.prefix(number), new_stamp(number, metrics)
            stamped = checked_metadata(metadata) | {STAMP: stamp}
            ready = saving.prepare(prefix, tree, registry.DEFAULT.name, stamped, team)
            record = Step(number, prefix, stamp["time"], metrics=stamp["metrics"], stamped=True)
            replaces = overwrite or (team.rank == 0 and self._is_there_but_damaged(listing, number))
            self._warn_of_surprises(listing, record)
            if copy:
                ready = ready._replace(contents=self._lane.snapshot(ready.contents))
            return ready, record, replaces

        prepared, record, replaces = team.each(prepare)
        self._lane.start(record.uri, lambda: self._write(prepared, record, replaces))
        return True

    def _is_there_but_damaged(self, listing: Listing, number: int) -> bool:
        """Raises if the step is there and sound."""
        prefix = listing.prefix(number)
        is_new = number > max([self._highest_saved, *listing.numbers[-1:]])
        if is_new or store.find(prefix + INDEX) is None:
            return False
        if number not in self._pruner.damaged and verify(prefix):
            raise already_exists(prefix)
        return True

    def _warn_of_surprises(self, listing: Listing, step: Step) -> None:
        metric = self._retention.metric
        if metric is not None and step.metrics and metric not in step.metrics:
            self._warn_once(f"Steps without the metric {metric!r} are never kept as the best.")
        sound = (n for n in reversed(listing.numbers) if n not in self._pruner.damaged)
        if step.number < (newest := max(next(sound, 0), self._highest_saved)):
            self._warn_once(
                f"Steps are being saved below step {newest}, which restore() and keep_last still "
                "prefer. To go back for good, remove the later steps."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)

    def _write(self, prepared: saving.Prepared, step: Step, overwrite: bool) -> None:
        listing = self._listing or self._list()
        if self._incremental:
            before = max(listing.numbers, default=None) if self._last is None else self._last
            base = None if before is None else listing.prefix(before)
            contents = dataclasses.replace(prepared.contents, incremental=True, base=base)
            prepared = prepared._replace(contents=contents)
        prepared.write(overwrite)
        self._last = step.number
        self._highest_saved = max(self._highest_saved, step.number)
        self._pruner.damaged.discard(step.number)

        def tidy() -> None:
            self._pruner.note(step)
            delay = self._pruner.seconds_to_wait()
            if not (delay and self._next_save_waits.wait(delay)):  # Or else that save will tidy.
                self._pruner.tidy(listing.name)

        prepared.contents.team.lead(tidy)

    def wait(self) -> None:
        """Returns once every save is durable, and raises if the last one failed."""
        try:
            self._finish()
        finally:
            if self._listing is not None and self._lane.latest is None:
                self._pruner.tidy(self._listing.name)

    def _finish(self) -> None:
        self._lane.drain()
        finished, self._lane.latest = self._lane.latest, None
        if finished is not None:
            finished.result()

    def _list(self) -> Listing:
        self._listing = list_folder(self.directory, self._name)
        self._highest_saved = -1
        return self._listing

    def steps(self) -> list[int]:
        """Waits, then lists the folder's steps, rising. `checkpoint.list_steps` tells more."""
        self.wait()
        return list(self._list().numbers)

    def best_step(self) -> int | None:
        """Waits, then returns the step with the best value of the metric, if any step has one."""
        if self._retention.metric is None:
            raise InvalidArgumentError("best_step needs keep_best, with minimize or maximize")
        self.wait()
        ranked = self._retention.ranked(self._pruner.sound_metrics(self._list()))
        return ranked[0] if ranked else None

    def restore(
        self,
        step: SupportsIndex | None = None,
        select: Select | None = None,
        like: object = None,
        into: object = None,
        policy: Policy | None = None,
        mmap: bool = False,
    ) -> tuple[int, Any]:
        """Returns a step's number and tree. The other arguments are those of `checkpoint.load`.

        By default it takes the newest step that is not damaged, and logs those that it passes over.
        Nothing else is passed over: a failed request, or a tree that does not match, is raised.

        Raises:
            NotFoundError: The run has no step, or not this one.
            DataLossError: This step is damaged, or every step is.
        """
        self.wait()
        terms = None if select is None else terms_of(select)

        def read(prefix: str) -> Any:
            try:
                return load(prefix, terms, like, into, policy, mmap)
            except NoSuchTensorError as error:  # It must not read as "start from scratch".
                raise InvalidArgumentError(error.message, error.uri) from None

        team = Team(self._group)
        if step is None:
            number, tree = resume(self._list, read, team, self._pruner.damaged)
        else:
            number = whole_number("step", step, least=0)
            tree = team.each(lambda: read(self._list().prefix(number)))
        self._last = number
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
