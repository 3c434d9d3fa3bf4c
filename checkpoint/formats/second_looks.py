"""Looks at a folder again when a writer may have changed it between the steps of one look."""

from collections.abc import Callable, Set
from typing import TypeVar

from fsio.errors import (
    AbortedError,
    DataLossError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)

K = TypeVar("K")
T = TypeVar("T")

MOST_LOOKS = 20
REFUSALS = (DataLossError, FailedPreconditionError, InvalidArgumentError, NotFoundError)


def outpaced(uri: str) -> AbortedError:
    """Returns the error for a folder that has changed under each of the `MOST_LOOKS`."""
    return AbortedError("its checkpoints keep changing while they are read; try again", uri)


def confirming(uri: str, search: Callable[[], T], refusals: tuple[type[Error], ...]) -> T:
    """Lets one of the `refusals` stand only if the next search repeats it.

    That `uri` itself is not found needs no second look.
    """
    last = None
    for _ in range(MOST_LOOKS):
        try:
            return search()
        except refusals as error:
            if str(error) == last or (isinstance(error, NotFoundError) and error.uri == uri):
                raise
            last = str(error)
    raise outpaced(uri)


def relisting(folder: str, look: Callable[[dict[K, T]], tuple[dict[K, T], Set[K]]]) -> dict[K, T]:
    """Repeats a look at a run while it finds that steps have gone, as newer ones take their place.

    `look` gives what it found, and what it listed but did not find. It is handed its last finds
    so that it need only read the new steps: it would never catch up with a long run otherwise.
    """
    found: dict[K, T] = {}
    missed: Set[K] = set()
    for _ in range(MOST_LOOKS):
        found, gone = look(found)
        if gone <= missed:
            return found
        missed = gone
    raise outpaced(folder)
