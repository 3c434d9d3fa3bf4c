"""HDF5's types and values, as h5py gives them and in a form that JSON can carry.

A type is numpy's spelling; or the dict of a record; or a sub-array's type and shape. Values are
their bytes, unless the type has objects, which are strings: then they go field by field.
"""

import functools
from collections.abc import Iterator
from typing import Any

import h5py
from h5py import h5t

from .channel import Answer, Json

_CLASSES = {
    h5t.TIME: "times",
    h5t.REFERENCE: "references",
    h5t.VLEN: "sequences",
    h5t.INTEGER: "integers",
    h5t.FLOAT: "floats",
    h5t.COMPOUND: "records",
}


@functools.lru_cache(256)
def describe(encoded: bytes) -> tuple[Json, bool]:
    """Returns a type, or None if no array holds it; and whether its stored bytes are numpy's."""
    stored = h5t.decode(encoded)
    try:
        dtype = stored.dtype
        if stored.get_class() == h5t.OPAQUE and not dtype.hasobject:
            return spelling(dtype), True
        is_plain = not dtype.hasobject and stored == h5t.py_create(dtype, logical=True)
        if is_plain or h5t.find(stored, h5t.py_create(dtype)):
            return spelling(dtype), is_plain
    except (TypeError, ValueError):
        pass
    return None, False


def kind(stored: Any) -> str:
    """Returns a word for the values of a type that no array holds."""
    return _CLASSES.get(stored.get_class(), "values")


def spelling(dtype: Any) -> Json:
    """Raises `TypeError` for a type with objects other than strings."""
    if dtype.subdtype:
        return [spelling(dtype.base), dtype.shape]
    if dtype.names is not None:
        formats = [spelling(dtype[name]) for name in dtype.names]
        offsets = [dtype.fields[name][1] for name in dtype.names]
        size = dtype.itemsize
        return {"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": size}
    if dtype.hasobject and not h5py.check_string_dtype(dtype):
        raise TypeError
    return dtype.str


def encode(array: Any) -> Answer:
    """Returns the strings of each field that has them, and the bytes of the others."""
    fields = list(_fields(array))
    data = b"".join(field.tobytes() for field in fields if not field.dtype.hasobject)
    return [texts(field) for field in fields if field.dtype.hasobject], data


def _fields(array: Any) -> Iterator[Any]:
    if array.dtype.hasobject and array.dtype.names:
        for name in array.dtype.names:
            yield from _fields(array[name])
    else:
        yield array


def texts(array: Any) -> list[str]:
    """Returns strings with a character for each byte."""
    items = array.reshape(-1).tolist()
    return [(raw(s) if isinstance(s, str) else bytes(s)).decode("latin-1") for s in items]


def raw(text: str) -> bytes:
    """Returns the bytes that h5py decoded."""
    return text.encode(errors="surrogateescape")
