"""The requests of a bucket plugin, as the JSON API of GCS spells them."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple
from urllib.parse import quote

from awscrt.checksums import combine_crc32c

from fsio import parallel
from fsio.counters import Name
from fsio.errors import Error, InternalError, NotFoundError, UnavailableError
from fsio.plugin import TEMPORARY, Bytes, Stat, Upload, WriteOptions
from fsio.plugins.bucket_client import TOKEN, Client, Head, Key, Page, crc32c, encode_crc, groups
from fsio.plugins.gcs_session import GCSSession, Query, Resource, resource
from fsio.plugins.transport import Reply

_COMPOSE_LIMIT = 32
_REQUESTS_IN_FLIGHT = 16
_BINARY = "application/octet-stream"
_LISTED = "kind,nextPageToken,prefixes,items(name,size,updated,generation)"
_KEPT_BY_COPY = (
    "cacheControl",
    "contentDisposition",
    "contentEncoding",
    "contentLanguage",
    "contentType",
)


class GCSClient(Client):
    """The requests of GCS. Emulators ignore conditions, so there they are also checked first."""

    delete_limit = 100
    version_header = "X-Goog-Generation"

    def __init__(self, session: GCSSession, count: Callable[[Name], None]) -> None:
        super().__init__(count)
        self.session = session

    def head(self, key: Key) -> Head:
        found = self.session.call("GET", _path(key), {})
        return Head(_stat(found), (found.get("metadata") or {}).get(TOKEN))

    def page(self, prefix: Key, shallow: bool, cursor: str | None, limit: int) -> Page:
        query = {
            "prefix": prefix.name,
            "delimiter": "/" if shallow else None,
            "pageToken": cursor,
            "maxResults": limit,
            "fields": _LISTED,
        }
        found = self.session.call("GET", f"/storage/v1/b/{prefix.bucket}/o", query)
        objects = [(item["name"], _stat(item)) for item in found.get("items") or ()]
        return Page(objects, found.get("prefixes") or [], found.get("nextPageToken"))

    def get(self, key: Key, byte_range: str, version: str | None) -> Reply:
        # Unless gzip is accepted, an object stored that way is expanded and the range is ignored.
        headers = {"Range": byte_range, "Accept-Encoding": "gzip"}
        query = {"alt": "media", "generation": version}
        return self.session.request("GET", "/download" + _path(key), query, headers)

    def put(self, key: Key, data: Sequence[Bytes], options: WriteOptions) -> None:
        labels = {"name": key.name, **_labels(options.token, crc32c(data))}
        boundary = os.urandom(16).hex()
        opening = (
            f"--{boundary}\r\nContent-Type: application/json\r\n\r\n{json.dumps(labels)}\r\n"
            f"--{boundary}\r\nContent-Type: {_BINARY}\r\n\r\n"
        )
        body = [opening.encode(), *data, f"\r\n--{boundary}--".encode()]
        headers = {"Content-Type": f"multipart/related; boundary={boundary}"}
        query = {"uploadType": "multipart", **_conditions(options)}
        self.finish(key, options, lambda: self.insert(key, query, headers, body))

    def upload(self, key: Key, options: WriteOptions) -> Upload:
        return _ComposedUpload(self, key, options)

    def copy(self, source: Key, target: Key, options: WriteOptions) -> None:
        found = self.session.call("GET", _path(source), {})
        labels = {name: found[name] for name in _KEPT_BY_COPY if found.get(name)}
        labels["metadata"] = (found.get("metadata") or {}) | {TOKEN: options.token}
        path = f"{_path(source)}/rewriteTo{_path(target).removeprefix('/storage/v1')}"
        query = {
            "sourceGeneration": _stat(found).version,
            "destinationKmsKeyName": self.session.kms_key_name,
            **_conditions(options),
        }

        def step() -> Resource:
            return self.session.call("POST", path, query, labels)

        def rewrite() -> None:
            while not (progress := self.retrying(step))["done"]:
                query["rewriteToken"] = progress["rewriteToken"]

        self.finish(target, options, rewrite)

    def delete(self, bucket: str, names: Sequence[str]) -> dict[str, Error]:
        if len(names) == 1:
            return self.delete_singly(
                bucket, names, lambda key: self.session.request("DELETE", _path(key), {}, {}).read()
            )
        targets = [self.session.target(_path(Key(bucket, name)), {}) for name in names]
        answers = self._batch([f"DELETE {target} HTTP/1.1" for target in targets])
        return {
            name: self.session.error(status, body)
            for name, (status, body) in zip(names, answers, strict=True)
            if status >= 300
        }

    def insert(
        self, key: Key, query: Query, headers: dict[str, str], body: Sequence[Bytes]
    ) -> Resource:
        """Sends one object."""
        path = f"/upload/storage/v1/b/{key.bucket}/o"
        query = {"name": key.name, "kmsKeyName": self.session.kms_key_name, **query}
        return resource(self.session.request("POST", path, query, headers, body))

    def finish(self, key: Key, options: WriteOptions, write: Callable[[], object]) -> None:
        """Makes the request that makes an object appear."""
        self.publish(key, options, write, look_first=self.session.emulated)

    def _batch(self, calls: Sequence[str]) -> list[tuple[int, bytes]]:
        """Makes `calls` in one request, and returns the status and body of each."""
        boundary = os.urandom(16).hex()
        opening = f"--{boundary}\r\nContent-Type: application/http\r\nContent-ID: "
        parts = [
            f"{opening}<{index}>\r\n\r\n{call}\r\n\r\n\r\n" for index, call in enumerate(calls)
        ]
        body = "".join([*parts, f"--{boundary}--"]).encode()
        headers = {"Content-Type": f"multipart/mixed; boundary={boundary}"}
        reply = self.session.request("POST", "/batch/storage/v1", {}, headers, [body])
        return _batch_answers(reply.read(), reply.headers.get_boundary(""), len(calls))


class _Piece(NamedTuple):
    """A temporary object that holds a stretch of the file."""

    name: str
    size: int
    crc: int


class _ComposedUpload(Upload):
    """Each part is an object beside the file. `commit` joins them, 32 at a time."""

    def __init__(self, client: GCSClient, key: Key, options: WriteOptions) -> None:
        self._client = client
        self._key = key
        self._options = options
        self._stem = f"{key.name}{TEMPORARY}{os.urandom(8).hex()}"
        self._parts: dict[int, _Piece] = {}
        self._scratch: set[str] = set()

    def write(self, index: int, offset: int, data: Sequence[Bytes]) -> None:
        part = _Piece(f"{self._stem}-{index}", sum(map(len, data)), crc32c(data))
        if not part.size:
            return
        self._scratch.add(part.name)
        headers = {"Content-Type": _BINARY, "X-Goog-Hash": f"crc32c={encode_crc(part.crc)}"}
        key = Key(self._key.bucket, part.name)
        stored = self._client.insert(key, {"uploadType": "media"}, headers, data)
        if stored.get("crc32c") != encode_crc(part.crc):
            raise UnavailableError("a part was damaged on its way to GCS")
        self._parts[index] = part

    def commit(self) -> None:
        pieces = [self._parts[index] for index in sorted(self._parts)]
        if not pieces:
            self._client.put(self._key, [], self._options)
            return
        while len(pieces) > _COMPOSE_LIMIT:
            pieces = self._join_groups(pieces)
        conditions = _conditions(self._options)
        self._client.finish(
            self._key, self._options, lambda: self._compose(self._key.name, pieces, conditions)
        )
        with parallel.uncancellable(), contextlib.suppress(Error):  # The file itself is safe.
            self._client.retrying(self.abort)

    def abort(self) -> None:
        def delete(names: Sequence[str]) -> None:
            failures = self._client.retrying(lambda: self._client.delete(self._key.bucket, names))
            left = {name: e for name, e in failures.items() if not isinstance(e, NotFoundError)}
            self._scratch.difference_update(set(names) - left.keys())
            for error in left.values():
                raise error

        batches = groups(sorted(self._scratch), self._client.delete_limit)
        parallel.for_each(delete, batches, _REQUESTS_IN_FLIGHT)

    def _join_groups(self, pieces: Sequence[_Piece]) -> list[_Piece]:
        """Builds one level of the tree."""
        joins = {f"{group[0].name}+": group for group in groups(pieces, _COMPOSE_LIMIT)}
        self._scratch.update(joins)

        def join(name: str) -> None:
            self._client.retrying(lambda: self._compose(name, joins[name], {}))

        parallel.for_each(join, list(joins), _REQUESTS_IN_FLIGHT)
        return [_joined(name, group) for name, group in joins.items()]

    def _compose(self, name: str, pieces: Sequence[_Piece], conditions: Query) -> None:
        """GCS refuses the result unless it has the checksum of all the bytes that were sent."""
        session = self._client.session
        body = {
            "sourceObjects": [{"name": piece.name} for piece in pieces],
            "destination": _labels(self._options.token, _joined(name, pieces).crc),
        }
        query = {"kmsKeyName": session.kms_key_name, **conditions}
        session.call("POST", _path(Key(self._key.bucket, name)) + "/compose", query, body)


def _joined(name: str, pieces: Sequence[_Piece]) -> _Piece:
    crc = 0
    for piece in pieces:
        crc = combine_crc32c(crc, piece.crc, piece.size)
    return _Piece(name, sum(piece.size for piece in pieces), crc)


def _batch_answers(body: bytes, boundary: str, count: int) -> list[tuple[int, bytes]]:
    """Splits a batch's reply. Its parts are matched by `Content-ID`, or else by their order."""
    answers = {}
    for place, part in enumerate(body.split(f"--{boundary}".encode())[1:-1]):
        named = re.search(rb"(?im)^Content-ID: *<response-(\d{1,9})>", part)
        answer = re.search(rb"(?ms)^HTTP/1\.1 (\d{3})(?:.*?\r?\n\r?\n(.*))?", part)
        if answer:
            answers[int(named[1]) if named else place] = int(answer[1]), (answer[2] or b"").strip()
    if answers.keys() != set(range(count)):
        raise UnavailableError("the reply to a batch does not answer every call")
    return [answers[index] for index in range(count)]


def _path(key: Key) -> str:
    return f"/storage/v1/b/{key.bucket}/o/{quote(key.name, safe='')}"


def _labels(token: str, crc: int) -> Resource:
    return {"contentType": _BINARY, "crc32c": encode_crc(crc), "metadata": {TOKEN: token}}


def _conditions(options: WriteOptions) -> dict[str, str | None]:
    return {"ifGenerationMatch": "0" if options.create_only else options.if_version}


def _stat(item: Resource) -> Stat:
    try:
        milliseconds = round(datetime.fromisoformat(item["updated"]).timestamp() * 1000)
        return Stat(int(item["size"]), False, milliseconds * 10**6, str(item["generation"]))
    except (KeyError, TypeError, ValueError):
        raise InternalError(
            "the reply does not describe a GCS object; check the endpoint"
        ) from None
