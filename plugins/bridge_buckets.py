"""s3fs, gcsfs and adlfs, whose own `mkdir` and `rmdir` know nothing smaller than a bucket."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fsspec.asyn import sync

from fsio import errors
from fsio.plugin import MIB
from fsio.plugins.bridge import BridgeFileSystem
from fsio.plugins.bridge_clients import Client

_GCSFS_ONE_REQUEST = 5 * MIB


class BucketBridge(BridgeFileSystem):
    """An empty folder is an empty `name/` object. Buckets are never created or deleted."""

    def mkdir(self, path: str) -> None:
        with self.client(path) as (client, name):
            if "/" in name:
                self._mark(client, name)
            else:
                client.info(name)

    def rmdir(self, path: str) -> None:
        with self.client(path) as (client, name), contextlib.suppress(FileNotFoundError):
            if "/" in name:
                client.rm_file(f"{name}/")

    def _mark(self, client: Client, name: str) -> None:
        client.pipe_file(f"{name}/", b"")

    def _remove(self, client: Client, name: str) -> None:
        if "/" not in name:
            raise errors.IsDirectoryError("this is a bucket, and a file is needed")
        client.rm_file(name)


class GCSBridge(BucketBridge):
    """gcsfs puts a bare LF after a small file, and a last CR would be read as part of that."""

    def send(self, client: Client, source: str, name: str) -> None:
        is_small = os.path.getsize(source) < _GCSFS_ONE_REQUEST
        if is_small and (data := Path(source).read_bytes()).endswith(b"\r"):
            client.pipe_file(name, data, chunksize=len(data))
        else:
            super().send(client, source, name)


class AzureBridge(BucketBridge):
    """To adlfs, a marker with no metadata is a file, which hides all that its folder holds."""

    def _children(self, client: Client, name: str) -> Sequence[Mapping[str, Any]]:
        container, _, folder = name.partition("/")

        async def listed() -> Any:
            async with client.service_client.get_container_client(container) as blobs:
                pages = blobs.walk_blobs(folder and f"{folder}/", include=["metadata"])
                return await client._details([blob async for blob in pages])

        if not container:
            return super()._children(client, name)
        # A folder that is a blob itself is listed a second time, as a prefix.
        return [
            *{(info["name"], info["type"]): info for info in sync(client.loop, listed)}.values()
        ]

    def _mark(self, client: Client, name: str) -> None:
        client.open(f"{name}/", "wb", metadata={"is_directory": "true"}).close()

    def rmdir(self, path: str) -> None:
        super().rmdir(path)
        with self.client(path) as (client, name), contextlib.suppress(FileNotFoundError):
            if "/" in name and client.info(name)["type"] == "directory":
                client.rm_file(name)  # Other tools mark a folder with a blob of its own name.
