"""Shorthand for the tests of object stores."""

import json
import os
import random
from urllib.parse import quote
from urllib.request import urlopen

from fsio import store
from fsio.plugin import MIB, WriteOptions
from tests.support import services
from tests.support.proxy import Reply

PART = 5 * MIB
"""The smallest part that S3 takes before the last."""


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def write_parts(uri, parts, **options):
    with store.uploading(uri, WriteOptions(**options)) as upload:
        offset = 0
        for index, part in enumerate(parts):
            upload.write(index, offset, [part])
            offset += len(part)


def key_of(uri):
    return uri.split("/", 3)[3]


def s3_peer():
    return services.s3_client(os.environ["AWS_ENDPOINT_URL"])


def stored_type(uri):
    """An object's `Content-Type`, as the service tells another client."""
    if uri.startswith("s3:"):
        return s3_peer().head_object(Bucket=services.BUCKET, Key=key_of(uri))["ContentType"]
    path = f"/storage/v1/b/{services.BUCKET}/o/{quote(key_of(uri), safe='')}"
    with urlopen(os.environ["STORAGE_EMULATOR_HOST"] + path) as reply:
        return json.load(reply)["contentType"]


def leftovers(folder):
    """The unfinished uploads and the temporary objects in a folder."""
    names = [entry.name for entry in store.flat_entries(folder)]
    found = [name for name in names if ".fsio-tmp-" in name]
    if folder.startswith("s3:"):
        # MinIO lists uploads for a whole key or a whole bucket, and for no other prefix.
        uploads = s3_peer().list_multipart_uploads(Bucket=services.BUCKET).get("Uploads", [])
        found += [upload["Key"] for upload in uploads if upload["Key"].startswith(key_of(folder))]
    return found


def changes(request):
    return request.method not in ("GET", "HEAD")


def is_commit(request):
    """Whether this is the request that makes an upload in parts appear."""
    return request.method == "POST" and (
        "uploadId=" in request.target or "/compose" in request.target
    )


def error_reply(status, code, message="", headers=()):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Reply(status, body.encode(), headers)
