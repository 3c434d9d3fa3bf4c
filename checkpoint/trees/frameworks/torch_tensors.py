"""PyTorch's tensors, on any device and distributed or not, and its optimizers' lazy state."""

import sys
from typing import Any

import numpy as np
import torch

from fsio.checkpoint.schema import blocks, dtypes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.table import TensorInfo
from fsio.checkpoint.trees.frameworks.foreign import Foreign, Framework
from fsio.errors import InvalidArgumentError

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}
_ADDED_TO_NUMPY = 2
_FLOAT4_PAIRS = "float4_e2m1fn_x2"
"""Each element is two values, so the stored tensor's last axis is twice as long."""


def adapt_torch(tensor: Any) -> Foreign:
    """Wraps a tensor, or refuses one that is more than an array of values."""
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed and isinstance(tensor, distributed.DTensor):
        return _Distributed(tensor)
    return _Local(tensor)


class _Local(Foreign):
    def __init__(self, tensor: Any) -> None:
        if tensor.is_quantized:
            raise InvalidArgumentError("it is quantized; save its int_repr(), scale and zero point")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise InvalidArgumentError("it is sparse or nested; save its parts, or make it dense")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise InvalidArgumentError(f"a {type(tensor).__name__} is more than its values")
        if torch.nn.parameter.is_lazy(tensor):
            raise InvalidArgumentError("it belongs to a lazy module that has not run yet")
        name = str(tensor.dtype).removeprefix("torch.")
        self.is_paired = name == _FLOAT4_PAIRS
        if self.is_paired and not tensor.ndim:
            raise InvalidArgumentError("it is a pair of values with no axis; reshape it to (1,)")
        stored = dtypes.FLOAT4 if self.is_paired else dtypes.BY_NAME.get(name)
        if stored is None:
            raise InvalidArgumentError(f"no checkpoint format has the dtype {tensor.dtype}")
        self._tensor = tensor
        self._memory: Array | None = None
        self.dtype, self.shape = stored.numpy, tuple(tensor.shape)
        if self.is_paired:
            self.shape = (*self.shape[:-1], 2 * self.shape[-1])

    def identity(self) -> object:
        tensor = self._tensor
        storage = tensor.untyped_storage()
        place = (tensor.is_cpu or tensor.is_cuda) and storage.data_ptr()
        view = tensor.storage_offset(), tensor.stride(), tensor.is_conj(), tensor.is_neg()
        return tensor.device, place or storage, self.dtype, self.shape, view

    def read(self) -> list[Array]:
        if self._tensor.is_meta:
            raise InvalidArgumentError("it is on the meta device, where it has no values")
        return [self._as_numpy(self._tensor.detach().cpu().resolve_conj().resolve_neg())]

    def memory(self) -> Array | None:
        tensor = self._tensor
        if tensor.is_meta:
            raise InvalidArgumentError(
                "it is on the meta device, so it cannot be filled; use like="
            )
        if any(
            size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise InvalidArgumentError("it is an expanded view, so it cannot be filled")
        if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg() or self.is_paired:
            return None
        torch.autograd.graph.increment_version(tensor)
        self._memory = self._as_numpy(tensor.detach())
        return self._memory

    def like(self, arrays: list[Array]) -> Any:
        tensor = _as_torch(arrays[0], self._tensor.dtype)
        return _as_kind_of(
            self._tensor, tensor.to("cpu" if self._tensor.is_meta else self._tensor.device)
        )

    def fill(self, arrays: list[Array]) -> Any:
        if arrays[0] is not self._memory:
            with torch.inference_mode():
                self._tensor.detach().copy_(_as_torch(arrays[0], self._tensor.dtype))
        return self._tensor

    def _as_numpy(self, tensor: Any) -> Array:
        if self.dtype.isbuiltin != 1:  # One of ml_dtypes', which torch cannot hand to numpy.
            tensor = tensor.view(_SAME_WIDTH[self.dtype.itemsize])
        array: Array = tensor.numpy()
        return blocks.unpack_float4(array) if self.is_paired else array.view(self.dtype)


def _as_torch(array: Array, dtype: Any) -> Any:
    if str(dtype).endswith(_FLOAT4_PAIRS):
        return torch.from_numpy(blocks.pack_float4(array)).view(dtype)
    if array.dtype.isbuiltin == _ADDED_TO_NUMPY:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)


