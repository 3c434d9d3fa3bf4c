"""A SparseTensorProto, which loads as the dense tensor that it stands for."""

import math

import numpy as np

from fsio.checkpoint.formats.common.window import Window
from fsio.checkpoint.formats.onnx import wire
from fsio.checkpoint.formats.onnx.tensors import Tensor, sizes
from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.dtypes import BY_NAME, Array, Shape
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Encoded, Range, Unreadable
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError

_VALUES, _INDICES, _DIMS = 1, 2, 3


def describe(
    window: Window, start: int, stop: int, files: FileSet, policy: Policy
) -> tuple[str, Encoded, list[Tensor]]:
    """Returns its name, its entry in a table, and the two tensors that it is made of."""
    parts: dict[int, Tensor] = {}
    shape: Shape = ()
    for number, _, first, end in wire.fields(window, start, stop):
        if number == _DIMS:
            shape = sizes(window, first, end, policy, shape)
        elif number in parts:
            raise wire.malformed()
        elif number in (_VALUES, _INDICES):
            parts[number] = Tensor(window, first, end, policy)
    if len(parts) < 2:
        raise wire.malformed()
    name, values, indices = parts[_VALUES].name, parts[_VALUES].stored(), parts[_INDICES].stored()
    if (
        isinstance(values, Unreadable)
        or isinstance(indices, Unreadable)
        or not values.dtype.itemsize
    ):
        return name, Unreadable(name, "it is sparse, and not of numbers"), list(parts.values())
    count = math.prod(shape)
    if (
        len(values.shape) != 1
        or values.shape[0] > count
        or indices.dtype is not BY_NAME["int64"]
        or indices.shape not in (values.shape, (*values.shape, len(shape)))
    ):
        raise DataLossError(f"the sparse initializer {name!r} is malformed", window.uri)

    def decode(box: boxes.Box) -> Array:
        places, dense = _read(indices, files), np.zeros(shape, values.dtype.numpy)
        target = dense if places.ndim == 2 else dense.reshape(-1)
        if ((places < 0) | (places >= target.shape)).any():
            raise DataLossError(f"an index of {name!r} lies outside it", window.uri)
        target[tuple(places.T) if places.ndim == 2 else places] = _read(values, files)
        return boxes.view(dense, box)

    return (
        name,
        Encoded(values.dtype, shape, count * values.dtype.itemsize, decode),
        [*parts.values()],
    )


def _read(stored: Range, files: FileSet) -> Array:
    count = math.prod(stored.shape)
    if count > stored.nbytes or (
        not stored.decode and stored.size != count * stored.dtype.itemsize
    ):
        raise DataLossError("a sparse initializer's values do not match its shape", stored.file)
    data = memoryview(files.read(stored.file, stored.offset, stored.size))
    if stored.decode:
        return stored.decode(stored, data)
    return np.frombuffer(data, stored.dtype.numpy).reshape(stored.shape)
