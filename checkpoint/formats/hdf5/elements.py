"""Turns the worker's types and values into numpy's. `worker.elements` has their form."""

import base64
import contextlib
import functools
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from fsio.checkpoint.formats.common import npy
from fsio.checkpoint.formats.hdf5.worker.channel import Json
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.errors import DataLossError


def stored_type(spelling: Json) -> np.dtype[Any]:
    """Returns the dtype that h5py gives."""
    if isinstance(spelling, str):
        return _simple_type(spelling)
    if isinstance(spelling, list):
        return np.dtype((stored_type(spelling[0]), tuple(spelling[1])))
    formats = list(map(stored_type, spelling["formats"]))
    record: np.dtype[Any] = np.dtype(spelling | {"formats": formats})
    return record


_simple_type = functools.lru_cache(256)(npy.simple_type)


def loaded_type(stored_as: np.dtype[Any], label: str | None) -> DType:
    """Returns the type that a dataset loads as, given the name in its attribute `dtype`."""
    named = dtypes.BY_NAME.get(label or "")
    if named and named.itemsize == stored_as.itemsize:
        return named
    return dtypes.for_reading(stored_as)


def decode(
    texts: list[list[str]], data: bytes, stored_as: np.dtype[Any], dtype: DType, shape: Shape
) -> Array:
    """Returns the values that the worker read."""
    if stored_as.hasobject:
        array = np.zeros(shape, dtype.numpy)
        _fill(array, stored_as, iter(texts), io.BytesIO(data))
        return array
    array = np.frombuffer(data, stored_as).reshape(shape)
    if dtype is dtypes.STRING:
        return npy.as_strings(array)
    return array.astype(stored_as.newbyteorder("="), copy=False).view(dtype.numpy)


def _fill(
    array: Array, stored_as: np.dtype[Any], texts: Iterator[list[str]], data: io.BytesIO
) -> None:
    if not stored_as.hasobject:
        content = data.read(array.size * stored_as.itemsize)
        array[...] = np.frombuffer(content, stored_as).reshape(array.shape)
    elif stored_as.names:
        for name in stored_as.names:
            _fill(array[name], stored_as[name].base, texts, data)
    else:
        array[...] = _strings(next(texts, [])).reshape(array.shape)


def _strings(texts: list[str]) -> Array:
    return np.fromiter((text.encode("latin-1") for text in texts), object, len(texts))


def attribute(item: list[Any]) -> tuple[str, Array | np.dtype[Any]]:
    """Returns an attribute's name and value."""
    name, kind, shape, content = item
    if shape is None:
        return name, stored_type(kind)
    if isinstance(content, str):
        return name, np.frombuffer(base64.b64decode(content), stored_type(kind)).reshape(shape)
    texts = np.empty(shape, np.dtype(object, metadata={"vlen": str if kind == "utf-8" else bytes}))
    texts[...] = _strings(content).reshape(shape)
    return name, texts


@contextlib.contextmanager
def distrusting(uri: str) -> Iterator[None]:
    """Reports an answer that makes no sense."""
    try:
        yield
    except (TypeError, ValueError):
        raise DataLossError("libhdf5 gave values that do not fit their type", uri) from None
