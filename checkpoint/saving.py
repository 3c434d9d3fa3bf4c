"""`save`."""

from collections.abc import Mapping
from typing import Any

from fsio import uris
from fsio.checkpoint import formats, trees
from fsio.checkpoint.manifest import Manifest, checked_metadata
from fsio.checkpoint.transfer import Progress
from fsio.errors import Error
from fsio.uris import UriLike


def save(
    uri: UriLike,
    tree: object,
    format: str | None = None,
    overwrite: bool = False,
    metadata: Mapping[str, Any] | None = None,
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
        max_shard_size: For safetensors, the most bytes of tensors in one file.
        progress: Called with the bytes written so far and the bytes in all.
    """
    uri = uris.text(uri)
    try:
        writer = formats.for_saving(uri, format)
        structure, tensors = trees.flatten(tree)
        manifest = Manifest(structure, checked_metadata(metadata))
        contents = formats.Contents(tensors, manifest, max_shard_size)
        writer.write(uri, contents, overwrite, progress)
    except Error as error:
        error.uri = error.uri or uri
        raise
