"""PyTorch's tensors, on any device and distributed or not."""

import functools
import sys
from typing import Any

import numpy as np
import torch

from fsio.checkpoint.schema import blocks, dtypes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.table import Stored
from fsio.checkpoint.transfer.sinks import Inlet
from fsio.checkpoint.transfer.sources import Source
from fsio.checkpoint.trees.frameworks import torch_devices
from fsio.checkpoint.trees.frameworks.foreign import Device, Foreign, Framework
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
        name = _name_of(tensor.dtype)
        self.is_paired = name == _FLOAT4_PAIRS
        if self.is_paired and not tensor.ndim:
            raise InvalidArgumentError("it is a pair of values with no axis; reshape it to (1,)")
        stored = dtypes.FLOAT4 if self.is_paired else dtypes.BY_NAME.get(name)
        if stored is None:
            raise InvalidArgumentError(f"no checkpoint format has the dtype {tensor.dtype}")
        self._tensor = tensor
        self._memory: Array | None = None
        self.dtype, self.shape = stored.numpy, tuple(tensor.shape)
        self.is_placed = torch_devices.is_on_device(tensor)
        self.takes_parts = not self.is_paired
        self.is_remote = self.is_placed and self.takes_parts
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
        tensor = self._tensor.detach().cpu().resolve_conj().resolve_neg()
        return [self._as_numpy(tensor.clone() if _may_grow(tensor) else tensor)]

    def memory(self) -> Array | None:
        tensor = self._tensor
        if tensor.is_meta:
            raise InvalidArgumentError(
                "it is on the meta device, so it cannot be filled; use like=, or to_empty"
            )
        steps = tensor.stride()
        if 0 in steps and any(tensor.size(i) > 1 for i, step in enumerate(steps) if not step):
            raise InvalidArgumentError("it is an expanded view, so it cannot be filled")
        torch.autograd.graph.increment_version(tensor)
        if self.is_placed or tensor.is_conj() or tensor.is_neg() or self.is_paired:
            return None
        if _may_grow(tensor):
            return None
        self._memory = self._as_numpy(tensor.detach())
        return self._memory

    def like(self, arrays: list[Array]) -> Any:
        tensor = _as_torch(arrays[0], self._tensor.dtype)
        return as_kind_of(
            self._tensor, tensor.to("cpu" if self._tensor.is_meta else self._tensor.device)
        )

    def fill(self, arrays: list[Array]) -> Any:
        if arrays and arrays[0] is not self._memory:
            with torch.inference_mode():
                self._tensor.detach().copy_(_as_torch(arrays[0], self._tensor.dtype))
        return self._tensor

    def sources(self, dtype: DType) -> list[Source]:
        return [torch_devices.TensorSource(dtype, self._tensor)]

    def inlets(self) -> list[Inlet]:
        return [torch_devices.TensorInlet(self._tensor)]

    def blank(self) -> Any:
        return as_kind_of(self._tensor, _empty(self.shape, self._tensor.dtype, self._tensor.device))

    def _as_numpy(self, tensor: Any) -> Array:
        if self.dtype.isbuiltin != 1:  # One of ml_dtypes', which torch cannot hand to numpy.
            tensor = tensor.view(_SAME_WIDTH[self.dtype.itemsize])
        array: Array = tensor.numpy()
        return blocks.unpack_float4(array) if self.is_paired else array.view(self.dtype)


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _may_grow(tensor: Any) -> bool:
    """Observers resize their placeholders, which torch forbids once numpy has seen the memory."""
    return bool(tensor.numel() <= 1)


def _as_torch(array: Array, dtype: Any) -> Any:
    if _name_of(dtype) == _FLOAT4_PAIRS:
        return torch.from_numpy(blocks.pack_float4(array)).view(dtype)
    if array.dtype.isbuiltin == _ADDED_TO_NUMPY:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)


