"""`http://` and `https://`, read-only.

This does not go through fsspec, whose client reports a denied or failed request as a missing file.
"""

import base64
import contextlib
import email.utils
import http.client
import re
import ssl
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from fsio import errors, parallel
from fsio.plugin import (
    MIB,
    Capabilities,
    Entry,
    FileSystem,
    Reader,
    Stat,
    Upload,
    WriteOptions,
)
from fsio.plugins.spool import Spool

_HEAD_SIZE = 256 * 1024
_PARTIAL, _PAST_THE_END = 206, 416
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_BY_STATUS: dict[int, type[errors.Error]] = {
    400: errors.InvalidArgumentError,
    401: errors.UnauthenticatedError,
    403: errors.PermissionDeniedError,
    404: errors.NotFoundError,
    410: errors.NotFoundError,
    **dict.fromkeys((408, 429, 500, 502, 503, 504), errors.UnavailableError),
}


class HTTPFileSystem(FileSystem):
    """Files on a web server. `headers` go with each request, but do not follow a redirect."""

    capabilities = Capabilities(writable=False)
    counts_requests = True

    def __init__(
        self, scheme: str, headers: Mapping[str, str] | None = None, timeout: float = 60
    ) -> None:
        self._scheme = scheme
        self._headers = dict(headers or {})
        self._timeout = timeout
        # Not `build_opener`, which would follow a redirect to ftp://.
        self._opener = urllib.request.OpenerDirector()
        for handler in (
            urllib.request.ProxyHandler(),
            urllib.request.UnknownHandler(),
            urllib.request.HTTPHandler(),
            urllib.request.HTTPSHandler(context=ssl.create_default_context()),
            urllib.request.HTTPRedirectHandler(),
            _KeepRefusals(),
            urllib.request.HTTPErrorProcessor(),
        ):
            self._opener.add_handler(handler)

    def stat(self, path: str) -> Stat:
        with self.get(path, 0, 1) as reply:  # Not HEAD: a signed URL allows one method.
            size = _total_size(reply)
            return _describe(reply, sum(map(len, _chunks(reply))) if size is None else size)

    def open(self, path: str) -> Reader:
        with self.get(path, 0, _HEAD_SIZE) as reply:
            if reply.status == _PARTIAL:
                return _RangeReader(self, path, reply)
            return _DownloadReader(reply)

    def list(self, path: str, prefix: str = "") -> Iterator[Entry]:
        raise errors.UnimplementedError("a web server has no listings; name a file")

    def upload(self, path: str, options: WriteOptions) -> Upload:
        _refuse()

    def delete(self, paths: Sequence[str]) -> dict[str, errors.Error]:
        _refuse()

    def mkdir(self, path: str) -> None:
        _refuse()

    def rmdir(self, path: str) -> None:
        _refuse()

    @contextlib.contextmanager
    def get(self, path: str, start: int, size: int) -> Iterator[http.client.HTTPResponse]:
        """Asks for a range. The reply may be the whole file; for an empty file it is a 416."""
        self.counters.add("requests")
        try:
            request = self._request(path, start, size)
            with self._opener.open(request, timeout=self._timeout) as reply:
                if reply.status not in (200, _PARTIAL, _PAST_THE_END):
                    kind = _BY_STATUS.get(reply.status, errors.UnknownError)
                    raise kind(f"the server answered {reply.status} {reply.reason}")
                yield reply
        except errors.Error:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise _translate(error) from None

    def _request(self, path: str, start: int, size: int) -> urllib.request.Request:
        authority, rest = re.split(r"(?=[/?])|\Z", path, maxsplit=1)
        login, _, host = authority.rpartition("@")
        target = urllib.parse.quote(rest, safe="%/?:@!$&'()*+,;=")
        request = urllib.request.Request(f"{self._scheme}://{host}{target}")
        request.add_header("Range", f"bytes={start}-{start + size - 1}")
        if login:
            token = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        for name, value in self._headers.items():
            request.add_unredirected_header(name, value)
        return request


class _KeepRefusals(urllib.request.BaseHandler):
    """Hands a refusal back as a reply, where urllib would raise."""

    def http_error_default(self, request: object, reply: object, *_: object) -> object:
        return reply


