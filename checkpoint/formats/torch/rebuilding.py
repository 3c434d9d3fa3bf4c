"""What stands in for each of the functions by which torch rebuilds a tensor."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fsio.checkpoint.formats.common.pickles import Interpreter
from fsio.checkpoint.formats.torch import phrase
from fsio.checkpoint.formats.torch.tensors import TYPES, Derived, Tensor, checked_shape, view
from fsio.checkpoint.schema import blocks, dtypes
from fsio.checkpoint.schema.dtypes import BY_NAME, Array, Shape
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.strides import Strides
from fsio.checkpoint.trees.opaque import Opaque
from fsio.checkpoint.trees.quantized import Codes

_FLOAT32 = BY_NAME["float32"]
_PER_BYTE = {"quint4x2": 2, "quint2x4": 4}
_COMPRESSED = ("torch.sparse_csr", "torch.sparse_bsr", "torch.sparse_csc", "torch.sparse_bsc")


def interpreter(policy: Policy, persistent: Callable[[Any], object]) -> Interpreter:
    """Returns an interpreter whose values hold a `Tensor` or a `Derived` for each tensor."""

    def of_subclass(function: Opaque, kind: Opaque, args: Any, state: object) -> object:
        if function.name == _WRAPPER:  # It has no storage: its attributes hold its values.
            return Opaque(kind.name, args[1:] if type(args) is tuple else (), state)
        return made.call(function, args)

    calls = dict.fromkeys(_FROM_TYPE, of_subclass)
    made = Interpreter(
        policy, _CALLS | calls, persistent, functools.partial(phrase.read, persistent)
    )
    return made


def _plain(*args: Any) -> Tensor | Derived:
    tensor = view(*args[:4])
    return _flagged(tensor, args[6]) if len(args) > 6 else tensor


def _typed(*args: Any) -> Tensor | Derived:
    storage, offset, shape, steps, _, _, dtype, *rest = args
    name = dtype.name.removeprefix("torch.")
    if name not in TYPES:
        return Derived(dtypes.placeholder(name), checked_shape(shape), (), None)
    tensor = _unpacked(view(storage, offset, shape, steps, name), name)
    return _flagged(tensor, rest[0]) if rest else tensor


def _unpacked(tensor: Tensor, name: str) -> Tensor | Derived:
    if name == "complex32":
        return Derived(BY_NAME["complex64"], tensor.shape, [tensor], _widened, (name, 1, 4))
    if name == blocks.PACKED_FLOAT4.name:
        shape = (*tensor.shape[:-1], 2 * math.prod(tensor.shape[-1:]))
        return Derived(dtypes.FLOAT4, shape, [tensor], _float4, (name, 2, 1))
    return tensor


def _widened(pairs: Array) -> Array:
    return pairs.reshape(-1).view(np.float16).astype(np.float32).view(np.complex64)


def _float4(pairs: Array) -> Array:
    return blocks.unpack_float4(pairs.reshape(-1))


def _flagged(tensor: Tensor | Derived, flags: Any) -> Tensor | Derived:
    """torch conjugates and negates lazily, and saves the flag."""
    for flag, compute in ("conj", np.conjugate), ("neg", np.negative):
        if flags and flag in flags:
            tensor = Derived(tensor.dtype, tensor.shape, [tensor], compute)
    return tensor


def _quantized(storage: Any, offset: int, shape: Any, steps: Any, scheme: Any, *_: Any) -> Derived:
    codes = view(storage, offset, shape, steps)
    per_byte, size = _PER_BYTE.get(storage.type, 1), codes.dtype.itemsize
    stored_as, shape, steps = (storage.type, per_byte, size), codes.shape, codes.steps
    if per_byte > 1:
        if offset or steps != Strides.row_major(shape).steps:
            return Derived(dtypes.placeholder(storage.type), shape, (), None)
        codes = view(storage, 0, (-(-math.prod(shape) // per_byte),), (1,))
    _, scales, zeros, *axes = scheme
    spread = [1] * len(shape)
    if axes:
        spread[axes[0]] = -1
    given = [scales, zeros]

    def as_stored(codes: Array, *read: Array) -> Codes:
        rest = iter(read)
        scale, zero = (next(rest) if isinstance(p, Tensor) else _numbers(p) for p in given)
        return Codes(storage.type, shape, codes, scale, zero, axes[0] if axes else None)

    def compute(*read: Array) -> Array:
        _, _, codes, scale, zero, _ = as_stored(*read)
        if per_byte > 1:
            bits = 8 // per_byte
            codes = codes[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
            codes = codes.reshape(-1)[: math.prod(shape)].reshape(shape)
        values = codes.astype(np.float32)
        values -= zero.astype(np.float32).reshape(spread)
        values *= scale.reshape(spread) if axes else scale.astype(np.float32)
        return values

    parts = [codes, *(part for part in given if isinstance(part, Tensor))]
    return Derived(_FLOAT32, shape, parts, compute, stored_as, codes=as_stored)


def _numbers(given: Any) -> Array:
    """One number, or a list of them as torch wrote before 1.5."""
    return np.array(list(map(float, given)) if type(given) is list else float(given))


def _sparse(layout: Opaque, data: Any) -> object:
    name = layout.args[0] if layout.args else layout.name
    compute: Callable[..., Array]
    if name == "torch.sparse_coo":
        parts, shape = data[:2], checked_shape(data[2])
        compute = functools.partial(_from_coordinates, shape)
    elif name in _COMPRESSED:
        parts, shape = data[:3], checked_shape(data[3])
        compute = functools.partial(_from_compressed, shape, name[-3] == "b", name[-1] == "c")
    else:
        return NotImplemented
    if not all(type(part) is Tensor for part in parts):
        return NotImplemented
    return Derived(parts[-1].dtype, shape, parts, compute, is_sparse=True)


def _from_coordinates(shape: Shape, indices: Array, values: Array) -> Array:
    dense = np.zeros(shape, values.dtype)
    _add_at(dense, tuple(indices), values)
    return dense


def _from_compressed(
    shape: Shape, in_blocks: bool, by_column: bool, starts: Array, others: Array, values: Array
) -> Array:
    """The shape is that of the batches, then rows and columns, then that of each value."""
    batches, batch_rank = math.prod(starts.shape[:-1]), starts.ndim - 1
    rows, columns, *inner = shape[batch_rank:]
    high, wide = values.shape[batch_rank + 1 : batch_rank + 3] if in_blocks else (1, 1)
    dense = np.zeros(shape, values.dtype)
    tiles = dense.reshape(batches, rows // high, high, columns // wide, wide, *inner).swapaxes(2, 3)
    counts = np.diff(starts).reshape(-1)
    if counts.max(initial=0) > others.size or counts.sum() != others.size:
        raise ValueError
    if others.size:
        batch, line = np.divmod(np.repeat(np.arange(counts.size), counts), starts.shape[-1] - 1)
        place = (others.reshape(-1), line) if by_column else (line, others.reshape(-1))
        _add_at(tiles, (batch, *place), values.reshape(others.size, high, wide, *inner))
    return dense


def _add_at(dense: Array, indices: tuple[Array, ...], values: Array) -> None:
    """An element that is listed twice is the sum."""
    if not values.size:
        return
    if not indices:
        dense, indices = dense[None], (np.zeros(len(values), np.intp),)
    if values.shape[1:] != dense.shape[len(indices) :] or not all(
        index.shape == values.shape[:1] and index.min() >= 0 for index in indices
    ):
        raise ValueError
    np.add.at(dense, indices, values)


def _first(data: object, *_: object) -> object:
    return data


def _from_device(data: object, dtype: Opaque, *_: object) -> object:
    """Devices such as XLA's save a copy from the CPU, and bfloat16 in numpy as float32."""
    is_widened = dtype.name == "torch.bfloat16" and isinstance(data, Opaque)
    return Opaque(BFLOAT16, (data,)) if is_widened else data


BFLOAT16 = "torch.Tensor.bfloat16"
_FROM_TYPE = [
    f"torch.{m}._rebuild_from_type{v}" for m in ("_tensor", "tensor") for v in ("", "_v2")
]
_WRAPPER = "torch._utils._rebuild_wrapper_subclass"
_SCRIPT_LISTS = ("intlist", "doublelist", "boollist", "tensorlist")
_CALLS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _plain,
    "torch._utils._rebuild_tensor_v2": _plain,
    "torch._utils._rebuild_tensor_v3": _typed,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_sparse_csr_tensor": _sparse,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_device,
    "torch._utils._rebuild_xla_tensor": _from_device,
    "torch.Size": tuple,
    "torch.jit._pickle.restore_type_tag": _first,
    **{f"torch.jit._pickle.build_{kind}": _first for kind in _SCRIPT_LISTS},
}
KNOWN = frozenset([*_CALLS, *_FROM_TYPE])
"""The names that are understood."""
