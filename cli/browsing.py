"""`fsio ls`, `cat` and `stat`."""

import codecs
import re
import sys
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import typer

import fsio
from fsio import directories, store, uris
from fsio.cli import failures, options, terminal
from fsio.cli.views import figures, layout
from fsio.cli.views.layout import Column
from fsio.errors import Error, NotFoundError, printable, redacted
from fsio.plugin import MIB, Stat


class _Item(NamedTuple):
    name: str
    uri: str
    stat: Stat


def ls(
    places: Annotated[
        list[str] | None,
        typer.Argument(metavar="[URI]...", help="Folders, files, prefixes or quoted globs."),
    ] = None,
    long: Annotated[
        bool, typer.Option("--long", "-l", help="Give sizes and times in a pipe too.")
    ] = False,
    recursive: Annotated[
        bool, typer.Option("--recursive", "-r", "-R", help="List all that is below.")
    ] = False,
    json: options.Json = False,
) -> int:
    """List files."""
    status = failures.FINE
    items: list[_Item] = []
    for uri in places or ["."]:
        try:
            items += sorted(_listing(uri, recursive, bare=len(places or ()) <= 1))
        except Error as error:
            status = failures.report(error)
    if json:
        terminal.write_json([{"name": item.name} | _as_json(item.uri, item.stat) for item in items])
    elif long or sys.stdout.isatty():
        terminal.write(_table(items))
    else:
        terminal.write(printable(item.name) + "/" * item.stat.is_dir for item in items)
    return status


def _listing(uri: str, recursive: bool, bare: bool) -> Iterator[_Item]:
    found = store.find(uri)
    if found is None:
        matches = fsio.glob(uri) if re.search(r"[*?\[]", uri) else []
        yield from (_Item(redacted(file), file, _stat(file)) for file in matches or _members(uri))
    elif not found.is_dir:
        yield _Item(redacted(uri), uri, found)
    else:
        for entry in directories.descendants(uri) if recursive else directories.children(uri):
            child = uris.join(uri, entry.name)
            stat = entry.stat or (Stat(0, is_dir=True) if entry.is_dir else _stat(child))
            yield _Item(entry.name if bare else redacted(child), child, stat)


def _stat(uri: str) -> Stat:
    """A link that dangles is listed, though it has nothing to describe."""
    return store.find(uri) or Stat(0)


def _members(prefix: str) -> list[str]:
    from fsio.checkpoint.tools import copying, removal

    if not copying.is_prefix(prefix):
        raise NotFoundError("there is no such file, folder or checkpoint", prefix)
    return removal.files_of(prefix)


def _table(items: list[_Item]) -> list[str]:
    columns = [Column(right=True), Column(style="dim", spare=1), Column(elastic=True)]
    rows = [
        (
            "" if stat.is_dir else figures.size(stat.size),
            figures.moment(stat.mtime_ns / 1e9),
            name + "/" * stat.is_dir,
        )
        for name, _, stat in items
    ]
    return layout.table(columns, rows, ["blue" if item.stat.is_dir else "" for item in items])


def _as_json(uri: str, stat: Stat) -> dict[str, object]:
    return {"uri": redacted(uri), **stat._asdict()}


def stat(
    uri: Annotated[str, typer.Argument(metavar="URI", help="A file, folder or prefix.")],
    json: options.Json = False,
) -> None:
    """Describe a file, a folder, or a checkpoint's files together."""
    found = store.find(uri)
    members = {} if found else {file: store.stat(file) for file in _members(uri)}
    found = found or next(iter(members.values()))._replace(
        size=sum(member.size for member in members.values())
    )
    if json:
        files = [_as_json(*member) for member in members.items()]
        terminal.write_json(_as_json(uri, found) | ({"files": files} if files else {}))
        return
    facts: dict[str, str | list[str]] = {
        "size": "" if found.is_dir else f"{figures.size(found.size)} ({found.size:,} bytes)",
        "modified": figures.moment(found.mtime_ns / 1e9),
        "version": found.version,
        "files": [f"{uris.split(f)[1]} ({figures.size(s.size)})" for f, s in members.items()],
    }
    kind = "checkpoint" if members else "folder" if found.is_dir else "file"
    terminal.write([layout.heading(redacted(uri), kind), *layout.labelled(facts)])


def cat(files: Annotated[list[str], typer.Argument(metavar="URI...", help="Files.")]) -> None:
    """Print files. A pipe gets the exact bytes; a terminal gets control codes spelled out."""
    for uri in files:
        with fsio.open(uri, "rb") as file:
            pieces = iter(lambda: file.read(MIB), b"")
            if not sys.stdout.isatty():
                sys.stdout.buffer.writelines(pieces)
                continue
            for text in codecs.iterdecode(pieces, "utf-8", "backslashreplace"):
                sys.stdout.write(printable(text.replace("\r\n", "\n"), keep="\n\t"))
