"""An imitation of the Hugging Face Hub and its CDN, on two ports of 127.0.0.1."""

import contextlib
import hashlib
import json
import re
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from tests.support.proxy import Proxy, Reply, ranged

_REPO = r"(?P<kind>models|datasets)/(?P<repo>[^/]+/[^/]+)"
_ROUTES = [
    re.compile(rf"/api/{_REPO}/(?P<verb>revision|tree)/(?P<revision>[^/]+)/?(?P<path>.*)"),
    re.compile(rf"/api/(?P<verb>resolve-cache)/{_REPO}/(?P<revision>[^/]+)/(?P<path>.+)"),
    re.compile(
        r"(?:/(?P<kind>datasets))?/(?P<repo>[^/]+/[^/]+)"
        r"/(?P<verb>resolve)/(?P<revision>[^/]+)/(?P<path>.+)"
    ),
]
_PAGE_SIZE = 3


class Hub(contextlib.ExitStack):
    """`site` and `cdn` are `Proxy` servers, which list their requests.

    `access` marks repositories as "private" or "gated". Only the token "member" opens those, and
    "stranger" is the one other token. `served` replaces what the CDN sends for some content.
    Addresses at the CDN lapse when `signature` changes.
    """

    def __init__(self):
        super().__init__()
        self.commits, self.access, self.served, self.signature = {}, {}, {}, "first"
        self._blobs = {}
        self.site, self.cdn = (self.enter_context(Proxy("")) for _ in range(2))
        self.site.fault, self.cdn.fault = self.answer, self.deliver

    def push(self, repo, files, branch="main"):
        """Makes a commit of just those files, and returns its name."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[repo, commit] = self.commits[repo, branch] = commit, files
        self._blobs |= {_sha256(content): content for content in files.values()}
        return commit

    def deliver(self, request):
        name, _, query = request.target[1:].partition("?")
        if query != f"signature={self.signature}":
            return Reply(403, b"<Error>Request has expired</Error>")
        content = self._blobs[name]
        return ranged(request, self.served.get(content, content), [("ETag", f'"{name[::-1]}"')])

    def answer(self, request):
        url = urlsplit(request.target)
        route = next(filter(None, (route.fullmatch(url.path) for route in _ROUTES)))
        repo = "datasets/" * (route["kind"] == "datasets") + route["repo"]
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", "member", "stranger"):
            words = "Invalid credentials in Authorization header"
            return Reply(401, headers=[("X-Error-Message", words)])
        access = token != "member" and self.access.get(repo)
        if (repo, "main") not in self.commits or access == "private":
            return _refusal(404, "RepoNotFound") if token else Reply(401)
        if access == "gated" and route["verb"] == "resolve":
            return _refusal(403 if token else 401, "GatedRepo")
        if (repo, unquote(route["revision"])) not in self.commits:
            return _refusal(404, "RevisionNotFound")
        commit, files = self.commits[repo, unquote(route["revision"])]
        path = unquote(route["path"])
        if route["verb"] == "revision":
            siblings = [{"rfilename": name} for name in files]
            return _json({"id": route["repo"], "sha": commit, "siblings": siblings})
        if route["verb"] == "tree":
            return self._tree(url, files, path)
        if path not in files:
            return _refusal(404, "EntryNotFound")
        entry, facts = _entry(path, files[path]), [("X-Repo-Commit", commit)]
        if route["verb"] == "resolve-cache":
            return ranged(request, files[path], [*facts, ("ETag", f'W/"{entry["oid"]}"')])
        if "lfs" not in entry:
            cached = f"/api/resolve-cache/{route['kind'] or 'models'}/{route['repo']}/{commit}"
            return Reply(307, headers=[*facts, ("Location", f"{cached}/{quote(path)}")])
        sha256 = entry["lfs"]["oid"]
        facts += [("X-Linked-Etag", f'"{sha256}"'), ("X-Linked-Size", entry["size"])]
        signed = f"{self.cdn.url}/{sha256}?signature={self.signature}"
        return Reply(302, b"Found", [*facts, ("Location", signed)])

    def _tree(self, url, files, folder):
        query, prefix, entries = dict(parse_qsl(url.query)), f"{folder}/".lstrip("/"), {}
        for path in (path for path in sorted(files) if path.startswith(prefix)):
            name, slash, _ = path.removeprefix(prefix).partition("/")
            if slash and query.get("recursive") != "true":
                entries[name] = {"type": "directory", "path": prefix + name, "oid": "0", "size": 0}
            else:
                entries[path] = _entry(path, files[path])
        if not entries:
            return _refusal(404, "EntryNotFound")
        start = int(query.get("cursor", 0))
        stop = start + _PAGE_SIZE
        later = f"{self.site.url}{url.path}?recursive={query.get('recursive')}&cursor={stop}"
        link = [("Link", f'<{later}>; rel="next"')] * (stop < len(entries))
        return _json(list(entries.values())[start:stop], link)


def _entry(path, content):
    blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
    entry = {"type": "file", "path": path, "size": len(content), "oid": blob}
    if not path.endswith((".json", ".txt")):
        entry["lfs"] = {"oid": _sha256(content), "size": len(content), "pointerSize": 130}
    return entry


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


def _refusal(status, code):
    return Reply(status, headers=[("X-Error-Code", code)])


def _json(content, headers=()):
    return Reply(200, json.dumps(content).encode(), headers)
