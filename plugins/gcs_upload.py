"""Parallel uploads to GCS: each part is an object beside the file, and compose joins them."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from awscrt.checksums import combine_crc32c

from fsio import parallel, retry
from fsio.errors import Error, NotFoundError
from fsio.plugin import TEMPORARY, Bytes, Upload, WriteOptions
from fsio.plugins.bucket_client import Key, crc32c, groups

if TYPE_CHECKING:
    from fsio.plugins.gcs_client import GCSClient

_COMPOSE_LIMIT = 32
_REQUESTS_IN_FLIGHT = 16


class _Piece(NamedTuple):
    """An object that holds a stretch of the file."""

    name: str
    size: int
    crc: int


class ComposedUpload(Upload):
    """Joins its parts in a tree, each node of which GCS checks against the bytes that were sent."""

    def __init__(self, client: "GCSClient", key: Key, options: WriteOptions) -> None:
        self._client = client
        self._key = key
        self._options = options
        self._stem = f"{key.name}{TEMPORARY}{os.urandom(8).hex()}"
        self._parts: dict[int, _Piece] = {}
        self._scratch: set[str] = set()

    def write(self, index: int, offset: int, data: Sequence[Bytes]) -> None:
        part = _Piece(f"{self._stem}-{index}", sum(map(len, data)), crc32c(data))
        if part.size:
            self._scratch.add(part.name)
            self._client.put_part(Key(self._key.bucket, part.name), data, part.crc)
            self._parts[index] = part

    def commit(self) -> None:
        pieces = [self._parts[index] for index in sorted(self._parts)]
        if not pieces:
            self._client.put(self._key, [], self._options)
            return
        while len(pieces) > _COMPOSE_LIMIT:
            pieces = self._next_level(pieces)
        self._compose(self._key.name, pieces, self._options)
        with parallel.uncancellable(), contextlib.suppress(Error):  # The file itself is safe.
            self._clear(self._delete)

    def abort(self) -> None:
        self._clear(retry.hurried()(self._delete))

    def _clear(self, delete: Callable[[set[str]], None]) -> None:
        batches = groups(sorted(self._scratch), self._client.delete_limit)
        parallel.for_each(delete, list(map(set, batches)), _REQUESTS_IN_FLIGHT)

    def _delete(self, names: set[str]) -> None:
        def attempt() -> None:
            failures = self._client.delete(self._key.bucket, sorted(names & self._scratch))
            left = {name: e for name, e in failures.items() if not isinstance(e, NotFoundError)}
            self._scratch.difference_update(names - left.keys())
            for error in left.values():
                raise error

        self._client.retrying(attempt)

    def _next_level(self, pieces: Sequence[_Piece]) -> list[_Piece]:
        joins = {f"{group[0].name}+": group for group in groups(pieces, _COMPOSE_LIMIT)}
        self._scratch.update(joins)
        parallel.for_each(
            lambda name: self._compose(name, joins[name], WriteOptions(token=self._options.token)),
            list(joins),
            _REQUESTS_IN_FLIGHT,
        )
        return [_joined(name, group) for name, group in joins.items()]

    def _compose(self, name: str, pieces: Sequence[_Piece], options: WriteOptions) -> None:
        sources, crc = [piece.name for piece in pieces], _joined(name, pieces).crc
        self._client.compose(Key(self._key.bucket, name), sources, crc, options)


def _joined(name: str, pieces: Sequence[_Piece]) -> _Piece:
    crc = 0
    for piece in pieces:
        crc = combine_crc32c(crc, piece.crc, piece.size)
    return _Piece(name, sum(piece.size for piece in pieces), crc)
