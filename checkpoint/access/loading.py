"""`load` and `open`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fsio import uris
from fsio.checkpoint.access import restoring
from fsio.checkpoint.access.reader import Reader, restarting, tied_groups, with_reader
from fsio.checkpoint.access.streaming import Streams
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.columns import PLAIN, Tensors
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.names import Select, Selection, terms_of
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.schema.table import Range, Stored
from fsio.checkpoint.transfer.memory import LEAST_ALIGNED
from fsio.checkpoint.transfer.read import Transfer, empty
from fsio.checkpoint.transfer.sinks import Inlet, SinkTransfer
from fsio.checkpoint.trees import frameworks
from fsio.checkpoint.trees.frameworks.foreign import Device, Framework
from fsio.checkpoint.trees.quantized import Quantized
from fsio.checkpoint.trees.structures import Decode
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
    framework: str | None = None,
    device: Any = None,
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
        framework: "torch" or "jax", to get its tensors in place of arrays. An array of a type that
            it cannot hold exactly stays numpy's.
        device: Where `framework` is to put them, such as "cuda:1". They are streamed there.
        progress: Called with the bytes read so far and the bytes in all.
    """
    if into is not None and (like is not None or mmap):
        raise InvalidArgumentError("into= cannot be combined with like= or mmap=")
    if framework is not None and (like is not None or into is not None):
        raise InvalidArgumentError("like= and into= give their own types; leave framework= out")
    target = None if framework is None else frameworks.named(framework)
    if device is not None and target is None:
        raise InvalidArgumentError(
            'device= needs framework="torch" or "jax"; like= and into= have devices of their own'
        )
    place = None if target is None or device is None else target.device(device)
    terms = None if select is None else terms_of(select)

    def read(reader: Reader) -> object:
        if not (terms is like is into is None):
            reader.tabulate_literals()
        chosen = None if terms is None else Selection(terms, reader.table.tensors, reader.uri)
        transfer = reader.transfer(mmap, progress)
        if like is None and into is None:
            return _stored_tree(reader, transfer, chosen, target, place, mmap)
        template = like if into is None else into
        return restoring.restore(reader, transfer, template, chosen, in_place=into is not None)

    return with_reader(uri, policy, read)


@gc_pause.paused()
def _stored_tree(
    reader: Reader,
    transfer: SinkTransfer,
    chosen: Selection | None,
    target: Framework | None,
    device: Device | None,
    mmap: bool,
) -> object:
    tensors = reader.stored
    if chosen is not None:
        tensors = tensors.only([name for name in tensors if name in chosen])
    streams, inlets = Streams(reader, transfer), {}
    if target and device and not device.is_host:
        inlets = _receive(reader, tensors, target, device, streams)
        tensors = tensors.only([name for name in tensors if name not in inlets])
    with streams.flowing():
        if target and target.needs_alignment and not mmap:
            arrays = _read_aligned(tensors, transfer)
        elif len(tensors) == 1:  # Columns would cost more than a small one's read.
            transfer.load([only := tensors.rows[0]])
            arrays = {tensors.names[0]: transfer.run()[only]}
        else:
            arrays = dict(zip(tensors.names, transfer.run_with(tensors.rows), strict=True))
    reader.enforce(arrays)
    decode = _hand_over(reader, arrays, target, device) if target else reader.decoder()
    if inlets:
        found = arrays | {name: inlet.tensor for name, inlet in inlets.items()}
        arrays = {name: found[name] for name in reader.stored.names if name in found}
    return reader.build_tree(arrays, decode, pruning=chosen is not None)


def _receive(
    reader: Reader, tensors: Tensors, target: Framework, device: Device, streams: Streams
) -> dict[str, Inlet]:
    """Asks for the plain tensors that the device can take in parts."""
    special, inlets = reader.special_leaves(), dict[str, Inlet]()
    for first, tied in tied_groups(reader, (n for n in tensors if n not in special)).items():
        stored = tensors[first]
        is_whole = target.has_quantized and isinstance(stored, Quantized)
        if not is_whole and (inlet := device.receive(stored)):
            streams.add(tied, inlet)
            inlets |= dict.fromkeys(tied, inlet)
    return inlets


def _read_aligned(tensors: Tensors, transfer: Transfer) -> dict[str, Array]:
    """Starts each large tensor on a page of memory, wherever it starts in its file."""
    large: dict[Stored, Array] = {
        stored: empty(stored, stored.shape)
        for stored in dict.fromkeys(tensors.values())
        if isinstance(stored, Range) and stored.size >= LEAST_ALIGNED and not stored.decode
    }
    for stored, array in large.items():
        transfer.fill(stored, array)
    transfer.load([stored for stored in tensors.values() if stored not in large])
    loaded = transfer.run()
    loaded |= large
    return {name: loaded[stored] for name, stored in tensors.items()}


def _hand_over(
    reader: Reader, arrays: dict[str, Any], target: Framework, device: Device | None
) -> Decode:
    """Replaces the plain arrays with `target`'s tensors, and returns the decoder of the rest."""
    special, decode = reader.special_leaves(), reader.decoder()
    made: dict[int, object] = {}
    move: Callable[[object], object] = device.move if device else lambda leaf: leaf

    def tensor(leaf: object) -> object:
        if isinstance(leaf, np.ndarray) and id(leaf) not in made:
            made[id(leaf)] = move(target.adopt(leaf))
        return made.get(id(leaf), leaf)

    # Every leaf exists before any is dropped, so that no two can have one id.
    leaves = {n: decode(n, special[n], a) if n in special else a for n, a in arrays.items()}
    arrays.clear()
    if target.has_quantized:
        for name in reader.stored.where(reader.stored.column("form") != PLAIN):
            stored = reader.stored[name]
            if isinstance(stored, Quantized) and name in leaves and id(leaves[name]) not in made:
                made[id(leaves[name])] = move(stored.for_torch())
    for name in list(leaves):
        arrays[name] = tensor(leaves.pop(name))
    return lambda name, description, leaf: leaf
