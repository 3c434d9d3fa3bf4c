"""The requests of a bucket plugin, as S3 spells them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from datetime import datetime

from fsio.counters import Name
from fsio.errors import (
    AbortedError,
    Error,
    InternalError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnavailableError,
    UnimplementedError,
)
from fsio.plugin import MIB, Bytes, Stat, Upload, WriteOptions
from fsio.plugins import s3_trials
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

    Other stores ignore some conditions (MinIO on a copy and on a missing key, Ceph on an upload in
    parts), so away from Amazon those are also checked beforehand. That check is all there is on a
    store that fails `conditions_hold`.
    """

    delete_limit = 1000
    version_header = "ETag"

    def __init__(self, session: S3Session, count: Callable[[Name], None]) -> None:
        super().__init__(count)
        self.session = session
        self._verdicts: dict[object, bool] = {}
        self._trying = threading.Lock()
        self._lists_only_folders: set[str] = set()
        self.wants_bare_etags = False
        """Whether the `If-Match` of a write must have no quotes, as on Ceph."""

    def conditions_hold(self, key: Key) -> bool:
        """Whether racing conditional writes have one winner. The first call may write by `key`."""
        return self._passes(s3_trials.conditions_hold, key)

    def takes_uneven_parts(self, key: Key) -> bool:
        """Whether an upload's parts may differ in size. The first call may write by `key`."""
        return self._passes(s3_trials.takes_uneven_parts, key)

    def _passes(self, trial: Callable[["S3Client", Key], bool], key: Key) -> bool:
        """By bucket, as a gateway may have a different store behind each."""
        if self.session.is_amazon:
            return True
        with self._trying, contextlib.suppress(PermissionDeniedError):
            if (trial, key.bucket) not in self._verdicts:
                self._verdicts[trial, key.bucket] = trial(self, key)
        return self._verdicts.get((trial, key.bucket), False)

    def listing(self, operation: str, prefix: Key, **parameters: object) -> Fields:
        """Runs a listing, which may bring more than was asked for.

        A directory bucket takes only a prefix that ends in a slash.
        """
        bucket, folder = prefix.bucket, s3_trials.folder_of(prefix.name)
        call = functools.partial(self.session.call, operation, Bucket=bucket, **parameters)
        if prefix.name != folder and bucket not in self._lists_only_folders:
            try:
                return call(Prefix=prefix.name)
            except (InvalidArgumentError, UnimplementedError):
                if "ContinuationToken" in parameters:
                    raise
        found = call(Prefix=folder)
        if prefix.name != folder:
            self._lists_only_folders.add(bucket)
        return found

    def call(self, operation: str, key: Key, **parameters: object) -> Fields:
        """Runs an operation on one object."""
        return self.session.call(operation, Bucket=key.bucket, Key=key.name, **parameters)

    def head(self, key: Key) -> Head:
        return _head(self.call("head_object", key))

    def page(self, prefix: Key, shallow: bool, cursor: str | None, limit: int) -> Page:
        query = {"Delimiter": "/" if shallow else None, "ContinuationToken": cursor}
        found = self.listing(
            "list_objects_v2",
            prefix,
            MaxKeys=limit,
            **{name: value for name, value in query.items() if value},
        )
        cursor = found.get("NextContinuationToken")
        if found.get("IsTruncated", True) and not cursor:
            raise InternalError("the reply is not a whole S3 listing; check the endpoint")
        objects = [(item["Key"], item) for item in found.get("Contents", ())]
        folders = [item["Prefix"] for item in found.get("CommonPrefixes", ())]
        return Page(
            [(name, _stat(item, "Size")) for name, item in objects if name.startswith(prefix.name)],
            [name for name in folders if name.startswith(prefix.name)],
            cursor if found.get("IsTruncated", True) else None,
        )

    def get(self, key: Key, byte_range: str, version: str | None) -> Reply:
        return self.session.download(key, byte_range, version)

    def put(self, key: Key, data: Sequence[Bytes], options: WriteOptions) -> None:
        fields = self.session.payload(data) | self.labels(options, {"ContentType": key.page_type})
        self.finish("put_object", key, options, fields)

    def upload(self, key: Key, options: WriteOptions) -> Upload:
        labels = self.labels(options, {"ContentType": key.page_type})
        return MultipartUpload(self, key, options, labels)

    def copy(self, source: Key, target: Key, options: WriteOptions) -> None:
        found = self.call("head_object", source)
        labels = self.labels(options, found)
        head = _head(found)
        # Away from Amazon, a condition is known to hold only on a write or an upload in parts.
        is_doubtful = options.create_only and options.durable and not self.session.is_amazon
        if head.stat.size > 2 * _COPY_PART or (is_doubtful and self.conditions_hold(target)):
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
        verdict = self._verdicts.get((s3_trials.conditions_hold, key.bucket))
        trusted = {"put_object": verdict is not False, "complete_multipart_upload": verdict}
        doubtful = not trusted.get(operation) or options.if_version is not None
        look_first = doubtful and not self.session.is_amazon

        def request(conditions: Fields) -> None:
            # S3 sends its 200 before it has finished, and the verdict after.
            result = self.call(operation, key, **fields, **conditions)
            if "ETag" not in result.get("CopyObjectResult", result):
                raise UnavailableError("the reply ended before it said that the write was done")

        ways = self._spellings(options)
        is_sure = self.session.is_amazon or (verdict and operation in trusted)
        *first, last = ways[:1] if is_sure else ways
        for conditions in first:
            try:
                self.publish(key, options, functools.partial(request, conditions), look_first)
                return
            except UnimplementedError:
                pass
            except AbortedError as error:  # Still a 412 only if `publish` saw the condition met.
                if options.create_only or not s3_trials.is_unmet_condition(error):
                    raise
            look_first = True
        self.publish(key, options, functools.partial(request, last), look_first)

    def _spellings(self, options: WriteOptions) -> list[Fields]:
        """Returns the ways to state a write's condition, best first. The last is to omit it."""
        if options.create_only:
            return [{"IfNoneMatch": "*"}, {}]
        if options.if_version is None:
            return [{}]
        quoted, bare = {"IfMatch": options.if_version}, {"IfMatch": options.if_version.strip('"')}
        return [bare, {}] if self.wants_bare_etags else [quoted, bare, {}]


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
