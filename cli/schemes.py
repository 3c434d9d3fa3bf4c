"""`fsio schemes` and `conformance`."""

import contextlib
import sys
from importlib.metadata import entry_points
from typing import Annotated
from xml.etree import ElementTree

import typer

import fsio
from fsio.cli import failures, options, terminal
from fsio.cli.views import layout
from fsio.cli.views.layout import Column

_GROUP = "fsio.filesystems"
_NOT_PASSED = {"failure", "error", "skipped"}


def schemes(json: options.Json = False) -> None:
    """List the URI schemes that have a plugin."""
    # No plugin is started: a cloud's would look for credentials, perhaps over the network.
    installed = {point.name.lower(): point.value for point in entry_points(group=_GROUP)}
    plugins = {scheme: installed.get(scheme) for scheme in fsio.schemes()}
    if json:
        terminal.write_json(
            [{"scheme": name, "plugin": plugin} for name, plugin in plugins.items()]
        )
        return
    rows = [(f"{name}://", plugin or "") for name, plugin in plugins.items()]
    lines = layout.table([Column("scheme", "bold"), Column("plugin", elastic=True)], rows)
    terminal.write([*lines, "", "Any other scheme is looked for in fsspec."])


def conformance(
    folders: Annotated[
        list[str] | None,
        typer.Argument(metavar="[URI]...", help="Scratch folders. By default, local and memory."),
    ] = None,
    junit: Annotated[
        str | None, typer.Option(metavar="XML", help="Also write a JUnit report.")
    ] = None,
    stop_early: Annotated[
        bool, typer.Option("--stop-early", "-x", help="Stop at the first failure.")
    ] = False,
    json: options.Json = False,
) -> int:
    """Test that a scheme behaves as fsio needs it to."""
    from fsio.conformance import run

    if not json:
        return min(run(folders or (), junit, stop_early=stop_early), failures.CANNOT)
    report = junit or "memory://conformance.xml"
    with contextlib.redirect_stdout(sys.stderr):
        status = run(folders or (), report, stop_early=stop_early)
    cases = list(ElementTree.fromstring(fsio.read_bytes(report)).iter("testcase"))
    failed = [c.get("name") for c in cases if {part.tag for part in c} & _NOT_PASSED]
    terminal.write_json({"ok": status == failures.FINE, "cases": len(cases), "failed": failed})
    return min(status, failures.CANNOT)
