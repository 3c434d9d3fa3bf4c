"""What `verify` found, as text or JSON."""

from fsio.checkpoint import Finding, Report
from fsio.cli import failures, terminal
from fsio.cli.records.verdicts import Verdict
from fsio.cli.views import figures, layout
from fsio.errors import printable, redacted

_MAX_UNCHECKED = 5


def as_json(verdict: Verdict) -> dict[str, object]:
    """Returns the report's fields, or the error."""
    uri, report, error, _ = verdict
    if report is None:
        return {"uri": redacted(uri), "ok": False, "error": error and failures.describe(error)}
    findings = [finding._asdict() for finding in report.findings]
    return {"ok": report.ok} | vars(report) | {"uri": redacted(report.uri), "findings": findings}


def lines(verdict: Verdict) -> list[str]:
    """Returns nothing for an error, which belongs on stderr."""
    if verdict.passed_over:
        return [f"- {layout.heading(redacted(verdict.uri), 'not checked', verdict.passed_over)}"]
    return [] if verdict.report is None else _lines(verdict.report)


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
