"""`save`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fsio import uris
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.format import Contents, Format
from fsio.checkpoint.formats.common.team import Group, Team
from fsio.checkpoint.schema.manifest import Manifest, checked_metadata
from fsio.checkpoint.trees import flattening, random_state
from fsio.errors import naming
from fsio.progress import Progress
from fsio.uris import UriLike


def save(
    uri: UriLike,
    tree: object,
    format: str | None = None,
    overwrite: bool = False,
    metadata: Mapping[str, Any] | None = None,
    group: Group | None = None,
    *,
    max_shard_size: int | None = None,
    progress: Progress | None = None,
) -> None:
    """Stores `tree` durably. Whatever happens, `uri` holds the old checkpoint or the new one.

    Args:
        uri: The file to write, or the prefix of a bundle. Missing folders are created.
        tree: Dicts, lists and tuples of arrays, numbers, strings and None.
        format: The name of a format. By default the suffix of `uri` chooses.
        overwrite: Whether an existing checkpoint may be replaced.
        metadata: JSON values to keep with it.
        group: The processes that each call this with their own part of the tree.
        max_shard_size: For safetensors, the most bytes of tensors in one file.
        progress: Called with the bytes written so far and the bytes in all.
    """
    uri, team = uris.expanded(uri), Team(group)
    prepared = team.each(lambda: prepare(uri, tree, format, metadata, team, max_shard_size))
    prepared.write(overwrite, progress)


class Prepared(NamedTuple):
    """A save whose tree has been accepted, and that has touched no file yet."""

    uri: str
    format: Format
    contents: Contents

    def write(self, overwrite: bool, progress: Progress | None = None, **known: bool) -> None:
        """`known` has what a manager can tell the `Destination`."""
        with naming(self.uri):
            destination = registry.destination(self.uri, overwrite, **known)
            self.format.write(destination, self.contents, progress)


def prepare(
    uri: str,
    tree: object,
    format: str | None,
    metadata: Mapping[str, Any] | None,
    team: Team,
    max_shard_size: int | None = None,
) -> Prepared:
    """Checks the arguments of `save`, and flattens the tree."""
    with naming(uri):
        writer = registry.for_saving(uri, format)
        with random_state.in_group(team.rank, team.size):
            structure, tensors = flattening.flatten(tree, partial=team.size > 1)
        manifest = Manifest(structure, checked_metadata(metadata))
        contents = Contents(tensors, manifest, max_shard_size, team=team)
        registry.check_writable(writer, contents)
        return Prepared(uri, writer, contents)
