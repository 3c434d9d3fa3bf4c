"""Arranges a replay's calls in stages, each of which has a lane of calls for every thread.

Kernels say which of their calls go in which lane, and elementwise calls are cut here, which
changes no bit. Threads meet only between stages, so a stage lasts until one lane needs memory
that another has used.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fsio.runtime.core import calls, threads
from fsio.runtime.core.threads import Job

_WORK_PER_BYTE = 2
_LEAST_BYTES = 64 << 10
"""A smaller elementwise call may continue a stage, but begins none."""
_MOST_RANGES = 128


class Call(NamedTuple):
    """`function(*arguments, out=out)`. A recording has a `View` for each array that varies."""

    function: Callable[..., Any]
    arguments: Sequence[Any]
    out: Any
    lane: int | None = None


class Elementwise(partial[Any]):
    """An elementwise kernel as a call's function. Its `out` is a list of one array."""


Lanes = list[list[Call]]
Ranges = set[tuple[int, int, bool]]
"""The first and last addresses of some arrays, and whether each is written."""


def join(*shared: Any, out: object) -> None:
    """The function of the call that ends a kernel's lanes."""


def is_elementwise(function: object) -> bool:
    """Returns whether a function is a plain ufunc, or as good as one."""
    return function is np.ndarray.clip or (
        isinstance(function, np.ufunc) and not function.signature
    )


def leaves(item: Any, kind: type) -> Iterator[Any]:
    """Yields all of one kind in nested lists and tuples."""
    if isinstance(item, kind):
        yield item
    elif isinstance(item, list | tuple):
        for part in item:
            yield from leaves(part, kind)


def schedule(recorded: Iterable[Call]) -> list[Job]:
    """Returns jobs that, done in turn, have the effect of the calls."""
    jobs: list[Job] = []
    stage = None
    for whole, lanes in _units(recorded):
        if stage and stage.take(whole, lanes or _cut(whole[0], len(stage.lanes))):
            continue
        jobs += stage.jobs() if stage else ()
        stage = None
        if not lanes and (work := _work(whole[0])) >= _WORK_PER_BYTE * _LEAST_BYTES:
            lanes = _cut(whole[0], threads.count_for(16 * work))  # More such calls tend to follow.
        if lanes:
            stage = _Stage(len(lanes))
            stage.take(whole, lanes)
        else:
            jobs.append(_bound(whole[0]))
    return jobs + (stage.jobs() if stage else [])


def _units(recorded: Iterable[Call]) -> Iterator[tuple[list[Call], Lanes]]:
    """Yields each lone call, and each kernel's calls together with their lanes."""
    for is_lone, members in groupby(recorded, lambda call: call.lane is None):
        whole = list(members)
        if is_lone:
            yield from (([call], []) for call in whole if call.function is not join)
        else:
            yield whole, [list(lane) for _, lane in groupby(whole, lambda call: call.lane)]


def _work(call: Call) -> int:
    return _WORK_PER_BYTE * sum(out.nbytes for out in leaves(call.out, np.ndarray))


def _cut(call: Call, count: int) -> Lanes:
    """Returns a call as `count` calls on parts of its outermost axis, or none if it cannot be."""
    function, arguments, out, _ = call
    along_rows, is_kernel = isinstance(function, calls.AlongRows), isinstance(function, Elementwise)
    if not (along_rows or is_kernel or is_elementwise(function) or function is calls.assign):
        return []
    (result,) = leaves(out, np.ndarray)
    axes = [axis for axis in range(-result.ndim, -along_rows) if result.shape[axis] > 1]
    axis = max(axes, key=lambda axis: abs(result.strides[axis]), default=0)
    if not axes or not 1 < count <= result.shape[axis]:
        return []

    def part(x: Any, share: slice) -> Any:
        if np.ndim(x) < -axis or x.shape[axis] == 1:
            return x
        return x[(..., share, *[slice(None)] * (-axis - 1))]

    lanes = []
    for share in threads.shares(result.shape[axis], count):
        own = part(result, share)
        lanes.append(
            [Call(function, [part(x, share) for x in arguments], [own] if is_kernel else own)]
        )
    return [] if _clash(*[[_ranges(lane) for lane in lanes]] * 2) else lanes


def _ranges(lane: list[Call]) -> Ranges:
    return {
        (*byte_bounds(array), is_written)
        for call in lane
        for is_written, item in ((False, call.arguments), (True, call.out))
        for array in leaves(item, np.ndarray)
        if array.size
    }


def _clash(first: list[Ranges], second: list[Ranges]) -> bool:
    """Returns whether a lane of either may write what another lane of the other uses."""
    return any(
        (writes or other_writes) and start < other_stop and other_start < stop
        for lane, ranges in enumerate(first)
        for other_lane, others in enumerate(second)
        if lane != other_lane
        for start, stop, writes in ranges
        for other_start, other_stop, other_writes in others
    )


class _Stage:
    def __init__(self, count: int) -> None:
        self.lanes: Lanes = [[] for _ in range(count)]
        self._ranges: list[Ranges] = [set() for _ in range(count)]
        self._whole: list[Call] = []

    def take(self, whole: list[Call], lanes: Lanes) -> bool:
        """Adds calls to the lanes, if no thread need wait for another first."""
        if len(lanes) != len(self.lanes) or sum(map(len, self._ranges)) > _MOST_RANGES:
            return False
        ranges = list(map(_ranges, lanes))
        if _clash(self._ranges, ranges):
            return False
        self._whole += whole
        for index, lane in enumerate(lanes):
            self.lanes[index] += lane
            self._ranges[index] |= ranges[index]
        return True

    def jobs(self) -> list[Job]:
        """Returns the stage as jobs. BLAS is held where the kernels held it, for the same bits."""
        from_kernel = any(call.lane is not None for call in self._whole)
        if not from_kernel and threads.count_for(sum(map(_work, self._whole))) == 1:
            return list(map(_bound, self._whole))
        lanes = [partial(_in_turn, list(map(_bound, lane))) for lane in self.lanes]
        return [*[threads.hold_blas] * from_kernel, partial(threads.run, lanes)]


def _in_turn(jobs: list[Job]) -> None:
    for job in jobs:
        job()


def _bound(call: Call) -> Job:
    function, arguments, out, _ = call
    if function is calls.assign:
        return partial(out.__setitem__, ..., *arguments)
    if isinstance(function, np.ufunc) and function not in (np.maximum, np.minimum):
        return partial(function, *arguments, out)  # Quicker than a keyword, where it is allowed.
    return partial(function, *arguments, out=out)
