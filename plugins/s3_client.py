"""The requests of a bucket plugin, as S3 spells them."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import datetime

from fsio import parallel
from fsio.counters import Name
from fsio.errors import AbortedError, Error, InternalError, NotFoundError, UnimplementedError
from fsio.plugin import MIB, Bytes, Stat, Upload, WriteOptions
from fsio.plugins.bucket_client import TOKEN, Client, Head, Key, Page
from fsio.plugins.s3_session import Fields, S3Session
from fsio.plugins.transport import Reply

_MAX_PARTS = 10_000
_COPY_PART = 128 * MIB
_COPIES_IN_FLIGHT = 16
_KEPT_BY_COPY = (
    "CacheControl",
    "ContentDisposition",
    "ContentEncoding",
    "ContentLanguage",
    "ContentType",
    "Metadata",
)


class S3Client(Client):
    """S3's requests.

    Other stores ignore some conditions (MinIO on a copy, and `If-Match` on a missing key), so away
    from Amazon those are also checked beforehand.
    """

    delete_limit = 1000
    version_header = "ETag"

    def __init__(self, session: S3Session, count: Callable[[Name], None]) -> None:
        super().__init__(count)
        self.session = session

    def call(self, operation: str, key: Key, **parameters: object) -> Fields:
        """Runs an operation on one object."""
        return self.session.call(operation, Bucket=key.bucket, Key=key.name, **parameters)

    def head(self, key: Key) -> Head:
        found = self.call("head_object", key)
        metadata = {name.lower(): value for name, value in found.get("Metadata", {}).items()}
        return Head(_stat(found, "ContentLength"), metadata.get(TOKEN))

    def page(self, prefix: Key, shallow: bool, cursor: str | None, limit: int) -> Page:
        query = {"Delimiter": "/" if shallow else None, "ContinuationToken": cursor}
        found = self.session.call(
            "list_objects_v2",
            Bucket=prefix.bucket,
            Prefix=prefix.name,
            MaxKeys=limit,
            **{name: value for name, value in query.items() if value},
        )
        cursor = found.get("NextContinuationToken")
        if found.get("IsTruncated", True) and not cursor:
            raise InternalError("the reply is not a whole S3 listing; check the endpoint")
        return Page(
            [(item["Key"], _stat(item, "Size")) for item in found.get("Contents", ())],
            [item["Prefix"] for item in found.get("CommonPrefixes", ())],
            cursor if found.get("IsTruncated", True) else None,
        )

    def get(self, key: Key, byte_range: str, version: str | None) -> Reply:
        pin = {"IfMatch": version} if version else {}
        reply: Reply = self.call("get_object", key, Range=byte_range, **pin)["Reply"]
        return reply

    def put(self, key: Key, data: Sequence[Bytes], options: WriteOptions) -> None:
        fields = self.session.payload(data) | self.labels(options) | _conditions(options)
        self.finish("put_object", key, options, fields)

    def upload(self, key: Key, options: WriteOptions) -> Upload:
        return _MultipartUpload(self, key, options, self.labels(options))

    def copy(self, source: Key, target: Key, options: WriteOptions) -> None:
        found = self.call("head_object", source)
        labels = self.labels(options, found)
        origin = {
            "CopySource": {"Bucket": source.bucket, "Key": source.name},
            "CopySourceIfMatch": found["ETag"],
        }
        if found["ContentLength"] > 2 * _COPY_PART:
            _MultipartUpload(self, target, options, labels).copy(origin, found["ContentLength"])
        else:
            fields = origin | labels | _conditions(options) | {"MetadataDirective": "REPLACE"}
            self.finish("copy_object", target, options, fields)

    def delete(self, bucket: str, names: Sequence[str]) -> dict[str, Error]:
        # A batch is XML, which cannot hold most control characters.
        if len(names) > 1 and all(map(str.isprintable, names)):
            with contextlib.suppress(UnimplementedError):
                batch = {"Objects": [{"Key": name} for name in names], "Quiet": True}
                result = self.session.call("delete_objects", Bucket=bucket, Delete=batch)
                return {e["Key"]: self.session.error(200, e) for e in result.get("Errors", ())}
        return self.delete_singly(bucket, names, lambda key: self.call("delete_object", key))

    def labels(self, options: WriteOptions, copied: Fields | None = None) -> Fields:
        """Returns a new object's metadata: its source's, the user's, and the write's token."""
        known = (copied or {}) | self.session.extras("put_object")
        labels = {name: known[name] for name in _KEPT_BY_COPY if known.get(name)}
        metadata = {name.lower(): value for name, value in labels.get("Metadata", {}).items()}
        return labels | {"Metadata": metadata | {TOKEN: options.token}}

    def finish(self, operation: str, key: Key, options: WriteOptions, fields: Fields) -> None:
        """Runs the operation that makes an object appear."""
        doubtful = operation == "copy_object" or options.if_version is not None
        look_first = doubtful and not self.session.is_amazon
        self.publish(key, options, lambda: self.call(operation, key, **fields), look_first)


class _MultipartUpload(Upload):
    """Begins at the service with its first part."""

    def __init__(self, client: S3Client, key: Key, options: WriteOptions, labels: Fields) -> None:
        self._client = client
        self._key = key
        self._options = options
        self._labels = labels
        self._parts: dict[int, Fields] = {}
        self._id: str | None = None
        self._unanswered_starts = 0
        self._lock = threading.Lock()

    def write(self, index: int, offset: int, data: Sequence[Bytes]) -> None:
        payload = self._client.session.payload(data)
        result = self._client.call("upload_part", self._key, **self._address(index), **payload)
        self._record(index, result["ETag"], payload.get("ChecksumCRC32C"))

    def copy(self, origin: Fields, size: int) -> None:
        """Makes the whole object from another one."""
        step = max(_COPY_PART, -(-size // _MAX_PARTS))

        def copy_part(start: int) -> None:
            span = f"bytes={start}-{min(start + step, size) - 1}"
            fields = self._address(start // step, checked=False) | origin
            result = self._client.call(
                "upload_part_copy", self._key, CopySourceRange=span, **fields
            )
            self._record(start // step, result["CopyPartResult"]["ETag"], None)

        try:
            parallel.for_each(
                lambda start: self._client.retrying(lambda: copy_part(start)),
                range(0, size, step),
                _COPIES_IN_FLIGHT,
            )
            self._client.retrying(self.commit)
        except BaseException:
            with parallel.uncancellable(), contextlib.suppress(Error):
                self._client.retrying(self.abort)
            raise

    def commit(self) -> None:
        if not self._parts:
            self._client.put(self._key, [], self._options)
            return
        parts = [self._parts[index] for index in sorted(self._parts)]
        fields = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}}
        fields |= _conditions(self._options)
        self._client.finish("complete_multipart_upload", self._key, self._options, fields)
        self._id = None
        with contextlib.suppress(Error):
            self._client.retrying(self._abort_strays)

    def abort(self) -> None:
        if self._id:
            self._abort(self._id)
            self._id = None
        self._abort_strays()

    def _address(self, index: int, checked: bool = True) -> Fields:
        with self._lock:
            if self._id is None:
                self._unanswered_starts += 1
                checked &= self._client.session.checksums
                fields = self._labels | ({"ChecksumAlgorithm": "CRC32C"} if checked else {})
                with parallel.uncancellable():  # Only its reply tells how to abort it.
                    started = self._client.call("create_multipart_upload", self._key, **fields)
                self._id = started["UploadId"]
                self._unanswered_starts -= 1
        return {"UploadId": self._id, "PartNumber": index + 1}

    def _record(self, index: int, etag: str, crc: str | None) -> None:
        checksum = {"ChecksumCRC32C": crc} if crc else {}
        self._parts[index] = {"PartNumber": index + 1, "ETag": etag, **checksum}

    def _abort(self, upload_id: str) -> None:
        with contextlib.suppress(AbortedError, NotFoundError):
            self._client.call("abort_multipart_upload", self._key, UploadId=upload_id)

    def _abort_strays(self) -> None:
        """Aborts what a start that lost its reply left behind: uploads to this key with no part."""
        if not self._unanswered_starts:
            return
        bucket, name = self._key
        found = self._client.session.call("list_multipart_uploads", Bucket=bucket, Prefix=name)
        for upload_id in [up["UploadId"] for up in found.get("Uploads", ()) if up["Key"] == name]:
            if not self._client.call("list_parts", self._key, UploadId=upload_id).get("Parts"):
                self._abort(upload_id)
        self._unanswered_starts = 0


def _conditions(options: WriteOptions) -> Fields:
    if options.create_only:
        return {"IfNoneMatch": "*"}
    return {} if options.if_version is None else {"IfMatch": options.if_version}


def _stat(fields: Fields, size: str) -> Stat:
    if size not in fields or "ETag" not in fields:
        raise InternalError("the reply does not describe an S3 object; check the endpoint")
    modified: datetime | None = fields.get("LastModified")
    seconds = int(modified.timestamp()) if modified else 0
    return Stat(fields[size], mtime_ns=seconds * 10**9, version=fields["ETag"])