def _adopt(array: Array) -> object:
    stored = dtypes.from_numpy(array.dtype)
    if stored is dtypes.FLOAT4 and array.ndim and array.shape[-1] % 2 == 0:
        dtype = getattr(torch, _FLOAT4_PAIRS, None)
    elif stored is None or stored.held_as or stored.name.endswith(("int2", "int4")):
        return array  # torch has names for some of these, but nothing that works on them.
    else:
        dtype = getattr(torch, stored.name, None)
    if dtype is None:
        return array
    if not (array.flags.behaved and array.dtype.isnative):
        array = np.array(array, stored.numpy)
    return _as_torch(array, dtype)


FRAMEWORK = Framework(_adopt, has_quantized=True)


def _as_kind_of(original: Any, tensor: Any) -> Any:
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, original.requires_grad)
    return tensor.requires_grad_(original.requires_grad)


class _Distributed(Foreign):
    """A `DTensor`. A rank outside its mesh holds none of it."""

    def __init__(self, tensor: Any) -> None:
        if any(placement.is_partial() for placement in tensor.placements):
            raise InvalidArgumentError("it is a partial sum; redistribute it first")
        self._tensor = tensor
        with torch.no_grad():
            self._local = _Local(tensor.to_local())
        self.dtype, self.shape = self._local.dtype, tuple(tensor.shape)
        self.boxes = [] if tensor.device_mesh.get_coordinate() is None else [_own_box(tensor)]
        if self._local.is_paired:
            self.shape = (*self.shape[:-1], 2 * self.shape[-1])
            self.boxes = [(*b[:-1], range(2 * b[-1].start, 2 * b[-1].stop)) for b in self.boxes]

    def identity(self) -> object:
        return self._local.identity(), self.shape, *(self.boxes or ())

    def read(self) -> list[Array]:
        return self._local.read() if self.boxes else []

    def memory(self) -> Array | None:
        return self._local.memory() if self.boxes else None

    def like(self, arrays: list[Array]) -> Any:
        old = self._tensor
        if not arrays:
            return old
        new = type(old).from_local(
            self._local.like(arrays).detach(),
            old.device_mesh,
            old.placements,
            shape=old.shape,
            stride=torch.empty(old.shape, device="meta").stride(),
        )
        return _as_kind_of(old, new)

    def fill(self, arrays: list[Array]) -> Any:
        if arrays:
            self._local.fill(arrays)
        return self._tensor


def _own_box(tensor: Any) -> Box:
    from torch.distributed.tensor import Replicate, distribute_tensor

    (chunk,) = tensor.__create_chunk_list__()
    spans = zip(chunk.offsets, chunk.sizes, strict=True)
    box = tuple(range(start, start + size) for start, size in spans)
    # A strided placement is one block only in some arrangements, so see which indices it takes.
    for axis in {place.dim for place in tensor.placements if hasattr(place, "split_factor")}:
        along = [p if getattr(p, "dim", None) == axis else Replicate() for p in tensor.placements]
        indices = torch.arange(tensor.shape[axis]).reshape([1] * axis + [-1])
        taken = distribute_tensor(indices, tensor.device_mesh, along, src_data_rank=None)
        if taken.to_local().reshape(-1).tolist() != list(box[axis]):
            raise InvalidArgumentError("this rank's part is not one block; redistribute it first")
    return box


def parameters_of(optimizer: object) -> dict[int, Any]:
    """Returns an optimizer's parameters as its state numbers them, or none for its `state_dict`."""
    groups = getattr(optimizer, "param_groups", ())
    return dict(enumerate(parameter for group in groups for parameter in group["params"]))


def blank(info: TensorInfo, parameter: Any) -> Any:
    """Returns room for an optimizer's stored tensor, placed as `parameter` if it has that shape."""
    dtype = _torch_dtype(info.type)
    if parameter is not None and info.shape and tuple(parameter.shape) == info.shape:
        return torch.empty_like(parameter.detach(), dtype=dtype)
    return torch.empty(info.shape, dtype=dtype, device="cpu")


def _torch_dtype(stored: DType) -> Any:
    dtype = getattr(torch, stored.held_as or stored.name, None)
    if not isinstance(dtype, torch.dtype):
        raise InvalidArgumentError(f"the optimizer's stored state has a tensor of {stored}")
    return dtype
