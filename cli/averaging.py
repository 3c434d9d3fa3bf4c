"""`fsio average`."""

from typing import Annotated

import typer

from fsio import checkpoint
from fsio.cli import failures, options, terminal
from fsio.cli.views import conversion_view
from fsio.errors import InvalidArgumentError


def average(
    sources: Annotated[
        list[str], typer.Argument(metavar="SRC...", help="Checkpoints, or with --last, a run.")
    ],
    output: Annotated[str, typer.Option("--output", "-o", metavar="DST", help="The new one.")],
    weights: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="One for each source. Equal by default.")
    ] = None,
    last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Take a run's newest N steps.")
    ] = None,
    select: options.Select = None,
    exclude: options.Exclude = None,
    metadata: options.Metadata = None,
    format: options.Format = None,
    max_shard_size: options.MaxShardSize = None,
    overwrite: options.Overwrite = False,
    policy: options.PolicyFile = None,
    json: options.Json = False,
) -> None:
    """Write the weighted mean of checkpoints. What is not a float comes from the last."""
    rules = options.policy(policy)
    opened = [] if last else sources
    with failures.damage_as_finding(opened, rules), terminal.progress("Averaging") as progress:
        done = checkpoint.average(
            sources,
            output,
            None if weights is None else _parse_weights(weights),
            last=last,
            select=select or None,
            exclude=exclude,
            metadata=options.metadata(metadata),
            format=format,
            max_shard_size=options.size(max_shard_size),
            overwrite=overwrite,
            policy=rules,
            progress=progress,
        )
    if json:
        terminal.write_json(conversion_view.as_json(done, dry_run=False))
    else:
        terminal.write(conversion_view.lines(done, False, f"the mean of {last or len(sources)}"))


def _parse_weights(text: str) -> list[float]:
    try:
        return list(map(float, text.split(",")))
    except ValueError:
        raise InvalidArgumentError(f"--weights takes numbers such as 1,1,2, not {text!r}") from None
