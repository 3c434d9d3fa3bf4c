"""What goes with each save: making room, going back, the state file, and deleting what expired."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator

from fsio import store, uris
from fsio.checkpoint.formats import state_file
from fsio.checkpoint.formats.registry import STATE_FILE
from fsio.checkpoint.formats.second_looks import relisting
from fsio.checkpoint.formats.state_file import StateFile
from fsio.checkpoint.manager import steps
from fsio.checkpoint.manager.retention import Retention, Sieve
from fsio.checkpoint.manager.steps import DEFAULT_NAME, Listing, Step
from fsio.directories import remove_files
from fsio.errors import AbortedError, AlreadyExistsError, Error, NotFoundError, printable, redacted
from fsio.plugin import WriteOptions

_MOST_STATED = 100
"""The state file lists this many of the newest steps."""
_NAMES_PER_SAVE = 128
"""A folder is listed again once the saves since have each paid for this many of its names."""

_log = logging.getLogger("fsio")


class Upkeep:
    """Looks after one run. It reads no step's index twice, and none that it has no use for.

    A step belongs to the run if a manager stamped it, or if the state file lists it. Others with
    the same kind of name can be restored, but are neither counted nor deleted.
    """

    def __init__(self, folder: str, name: str | None, retention: Retention) -> None:
        self.damaged: set[int] = set()
        """The steps that are known not to load."""
        self.proven: int | None = None
        """The step that was last saved, or restored whole."""
        self._folder = folder
        self._given_name = name
        self._retention = retention
        self._listing: Listing | None = None
        self._saves_until_listing = 0
        self._own: dict[int, Step | None] = {}
        """The steps that have been looked into. None stands for one that is not the run's."""
        self._seen: object = None
        """The folder's `_witness` when that was so."""
        self._sieve: Sieve | None = None
        self._newest: dict[int, float | None] = {}
        """What the state file should list."""
        self._is_untidy = self._has_warned = False
        self._next_rewrite = -math.inf

    @property
    def listing(self) -> Listing:
        """The last listing, with the steps that have been saved since."""
        return self._listing or self.relist()

    def relist(self) -> Listing:
        """Reads the folder again."""
        listing = steps.list_folder(self._folder, self._given_name)
        self._listing, self._sieve = listing, None
        self._saves_until_listing = listing.size // _NAMES_PER_SAVE
        if self._seen != (seen := _witness(listing)):  # Another manager may have replaced any step.
            self._seen, self._own = seen, {}
            self.damaged.clear()
        self._own = {n: self._own[n] for n in listing.numbers if n in self._own}
        return listing

    def forget_listing(self) -> None:
        """Has the folder read again when it is next needed."""
        self._listing = self._sieve = None

    def refresh(self) -> None:
        """Reads the folder again, unless it is large, and neither due nor touched by another."""
        if self._listing is None or self._saves_until_listing <= 0 or self._is_state_changed():
            self.relist()

    def _is_state_changed(self) -> bool:
        listing = self.listing
        if not listing.state.admits(listing.name):
            return False
        found = store.find(uris.join(self._folder, STATE_FILE))
        return (found.version if found else None) != listing.state.version

    def best_step(self) -> int | None:
        """Returns the run's sound step with the best value of the metric."""

        def look(earlier: dict[int, Step]) -> tuple[dict[int, Step], set[int]]:
            numbers = self.relist().numbers
            found = {number: earlier[number] for number in numbers if number in earlier}
            unread = [number for number in numbers if number not in found]
            found |= {step.number: step for step in self._sound(unread)}
            return found, unread - self._own.keys()

        sound = relisting(self._folder, look).values()
        ranks = (self._retention.rank(step.number, step.metrics) for step in sound)
        best = min(filter(None, ranks), default=None)
        return None if best is None else -best[1]

    def sound_after(self, number: int) -> int | None:
        """Returns the newest step above `number` that shows no damage."""
        later = (n for n in reversed(self.listing.numbers) if n > number and n not in self.damaged)
        found = (step for n in later for step in steps.describe(self.listing, [n]))
        return next((step.number for step in found if not step.problem), None)

    def is_behind_damage(self, number: int) -> bool:
        """Whether all the steps above `number` were passed over. Mended, they would come first."""
        listing = self.listing
        highest = max([*listing.numbers[-1:], *(listing.lost.keys() & listing.stated)], default=-1)
        return number < highest and self.sound_after(number) is None

    def make_room(self, number: int, base: int | None) -> None:
        """Readies the folder for step `number`, which goes back to `base` if there is one.

        What a killed run left undone is finished now, as the disk may have no room otherwise.
        """
        if self._sieve is None:
            with self._forgiving(f"Step {number} is being saved"):
                # Until they are in the way, this step's own leftovers may be a live writer's.
                self._delete_leftovers(sparing=number if base is None else None)
        self._finish_going_back()
        if base is not None and max(self.listing.history, default=base) > base:
            self.listing.going_back = self.listing.plan_going_back(base)
            self._finish_going_back()
        if self._sieve is None:
            with self._forgiving(f"Step {number} is being saved"):
                self._sift()
                if not self.seconds_to_wait():
                    self._delete_expired(always_state=False)

    def _delete_leftovers(self, sparing: int | None) -> None:
        listing = self.listing
        last = listing.going_back.base if listing.going_back else math.inf
        unsettled = {n for n in listing.unsettled - listing.lost.keys() - {sparing} if n <= last}
        leftovers = unsettled.difference(listing.numbers)
        steps.delete_unfinished(listing, self._unlinked(leftovers))
        remove_files(listing.staged_states if listing.state.admits(listing.name) else [])
        steps.delete_staged(listing, unsettled - leftovers)

    def _finish_going_back(self) -> None:
        """Sets the later steps aside. One empty file takes them all out of the run."""
        if (plan := self.listing.going_back) is None:
            return
        aside, base, has_begun = plan
        if not has_begun:
            store.put(plan.note, [], WriteOptions(durable=True))
            self.relist()
        self._delete_expired(always_state=True)
        steps.move(self.listing, {number for number in self.listing.files if number > base}, aside)
        remove_files([plan.note])
        self.damaged -= {number for number in self.damaged if number > base}
        _log.warning("The steps after %d are now in %s.", base, printable(redacted(aside)))
        self.relist()

    def delete_unfinished(self, number: int) -> bool:
        """Frees what killed saves left at `number`, or above every step. Says if there was any."""
        listing = self.relist()
        stated = listing.stated
        unacknowledged = {n for n in listing.lost if stated and n > max(stated)}
        found = unacknowledged | (listing.unsettled & {number}) - set(listing.numbers)
        steps.delete_unfinished(listing, self._unlinked(found))
        return bool(found)

    def delete_damaged(self, number: int) -> bool:
        """Frees the damaged steps that `number` replaces or that would expire. Says if any were."""
        listing, retention = self.relist(), self._retention
        if self.proven not in listing.numbers or self.proven in self.damaged:
            return False

        def may_go(n: int) -> bool:
            is_own = n in listing.lost or bool(self._look_into([n]))
            return n == number or (is_own and retention.deletes and not retention.is_milestone(n))

        suspects = filter(may_go, self.damaged.intersection(listing.numbers))
        found = {n for n in suspects if steps.is_damaged(listing.prefix(n))}
        found = self._unlinked(found | {n for n in listing.lost if listing.files[n] and may_go(n)})
        for n in found:
            _log.warning("Deleting step %d, which is damaged, to make room for step %d.", n, number)
        steps.delete(listing, found)
        self.forget_listing()
        return bool(found)

    def note(self, step: Step) -> None:
        """Takes in a step that has just been saved."""
        listing, number = self.listing, step.number
        self.damaged.discard(number)
        self._own[number], self.proven = step, number
        self._is_untidy = True
        self._saves_until_listing -= 1
        is_news = number > max(listing.numbers[-1:], default=-1) and number not in listing.files
        if self._sieve is None or not is_news or number in listing.lost:
            self.forget_listing()
            return
        listing.numbers.append(number)
        listing.taken.add(number)
        self._sieve.add(number, step.metrics)
        self._newest[number] = step.time
        if len(self._newest) > _MOST_STATED:
            del self._newest[min(self._newest)]

    def seconds_to_wait(self) -> float:
        """How long `tidy` would sleep, for the store to allow the state file another write."""
        return max(0.0, self._next_rewrite - time.monotonic())

    def tidy(self) -> None:
        """Acts on what was noted."""
        if not self._is_untidy:
            return
        self._is_untidy = False
        with self._forgiving("The step is saved"):
            if self._is_state_changed():
                self.relist()
            self._delete_expired(always_state=True)

    @contextlib.contextmanager
    def _forgiving(self, outcome: str) -> Iterator[None]:
        """A failure to tidy costs no step, so it is logged and tried again at the next save."""
        try:
            yield
        except Error as error:
            self.forget_listing()
            _log.warning("%s, but its folder was not tidied: %s", outcome, error)

    def _delete_expired(self, always_state: bool) -> None:
        listing = self.listing
        expired = self._take_expired()
        while expired and self._is_newest_damaged():
            expired = self._take_expired()
        if not (expired or always_state):
            return
        self._newest = {n: at for n, at in self._newest.items() if n not in expired}
        try:
            self._write_state()  # First, so that it never names a step that is gone.
        except Error:
            if not expired:
                raise
            steps.delete(listing, expired)  # The disk may be full.
            self._write_state()
        else:
            steps.delete(listing, expired)

    def _take_expired(self) -> set[int]:
        expired, lost = self._sift().take_expired(), self.listing.lost
        return self._unlinked({n for n in expired if n in lost or self._look_into([n])})

    def _unlinked(self, numbers: set[int]) -> set[int]:
        return numbers - steps.linked(self.listing) if numbers else numbers

    def _is_newest_damaged(self) -> bool:
        """Checks the step that the older ones are about to go for, unless it is known to load."""
        newest = max(self._newest)
        if newest == self.proven or not steps.is_damaged(self.listing.prefix(newest)):
            return False
        self.damaged.add(newest)
        self._sieve = None
        return True

    def _sift(self) -> Sieve:
        """Goes over the listing, once. Old steps are looked into only if they may go, or win."""
        if self._sieve is not None:
            return self._sieve
        listing, retention, sieve = self.listing, self._retention, Sieve(self._retention)
        recent = max(_MOST_STATED, retention.keep_last or 1)
        unseen = list(listing.numbers)
        sound: list[Step] = []
        while unseen and (retention.metric or len(sound) < recent):
            sound[:0] = self._sound(unseen[-recent:])
            del unseen[-recent:]
        for step in sound:
            sieve.add(step.number, step.metrics)
        for number in {*unseen, *listing.lost, *self.damaged.intersection(listing.numbers)}:
            sieve.add_broken(number)
        self._newest = {step.number: step.time for step in sound[-_MOST_STATED:]}
        self._sieve = sieve
        return sieve

    def _sound(self, numbers: list[int]) -> list[Step]:
        return [step for step in self._look_into(numbers) if step.number not in self.damaged]

    def _look_into(self, numbers: list[int]) -> list[Step]:
        """Returns those of the steps that belong to the run."""
        listing = self.listing
        if new := [number for number in numbers if number not in self._own]:
            stated = listing.stated
            if self._retention.metric is None:  # Then the state file has all that is needed.
                self._own |= {
                    n: Step(n, listing.prefix(n), at) for n in new if (at := stated.get(n))
                }
            for step in steps.describe(listing, [n for n in new if n not in self._own]):
                self._own[step.number] = step if step.stamped or step.number in stated else None
                if step.problem:
                    self.damaged.add(step.number)
        return [own for number in numbers if (own := self._own.get(number))]

    def _write_state(self) -> None:
        """Leaves alone another run's state file, and anything else of that name."""
        listing = self.listing
        if not listing.state.admits(listing.name):
            if listing.state.is_foreign and not self._has_warned:
                self._has_warned = True
                uri = printable(redacted(uris.join(self._folder, STATE_FILE)))
                _log.warning("%s is not ours to replace, so this run has no state file.", uri)
            return
        if not self._newest:
            store.delete([uris.join(self._folder, STATE_FILE)])
            self._seen = None
            return
        is_inherited = self._given_name is None and listing.name != DEFAULT_NAME
        times, version = dict(self._newest), listing.state.version
        state = StateFile(listing.name, times, is_inherited=is_inherited, version=version)
        time.sleep(self.seconds_to_wait())
        try:
            listing.state = state_file.write_state(self._folder, state)
            self._seen = _witness(listing)
        except (AbortedError, AlreadyExistsError, NotFoundError):
            self._saves_until_listing = 0  # Another manager got in, and its file will do for now.
        finally:
            self._next_rewrite = time.monotonic() + store.tuning(self._folder).rewrite_seconds


def _witness(listing: Listing) -> object:
    """Returns what changes when a manager goes back or saves."""
    state = listing.state
    return state.version if state.admits(listing.name) else frozenset(listing.asides)
