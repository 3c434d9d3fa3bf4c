"""`fsio show`."""

from typing import Annotated

import numpy as np
import typer

from fsio import checkpoint, uris
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.destination import Terms
from fsio.checkpoint.schema.dtypes import Array
from fsio.cli import failures, options, terminal
from fsio.cli.records import contents
from fsio.cli.views import contents_view, layout, values
from fsio.errors import InvalidArgumentError
from fsio.streams import FileWriter
from fsio.writing import Replacement


def show(
    uri: Annotated[str, typer.Argument(metavar="URI", help="A checkpoint.")],
    name: Annotated[
        str, typer.Argument(metavar="[NAME]", help="A tensor, or a path above some.")
    ] = "",
    part: Annotated[
        str | None, typer.Argument(metavar="[SLICE]", help="As in numpy: 0, or ':2,-8:'.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Print every value.")] = False,
    out: Annotated[
        str | None, typer.Option("--out", "-o", metavar="NPY", help="Save the values as .npy.")
    ] = None,
    overwrite: options.Overwrite = False,
    policy: options.PolicyFile = None,
    json: options.Json = False,
) -> None:
    """Print one tensor's values, statistics and histogram, or the leaves of a subtree."""
    if out is not None:
        registry.destination(uris.expanded(out), overwrite).check()
    if name.startswith("--"):
        raise InvalidArgumentError(f"{name!r} is not an option of show")
    uri = options.latest(uri)
    with checkpoint.open(uri, options.policy(policy)) as reader, failures.damage_as_finding():
        if (full_name := contents.full_name(name, reader)) is None:
            leaves = contents.subtree(reader, name, everything)
            if part or out:
                raise InvalidArgumentError(f"{name!r} is a subtree; name one tensor in it", uri)
            if json:
                terminal.write_json(contents_view.subtree_json(name, leaves))
            else:
                terminal.write(contents_view.subtree_lines(name, leaves))
            return
        with terminal.progress("Reading") as progress:
            shown = contents.tensor(reader, full_name, part, bool(everything or out), progress)
    if out is not None:
        _save(uris.expanded(out), shown.array, overwrite)
    if json:
        rest = {"out": out} if out else {"values": values.as_json(shown.array)}
        terminal.write_json(contents_view.tensor_json(shown) | rest)
    else:
        saved = ["", layout.heading(out, "saved", _savable(shown.array).dtype.name)] if out else []
        terminal.write(contents_view.tensor_lines(shown, everything) + saved)


def _savable(array: Array) -> Array:
    if array.dtype != object:
        return values.plain(array)
    if any(item.endswith(b"\0") for item in array.flat):
        raise InvalidArgumentError(".npy would drop a string's last NUL; use convert --select")
    return array.astype(bytes)


def _save(uri: str, array: Array, overwrite: bool) -> None:
    savable = _savable(array)

    def write(terms: Terms) -> None:
        with FileWriter(uri, "wb", Replacement(uri, terms.replacing()), 0) as file:
            np.lib.format.write_array(file, savable, allow_pickle=False)

    registry.destination(uri, overwrite).publish("", write)
