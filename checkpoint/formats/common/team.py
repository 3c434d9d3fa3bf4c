"""Processes that save together, and that fail together."""

import json
from collections.abc import Callable
from typing import Protocol, TypeVar

from fsio import errors
from fsio.errors import AbortedError, Error, InvalidArgumentError

T = TypeVar("T")

_DONE, _FAILED = b"+", b"-"


class Group(Protocol):
    """A way for processes to talk. It must serve one save or restore at a time."""

    @property
    def rank(self) -> int:
        """This process's number, from 0."""

    @property
    def size(self) -> int:
        """The number of processes."""

    def all_gather(self, data: bytes, /) -> list[bytes]:
        """Returns what each rank passed, by rank. Raises if a rank is gone."""


class Team:
    """One operation's rounds on a group. A failure on any rank ends the round on all of them."""

    def __init__(self, group: Group | None) -> None:
        """Without a group, this process is the whole team."""
        if group is not None and not all(hasattr(group, n) for n in ("rank", "size", "all_gather")):
            raise InvalidArgumentError(
                "a group needs rank, size and all_gather; use checkpoint.TorchGroup() or JaxGroup()"
            )
        self._group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank, group.size)
        self.cut_off = False
        """Whether the group itself failed, so that the others may have gone on alone."""
        self._all_know_of_failure = False

    def gather(self, job: Callable[[], bytes]) -> list[bytes]:
        """Runs `job` on every rank and returns all the results. Rounds may nest."""
        if self._group is None:
            return [job()]
        try:
            message = _DONE + job()
        except BaseException as failure:
            if not self._all_know_of_failure and not self.cut_off:
                self._all_know_of_failure = True
                self._exchange(self._group, _FAILED + _encode(failure))
            raise
        messages = self._exchange(self._group, message)
        for rank, message in enumerate(messages):
            if message.startswith(_FAILED):
                self._all_know_of_failure = True
                raise _decode(message[1:], rank)
        return [message[1:] for message in messages]

    def each(self, job: Callable[[], T]) -> T:
        """Runs `job` on every rank, and returns this rank's result once all have one."""
        results: list[T] = []

        def run() -> bytes:
            results.append(job())
            return b""

        self.gather(run)
        return results[0]

    def lead(self, job: Callable[[], bytes | None]) -> bytes:
        """Runs `job` on rank 0 alone, and returns its result on every rank."""
        return self.gather(lambda: (job() or b"") if self.rank == 0 else b"")[0]

    def _exchange(self, group: Group, message: bytes) -> list[bytes]:
        self.cut_off = True
        try:
            messages = list(map(bytes, group.all_gather(message)))
        except Exception as failure:
            raise AbortedError(
                f"rank {self.rank} lost touch with its group: {failure}"
            ) from failure
        if len(messages) != self.size or messages[self.rank] != message:
            raise InvalidArgumentError(
                "the group's all_gather must give each rank's bytes, by rank"
            )
        self.cut_off = False
        return messages


def _encode(failure: BaseException) -> bytes:
    if not isinstance(failure, Error):
        failure = AbortedError(f"{type(failure).__name__}: {failure}")
    public = next(kind for kind in type(failure).__mro__ if kind.__module__ == errors.__name__)
    return json.dumps([public.__name__, failure.message, failure.uri]).encode()


def _decode(encoded: bytes, rank: int) -> Error:
    name, message, uri = json.loads(encoded)
    kind: type[Error] = getattr(errors, name)
    return kind(f"on rank {rank}: {message}", uri)
