"""Finds the newest step that loads, on every rank, and tells absence from loss."""

import json
import logging
from collections.abc import Callable
from typing import Any

from fsio import uris
from fsio.checkpoint.formats.common.team import Team
from fsio.checkpoint.formats.registry import STATE_FILE
from fsio.checkpoint.formats.second_looks import MOST_LOOKS
from fsio.checkpoint.formats.vacancy import require_vacant
from fsio.checkpoint.manager.steps import Listing, run_of
from fsio.checkpoint.manager.upkeep import Upkeep
from fsio.errors import AbortedError, DataLossError, FailedPreconditionError, NotFoundError

_GONE = b"gone"

_log = logging.getLogger("fsio")


class Resumer:
    """One call of `restore`. `read` gives the tree at a prefix."""

    def __init__(self, upkeep: Upkeep, read: Callable[[str], Any], team: Team, named: bool) -> None:
        self._list_run = upkeep.relist
        self._damaged = upkeep.damaged
        self._read = read
        self._team = team
        self._named = named

    def newest(self) -> tuple[int, Any]:
        """Returns a step and its tree. Notes those that it passes over as damaged."""
        damage: list[str] = []
        for _ in range(MOST_LOOKS):
            listing = self._team.each(self._list_run)
            for number in reversed(self._as_rank_0_sees(listing.history)):
                tree, problems = self._attempt(listing, number)
                if not problems:
                    self._damaged.discard(number)
                    return number, tree
                if _GONE in problems:  # The run is still going, so there are newer steps by now.
                    break
                self._damaged.add(number)
                damage.append(problems[0].decode())
                _log.warning("Passing over step %d, which is damaged: %s", number, damage[-1])
            else:
                if damage:
                    raise DataLossError(
                        "every step is damaged; to start afresh, use another folder or empty this "
                        f"one. The newest: {damage[0]}",
                        listing.folder,
                    )
                self._team.lead(lambda: self._require_no_run(listing))  # noqa: B023
                raise NotFoundError("this run has no checkpoint yet", listing.folder)
        raise AbortedError("its steps keep vanishing, or not every rank sees them", listing.folder)

    def chosen(self, number: int) -> Any:
        """Returns the tree of one step."""

        def read() -> Any:
            listing = self._list_run()
            try:
                back = listing.going_back
                if not (back and back.has_begun and number > back.base):
                    return self._read_step(listing, number)
            except NotFoundError:
                if not listing.history:
                    self._require_no_run(listing)
            asides = ", ".join(sorted(listing.asides))
            hint = f"; abandoned steps are in {asides}" if asides else ""
            raise NotFoundError(f"this run has no step {number}{hint}", listing.folder)

        try:
            return self._team.each(read)
        except DataLossError:
            self._damaged.add(number)
            raise

    def _read_step(self, listing: Listing, number: int) -> Any:
        try:
            return self._read(listing.prefix(number))
        except NotFoundError:
            if number in listing.lost:  # Tried all the same, as a listing can miss a new file.
                raise DataLossError(listing.lost[number]) from None
            raise

    def _as_rank_0_sees(self, numbers: list[int]) -> list[int]:
        return list(json.loads(self._team.lead(lambda: json.dumps(numbers).encode())))

    def _attempt(self, listing: Listing, number: int) -> tuple[Any, list[bytes]]:
        """Returns this rank's tree, and the reasons why any rank has none."""
        tree = None

        def attempt() -> bytes:
            nonlocal tree
            try:
                tree = self._read_step(listing, number)
            except DataLossError as error:
                return str(error).encode()
            except NotFoundError:
                return _GONE
            return b""

        problems = list(filter(None, self._team.gather(attempt)))
        return None if problems else tree, problems

    def _require_no_run(self, listing: Listing) -> None:
        """A manager that was given a name expects runs of other names beside its own."""
        state = listing.state
        if state.problem:
            kind = FailedPreconditionError if state.is_foreign else DataLossError
            message = f"this {state.problem}, and the run has no step; to start afresh, remove it"
            raise kind(message, uris.join(listing.folder, STATE_FILE))
        if not self._named and state.name not in (None, listing.name):
            raise FailedPreconditionError(
                f"the run here is called {state.name!r}; pass name={state.name!r} to resume it, or "
                f"name={listing.name!r} to start another beside it",
                listing.folder,
            )

        def is_known(name: str) -> bool:
            run = run_of(name)
            return run == listing.name or (self._named and bool(run or "-abandoned-" in name))

        require_vacant(listing.folder, is_known, "To start afresh, use another folder")
