"""`fsio verify`."""

from typing import Annotated

import typer

from fsio import checkpoint
from fsio.checkpoint import Finding, Report
from fsio.cli import failures, options, terminal
from fsio.cli.views import figures, layout
from fsio.errors import Error, printable, redacted

_MAX_UNCHECKED = 5


def verify(
    uris: Annotated[list[str], typer.Argument(metavar="URI...", help="Checkpoints.")],
    policy: options.PolicyFile = None,
    allow_non_finite: Annotated[
        bool, typer.Option("--allow-non-finite", help="Do not count NaN and infinity as findings.")
    ] = False,
    json: options.Json = False,
) -> int:
    """Check structure, every checksum, NaN and infinity, and a policy's rules."""
    rules = options.policy(policy)
    status = failures.FINE
    results: list[dict[str, object]] = []
    for uri in uris:
        try:
            with terminal.progress("Verifying") as progress:
                report = checkpoint.verify(
                    uri, rules, finite=not allow_non_finite, progress=progress
                )
        except Error as error:
            status = max(status, failures.report(error))
            results.append({"uri": redacted(uri), "ok": False, "error": failures.describe(error)})
            continue
        status = max(status, failures.FINE if report.ok else failures.FINDING)
        results.append(_as_json(report))
        if not json:
            terminal.write(_lines(report))
    if json:
        terminal.write_json({"ok": status == failures.FINE, "checkpoints": results})
    return status


def _as_json(report: Report) -> dict[str, object]:
    findings = [finding._asdict() for finding in report.findings]
    return {"ok": report.ok} | vars(report) | {"uri": redacted(report.uri), "findings": findings}


def _lines(report: Report) -> list[str]:
    verdict = terminal.paint("✓", "green") if report.ok else terminal.paint("✗", "red")
    facts = ["ok" if report.ok else figures.counted(len(report.findings), "finding")]
    if report.format is not None:
        facts += figures.counted(report.tensors, "tensor"), figures.size(report.nbytes)
    if report.unreadable:
        facts.append(f"{len(report.unreadable):,} not read")
    lines = [f"{verdict} {layout.heading(redacted(report.uri), *facts)}"]
    for finding in report.findings:
        lines += _finding(finding)
    for note in _omissions(report):
        lines += ["  " + terminal.paint(line, "dim") for line in layout.wrapped(note, 2)]
    return lines


def _finding(finding: Finding) -> list[str]:
    kind = terminal.paint(f"{finding.kind:<12}", "red" if finding.kind == "damage" else "yellow")
    first, *rest = layout.wrapped(str(finding), 14)
    name = printable(finding.tensor or "")
    if first.startswith(name):
        first = terminal.paint(name, "bold") + first[len(name) :]
    return [f"  {kind}{first}", *(" " * 14 + line for line in rest)]


def _omissions(report: Report) -> list[str]:
    """Says what the verdict does not cover."""
    unread = [printable(f"Not read: {name}: {why}") for name, why in report.unreadable.items()]
    notes = figures.first(unread, _MAX_UNCHECKED)
    unchecked = [name for name in report.unchecked if name not in report.unreadable]
    if unchecked and len(report.unchecked) == report.tensors:
        return [*notes, "No tensor has a checksum, so changed values would not show."]
    if unchecked:
        return [*notes, "No checksum: " + ", ".join(figures.first(unchecked, _MAX_UNCHECKED))]
    return notes
