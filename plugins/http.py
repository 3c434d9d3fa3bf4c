"""`http://` and `https://`, read-only.

This does not go through fsspec, whose client reports a denied or failed request as a missing file.
"""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn
from urllib.parse import quote, unquote_to_bytes

from fsio.errors import Error, UnimplementedError
from fsio.plugin import Capabilities, Entry, FileSystem, Reader, Stat, Tuning, Upload, WriteOptions
from fsio.plugins.download import Download
from fsio.plugins.remote import STREAM_SIZE
from fsio.plugins.transport import Transport, Verify


class WebFileSystem(FileSystem):
    """A store that is read by plain HTTP, and never written."""

    capabilities = Capabilities(writable=False)
    counts_requests = True

    def __init__(self, verify: Verify, timeout: float) -> None:
        self.transport = Transport(timeout, verify, lambda: self.counters.add("requests"))

    def upload(self, path: str, options: WriteOptions) -> Upload:
        _refuse()

    def delete(self, paths: Sequence[str]) -> dict[str, Error]:
        _refuse()

    def mkdir(self, path: str) -> None:
        _refuse()

    def rmdir(self, path: str) -> None:
        _refuse()


class HTTPFileSystem(WebFileSystem):
    """Files on a web server. `headers` go with each request, but never to another host."""

    def __init__(
        self,
        scheme: str,
        headers: Mapping[str, str] | None = None,
        timeout: float = 60,
        verify: Verify = True,
        concurrency: int = 8,
    ) -> None:
        super().__init__(verify, timeout)
        self.tuning = Tuning(concurrency, stream_size=STREAM_SIZE)
        self._scheme = scheme
        self._headers = {name.title(): value for name, value in (headers or {}).items()}

    def stat(self, path: str) -> Stat:
        return self._download(path).stat()

    def open(self, path: str) -> Reader:
        return self._download(path).open()

    def list(self, path: str, prefix: str = "") -> Iterator[Entry]:
        raise UnimplementedError("a web server has no listings; name a file")

    def _download(self, path: str) -> Download:
        authority, rest = re.split(r"(?=[/?])|\Z", path, maxsplit=1)
        login, _, host = authority.rpartition("@")
        target = quote(rest, safe="%/?:@!$&'()*+,;=", errors="surrogateescape")
        basic = f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"
        headers = ({"Authorization": basic} if login else {}) | self._headers
        return Download(self.transport, f"{self._scheme}://{host}{target}", headers)


def _refuse() -> NoReturn:
    raise UnimplementedError("this scheme is read-only")