@functools.cache
def dtype_of(stored: DType) -> Any:
    """Returns torch's type with the same elements, if it has one."""
    if stored.held_as or stored.name.endswith(("int2", "int4")) or stored not in dtypes.NAMED:
        return None  # torch has names for some of these, but nothing that works on them.
    return getattr(torch, stored.name, None)


def _adopt(array: Array) -> object:
    if (stored := dtypes.from_numpy(array.dtype)) is None:
        return array
    is_paired = stored is dtypes.FLOAT4 and array.ndim and array.shape[-1] % 2 == 0
    if (dtype := getattr(torch, _FLOAT4_PAIRS, None) if is_paired else dtype_of(stored)) is None:
        return array
    if not (array.flags.behaved and array.dtype.isnative):
        array = np.array(array, stored.numpy)
    return _as_torch(array, dtype)


def _empty(shape: Shape, dtype: Any, device: Any) -> Any:
    return torch.empty(shape, dtype=dtype, device=device)


class _Device(Device):
    def __init__(self, device: Any) -> None:
        try:
            probe = _empty((1,), torch.uint8, device)  # It also tells which one "cuda" is now.
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise InvalidArgumentError(f"torch cannot use device={device!r}: {cause}") from None
        if probe.is_meta:
            raise InvalidArgumentError("the meta device holds no values; use checkpoint.open")
        self._device, self.is_host = probe.device, not torch_devices.is_on_device(probe)

    def receive(self, stored: Stored) -> Inlet | None:
        if (dtype := dtype_of(stored.dtype)) is None:
            return None
        return torch_devices.TensorInlet(_empty(stored.shape, dtype, self._device))

    def move(self, leaf: object) -> object:
        return leaf.to(self._device) if isinstance(leaf, torch.Tensor) else leaf


FRAMEWORK = Framework(_adopt, _Device, has_quantized=True)


def as_kind_of(original: Any, tensor: Any) -> Any:
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, original.requires_grad)
    return tensor.requires_grad_(original.requires_grad)


def swap_in(old: Any, tensor: Any) -> None:
    """Makes the object `old` hold the memory of `tensor`."""
    new = as_kind_of(old, tensor.detach())
    vars(new).update(vars(old))
    torch.utils.swap_tensors(old, new)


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
        self.is_placed = True
        if self.boxes:
            self.is_remote, self.takes_parts = self._local.is_remote, self._local.takes_parts
        if self._local.is_paired:
            self.shape = (*self.shape[:-1], 2 * self.shape[-1])
            self.boxes = [(*b[:-1], range(2 * b[-1].start, 2 * b[-1].stop)) for b in self.boxes]

    def identity(self) -> object:
        return self._local.identity(), self.shape, *(self.boxes or ())

    def read(self) -> list[Array]:
        return self._local.read() if self.boxes else []

    def memory(self) -> Array | None:
        return self._local.memory() if self.boxes else None

    def sources(self, dtype: DType) -> list[Source]:
        return self._local.sources(dtype)

    def inlets(self) -> list[Inlet]:
        return self._local.inlets()

    def blank(self) -> Any:
        return self._around(self._local.blank())

    def like(self, arrays: list[Array]) -> Any:
        return self._around(self._local.like(arrays)) if arrays else self._tensor

    def _around(self, local: Any) -> Any:
        old = self._tensor
        new = type(old).from_local(
            local.detach(),
            old.device_mesh,
            old.placements,
            shape=old.shape,
            stride=torch.empty(old.shape, device="meta").stride(),
        )
        return as_kind_of(old, new)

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


def blank(stored: Stored, neighbour: Any, device: Any) -> Any:
    """Returns any room that torch has for a tensor: as `neighbour` of its shape, or on `device`."""
    if (dtype := dtype_of(stored.dtype)) is None:
        return None
    if neighbour is not None and stored.shape and tuple(neighbour.shape) == stored.shape:
        return torch.empty_like(neighbour.detach(), dtype=dtype)
    return _empty(stored.shape, dtype, device)
