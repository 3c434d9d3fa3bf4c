"""Holds whole files against the SHA-256 that their store publishes."""

from collections.abc import Iterable

from fsio import store
from fsio.buffers import allocate
from fsio.progress import Meter
from fsio.reading import open_random_access

_AT_ONCE = 64 << 20


def published(files: Iterable[str]) -> dict[str, str]:
    """Returns the hash of each of those files that has one."""
    stats = {uri: store.stat(uri) for uri in files if store.capabilities(uri).hashes}
    return {uri: stat.sha256 for uri, stat in stats.items() if stat.sha256}


def sha256(uri: str, meter: Meter) -> str:
    """Reads a file in bounded memory, and returns its hash in hexadecimal."""
    import hashlib

    digest = hashlib.sha256()
    with open_random_access(uri) as file:
        buffer = allocate(min(file.size, _AT_ONCE))
        for offset in range(0, file.size, _AT_ONCE):
            piece = buffer[: file.fill(offset, buffer)]
            digest.update(piece)
            meter.advance(len(piece))
    return digest.hexdigest()
