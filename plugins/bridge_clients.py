"""The fsspec objects behind a bridged scheme, and what they call each file."""

import os
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from fsspec.dircache import DirCache
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem

from fsio.errors import InvalidArgumentError

Client: TypeAlias = Any
"""An `fsspec.AbstractFileSystem`."""

_WRAPPERS = (AsyncFileSystemWrapper, CachingFileSystem, DirFileSystem)
# What a URL's parser cuts at or drops, and code points that no text holds to stand in for them.
_URL_SYNTAX, _STAND_INS = "#?\t\r\n", "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4"
_HIDE, _SHOW = str.maketrans(_URL_SYNTAX, _STAND_INS), str.maketrans(_STAND_INS, _URL_SYNTAX)


class Clients:
    """One object that the user made, or else one of the backend's class for each host."""

    def __init__(self, scheme: str, backend: Any, options: Mapping[str, object]) -> None:
        if isinstance(backend, type) and issubclass(backend, _WRAPPERS):
            backend = backend(**options)
        elif options and not isinstance(backend, type):
            raise InvalidArgumentError("an fsspec object takes its options when it is made")
        self._folders: list[DirFileSystem] = []
        while isinstance(backend, _WRAPPERS):  # A cache would go on serving a replaced file.
            if isinstance(backend, DirFileSystem):
                self._folders.append(backend)
            backend = backend.sync_fs if isinstance(backend, AsyncFileSystemWrapper) else backend.fs
        self._given: Client = None if isinstance(backend, type) else _prepared(backend)
        self.kind: Any = backend if isinstance(backend, type) else type(backend)
        self.protocols = _protocols(self.kind)
        self._options = options
        self._by_host: dict[str, Client] = {}
        own = _names(self.kind)
        self._scheme = scheme if scheme in own else own[0]
        self._takes_urls = self._given is None or (scheme in own and not self._folders)

    def locate(self, path: str) -> tuple[Client, str]:
        """Returns the client for `path`, and its name for the file."""
        if self._takes_urls:
            # fsspec parses only the host, because it would cut a name at `?` or `#`.
            host, _, rest = path.partition("/")
            url = f"{self._scheme}://{host}/"
            client = self._connect(url) if self._given is None else self._given
            name = posixpath.join(self.kind._strip_protocol(url), rest.lstrip("/"))
        else:
            client, name = self._given, path
            for folder in self._folders:
                name = folder._join(name.strip("/"))
            if not name.startswith(client.root_marker):
                name = client.root_marker + name
        name = name.rstrip("/") or name[:1]
        if re.search(f"[{_URL_SYNTAX}]", name) and not _is_taken_whole(client, name):
            raise InvalidArgumentError("this fsspec backend would take the name for another")
        return client, name

    def _connect(self, url: str) -> Client:
        settings = self.kind._get_kwargs_from_urls(url)
        if repr(settings) not in self._by_host:
            client = self.kind(**{**settings, "skip_instance_cache": True, **self._options})
            self._by_host[repr(settings)] = _prepared(client)
        return self._by_host[repr(settings)]


def _protocols(kind: type) -> set[str]:
    """Returns the schemes of a backend and of those that it extends."""
    return {name for base in kind.__mro__ for name in _names(base)}


def _names(kind: type) -> list[str]:
    protocol = getattr(kind, "protocol", ())
    return [protocol] if isinstance(protocol, str) else list(protocol)


def _prepared(client: Client) -> Client:
    """Turns off what would give stale answers, or lead to the wrong file."""
    if getattr(client, "asynchronous", False):
        raise InvalidArgumentError("fsio makes blocking calls; leave out asynchronous=True")
    if isinstance(client.dircache, DirCache):
        client.dircache.use_listings_cache = False
        client.dircache.clear()
    # s3fs cuts a name at `?versionId=` even where it knows no versions, and adlfs cuts it at `#`.
    if _protocols(type(client)) & {"s3", "abfs"} and not getattr(client, "version_aware", True):
        for method in {"_strip_protocol", "split_path"} - vars(client).keys():
            setattr(client, method, _literal(getattr(client, method)))
    return client


def _literal(parse: Callable[..., Any]) -> Callable[..., Any]:
    def translated(value: Any, table: dict[int, int]) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(translated(part, table) for part in value)
        return value.translate(table) if isinstance(value, str) else value

    def parse_literally(path: Any, *args: Any, **kwargs: Any) -> Any:
        hidden = translated(path, _HIDE)
        parsed = parse(hidden, *args, **kwargs)
        return parsed if hidden == path else translated(parsed, _SHOW)  # One may call the other.

    return parse_literally


def _is_taken_whole(client: Client, name: str) -> bool:
    is_versioned = getattr(client, "version_aware", False) and client.split_path(name)[2]
    return not is_versioned and client._strip_protocol(name).endswith(os.path.basename(name))
