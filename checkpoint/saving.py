"""`save` and `remove`."""

from collections.abc import Mapping
from typing import Any

from fsio import store, uris
from fsio.checkpoint import formats, trees
from fsio.checkpoint.formats import bundle_commit
from fsio.checkpoint.formats.bundle_names import MEMBER_SUFFIX
from fsio.checkpoint.manifest import Manifest, checked_metadata
from fsio.checkpoint.transfer import Progress
from fsio.errors import Error, NotFoundError
from fsio.uris import UriLike


def save(
    uri: UriLike,
    tree: object,
    format: str | None = None,
    overwrite: bool = False,
    metadata: Mapping[str, Any] | None = None,
    *,
    progress: Progress | None = None,
) -> None:
    """Stores `tree` durably. Whatever happens, `uri` holds the old checkpoint or the new one.

    Args:
        uri: The file to write, or the prefix of a bundle. Missing folders are created.
        tree: Dicts, lists and tuples of arrays, numbers, strings and None.
        format: The name of a format. By default the suffix of `uri` chooses.
        overwrite: Whether an existing checkpoint may be replaced.
        metadata: JSON values to keep with it.
        progress: Called with the bytes written so far and the bytes in all.
    """
    uri = uris.text(uri)
    try:
        writer = formats.for_saving(uri, format)
        structure, tensors = trees.flatten(tree)
        contents = formats.Contents(tensors, Manifest(structure, checked_metadata(metadata)))
        writer.write(uri, contents, overwrite, progress)
    except Error as error:
        error.uri = error.uri or uri
        raise


def remove(uri: UriLike) -> None:
    """Deletes a checkpoint's files, the one that names the others first. It may be damaged."""
    uri = uris.text(uri)
    files = bundle_commit.members(uri) or bundle_commit.members(MEMBER_SUFFIX.sub("", uri))
    if not files:
        raise NotFoundError("there is no checkpoint here", uri)
    for batch in (files[:1], files[1:]):
        for failure in store.delete(batch).values():
            raise failure
