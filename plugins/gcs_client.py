"""The requests of a bucket plugin, as the JSON API of GCS spells them."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Sequence
from datetime import datetime
from urllib.parse import quote

from fsio.counters import Name
from fsio.errors import (
    AbortedError,
    Error,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
    UnimplementedError,
    UnknownError,
)
from fsio.plugin import Bytes, Stat, Upload, WriteOptions
from fsio.plugins import gcs_batch
from fsio.plugins.bucket_client import TOKEN, Client, Head, Key, Page, crc32c, encode_crc
from fsio.plugins.gcs_folders import GCSFolders
from fsio.plugins.gcs_session import GCSSession, Query, Resource, resource
from fsio.plugins.gcs_upload import ComposedUpload
from fsio.plugins.transport import Reply

_BINARY = "application/octet-stream"
_LISTED = "kind,nextPageToken,prefixes,items(name,size,updated,generation)"
_REFUSED = (InvalidArgumentError, PermissionDeniedError, UnimplementedError)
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
        self._session = session
        self._takes_batches = self._compose_deletes = True
        self.folders = GCSFolders(session, self.retrying)

    def head(self, key: Key) -> Head:
        found = self._session.call("GET", _path(key), {})
        return Head(_stat(found), (found.get("metadata") or {}).get(TOKEN))

    def page(self, prefix: Key, shallow: bool, cursor: str | None, limit: int) -> Page:
        query = {
            "prefix": prefix.name,
            "delimiter": "/" if shallow else None,
            "includeFoldersAsPrefixes": "true" if shallow else None,
            "pageToken": cursor,
            "maxResults": limit,
            "fields": _LISTED,
        }
        found = self._session.call("GET", f"/storage/v1/b/{prefix.bucket}/o", query)
        objects = [(item["name"], _stat(item)) for item in found.get("items") or ()]
        return Page(objects, found.get("prefixes") or [], found.get("nextPageToken"))

    def get(self, key: Key, byte_range: str, version: str | None) -> Reply:
        # Unless gzip is accepted, an object stored that way is expanded and the range is ignored.
        headers = {"Range": byte_range, "Accept-Encoding": "gzip"}
        query = {"alt": "media", "generation": version}
        return self._session.request("GET", "/download" + _path(key), query, headers)

    def put(self, key: Key, data: Sequence[Bytes], options: WriteOptions) -> None:
        labels = {"name": key.name, **_labels(key, options.token, crc32c(data))}
        boundary = os.urandom(16).hex()
        opening = (
            f"--{boundary}\r\nContent-Type: application/json\r\n\r\n{json.dumps(labels)}\r\n"
            f"--{boundary}\r\nContent-Type: {labels['contentType']}\r\n\r\n"
        )
        body = [opening.encode(), *data, f"\r\n--{boundary}--".encode()]
        headers = {"Content-Type": f"multipart/related; boundary={boundary}"}
        query = {"uploadType": "multipart", **_conditions(options)}
        self._finish(key, options, lambda: self._insert(key, query, headers, body))

    def upload(self, key: Key, options: WriteOptions) -> Upload:
        return ComposedUpload(self, key, options)

    def copy(self, source: Key, target: Key, options: WriteOptions) -> None:
        found = self._session.call("GET", _path(source), {})
        labels = {name: found[name] for name in _KEPT_BY_COPY if found.get(name)}
        labels["metadata"] = (found.get("metadata") or {}) | {TOKEN: options.token}
        path = f"{_path(source)}/rewriteTo{_path(target).removeprefix('/storage/v1')}"
        query = {
            "sourceGeneration": _stat(found).version,
            "destinationKmsKeyName": self._session.kms_key_name,
            **_conditions(options),
        }

        def step() -> Resource:
            return self._session.call("POST", path, query, labels)

        def rewrite() -> None:
            while not (progress := self.retrying(step))["done"]:
                query["rewriteToken"] = progress["rewriteToken"]

        self._finish(target, options, rewrite)

    def delete(self, bucket: str, names: Sequence[str]) -> dict[str, Error]:
        if len(names) > 1 and self._takes_batches:
            with contextlib.suppress(NotFoundError, UnknownError, *_REFUSED):
                return self._delete_batch(bucket, names)
            self._takes_batches = False  # Gateways seldom pass them on.
        return self.delete_singly(
            bucket, names, lambda key: self._session.request("DELETE", _path(key), {}, {}).read()
        )

    def _delete_batch(self, bucket: str, names: Sequence[str]) -> dict[str, Error]:
        targets = [self._session.target(_path(Key(bucket, name)), {}) for name in names]
        answers = gcs_batch.call(
            self._session, [f"DELETE {target} HTTP/1.1\r\nContent-Length: 0" for target in targets]
        )
        return {
            name: self._session.error(status, body)
            for name, (status, body) in zip(names, answers, strict=True)
            if status >= 300
        }

    def put_part(self, key: Key, data: Sequence[Bytes], crc: int) -> None:
        """Writes a temporary object. It is checked twice, for emulators ignore the header."""
        headers = {"Content-Type": _BINARY, "X-Goog-Hash": f"crc32c={encode_crc(crc)}"}
        stored = self._insert(key, {"uploadType": "media"}, headers, data)
        if stored.get("crc32c") != encode_crc(crc):
            raise UnavailableError("a part was damaged on its way to GCS")

    def compose(self, key: Key, sources: Sequence[str], crc: int, options: WriteOptions) -> None:
        """Joins objects of one bucket. GCS refuses the result unless its CRC32C is `crc`.

        It is asked to delete the sources, for soft delete would keep and bill what we deleted.
        """
        body = {
            "sourceObjects": [{"name": name} for name in sources],
            "destination": _labels(key, options.token, crc),
        }
        query = {"kmsKeyName": self._session.kms_key_name, **_conditions(options)}

        join = functools.partial(self._session.call, "POST", _path(key) + "/compose", query)

        def request() -> None:
            try:
                if self._compose_deletes:
                    with contextlib.suppress(*_REFUSED):  # Deleting is a right of its own.
                        join(body | {"deleteSourceObjects": True})
                        return
                join(body)
                self._compose_deletes = False
            except NotFoundError:
                raise AbortedError("another writer removed the parts of this upload") from None

        self._finish(key, options, request)

    def _insert(
        self, key: Key, query: Query, headers: dict[str, str], body: Sequence[Bytes]
    ) -> Resource:
        path = f"/upload/storage/v1/b/{key.bucket}/o"
        query = {"name": key.name, "kmsKeyName": self._session.kms_key_name, **query}
        return resource(self._session.request("POST", path, query, headers, body))

    def _finish(self, key: Key, options: WriteOptions, write: Callable[[], object]) -> None:
        self.publish(key, options, write, look_first=self._session.emulated)


def _path(key: Key) -> str:
    return f"/storage/v1/b/{key.bucket}/o/{quote(key.name, safe='')}"


def _labels(key: Key, token: str, crc: int) -> Resource:
    kind = key.page_type or _BINARY
    return {"contentType": kind, "crc32c": encode_crc(crc), "metadata": {TOKEN: token}}


def _conditions(options: WriteOptions) -> dict[str, str | None]:
    return {"ifGenerationMatch": "0" if options.create_only else options.if_version}


def _stat(item: Resource) -> Stat:
    try:
        milliseconds = round(datetime.fromisoformat(item["updated"]).timestamp() * 1000)
        size = int(item.get("size", 0))  # Google's testbench leaves a 0 out.
        return Stat(size, False, milliseconds * 10**6, str(item["generation"]))
    except (KeyError, TypeError, ValueError):
        raise InternalError(
            "the reply does not describe a GCS object; check the endpoint"
        ) from None
