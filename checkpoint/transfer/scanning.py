"""Visits every element of many tensors, on several threads and in bounded memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from fsio import parallel, store
from fsio.checkpoint.transfer.sources import Source
from fsio.progress import Meter, Progress

_MAX_IN_FLIGHT = 96 << 20  # Bytes of one checkpoint that all the threads hold together.
_LOCAL_JOB = 4 << 20  # Small enough to be still in the processor's cache when it is examined.
_STRING_COST = 64

_Stretch = tuple[str, int, int]


def scan(
    places: Sequence[str],
    sources: Mapping[str, Source],
    visit: Callable[[str, int, int], object],
    progress: Progress | None = None,
) -> None:
    """Calls `visit(name, start, stop)` for stretches that make up one pass over each source.

    `places` are where the visits read. A tied source must be listed once.
    """
    tuning = max(map(store.tuning, places), key=lambda tuning: tuning.concurrency)
    is_local = all(store.capabilities(place).local for place in places)
    job_size = _LOCAL_JOB if is_local else tuning.read_size
    meter = Meter(progress, sum(source.size for source in sources.values()))

    def work(stretches: list[_Stretch]) -> None:
        for stretch in stretches:
            visit(*stretch)
        meter.advance(sum((b - a) * sources[name].dtype.itemsize for name, a, b in stretches))

    workers = min(tuning.concurrency, _MAX_IN_FLIGHT // job_size)
    parallel.for_each(work, list(_jobs(sources, job_size)), workers)


def _jobs(sources: Mapping[str, Source], job_size: int) -> Iterator[list[_Stretch]]:
    job: list[_Stretch] = []
    size = 0
    for name, source in sources.items():
        count, itemsize = math.prod(source.shape), source.dtype.itemsize
        step = job_size // itemsize if itemsize else max(count, 1)
        for start in range(0, count, step):
            stop = min(start + step, count)
            job.append((name, start, stop))
            size += (stop - start) * (itemsize or _STRING_COST)
            if size >= job_size:
                yield job
                job, size = [], 0
    yield job
