"""Visits every element of many tensors, on several threads and in bounded memory."""

import math
from collections.abc import Callable, Iterator, Mapping

from fsio import parallel, store
from fsio.checkpoint.transfer import Meter, Progress
from fsio.checkpoint.transfer.sources import Source
from fsio.errors import DataLossError


def scan(
    uri: str,
    sources: Mapping[str, Source],
    visit: Callable[[str, int, int], object],
    progress: Progress | None = None,
) -> dict[str, DataLossError]:
    """Calls `visit(name, start, stop)` for stretches that make up one pass over each source.

    A tied source must be listed once. Returns the damage that visits raised, by name, having gone
    on to the rest.
    """
    tuning = store.tuning(uri)
    meter = Meter(progress, sum(source.size for source in sources.values()))
    damage: dict[str, DataLossError] = {}

    def work(stretches: list[tuple[str, int, int]]) -> None:
        for name, start, stop in stretches:
            try:
                visit(name, start, stop)
            except DataLossError as error:
                damage.setdefault(name, error.with_traceback(None))
        meter.advance(sum((b - a) * sources[name].dtype.itemsize for name, a, b in stretches))

    parallel.for_each(work, list(_jobs(sources, tuning.read_size)), tuning.concurrency)
    return damage


def _jobs(sources: Mapping[str, Source], job_size: int) -> Iterator[list[tuple[str, int, int]]]:
    job: list[tuple[str, int, int]] = []
    size = 0
    for name, source in sources.items():
        count, itemsize = math.prod(source.shape), source.dtype.itemsize
        step = job_size // itemsize if itemsize else max(count, 1)
        for start in range(0, count, step):
            stop = min(start + step, count)
            job.append((name, start, stop))
            size += (stop - start) * (itemsize or 64)
            if size >= job_size:
                yield job
                job, size = [], 0
    yield job
