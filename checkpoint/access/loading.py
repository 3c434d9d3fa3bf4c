"""`load` and `open`."""

from typing import Any

from fsio import uris
from fsio.checkpoint.access import restoring
from fsio.checkpoint.access.reader import Reader, restarting, with_reader
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.names import Select, Selection, terms_of
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.transfer.read import Transfer
from fsio.errors import InvalidArgumentError
from fsio.progress import Progress
from fsio.uris import UriLike


def open(uri: UriLike, policy: Policy | None = None) -> Reader:
    """Opens a checkpoint and validates it, reading only its metadata."""
    return restarting(lambda: Reader(uris.expanded(uri), policy or DEFAULT))


def load(
    uri: UriLike,
    select: Select | None = None,
    like: object = None,
    into: object = None,
    policy: Policy | None = None,
    mmap: bool = False,
    *,
    progress: Progress | None = None,
) -> Any:
    """Returns the tree that fsio saved, or a flat `{name: array}` for another tool's file.

    Args:
        uri: A prefix, any file of a checkpoint, or a folder that holds one.
        select: Names or glob patterns of the tensors to read.
        like: A tree with the expected structure, shapes and dtypes. The result has its types.
        into: Such a tree, filled in place. Damage found mid-read leaves its arrays undefined.
        policy: The limits that the file must keep to.
        mmap: Give verified copy-on-write views of a local file. A program that rewrites the file
            in place can then change them.
        progress: Called with the bytes read so far and the bytes in all.
    """
    if into is not None and (like is not None or mmap):
        raise InvalidArgumentError("into= cannot be combined with like= or mmap=")
    terms = None if select is None else terms_of(select)

    def read(reader: Reader) -> object:
        chosen = None if terms is None else Selection(terms, reader.table.tensors, reader.uri)
        transfer = reader.transfer(mmap, progress)
        if like is None and into is None:
            return _stored_tree(reader, transfer, chosen)
        template = like if into is None else into
        return restoring.restore(reader, transfer, template, chosen, in_place=into is not None)

    return with_reader(uri, policy, read)


@gc_pause.paused()
def _stored_tree(reader: Reader, transfer: Transfer, chosen: Selection | None) -> object:
    tensors = reader.stored
    if chosen is not None:
        tensors = tensors.only([name for name in tensors if name in chosen])
    arrays = dict(zip(tensors.names, transfer.run_with(tensors.rows), strict=True))
    reader.enforce(arrays)
    return reader.build_tree(arrays, reader.decoder(), pruning=chosen is not None)
