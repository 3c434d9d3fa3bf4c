"""What follows each save: the state file is brought up to date, and expired steps are deleted."""

import logging
import math
import time

from fsio import store, uris
from fsio.checkpoint.formats import state_file
from fsio.checkpoint.formats.bundle.names import DATA, INDEX
from fsio.checkpoint.manager import steps
from fsio.checkpoint.manager.retention import Retention
from fsio.checkpoint.manager.steps import Listing, Metrics, Step
from fsio.errors import Error

_SECONDS_BETWEEN_REWRITES = {"gs": 1.0, "gcs": 1.0}

_log = logging.getLogger("fsio")


class Pruner:
    """Looks after one run. It reads no step's index twice, and none that it has no use for.

    A step belongs to the run if a manager stamped it, or if the state file lists it. Others with
    the same kind of name can be restored, but are neither counted nor deleted.
    """

    def __init__(self, folder: str, retention: Retention) -> None:
        self.damaged: set[int] = set()
        """The steps that are known not to load."""
        self._folder = folder
        self._retention = retention
        self._described: dict[int, Step] = {}
        self._stated: dict[int, float | None] | None = None
        self._untold: Step | None = None
        self._next_rewrite = -math.inf

    def note(self, step: Step) -> None:
        """Takes in a step that has just been saved."""
        self._described[step.number] = self._untold = step

    def seconds_to_wait(self) -> float:
        """How long `tidy` would sleep, for the store to allow the state file another write."""
        return max(0.0, self._next_rewrite - time.monotonic())

    def tidy(self, name: str) -> None:
        """Acts on what was noted. A failure costs no step, so it is logged and tried next time."""
        if self._untold is None:
            return
        time.sleep(self.seconds_to_wait())
        just_saved, self._untold = self._untold.number, None
        try:
            self._tidy(steps.list_folder(self._folder, name), just_saved)
        except Error as error:
            _log.warning("Step %d is saved, but its folder was not tidied: %s", just_saved, error)

    def _tidy(self, listing: Listing, just_saved: int) -> None:
        own = self._own_steps(listing)
        sound = {n: step.metrics for n, step in own.items() if n not in self.damaged}
        with_data = {n for n, files in listing.files.items() if any(map(DATA.search, files))}
        unfinished = with_data - set(listing.numbers)
        broken = (own.keys() - sound.keys()) | unfinished
        expired = self._retention.expired(sound, broken) - {just_saved}

        # First, so that the state file never names a step that is gone.
        kept = {f"{listing.name}-{n}": own[n].time for n in sound if n not in expired}
        if not kept:  # The folder has been emptied meanwhile.
            return
        try:
            state_file.write_state(self._folder, kept)
        finally:
            pause = _SECONDS_BETWEEN_REWRITES.get(uris.parse(self._folder)[0], 0.0)
            self._next_rewrite = time.monotonic() + pause
        _delete(listing, expired)

    def sound_metrics(self, listing: Listing) -> dict[int, Metrics]:
        """Returns the metrics of the run's steps, less those that are known to be damaged."""
        own = self._own_steps(listing)
        return {n: step.metrics for n, step in own.items() if n not in self.damaged}

    def _own_steps(self, listing: Listing) -> dict[int, Step]:
        if self._stated is None:
            self._stated = steps.read_times(listing)
        stated = self._stated
        known = {n: self._described[n] for n in listing.numbers if n in self._described}
        new = [n for n in listing.numbers if n not in known]
        if self._retention.metric is None:  # Then the state file has all that is needed.
            known |= {n: Step(n, listing.prefix(n), at) for n in new if (at := stated.get(n))}
        for step in steps.describe(listing, [n for n in new if n not in known], stated):
            known[step.number] = step
            if step.problem:
                self.damaged.add(step.number)
        self._described = known
        return {n: step for n, step in sorted(known.items()) if step.stamped or n in stated}


def _delete(listing: Listing, expired: set[int]) -> None:
    """Takes the indexes first, so that what a crash leaves is no longer a step."""
    indexes = {number: listing.prefix(number) + INDEX for number in expired}
    failures = store.delete(list(indexes.values()))
    failures |= store.delete(
        [
            file
            for number, index in indexes.items()
            if index not in failures
            for file in listing.files[number]
            if file != index
        ]
    )
    for failure in failures.values():
        raise failure
