"""Puts a page together, and sends it where it is wanted."""

import base64
import gzip
import hashlib
import html
import json
import string
import sys
from importlib import resources
from typing import Any

from fsio import store, uris
from fsio.cli import terminal
from fsio.cli.views import figures, layout
from fsio.errors import AlreadyExistsError, InvalidArgumentError, redacted
from fsio.plugin import WriteOptions

Content = dict[str, Any]
"""JSON with a `title`. Text from files has been through `printable`."""

_SCRIPTS = ("parts", "table", "map", "charts", "checkpoint", "run", "diff", "main")
_LARGEST_PLAIN = 1 << 20


class Target:
    """The value of `--html`. A page that may not be written is refused before any work."""

    def __init__(self, given: str, overwrite: bool, wants_json: bool) -> None:
        if wants_json:
            raise InvalidArgumentError("give either --json or --html")
        self._uri = None if given == "-" else uris.expanded(given)
        self._overwrite = overwrite
        if self._uri and not self._uri.lower().endswith((".html", ".htm")):
            raise InvalidArgumentError("a page's name must end in .html", self._uri)
        if self._uri and not overwrite and store.find(self._uri):
            raise AlreadyExistsError("this already exists; add --overwrite", self._uri)

    def write(self, content: Content) -> None:
        page = _rendered(content)
        if self._uri is None:
            sys.stdout.flush()
            sys.stdout.buffer.write(page)
            return
        store.make_parents(self._uri)
        store.put(self._uri, [page], WriteOptions(create_only=not self._overwrite))
        terminal.write([layout.heading(f"Wrote {redacted(self._uri)}", figures.size(len(page)))])


def number(value: float | None) -> float | str | None:
    """Returns as many digits as a page shows, and a string for what JSON lacks."""
    if value is None or isinstance(value, int):
        return value
    return float(f"{value:.5g}") if abs(value) < 1e308 else json.dumps(value)


def _rendered(content: Content) -> bytes:
    """The page's own policy forbids every request, and every script but the one hashed here."""
    data = json.dumps(content, separators=(",", ":"), allow_nan=False)
    if len(data) > _LARGEST_PLAIN:
        data = json.dumps(base64.b64encode(gzip.compress(data.encode(), 4, mtime=0)).decode())
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    page = string.Template(_asset("page.html")).substitute(
        title=html.escape(content["title"]),
        style=_asset("page.css"),
        data=data.replace("<", r"\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode()


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text("utf-8")
