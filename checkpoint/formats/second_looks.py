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

T = TypeVar("T")

MOST_LOOKS = 20
REFUSALS = (DataLossError, FailedPreconditionError, InvalidArgumentError, NotFoundError)


def outpaced(uri: str) -> AbortedError:
    """Returns the error for a folder that has changed under each of the `MOST_LOOKS`."""
    return AbortedError("its checkpoints keep changing while they are read; try again", uri)


def confirming(uri: str, search: Callable[[], T], refusals: tuple[type[Error], ...]) -> T:
    """Lets one of the `refusals` stand only if the next search repeats it, or `uri` is vacant."""
    last = None
    for _ in range(MOST_LOOKS):
        try:
            return search()
        except refusals as error:
            if str(error) == last or (isinstance(error, NotFoundError) and error.uri == uri):
                raise
            last = str(error)
    raise outpaced(uri)


def relisting(folder: str, look: Callable[[], tuple[T, Set[object]]]) -> T:
    """Repeats a look at a run while it finds that steps have gone, as newer ones take their place.

    `look` gives its answer, and what it listed but did not find.
    """
    missed: Set[object] = set()
    for _ in range(MOST_LOOKS):
        found, gone = look()
        if gone <= missed:
            return found
        missed = gone
    raise outpaced(folder)