class _RangeReader(Reader):
    """Each reply is checked against the version and size of the first."""

    def __init__(self, web: HTTPFileSystem, path: str, first: http.client.HTTPResponse) -> None:
        self._web = web
        self._path = path
        self.stat = _describe(first, _total_size(first) or 0)
        head = memoryview(bytearray(min(self.stat.size, _HEAD_SIZE)))
        self._head = head[: _receive(first, 0, head)]

    def readinto(self, offset: int, buffer: memoryview) -> int:
        buffer = buffer[: max(0, self.stat.size - offset)]
        held = self._head[offset : offset + len(buffer)]
        count = len(held)
        buffer[:count] = held
        while count < len(buffer):  # A server may send less of a range than was asked.
            with self._web.get(self._path, offset + count, len(buffer) - count) as reply:
                resized = _total_size(reply) not in (None, self.stat.size)
                if resized or _describe(reply, 0).version != self.stat.version:
                    raise errors.AbortedError("the file changed while it was being read")
                count += _receive(reply, offset + count, buffer[count:])
        return count


class _DownloadReader(Reader):
    """For a server that ignores ranges: the file is fetched once, to the local disk."""

    def __init__(self, reply: http.client.HTTPResponse) -> None:
        self._spool = Spool()
        size = 0
        for chunk in _chunks(reply):
            self._spool.write(size, [chunk])
            size += len(chunk)
        self.stat = _describe(reply, size)

    def readinto(self, offset: int, buffer: memoryview) -> int:
        return self._spool.readinto(offset, buffer)

    def close(self) -> None:
        self._spool.close()


def _chunks(reply: http.client.HTTPResponse) -> Iterator[bytes]:
    if reply.status == _PAST_THE_END:
        return
    while chunk := reply.read(MIB):
        parallel.check_cancelled()
        yield chunk
    if reply.length:
        raise errors.UnavailableError("the reply was cut short")


def _receive(reply: http.client.HTTPResponse, offset: int, buffer: memoryview) -> int:
    """Reads the bytes from `offset` that the reply holds, and at least one."""
    first, last = _span(reply)[:2] if reply.status == _PARTIAL else (0, offset + len(buffer) - 1)
    if not first <= offset <= last:
        raise errors.InternalError("the server sent another range than was asked")
    while first < offset and (skipped := reply.read(min(MIB, offset - first))):
        first += len(skipped)
    wanted = buffer[: last + 1 - offset]
    for start in range(0, len(wanted), MIB):
        parallel.check_cancelled()
        piece = wanted[start : start + MIB]
        if reply.readinto(piece) < len(piece):
            raise errors.UnavailableError("the reply was cut short")
    return len(wanted)


def _span(reply: http.client.HTTPResponse) -> tuple[int, int, int]:
    """Returns the first and last offsets in a partial reply, and the size of the file."""
    match = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
    if match is None:
        raise errors.InternalError("the server sent a part of the file without saying which")
    return int(match[1]), int(match[2]), int(match[3])


def _total_size(reply: http.client.HTTPResponse) -> int | None:
    if reply.status == _PARTIAL:
        return _span(reply)[2]
    return 0 if reply.status == _PAST_THE_END else reply.length


def _describe(reply: http.client.HTTPResponse, size: int) -> Stat:
    modified, tag = reply.headers.get("Last-Modified", ""), reply.headers.get("ETag")
    date = email.utils.parsedate_tz(modified)
    mtime_ns = email.utils.mktime_tz(date) * 10**9 if date else 0
    return Stat(size, False, mtime_ns, tag or modified)


def _translate(error: Exception) -> errors.Error:
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(cause, ssl.SSLCertVerificationError):
        return errors.UnauthenticatedError(f"the server is not trusted: {cause.verify_message}")
    if isinstance(cause, ValueError | http.client.InvalidURL):
        return errors.InvalidArgumentError("this is not a valid URL, or a header is malformed")
    if isinstance(cause, http.client.HTTPException | ssl.SSLEOFError):
        return errors.UnavailableError("the reply was cut short or malformed")
    if isinstance(cause, OSError):
        return errors.from_os_error(cause)
    return errors.UnknownError(str(cause))


def _refuse() -> NoReturn:
    raise errors.UnimplementedError("this scheme is read-only")
