"""`fsio verify`."""

from typing import Annotated

import typer

from fsio.checkpoint.tools.verification import Series
from fsio.cli import failures, options, terminal
from fsio.cli.records import verdicts
from fsio.cli.views import verdict_view


def verify(
    uris: Annotated[
        list[str], typer.Argument(metavar="URI...", help="Checkpoints, folders or runs.")
    ],
    policy: options.PolicyFile = None,
    allow_non_finite: Annotated[
        bool, typer.Option("--allow-non-finite", help="Do not count NaN and infinity as findings.")
    ] = False,
    json: options.Json = False,
) -> int:
    """Check structure, every checksum, NaN and infinity, and a policy's rules."""
    series = Series(options.policy(policy), finite=not allow_non_finite)
    status = failures.FINE
    results = []
    for verdict in (
        v for uri in uris for v in verdicts.of(uri, series, lambda: terminal.progress("Verifying"))
    ):
        if verdict.error:
            status = max(status, failures.report(verdict.error))
        elif verdict.report is not None and not verdict.report.ok:
            status = max(status, failures.FINDING)
        if not json:
            terminal.write(verdict_view.lines(verdict))
        elif not verdict.passed_over:
            results.append(verdict_view.as_json(verdict))
    if json:
        terminal.write_json({"ok": status == failures.FINE, "checkpoints": results})
    return status
