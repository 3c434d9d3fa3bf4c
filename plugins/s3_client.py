"""The requests of a bucket plugin, as S3 spells them."""

import contextlib
from collections.abc import Callable, Sequence
from datetime import datetime

from fsio.counters import Name
from fsio.errors import (
    Error,
    InternalError,
    InvalidArgumentError,
    UnavailableError,
    UnimplementedError,
)
from fsio.plugin import MIB, Bytes, Stat, Upload, WriteOptions
from fsio.plugins.bucket_client import TOKEN, Client, Head, Key, Page
from fsio.plugins.s3_session import Fields, S3Session
from fsio.plugins.s3_upload import MultipartUpload
from fsio.plugins.transport import Reply

_MAX_PARTS = 10_000
_COPY_PART = 128 * MIB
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
    from Amazon those are also checked beforehand. That check is all there is on a store that
    refuses conditions.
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
        return _head(self.call("head_object", key))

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
        return self.session.download(key, byte_range, version)

    def put(self, key: Key, data: Sequence[Bytes], options: WriteOptions) -> None:
        fields = self.session.payload(data) | self.labels(options)
        self.finish("put_object", key, options, fields)

    def upload(self, key: Key, options: WriteOptions) -> Upload:
        return MultipartUpload(self, key, options, self.labels(options))

    def copy(self, source: Key, target: Key, options: WriteOptions) -> None:
        found = self.call("head_object", source)
        labels = self.labels(options, found)
        head = _head(found)
        if head.stat.size > 2 * _COPY_PART:
            step = max(_COPY_PART, -(-head.stat.size // _MAX_PARTS))
            MultipartUpload(self, target, options, labels).copy(source, head, step)
        else:
            origin = {"Bucket": source.bucket, "Key": source.name}
            fields = labels | {"CopySource": origin, "MetadataDirective": "REPLACE"}
            self.finish("copy_object", target, options, fields)

    def delete(self, bucket: str, names: Sequence[str]) -> dict[str, Error]:
        # A batch is XML, which cannot hold most control characters.
        if len(names) > 1 and all(map(str.isprintable, names)):
            with contextlib.suppress(InvalidArgumentError, UnimplementedError):
                batch = {"Objects": [{"Key": name} for name in names], "Quiet": True}
                result = self.session.call("delete_objects", Bucket=bucket, Delete=batch)
                return {e["Key"]: self.session.error(200, e) for e in result.get("Errors", ())}
        return self.delete_singly(bucket, names, lambda key: self.call("delete_object", key))

    def labels(self, options: WriteOptions, copied: Fields | None = None) -> Fields:
        """Returns a new object's metadata: its source's, the user's, and the write's token."""
        known = (copied or {}) | self.session.extras("put_object")
        labels = {name: known[name] for name in _KEPT_BY_COPY if known.get(name)}
        return labels | {"Metadata": _metadata(labels) | {TOKEN: options.token}}

    def finish(self, operation: str, key: Key, options: WriteOptions, fields: Fields) -> None:
        """Runs the operation that makes an object appear."""
        doubtful = operation == "copy_object" or options.if_version is not None
        look_first = doubtful and not self.session.is_amazon

        def request(conditions: Fields) -> None:
            # S3 sends its 200 before it has finished, and the verdict after.
            result = self.call(operation, key, **fields, **conditions)
            if "ETag" not in result.get("CopyObjectResult", result):
                raise UnavailableError("the reply ended before it said that the write was done")

        try:
            self.publish(key, options, lambda: request(_conditions(options)), look_first)
        except UnimplementedError:
            if self.session.is_amazon or not _conditions(options):
                raise
            self.publish(key, options, lambda: request({}), look_first=True)


def _conditions(options: WriteOptions) -> Fields:
    if options.create_only:
        return {"IfNoneMatch": "*"}
    return {} if options.if_version is None else {"IfMatch": options.if_version}


def _metadata(fields: Fields) -> dict[str, str]:
    return {name.lower(): value for name, value in fields.get("Metadata", {}).items()}


def _head(fields: Fields) -> Head:
    return Head(_stat(fields, "ContentLength"), _metadata(fields).get(TOKEN))


def _stat(fields: Fields, size: str) -> Stat:
    if size not in fields or "ETag" not in fields:
        raise InternalError("the reply does not describe an S3 object; check the endpoint")
    modified: datetime | None = fields.get("LastModified")
    seconds = int(modified.timestamp()) if modified else 0
    return Stat(fields[size], mtime_ns=seconds * 10**9, version=fields["ETag"])
