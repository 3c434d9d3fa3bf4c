"""Reads one web address, wherever its redirects lead."""

import contextlib
import email.utils
import re
import string
import threading
from collections.abc import Iterator, Mapping
from urllib.parse import quote, urljoin, urlsplit

from fsio import __version__
from fsio.errors import AbortedError, Error, InternalError, InvalidArgumentError, NotFoundError
from fsio.plugin import Reader, Stat
from fsio.plugins.remote import FIRST_READ, Body, RemoteReader
from fsio.plugins.spool import Spool
from fsio.plugins.transport import Reply, Transport, refusal

_MOST_REDIRECTS = 10
_PARTIAL, _PAST_THE_END = 206, 416
_ANSWERS = (200, _PARTIAL, _PAST_THE_END)
_REDIRECTS = (301, 302, 303, 307, 308)
_LAPSED = (400, 401, 403, 404, 410, *_REDIRECTS)  # What a signed address gets after its time.
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_PORTS = {"http": 80, "https": 443}


class Download:
    """Follows the redirects of `url` once, and again only when their target stops serving.

    `credentials` are headers for the host of `url`, and for no other. Safe across threads.
    """

    def __init__(self, transport: Transport, url: str, credentials: Mapping[str, str]) -> None:
        self.url = url
        self._transport = transport
        self._credentials = credentials
        self._target: str | None = None
        self._resolving = threading.Lock()

    def stat(self) -> Stat:
        """Describes the file. Not by HEAD, since a signed address allows one method."""
        with self.get_range(0, 1) as reply:
            size = _total_size(reply)
            return self.describe(reply, sum(map(len, reply.pieces())) if size is None else size)

    def open(self) -> Reader:
        """Pins the current version of the file."""
        with self.get_range(0, FIRST_READ) as reply:
            return (_SpooledReader if reply.status == 200 else _RangeReader)(self, reply)

    def get_range(self, start: int, size: int) -> Reply:
        """The reply may be the whole file. For an empty file it is a 416."""
        return self.get({"Range": f"bytes={start}-{start + size - 1}"})

    def get(self, headers: Mapping[str, str]) -> Reply:
        """Returns the reply from the end of the redirects, unless it is a refusal."""
        target = self._target
        if target:
            reply = self._request("GET", target, headers)
            if reply.status not in _LAPSED or (target == self.url and reply.status >= 400):
                return self._accepted(reply)
            reply.discard()
        with self._resolving:
            if self._target is target:
                reply, self._target = self.follow(self.url, headers)
                return reply
        return self.get(headers)  # Another thread has found the new target.

    def follow(self, url: str, headers: Mapping[str, str]) -> tuple[Reply, str]:
        """Returns the reply from the end of any address's redirects, and where that is."""
        *_, last = self._hops("GET", url, headers)
        return last

    def describe(self, reply: Reply, size: int) -> Stat:
        """Returns the facts of the file that `reply` is from."""
        modified = reply.headers.get("Last-Modified", "")
        date = email.utils.parsedate_tz(modified)
        mtime_ns = email.utils.mktime_tz(date) * 10**9 if date else 0
        return Stat(size, False, mtime_ns, reply.headers["ETag"] or modified)

    def explain(self, reply: Reply) -> Error:
        """Returns the error that a refusal stands for."""
        return refusal("the server", reply.status, reply.reason)

    def _hops(
        self, method: str, url: str, headers: Mapping[str, str]
    ) -> Iterator[tuple[Reply, str]]:
        """Yields each redirect with where it leads, and then the answer with where it is from."""
        for _ in range(_MOST_REDIRECTS):
            reply = self._request(method, url, headers)
            if reply.status not in _REDIRECTS or not reply.headers["Location"]:
                yield self._accepted(reply), url
                return
            reply.discard()
            url = _redirected(url, reply.headers["Location"])
            yield reply, url
        raise InternalError(f"the address is redirected more than {_MOST_REDIRECTS} times")

    def _accepted(self, reply: Reply) -> Reply:
        if reply.status in _ANSWERS:
            return reply
        reply.discard()
        raise self.explain(reply)

    def _request(self, method: str, url: str, headers: Mapping[str, str]) -> Reply:
        home, (scheme, host, port) = _origin(self.url), _origin(url)
        is_upgrade = home == ("http", host, 80) and (scheme, port) == ("https", 443)
        credentials = self._credentials if home == (scheme, host, port) or is_upgrade else {}
        agent = {"User-Agent": f"fsio/{__version__}"}
        return self._transport.request(method, url, {**agent, **credentials, **headers})


class _RangeReader(RemoteReader):
    """Each reply is checked against the version and size of the first."""

    def __init__(self, download: Download, first: Reply) -> None:
        self._download = download
        start, stop, size = _span(first) if first.status == _PARTIAL else (0, 0, 0)
        first.fill(head := memoryview(bytearray(0 if start else min(stop, size, FIRST_READ))))
        super().__init__(download.describe(first, size), head)

    def request(self, start: int, stop: int) -> Body:
        try:
            reply = self._download.get_range(start, stop - start)
        except NotFoundError:
            raise AbortedError("the file was removed while it was being read") from None
        with contextlib.ExitStack() as unused:
            unused.enter_context(reply)
            resized = _total_size(reply) not in (None, self.stat.size)
            if resized or self._download.describe(reply, 0).version != self.stat.version:
                raise AbortedError("the file changed while it was being read")
            unused.pop_all()
        return Body(reply, *(_span(reply)[:2] if reply.status == _PARTIAL else (0, stop)))


class _SpooledReader(Reader):
    """For a server that ignores ranges: the file is fetched once, to the local disk."""

    def __init__(self, download: Download, reply: Reply) -> None:
        self._spool = Spool()
        size = 0
        for piece in reply.pieces():
            self._spool.write(size, [piece])
            size += len(piece)
        self.stat = download.describe(reply, size)

    def readinto(self, offset: int, buffer: memoryview) -> int:
        return self._spool.readinto(offset, buffer)

    def close(self) -> None:
        self._spool.close()


def _origin(url: str) -> tuple[str, str, int]:
    with contextlib.suppress(ValueError):
        address = urlsplit(url)
        if address.hostname and address.scheme in _PORTS:
            return address.scheme, address.hostname, address.port or _PORTS[address.scheme]
    raise InvalidArgumentError("this is not a valid web address")


def _redirected(url: str, location: str) -> str:
    with contextlib.suppress(ValueError):
        target = urljoin(url, quote(location, string.punctuation, "latin-1"))
        _origin(target)
        return target
    raise InternalError("the server redirects to something that is not a web address")


def _span(reply: Reply) -> tuple[int, int, int]:
    """Returns where a partial reply starts and stops, and the size of the file."""
    match = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
    if match is None:
        raise InternalError("the server sent a part of the file without saying which")
    return int(match[1]), int(match[2]) + 1, int(match[3])


def _total_size(reply: Reply) -> int | None:
    if reply.status == _PARTIAL:
        return _span(reply)[2]
    return 0 if reply.status == _PAST_THE_END else reply.length
