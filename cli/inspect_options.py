"""The arguments of `fsio inspect`. They stand apart, so that it can run without typer."""

from typing import Annotated

import typer

from fsio.cli import inspecting, options
from fsio.cli.inspecting import Order, View
from fsio.errors import InvalidArgumentError


def inspect(
    uri: Annotated[
        str, typer.Argument(metavar="URI", help="A checkpoint, a model, or a run's folder.")
    ],
    select: options.Select = None,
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
) -> None:
    """List a checkpoint's tensors, a model's signatures and ops, or a run's steps."""
    if flat and depth:
        raise InvalidArgumentError("--depth is for the tree, so it cannot go with --flat")
    view = View(select or None, flat, depth, sort, stats)
    inspecting.inspect(uri, view, options.split_tags(tags), options.policy(policy), json)
