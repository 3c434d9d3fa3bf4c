"""`convert`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from fsio import directories, uris
from fsio.checkpoint.access import renaming
from fsio.checkpoint.access.reader import Reader, with_reader
from fsio.checkpoint.access.renaming import Rename
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.format import FolderFormat
from fsio.checkpoint.schema.names import Filter, Select
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.tools import model_folders
from fsio.checkpoint.tools.casting import Cast
from fsio.checkpoint.tools.rewriting import Conversion, Recipe, audited, rewrite
from fsio.progress import Progress
from fsio.uris import UriLike


def convert(
    src: UriLike,
    dst: UriLike,
    *,
    select: Select | None = None,
    exclude: Select | None = None,
    rename: Rename = (),
    cast: Cast | None = None,
    metadata: Mapping[str, Any] | None = None,
    format: str | None = None,
    max_shard_size: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    policy: Policy | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Writes a checkpoint anew, verifying it on the way. `dst` may be `src` itself.

    Args:
        src: Any checkpoint that `load` takes, or a model's folder as on the Hugging Face Hub.
        dst: The file or prefix to write. As in `save`, it ends up old or new, never neither.
            For a model's folder, another folder: one that exists, or a name that ends in "/".
        select: Names or glob patterns of the tensors to keep.
        exclude: The same, of those to leave out.
        rename: Regular expressions with their replacements, applied in order as by `re.sub`.
        cast: A dtype for every array of its family (floating-point, integer or complex), or
            dtypes by name or pattern. Like `select`, it goes by the names before renaming.
        metadata: JSON values to add to those of `src`.
        format: The name of a format. By default the suffix of `dst` chooses.
        max_shard_size: For safetensors, the most bytes of tensors in one file.
        overwrite: Whether an existing checkpoint may be replaced.
        dry_run: Only work out what would be written, from the metadata.
        policy: The limits and rules that `src` must keep to.
        progress: Called with the bytes written so far and the bytes in all.
    """
    source, target = uris.expanded(src), uris.expanded(dst)
    wanted, renames = Filter(select, exclude), renaming.listed(rename)
    recipe = Recipe(wanted, renames, cast, metadata, format, max_shard_size, overwrite, dry_run)
    is_own_folder = any(isinstance(f, FolderFormat) and f.name == format for f in registry.FORMATS)
    are_folders = directories.isdir(source) and (target.endswith("/") or directories.isdir(target))
    if are_folders and not is_own_folder:  # A format that is a folder writes its own.
        return model_folders.convert(source, target, recipe, policy, progress)

    def run(reader: Reader) -> Conversion:
        return rewrite(reader, target, recipe, progress, partial(audited, reader))

    return with_reader(source, policy, run)
