"""JAX's arrays and PRNG keys, on any devices, and the `ShapeDtypeStruct`s that stand for them."""

import math
import threading
from typing import Any

import jax
import numpy as np

from fsio.checkpoint.schema import boxes, dtypes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.table import Stored
from fsio.checkpoint.transfer.read import empty
from fsio.checkpoint.transfer.sinks import Inlet
from fsio.checkpoint.trees.frameworks.foreign import Device, Foreign, Framework
from fsio.errors import InvalidArgumentError


def adapt_jax(leaf: Any) -> Foreign:
    """Wraps an array, or refuses one that has no value of its own."""
    if isinstance(leaf, jax.core.Tracer):
        raise InvalidArgumentError("it is being traced; save and load outside jit")
    return _Keys(leaf) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else _Array(leaf)


def _adopt(array: Array) -> object:
    stored = dtypes.from_numpy(array.dtype)
    if stored is None or not _holds(stored):
        return array
    return jax.device_put(array.astype(stored.numpy, copy=False), may_alias=True)


def _holds(dtype: dtypes.DType) -> bool:
    """Without `jax_enable_x64` it would cut 64 bits down. No device has the 6-bit floats."""
    if dtype.held_as or dtype.name.startswith("float6"):
        return False
    return (
        hasattr(jax.numpy, dtype.name) and jax.dtypes.canonicalize_dtype(dtype.numpy) == dtype.numpy
    )


class _Device(Device):
    """Takes a device, a sharding, or a name such as "gpu" or "gpu:1"."""

    def __init__(self, device: Any) -> None:
        try:
            if isinstance(device, str):
                platform, _, index = device.partition(":")
                device = jax.local_devices(backend=platform)[int(index or 0)]
            elif not isinstance(device, jax.Device | jax.sharding.Sharding):
                raise TypeError("it is no device, sharding or name")
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"JAX cannot use device={device!r}: {error}") from None
        self._device = device

    def receive(self, stored: Stored) -> Inlet | None:
        return _Arrival(stored, self) if _holds(stored.dtype) and all(stored.shape) else None

    def move(self, leaf: object) -> object:
        return self.put(leaf) if isinstance(leaf, jax.Array) else leaf

    def put(self, array: Any) -> object:
        try:
            return jax.device_put(array, self._device, may_alias=True).block_until_ready()
        except ValueError as error:
            raise InvalidArgumentError(f"device= does not fit every tensor: {error}") from None


class _Arrival(Inlet):
    """JAX's arrays cannot be filled, so each is on the host from its first part to its last."""

    def __init__(self, stored: Stored, device: _Device) -> None:
        self._stored, self._device = stored, device
        self._lacking = math.prod(stored.shape)
        self._lock = threading.Lock()
        self.tensor = None

    def put(self, box: Box, values: Array) -> None:
        with self._lock:
            if self.tensor is None:
                self.tensor = empty(self._stored, self._stored.shape)
        boxes.view(self.tensor, box)[...] = values
        with self._lock:
            self._lacking -= values.size
            if not self._lacking:
                self.tensor = self._device.put(self.tensor)


FRAMEWORK = Framework(_adopt, _Device, needs_alignment=True)


class _Array(Foreign):
    def __init__(self, leaf: Any) -> None:
        if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
            raise InvalidArgumentError(f"JAX would cut {leaf.dtype} down; turn on jax_enable_x64")
        self._leaf = leaf
        self.dtype, self.shape = np.dtype(leaf.dtype), tuple(leaf.shape)
        sharding = leaf.sharding
        is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
        self._sharding = None if is_abstract else sharding
        if self._sharding is not None and len(sharding.device_set) > 1:
            indices = sharding.addressable_devices_indices_map(self.shape).values()
            self.boxes = list(dict.fromkeys(map(self._box, indices)))
        elif self._sharding is not None and not sharding.is_fully_addressable:
            self.boxes = []

    def identity(self) -> object:
        return id(self._leaf) if isinstance(self._leaf, jax.Array) else self

    def _box(self, index: tuple[slice, ...]) -> Box:
        return tuple(range(size)[span] for span, size in zip(index, self.shape, strict=True))

    def read(self) -> list[Array]:
        if not isinstance(self._leaf, jax.Array) or self._leaf.is_deleted():
            raise InvalidArgumentError("it has no values: it is abstract, or has been donated")
        if self.boxes is None:
            return [np.asarray(self._leaf)]
        held = {self._box(shard.index): shard.data for shard in self._leaf.addressable_shards}
        for data in held.values():
            data.copy_to_host_async()
        return [np.asarray(held[box]) for box in self.boxes]

    def like(self, arrays: list[Array]) -> Any:
        if self.boxes is not None:
            parts = dict(zip(self.boxes, arrays, strict=True))
            array = jax.make_array_from_callback(
                self.shape, self._sharding, lambda index: parts[self._box(index)], self.dtype
            )
        else:  # An array that JAX was free to move must stay so, or it could not join a mesh.
            is_free = not getattr(self._leaf, "committed", True)
            array = jax.device_put(arrays[0], None if is_free else self._sharding)
        return _weakly_typed(array) if self._leaf.weak_type else array


def _weakly_typed(array: Any) -> Any:
    """A weak type decides how an array mixes with others. An update keeps it, and a cast cannot."""
    zero = np.zeros((), array.dtype).item()
    sharding = array.sharding if array.committed else None
    weak = jax.device_put(jax.numpy.full(array.shape, zero), sharding)
    return weak.at[...].set(array) if weak.dtype == array.dtype else array


class _Keys(Foreign):
    """Typed PRNG keys are stored as their `key_data`."""

    def __init__(self, keys: Any) -> None:
        self._key_dtype = keys.dtype
        if isinstance(keys, jax.Array):
            data = jax.random.key_data(keys)
        else:
            bare = jax.eval_shape(jax.random.key_data, keys)
            data = jax.ShapeDtypeStruct(bare.shape, bare.dtype, sharding=keys.sharding)
        self._data = _Array(data)
        self.dtype, self.shape, self.boxes = self._data.dtype, self._data.shape, self._data.boxes

    def read(self) -> list[Array]:
        return self._data.read()

    def like(self, arrays: list[Array]) -> Any:
        impl = jax.random.key_impl(jax.numpy.zeros((), self._key_dtype))
        return jax.random.wrap_key_data(self._data.like(arrays), impl=impl)
