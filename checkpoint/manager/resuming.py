"""Finds the newest step that loads, on every rank."""

import json
import logging
from collections.abc import Callable
from typing import Any

from fsio.checkpoint.formats.common.team import Team
from fsio.checkpoint.manager.steps import Listing
from fsio.errors import AbortedError, DataLossError, NotFoundError

_MAX_LISTINGS = 20
_GONE = b"gone"

_log = logging.getLogger("fsio")


def resume(
    list_run: Callable[[], Listing], read: Callable[[str], Any], team: Team, damaged: set[int]
) -> tuple[int, Any]:
    """Returns a step and what `read` gave for its prefix. Adds those passed over to `damaged`."""
    damage: list[str] = []
    for _ in range(_MAX_LISTINGS):
        listing = team.each(list_run)
        for number in reversed(_as_rank_0_sees(listing.numbers, team)):
            tree, problems = _attempt(listing.prefix(number), read, team)
            if not problems:
                damaged.discard(number)
                return number, tree
            if _GONE in problems:  # The run is still going, so there are newer steps by now.
                break
            damaged.add(number)
            damage.append(problems[0].decode())
            _log.warning("Passing over step %d, which is damaged: %s", number, damage[-1])
        else:
            if damage:
                raise DataLossError(
                    f"every step is damaged. The newest: {damage[0]}", listing.folder
                )
            raise NotFoundError("this run has no checkpoint yet", listing.folder)
    raise AbortedError("its steps keep vanishing, or not every rank sees them", listing.folder)


def _as_rank_0_sees(numbers: list[int], team: Team) -> list[int]:
    return list(json.loads(team.lead(lambda: json.dumps(numbers).encode())))


def _attempt(prefix: str, read: Callable[[str], Any], team: Team) -> tuple[Any, list[bytes]]:
    """Returns this rank's tree, and the reasons why any rank has none."""
    tree = None

    def attempt() -> bytes:
        nonlocal tree
        try:
            tree = read(prefix)
        except DataLossError as error:
            return str(error).encode()
        except NotFoundError:
            return _GONE
        return b""

    problems = list(filter(None, team.gather(attempt)))
    return None if problems else tree, problems
