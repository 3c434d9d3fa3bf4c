"""Reading files and checkpoints, as far as the sandbox allows."""

from collections.abc import Sequence

import numpy as np

from fsio.checkpoint.access.reader import Reader
from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.checkpoint.schema.names import no_such_tensor
from fsio.errors import InvalidArgumentError
from fsio.runtime.core import budgets
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.kernels.common import DType, require, strings

# TensorFlow 2's restore function reads this and drops it, so another checkpoint need not have it.
OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


@op("ReadFile", stateful=True)
def _read_file(path: Array) -> Array:
    return strings([budgets.read_file(path.item())], ())


@op("RestoreV2", outputs=["tensors*dtypes"], stateful=True)
def _restore(
    prefix: Array, names: Array, slices: Array, *, dtypes: tuple[DType, ...]
) -> list[Array]:
    keys = [name.decode(errors="surrogateescape") for name in names.flat]
    run = budgets.current()
    with run.sandbox.open_checkpoint(prefix.item(), run.policy) as reader, reader.explaining():
        stored = reader.table.tensors
        tensors = read_tensors(reader, [k for k in keys if k != OBJECT_GRAPH or k in stored])
    restored = []
    for key, part, dtype in zip(keys, slices.flat, dtypes, strict=True):
        tensor = tensors[key] if key in tensors else strings([b""], ())
        if tensor.dtype != dtype:
            raise InvalidArgumentError(f"{key!r} has type {tensor.dtype}, not {dtype}", reader.uri)
        restored.append(part_of(tensor, part) if part else tensor)
    return restored


def read_tensors(reader: Reader, keys: Sequence[str]) -> dict[str, Array]:
    """Returns the named tensors of a checkpoint, read in one transfer."""
    stored = reader.table.tensors
    for key in keys:
        if key not in stored:
            raise no_such_tensor(key, stored, reader.uri)
    wanted = {key: stored[key] for key in keys}
    for tensor in wanted.values():
        if 0 in tensor.shape:
            reserve(tensor.shape, tensor.dtype.numpy)
    transfer = reader.transfer()
    transfer.load(list(wanted.values()))
    arrays = transfer.run()
    return {key: arrays[tensor] for key, tensor in wanted.items()}


def parse_part(description: bytes) -> tuple[Shape, tuple[slice, ...]]:
    """Returns the whole shape and the subscript that a text such as `3 4 0,1:-` describes."""
    *sizes, extents = description.split()
    shape, subscript = tuple(map(int, sizes)), []
    for extent, size in zip(extents.split(b":"), shape, strict=True):
        start, length = (0, size) if extent == b"-" else map(int, extent.split(b","))
        require(0 <= start <= start + length <= size, f"{description!r} is out of range")
        subscript.append(slice(start, start + length))
    return shape, tuple(subscript)


def part_of(tensor: Array, description: bytes) -> Array:
    """Returns the part of a tensor that such a text describes."""
    shape, subscript = parse_part(description)
    require(shape == tensor.shape, f"a stored tensor has the shape {tensor.shape}, not {shape}")
    return tensor[subscript]


@op("Restore", "RestoreSlice", stateful=True, ignore=["preferred_shard"])
def _restore_one(pattern: Array, name: Array, part: Array | None = None, *, dt: DType) -> Array:
    slices = np.array([b""], object) if part is None else part
    return _restore(pattern, name, slices, dtypes=(dt,))[0]


@op("ShardedFilename")
def _shard_name(prefix: Array, shard: Array, count: Array) -> Array:
    return strings([b"%s-%05d-of-%05d" % (prefix.item(), shard.item(), count.item())], ())


@op("ShardedFilespec")
def _shard_pattern(prefix: Array, count: Array) -> Array:
    return strings([b"%s-?????-of-%05d" % (prefix.item(), count.item())], ())
