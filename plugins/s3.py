"""`s3://`: Amazon S3 and the stores that speak its protocol."""

import dataclasses
import os
from typing import Any

from fsio.plugin import MIB, Capabilities
from fsio.plugins.bucket import CONCURRENCY, BucketFileSystem
from fsio.plugins.bucket_client import Key
from fsio.plugins.fsspec_settings import S3FS, Settings
from fsio.plugins.s3_client import S3Client
from fsio.plugins.s3_session import S3Options, S3Session

_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")


class S3FileSystem(BucketFileSystem):
    """Takes the fields of `S3Options`, and `concurrency`: the requests in flight per transfer."""

    variables = (
        "AWS_ACCESS_KEY_ID",
        "AWS_ENDPOINT_URL",
        "AWS_ENDPOINT_URL_S3",
        "AWS_PROFILE",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
    )

    def __init__(self, *, concurrency: int = CONCURRENCY, **options: Any) -> None:
        self.settings = Settings(S3FS, options)
        self._options = S3Options(**self.settings.options())
        super().__init__(concurrency)
        endpoints = [self._options.endpoint_url, *map(os.environ.get, _ENDPOINTS)]
        if ".r2.cloudflarestorage.com" in next(filter(None, endpoints), ""):
            self.tuning = dataclasses.replace(self.tuning, stream_part_size=32 * MIB)

    def capabilities_at(self, path: str) -> Capabilities:
        client, (bucket, _, name) = self.client, path.partition("/")
        assert isinstance(client, S3Client)
        return Capabilities(conditional_writes=client.conditions_hold(Key(bucket, name)))

    def connect(self) -> S3Client:
        session = S3Session(S3Options(**self.settings.options()), lambda: self.count("requests"))
        return S3Client(session, self.count)
