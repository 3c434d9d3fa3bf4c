"""The real folders of a GCS bucket with hierarchical names, which outlive what they held."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from fsio.errors import (
    AbortedError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnimplementedError,
    UnknownError,
)
from fsio.plugins.bucket_client import Folders, Key
from fsio.plugins.gcs_session import GCSSession

_NOT_OFFERED = (
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnimplementedError,
    UnknownError,
)
_LAST_CHARACTER = "\U0010ffff"


class GCSFolders(Folders):
    """Asks each bucket once whether it has any."""

    def __init__(self, session: GCSSession, retrying: Callable[[Callable[[], Any]], Any]) -> None:
        self._session = session
        self._retrying = retrying
        self._is_hierarchical: dict[str, bool] = {}

    def exists(self, folder: Key) -> bool:
        with contextlib.suppress(NotFoundError, PermissionDeniedError):
            if self._has_any(folder.bucket):
                return "name" in self._session.call("GET", _path(folder), {})
        return False

    def under(self, prefix: Key) -> Iterator[str]:
        if not self._has_any(prefix.bucket):
            return
        query = {
            "prefix": prefix.name[: prefix.name.rfind("/") + 1] or None,
            "startOffset": prefix.name or None,
            "endOffset": prefix.name + _LAST_CHARACTER,
        }
        path = f"/storage/v1/b/{prefix.bucket}/folders"
        with contextlib.suppress(PermissionDeniedError):  # Listing them is a right of its own.
            while True:
                page = self._retrying(functools.partial(self._session.call, "GET", path, query))
                yield from (item["name"] for item in page.get("items") or ())
                if page.get("nextPageToken") in (None, query.get("pageToken")):
                    return
                query["pageToken"] = page["nextPageToken"]

    def remove(self, folder: Key) -> None:
        if self._has_any(folder.bucket) and not self._delete(folder):
            for name in sorted({folder.name, *self.under(folder)}, reverse=True):
                self._delete(Key(folder.bucket, name))

    def _delete(self, folder: Key) -> bool:
        """Says whether it is gone. One that holds anything stays."""
        try:
            with contextlib.suppress(NotFoundError):
                self._session.request("DELETE", _path(folder), {}, {}).read()
        except AbortedError:
            return False
        return True

    def _has_any(self, bucket: str) -> bool:
        if bucket not in self._is_hierarchical:
            layout = {}
            with contextlib.suppress(*_NOT_OFFERED):
                layout = self._session.call("GET", f"/storage/v1/b/{bucket}/storageLayout", {})
            namespace = layout.get("hierarchicalNamespace") or {}
            self._is_hierarchical[bucket] = bool(namespace.get("enabled"))
        return self._is_hierarchical[bucket]


def _path(folder: Key) -> str:
    return f"/storage/v1/b/{folder.bucket}/folders/{quote(folder.name, safe='')}"
