"""128-bit hashes of tensors, strong enough to stand for their values."""

import math
import os
from collections.abc import Iterable, Mapping

from fsio import parallel
from fsio.checkpoint.formats.common import strings
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.checksums import Tally
from fsio.checkpoint.transfer.sources import Source
from fsio.plugin import MIB

SIZE = 16

_STRETCH = 4 * MIB  # Stored hashes depend on it.
_MOST_THREADS = 8


def fingerprints(
    sources: Iterable[Source], tallies: Mapping[Source, Tally] = {}
) -> dict[Source, bytes]:
    """Hashes each source's dtype, shape and bits, whatever its layout, and feeds its tally."""
    from xxhash import xxh3_128

    hashed: dict[Source, dict[int, bytes]] = {source: {} for source in sources}

    def hash_stretch(stretch: tuple[Source, int, int]) -> None:
        source, start, stop = stretch
        elements = source.read(start, stop)
        itemsize = source.dtype.itemsize
        data = memory.flat_bytes(elements) if itemsize else strings.encode_strings(elements)[0]
        hashed[source][start] = xxh3_128(data).digest()
        if source in tallies:
            tallies[source].add(start * itemsize, memoryview(data))

    def total(source: Source) -> bytes:
        digests = [digest for _, digest in sorted(hashed[source].items())]
        return xxh3_128(b"".join([f"{source.dtype}{source.shape}".encode(), *digests])).digest()

    stretches = [(source, *bounds) for source in hashed for bounds in _stretches(source)]
    size = sum(source.size for source in hashed)
    threads = min(_MOST_THREADS, os.cpu_count() or 1, size // _STRETCH)
    parallel.for_each(hash_stretch, stretches, threads)
    return {source: total(source) for source in hashed}


def _stretches(source: Source) -> list[tuple[int, int]]:
    count, step = math.prod(source.shape), _STRETCH // (source.dtype.itemsize or 1)
    return [(start, min(start + step, count)) for start in range(0, count, step)]
