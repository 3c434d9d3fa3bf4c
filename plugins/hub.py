"""`hf://org/model[@revision]/path`: a repository on the Hugging Face Hub, as a read-only folder."""

import json
import os
import re
from collections.abc import Iterator
from email.message import Message
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

from fsio import errors
from fsio.plugin import MIB, Capabilities, Entry, Reader, Stat, Tuning
from fsio.plugins.download import Download
from fsio.plugins.http import WebFileSystem
from fsio.plugins.remote import STREAM_SIZE
from fsio.plugins.transport import Reply, Transport, Verify, refusal

_PATH = re.compile(
    r"(?:(?P<kind>models|datasets|spaces|kernels)/)?+(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?(?P<tail>/.*)?",
    re.ASCII | re.DOTALL,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_NEXT_PAGE = re.compile(r'<([^>]+)>\s*;\s*rel="?next')
_DIRECTORY = Stat(0, is_dir=True)
_SIGN_IN = "run `hf auth login` or set HF_TOKEN"


class _Place(NamedTuple):
    """A file or folder in one revision of a repository."""

    kind: str
    repo: str
    revision: str
    tail: str
    """Empty, or a path that starts with a slash."""

    @property
    def root(self) -> str:
        return self.repo if self.kind == "models" else f"{self.kind}/{self.repo}"

    @property
    def name(self) -> str:
        return quote(self.tail.strip("/"), errors="surrogateescape")

    def file(self) -> str:
        return f"/{self.root}/resolve/{quote(self.revision, safe='')}/{self.name}"

    def api(self, verb: str) -> str:
        return f"/api/{self.kind}/{self.repo}/{verb}/{quote(self.revision, safe='')}"


class HubFileSystem(WebFileSystem):
    """`token` and `endpoint` default to what huggingface_hub would use. `token=False` is none."""

    capabilities = Capabilities(writable=False, hashes=True)

    def __init__(
        self,
        token: str | bool | None = None,
        endpoint: str | None = None,
        timeout: float = 60,
        verify: Verify = True,
        concurrency: int = 16,
    ) -> None:
        super().__init__(verify, timeout)
        self.tuning = Tuning(concurrency, read_gap=2 * MIB, stream_size=STREAM_SIZE)
        self._token = token
        self._endpoint = endpoint

    def pin(self, path: str) -> str:
        place = _parse(path)
        commit = place.revision if _COMMIT.fullmatch(place.revision) else self._commit(place)
        return f"{place.root}@{commit}{place.tail}"

    def stat(self, path: str) -> Stat:
        place = _parse(path)
        if not place.name:
            self._commit(place)
            return _DIRECTORY
        try:
            return self._download(place, place.file()).stat()
        except errors.NotFoundError:
            if next(self.list(path), None) is None:
                raise
        return _DIRECTORY

    def open(self, path: str) -> Reader:
        place = _parse(path)
        if not place.name:
            raise errors.IsDirectoryError("this is a repository, and a file is needed")
        return self._download(place, place.file()).open()

    def list(self, path: str, prefix: str = "") -> Iterator[Entry]:
        place = _parse(path)
        download = self._download(place, f"{place.api('tree')}/{place.name}".rstrip("/"))
        page, seen = download.url, set()
        while page not in seen:
            seen.add(page)
            reply, source = download.follow(page, {})
            yield from (entry for entry in _entries(reply) if entry.name.startswith(prefix))
            if not (link := _NEXT_PAGE.search(reply.headers.get("Link", ""))):
                return
            page = urljoin(source, link[1])
        raise errors.InternalError("the server repeats one page of the listing")

    def _commit(self, place: _Place) -> str:
        found = _json(self._download(place, place.api("revision") + "?expand=sha").get({}))
        if isinstance(found, dict) and _COMMIT.fullmatch(commit := str(found.get("sha"))):
            return commit
        raise _not_the_hub()

    def _download(self, place: _Place, target: str) -> "_HubDownload":
        if _is_on("HF_HUB_OFFLINE"):
            raise errors.FailedPreconditionError("HF_HUB_OFFLINE is set; name a local folder")
        endpoint = self._endpoint or os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
        token = _find_token(self._token)
        return _HubDownload(self.transport, endpoint.rstrip("/"), target, token, place)


class _HubDownload(Download):
    """The Hub describes a file in its reply to a HEAD. The CDN's own ETag is another hash."""

    def __init__(
        self, transport: Transport, endpoint: str, target: str, token: str, place: _Place
    ) -> None:
        credentials = {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(transport, endpoint + target, credentials)
        self._endpoint, self._token, self._place = endpoint, token, place
        self._tag = ""

    def stat(self) -> Stat:
        """Also keeps later requests to the commit that it saw."""
        commit = size = ""
        for reply, url in self._hops("HEAD", self.url, {}):
            reply.discard()
            own = reply.headers if reply.status == 200 else Message()
            self._tag = self._tag or reply.headers["X-Linked-Etag"] or own.get("ETag", "")
            commit = commit or reply.headers.get("X-Repo-Commit", "")
            self._target = url if reply.status != 200 and self._tag else None
            if size := reply.headers["X-Linked-Size"] or own.get("Content-Length", ""):
                break
        if not (_COMMIT.fullmatch(commit) and self._tag and size.isdecimal()):
            raise _not_the_hub()
        self.url = self._endpoint + self._place._replace(revision=commit).file()
        return self.describe(reply, int(size))

    def open(self) -> Reader:
        self.stat()
        return super().open()

    def describe(self, reply: Reply, size: int) -> Stat:
        return _file(size, self._tag.removeprefix("W/").strip('"'))

    def explain(self, reply: Reply) -> errors.Error:
        code, words = reply.headers["X-Error-Code"], reply.headers.get("X-Error-Message", "")
        repo, revision = self._place.root, self._place.revision
        if code == "GatedRepo":
            step = (
                "with the account of your token" if self._token else f"on its page, and {_SIGN_IN}"
            )
            return errors.PermissionDeniedError(f"{repo} is gated: ask for access {step}")
        if code == "RevisionNotFound":
            return errors.NotFoundError(f"{repo} has no branch, tag or commit {revision!r}")
        if code == "EntryNotFound":
            return errors.NotFoundError("the repository has no such file or folder")
        if reply.status == 401 and self._token and code != "RepoNotFound":
            return errors.UnauthenticatedError(f"the Hub rejects your token; {_SIGN_IN}")
        if reply.status == 401 or code == "RepoNotFound":  # It does not tell strangers which.
            why = "your token does not reach it" if self._token else f"it is private: {_SIGN_IN}"
            return errors.NotFoundError(f"the Hub has no repository {repo}, or {why}")
        return refusal("the Hub", reply.status, words or reply.reason, [self._token])


def _parse(path: str) -> _Place:
    match = _PATH.fullmatch(path)
    if path.startswith("buckets/"):
        raise errors.UnimplementedError("hf:// reads repositories, and not the Hub's buckets")
    if not match or {".", ".."} & set(unquote(path).split("/")):
        forms = "hf://org/model[@revision][/path], or hf://datasets/org/name"
        raise errors.InvalidArgumentError(f"write {forms}, with no '.' or '..'")
    revision = unquote(match["revision"] or "main")
    return _Place(match["kind"] or "models", match["repo"], revision, match["tail"] or "")


def _file(size: int, tag: str) -> Stat:
    """A large file goes by its SHA-256, and a small one by git's name for it."""
    return Stat(size, version=tag, sha256=tag if _SHA256.fullmatch(tag) else None)


def _entries(reply: Reply) -> Iterator[Entry]:
    items = _json(reply)
    try:
        for item in items:
            is_dir, blob = item["type"] == "directory", item.get("lfs") or item
            stat = _DIRECTORY if is_dir else _file(int(blob["size"]), blob["oid"])
            yield Entry(item["path"].rpartition("/")[2], is_dir, stat=stat)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise _not_the_hub() from None


def _json(reply: Reply) -> Any:
    body = reply.read()
    try:
        return json.loads(body)
    except ValueError:
        raise _not_the_hub() from None


def _not_the_hub() -> errors.Error:
    return errors.InternalError("the reply is not what the Hub sends; check HF_ENDPOINT")


def _find_token(option: str | bool | None) -> str:
    if isinstance(option, str):
        return option
    if option is False or (option is None and _is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
        return ""
    variable = os.environ.get
    if token := variable("HF_TOKEN") or variable("HUGGING_FACE_HUB_TOKEN"):
        return token.strip()
    home = variable("HF_HOME") or f"{variable('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    path = os.path.expandvars(os.path.expanduser(variable("HF_TOKEN_PATH") or f"{home}/token"))
    try:
        return Path(path).read_text().strip()
    except (FileNotFoundError, NotADirectoryError):
        if option:
            raise errors.UnauthenticatedError(f"there is no Hub token; {_SIGN_IN}") from None
        return ""
    except (OSError, ValueError):
        raise errors.UnauthenticatedError(f"the Hub token in {path} cannot be read") from None


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "TRUE", "YES")
