"""Multipart uploads to S3, from memory or from another object."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fsio import parallel, retry
from fsio.errors import AbortedError, Error, NotFoundError, UnavailableError
from fsio.plugin import Bytes, Upload, WriteOptions
from fsio.plugins.bucket_client import Head, Key
from fsio.plugins.s3_session import Fields

if TYPE_CHECKING:
    from fsio.plugins.s3_client import S3Client

_COPIES_IN_FLIGHT = 16


class MultipartUpload(Upload):
    """Begins at the service with its first part."""

    def __init__(self, client: "S3Client", key: Key, options: WriteOptions, labels: Fields) -> None:
        self._client = client
        self._key = key
        self._options = options
        self._labels = labels
        self._parts: dict[int, Fields] = {}
        self._id: str | None = None
        self._unanswered_starts = 0
        self._lock = threading.Lock()

    def write(self, index: int, offset: int, data: Sequence[Bytes]) -> None:
        fields = self._address(index) | self._client.session.payload(data)
        result = self._client.call("upload_part", self._key, **fields)
        self._record(index, result, fields.get("ChecksumCRC32C"))

    def copy(self, source: Key, head: Head, step: int) -> None:
        """Makes the whole object from `source`, which `head` describes, in parts of `step`."""
        client, size = self._client, head.stat.size
        origin = {"Bucket": source.bucket, "Key": source.name}

        def copy_part(start: int) -> None:
            fields = self._address(start // step, checked=False)
            if size > step:
                fields["CopySourceRange"] = f"bytes={start}-{min(start + step, size) - 1}"
            result = client.call("upload_part_copy", self._key, CopySource=origin, **fields)
            self._record(start // step, result.get("CopyPartResult", {}), None)

        try:
            parallel.for_each(
                lambda start: client.retrying(lambda: copy_part(start)),
                range(0, size, step),
                _COPIES_IN_FLIGHT,
            )
            # Not `CopySourceIfMatch`: SeaweedFS fails it for every source that came in parts.
            if client.retrying(lambda: client.head(source)) != head:
                raise AbortedError("the source was replaced while it was being copied")
            client.retrying(self.commit)
        except BaseException:
            with parallel.uncancellable(), contextlib.suppress(Error):
                self.abort()
            raise

    def commit(self) -> None:
        if not self._parts:
            self._client.put(self._key, [], self._options)
            return
        self._client.finish("complete_multipart_upload", self._key, self._options, self.summary())
        self._id = None
        with contextlib.suppress(Error):
            self._client.retrying(self._abort_strays)

    def summary(self) -> Fields:
        """Returns the parameters that complete the upload."""
        parts = [self._parts[index] for index in sorted(self._parts)]
        return {"UploadId": self._id, "MultipartUpload": {"Parts": parts}}

    def takes_larger_parts(self) -> bool:
        return self._client.takes_uneven_parts(self._key)

    def abort(self) -> None:
        with retry.hurried():
            if self._id:
                self._client.retrying(functools.partial(self._abort, self._id))
                self._id = None
            self._client.retrying(self._abort_strays)

    def _address(self, index: int, checked: bool = True) -> Fields:
        with self._lock:
            if self._id is None:
                self._unanswered_starts += 1
                checked &= self._client.session.takes_crc
                fields = self._labels | ({"ChecksumAlgorithm": "CRC32C"} if checked else {})
                started = self._client.call("create_multipart_upload", self._key, **fields)
                self._id = started["UploadId"]
                self._unanswered_starts -= 1
        return {"UploadId": self._id, "PartNumber": index + 1}

    def _record(self, index: int, result: Fields, crc: str | None) -> None:
        if "ETag" not in result:
            raise UnavailableError("the reply ended before it said that the part was stored")
        checksum = {"ChecksumCRC32C": crc} if crc and self._client.session.takes_crc else {}
        self._parts[index] = {"PartNumber": index + 1, "ETag": result["ETag"], **checksum}

    def _abort(self, upload_id: str) -> None:
        with contextlib.suppress(AbortedError, NotFoundError):
            self._client.call("abort_multipart_upload", self._key, UploadId=upload_id)

    def _abort_strays(self) -> None:
        """Aborts what a start that lost its reply left behind: uploads to this key with no part."""
        if not self._unanswered_starts:
            return
        name, found = self._key.name, self._client.listing("list_multipart_uploads", self._key)
        for upload_id in [up["UploadId"] for up in found.get("Uploads", ()) if up["Key"] == name]:
            if not self._client.call("list_parts", self._key, UploadId=upload_id).get("Parts"):
                self._abort(upload_id)
        self._unanswered_starts = 0
