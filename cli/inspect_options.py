"""The arguments of `fsio inspect`. They stand apart, so that it can run without typer."""

from typing import Annotated

import typer

from fsio.checkpoint import Policy
from fsio.cli import inspecting, options, terminal
from fsio.cli.records.inspection import Inspector
from fsio.cli.records.listing import Scope
from fsio.cli.views.tensor_tree import Order
from fsio.cli.views.tensor_view import Arrangement
from fsio.errors import InvalidArgumentError


def inspect(
    uri: Annotated[
        str, typer.Argument(metavar="URI", help="A checkpoint, a model, or a run's folder.")
    ],
    select: options.Select = None,
    exclude: options.Exclude = None,
    flat: Annotated[bool, typer.Option("--flat", help="List full names, not a tree.")] = False,
    depth: Annotated[
        int | None, typer.Option("--depth", "-d", min=1, metavar="N", help="Levels of the tree.")
    ] = None,
    sort: Annotated[Order, typer.Option(help="The order of the tensors.")] = Order.NAME,
    stats: Annotated[
        bool, typer.Option("--stats", help="Read the values, and add their statistics.")
    ] = False,
    tags: options.Tags = None,
    policy: options.PolicyFile = None,
    json: options.Json = False,
    html: options.Html = None,
    overwrite: options.Overwrite = False,
) -> int:
    """List a checkpoint's tensors, a model's signatures and ops, or a run's steps."""
    if flat and depth:
        raise InvalidArgumentError("--depth is for the tree, so it cannot go with --flat")
    limits, tag_list = options.policy(policy) or Policy(), options.split_tags(tags)
    if html is None:
        scope, arrangement = Scope(select, exclude, stats, json), Arrangement(flat, depth, sort)
        return inspecting.inspect(uri, scope, arrangement, tag_list, limits, json)
    from fsio.cli.pages import inspection_page, page
    from fsio.cli.records import verdicts

    target = page.Target(html, overwrite, json)
    with terminal.progress("Reading") as progress:
        inspector = Inspector(Scope(select, exclude, stats=True), tag_list, limits, True, progress)
        found = inspector.inspect(uri)
        if found.checkpoints and found.is_run:
            found.checkpoints = verdicts.marking(found, limits, progress)
    target.write(inspection_page.content(found))
    return inspecting.status_of(found)
