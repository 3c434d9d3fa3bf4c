"""`fsio diff`."""

from typing import Annotated

import typer

from fsio import checkpoint
from fsio.cli import failures, options, terminal
from fsio.cli.pages import diff_page, page
from fsio.cli.views import diff_view


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A checkpoint.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another, in any format.")],
    atol: Annotated[float, typer.Option(metavar="X", help="Absolute tolerance.")] = 0.0,
    rtol: Annotated[float, typer.Option(metavar="X", help="Tolerance relative to B.")] = 0.0,
    select: options.Select = None,
    exclude: options.Exclude = None,
    rename: options.Rename = None,
    policy: options.PolicyFile = None,
    json: options.Json = False,
    html: options.Html = None,
    overwrite: options.Overwrite = False,
) -> int:
    """Compare two checkpoints' tensors: weights first, and the worst first."""
    limits, a, b = options.policy(policy), options.latest(a), options.latest(b)
    target = None if html is None else page.Target(html, overwrite, json)
    with failures.damage_as_finding([a, b], limits), terminal.progress("Comparing") as progress:
        found = checkpoint.diff(
            a,
            b,
            atol=atol,
            rtol=rtol,
            select=select or None,
            exclude=exclude,
            rename=options.renames(rename),
            policy=limits,
            progress=progress,
        )
    if target:
        target.write(diff_page.content(a, b, found))
    elif json:
        terminal.write_json(diff_view.as_json(found))
    else:
        terminal.write(diff_view.lines(found))
    return failures.FINE if found.equal else failures.FINDING
