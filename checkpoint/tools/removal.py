"""Which files make up a checkpoint, and `remove`."""

import contextlib

from fsio import directories, store, uris
from fsio.checkpoint import formats
from fsio.checkpoint.formats import Format
from fsio.checkpoint.formats.bundle import files as bundle_files
from fsio.checkpoint.formats.bundle.names import DATA, INDEX, MEMBER_SUFFIX
from fsio.checkpoint.formats.common import publishing
from fsio.checkpoint.formats.locate import locate
from fsio.checkpoint.formats.recognition import is_table, recognise
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, NotFoundError
from fsio.uris import UriLike


def remove(uri: UriLike) -> None:
    """Deletes a checkpoint, which may be damaged. It takes any path that `load` takes.

    The file that names the others goes first. A folder and its state file stay.
    """
    publishing.delete(files_of(uri))


def files_of(uri: UriLike) -> list[str]:
    """Returns a checkpoint's files and what dead writers left of it, the naming one first."""
    uri = uris.expanded(uri)
    with contextlib.closing(FileSet()) as files:
        try:
            format, found = locate(uri, files, _recognise_damaged)
        except (NotFoundError, DataLossError):
            if remains := _remains(uri):
                return remains
            raise
    if format is None:
        raise NotFoundError("this model has no variables", uri)
    if format is formats.BUNDLE:
        return _bundle_members(found)
    if format is formats.V1:
        return _v1_files(found)
    return publishing.members(found)


def _recognise_damaged(uri: str, files: FileSet) -> Format:
    """Takes the name's word for a file whose content is too damaged to say what it is."""
    try:
        return recognise(uri, files)
    except DataLossError:
        if uri.endswith(".safetensors" + formats.SET_INDEX):
            return formats.SAFETENSORS_SET
        if formats.V1_FILE.search(uri):
            return formats.V1
        for format in formats.FORMATS:
            if formats.suffix_of(uri) in format.suffixes:
                return format
        raise


def _remains(uri: str) -> list[str]:
    """Returns the shards of a checkpoint that has lost its index."""
    prefix = MEMBER_SUFFIX.sub("", uri)
    if not uris.split(prefix)[1] or not directories.isdir(uris.split(prefix)[0]):
        return []
    bundle = bundle_files.members(prefix)
    if bundle and bundle != [prefix + ".meta"]:  # Alone, that is a graph.
        return bundle
    return [file for file in publishing.members(uri) if file != uri]


def _bundle_members(prefix: str) -> list[str]:
    """Other programs have `.index` files too, so one with no shards must look like a bundle's."""
    members = bundle_files.members(prefix)
    if not any(map(DATA.search, members)):
        with contextlib.closing(FileSet()) as files:
            if not is_table(prefix + INDEX, files):
                raise NotFoundError("there is no checkpoint here, only some other .index", prefix)
    return members


def _v1_files(uri: str) -> list[str]:
    prefix = formats.V1_SHARD.sub("", uri)
    folder, name = uris.split(prefix)
    ends = sorted(entry.name[len(name) :] for entry in store.entries(folder, name))
    count = uri.rpartition("-")[2]
    shards = [end for end in ends if formats.V1_SHARD.match(end) and end.endswith(count)]
    own = [""] if prefix == uri else shards
    return [prefix + end for end in [*own, ".meta"] if end in ends]
