"""Finds out what a store that speaks S3's protocol really does, on a small object of our own.

Its word cannot be taken: Ceph accepts `If-None-Match` on a multipart upload, and ignores it.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from fsio import parallel, retry
from fsio.errors import AbortedError, Error, InvalidArgumentError, UnimplementedError
from fsio.plugin import MIB, TEMPORARY, WriteOptions
from fsio.plugins.bucket_client import Key
from fsio.plugins.s3_upload import MultipartUpload

if TYPE_CHECKING:
    from fsio.plugins.s3_client import S3Client

_LEAST_PART = 5 * MIB


def conditions_hold(client: "S3Client", beside: Key) -> bool:
    """Whether it refuses each kind of write that a commit needs refused, and allows a swap."""
    with _scratch(client, beside) as (key, upload), contextlib.suppress(UnimplementedError):

        def put(**conditions: str) -> str:
            fields = client.session.payload([b"."]) | conditions
            return str(client.call("put_object", key, **fields).get("ETag"))

        def is_refused(write: Callable[[], object]) -> bool:
            try:
                client.retrying(write)
            except AbortedError as error:
                return is_unmet_condition(error)
            except InvalidArgumentError as error:
                raise UnimplementedError(error.message) from None
            return False

        def swaps(quote: str) -> bool:
            etag = client.retrying(put).strip('"')
            return is_refused(lambda: put(IfMatch=quote + "0" * 32 + quote)) and not is_refused(
                lambda: put(IfMatch=quote + etag + quote)
            )

        if not swaps('"'):
            client.wants_bare_etags = swaps("")
            if not client.wants_bare_etags:
                return False
        client.retrying(functools.partial(upload.write, 0, 0, [b"."]))
        completion = upload.summary() | {"IfNoneMatch": "*"}
        return is_refused(lambda: put(IfNoneMatch="*")) and is_refused(
            lambda: client.call("complete_multipart_upload", key, **completion)
        )
    return False


def takes_uneven_parts(client: "S3Client", beside: Key) -> bool:
    """Whether parts may grow. Cloudflare R2 objects only when the upload is completed."""
    with _scratch(client, beside) as (_, upload), contextlib.suppress(InvalidArgumentError):
        for index, size in enumerate(sizes := [_LEAST_PART, _LEAST_PART + 1, 1]):
            write = functools.partial(upload.write, index, sum(sizes[:index]), [bytes(size)])
            client.retrying(write)
        client.retrying(upload.commit)
        return True
    return False


def is_unmet_condition(error: Error) -> bool:
    """Tells a 412 from the other answers that are `AbortedError`."""
    return "answered 412" in error.message


def folder_of(name: str) -> str:
    """Returns a key up to its last slash."""
    return name[: name.rfind("/") + 1]


@contextlib.contextmanager
def _scratch(client: "S3Client", beside: Key) -> Iterator[tuple[Key, MultipartUpload]]:
    """The caller may write only in that folder. No other writer takes this name for a leftover."""
    name = folder_of(beside.name) + TEMPORARY + os.urandom(6).hex()
    key, options = Key(beside.bucket, name), WriteOptions()
    upload = MultipartUpload(client, key, options, client.labels(options))
    try:
        yield key, upload
    finally:
        with parallel.uncancellable():
            with contextlib.suppress(Error):
                upload.abort()
            with contextlib.suppress(Error), retry.hurried():
                client.delete(key.bucket, [key.name])
