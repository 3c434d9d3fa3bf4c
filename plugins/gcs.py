"""`gs://`: Google Cloud Storage, through its JSON API."""

import dataclasses
from typing import Any

from fsio.plugins.bucket import CONCURRENCY, BucketFileSystem
from fsio.plugins.fsspec_settings import GCSFS, Settings
from fsio.plugins.gcs_client import GCSClient
from fsio.plugins.gcs_session import GCSOptions, GCSSession


class GCSFileSystem(BucketFileSystem):
    """Takes the fields of `GCSOptions`, and `concurrency`: the requests in flight per transfer."""

    variables = ("GOOGLE_APPLICATION_CREDENTIALS", "STORAGE_EMULATOR_HOST")

    def __init__(self, *, concurrency: int = CONCURRENCY, **options: Any) -> None:
        self.settings = Settings(GCSFS, options)
        self._options = GCSOptions(**self.settings.options())
        super().__init__(concurrency)
        self.tuning = dataclasses.replace(self.tuning, rewrite_seconds=1.0)

    def connect(self) -> GCSClient:
        session = GCSSession(GCSOptions(**self.settings.options()), lambda: self.count("requests"))
        return GCSClient(session, self.count)
