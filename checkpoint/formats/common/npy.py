"""numpy's format for one array.

    file = magic, version, size of the header, header, elements

The header is a Python literal that gives the dtype, the shape and the order.
"""

import ast
import functools
import io
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fsio.checkpoint.schema import dtypes, numeric
from fsio.checkpoint.schema.damage import cut_short
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.strides import Strides
from fsio.checkpoint.schema.table import Encoded, Range, Table, Unreadable, View
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.trees import structures
from fsio.errors import DataLossError, PermissionDeniedError, UnimplementedError
from fsio.plugin import Bytes

MAGIC = b"\x93NUMPY"
ALIGNMENT = 64
MAX_HEADER_BYTES = 10_000 + 12
"""numpy's own limit, as parsing a longer literal is not safe."""

_SCANNED_TOGETHER = 2 * CHUNK_SIZE
_VERSIONS = (1, 2, 3)
_FIELDS = {"descr", "fortran_order", "shape"}
_PYTHON2_LONG = re.compile(r"(?<=\d)L(?=[,)])")
_FOREIGN_FLOAT = re.compile(r"[<>|](f1|f12|f16|c24|c32)")  # From ml_dtypes, or another processor.


@dataclass(frozen=True)
class Header:
    """What a header says, and its bytes."""

    content: bytes
    stored_as: np.dtype[Any]
    shape: Shape
    is_transposed: bool

    @functools.cached_property
    def nbytes(self) -> int:
        """The bytes that follow the header."""
        return math.prod(self.shape) * self.stored_as.itemsize

    @functools.cached_property
    def dtype(self) -> DType:
        """The type that the array loads as."""
        return dtypes.for_reading(self.stored_as)

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether the stored bytes are those of the loaded array, but for their byte order."""
        dtype = self.dtype
        is_raw = self.stored_as == dtype.numpy and CHUNK_SIZE % self.stored_as.itemsize == 0
        return (numeric.is_plain(dtype) or is_raw) and not self.is_transposed

    @functools.cached_property
    def storage(self) -> "Header":
        """Itself, or for a large array in Fortran order, its elements as they are stored."""
        if self.is_transposed and self.is_large:
            return Header(self.content, self.stored_as, (math.prod(self.shape),), False)
        return self

    def arranged(self, stored: Range | Encoded) -> Range | Encoded | View:
        """Returns the array, given its `storage`."""
        return stored if self.storage is self else View(stored, Strides.column_major(self.shape))

    @property
    def is_large(self) -> bool:
        """Whether it can and should be decoded a stretch at a time."""
        return self.nbytes > CHUNK_SIZE and bool(self.dtype.itemsize)

    def scanned(self, stream: Callable[[int], Iterator[bytes]], checksummed: bool) -> Encoded:
        """Returns a row-major array, given a way to go through its bytes so many at a time."""
        step = -(-_SCANNED_TOGETHER // self.dtype.itemsize) * self.dtype.itemsize

        def scan() -> Iterator[Array]:
            for data in stream(step):
                yield np.frombuffer(data, self.stored_as).astype(self.dtype.numpy, copy=False)

        return Encoded(self.dtype, self.shape, self.nbytes, None, checksummed, scan=scan)

    @functools.cached_property
    def _native(self) -> np.dtype[Any]:
        """Made once, as each array keeps its type, and that of a record can be large."""
        return self.stored_as.newbyteorder("=")

    def range(self, file: str, offset: int) -> Range:
        """Returns the array whose header is at `offset`."""
        stored = Range(self.dtype, self.shape, file, offset + len(self.content), self.nbytes)
        if self.is_plain:
            stored.big_endian = not self.stored_as.isnative
        else:
            stored.decode = lambda _, data: self.decode(data)
        return stored

    def decode(self, data: Bytes) -> Array:
        """Returns the array, row-major and in the machine's byte order."""
        stored = np.ndarray(
            self.shape, self.stored_as, data, order="F" if self.is_transposed else "C"
        )
        if self.dtype is dtypes.STRING:
            return as_strings(stored)
        array = stored.astype(self._native, order="C")
        return array.view(self.dtype.numpy)


def as_strings(array: Array) -> Array:
    """Returns strings of fixed width as an object array of `bytes`, with text in UTF-8."""
    if array.dtype.kind == "U":
        points = np.frombuffer(array.tobytes(), array.dtype.str[0] + "u4")
        if points.max(initial=0) > 0x10FFFF:
            raise DataLossError("its text is not Unicode")
    items = array.reshape(-1).tolist()
    if array.dtype.kind == "U":
        items = [item.encode(errors="surrogatepass") for item in items]
    return np.fromiter(items, object, len(items)).reshape(array.shape)


def read_table(uri: str, files: FileSet, policy: Policy) -> Table:
    """Reads the header of a `.npy` file, whose one array is named as a lone leaf is."""
    size = files.size(uri)
    try:
        header = parse_header(files.read(uri, 0, min(size, MAX_HEADER_BYTES)), size)
    except UnimplementedError as error:
        unreadable = Unreadable(structures.ROOT_NAME, error.message, nbytes=size)
        return Table({structures.ROOT_NAME: unreadable}, [uri])
    if size < len(header.content) + header.nbytes:
        raise cut_short(uri, size, len(header.content) + header.nbytes)
    storage, start = header.storage, len(header.content)
    stored: Range | Encoded = storage.range(uri, 0)
    if storage.is_large and not storage.is_plain:
        stream = functools.partial(files.stream, uri, start, start + header.nbytes)
        stored = storage.scanned(stream, checksummed=False)
    return Table({structures.ROOT_NAME: header.arranged(stored)}, [uri])


def header_size(start: bytes) -> int:
    """Returns the size of the header that begins with `start`."""
    end = 10 if start[6:7] == b"\1" else 12
    return end + int.from_bytes(start[8:end], "little")


def parse_header(start: bytes, total: int) -> Header:
    """Parses the start of an array's `total` bytes. `UnimplementedError` gives a reason."""
    size = header_size(start)
    if not start.startswith(MAGIC) or size > total or min(size, MAX_HEADER_BYTES) > len(start):
        raise DataLossError("the array's header is cut short or malformed")
    if start[6] not in _VERSIONS:
        raise UnimplementedError(f"it is in version {start[6]} of the .npy format")
    if size > MAX_HEADER_BYTES:
        if (
            not start[10 if start[6] == 1 else 12 :].startswith(b"{'descr': [")
            or b"\n" in start[12 : size - 1]
        ):
            raise DataLossError("the array's header is malformed")
        raise UnimplementedError(f"its header has {size:,} bytes, too many to parse safely")
    return _parse(start[:size])


@functools.lru_cache(1024)
def _parse(content: bytes) -> Header:
    try:
        fields = _literal(content)
        shape, is_fortran = fields["shape"], fields["fortran_order"]
        if fields.keys() != _FIELDS or type(is_fortran) is not bool or not _is_shape(shape):
            raise ValueError
        _check_types(fields["descr"])
        dtype = np.lib.format.descr_to_dtype(fields["descr"])
    except UnimplementedError:
        raise
    except Exception:  # Python's own parser runs here, and has many ways to fail.
        raise DataLossError("the array's header is malformed") from None
    if dtype.hasobject:
        raise PermissionDeniedError(
            "an array of objects is a pickle, which can run code when it is loaded, so fsio never "
            "opens one; save it with a numeric or string dtype"
        )
    if dtype.subdtype or not dtype.itemsize:
        raise UnimplementedError(f"its dtype {dtype} is a sub-array, or has no width")
    if len(shape) > 64 or min(shape, default=0) < 0:
        raise DataLossError(f"no array can have the shape {shape}")
    if math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise DataLossError(f"no array can have the shape {shape}")
    return Header(content, dtype, shape, is_fortran and len(shape) > 1)


def _literal(content: bytes) -> Any:
    version = content[6]
    text = content[10 if version == 1 else 12 :].decode("utf-8" if version == 3 else "latin-1")
    try:
        return ast.literal_eval(text)
    except SyntaxError:
        return ast.literal_eval(_PYTHON2_LONG.sub("", text))


def _is_shape(value: object) -> bool:
    return type(value) is tuple and set(map(type, value)) <= {int}


def _check_types(descr: object) -> None:
    """Lets nothing reach numpy as a type but what `simple_type` has passed."""
    match descr:
        case str():
            simple_type(descr)
        case list():
            for _, inner, *shape in descr:
                _check_types((inner, *shape) if shape else inner)
        case (inner, shape) if type(shape) is int or _is_shape(shape):
            _check_types(inner)
        case _:
            raise ValueError


def simple_type(spelling: str) -> np.dtype[Any]:
    """Returns `np.dtype(spelling)`, for a spelling that is not trusted."""
    if "/" in spelling:  # numpy crashes on a time unit such as [s/0].
        raise ValueError
    try:
        return np.dtype(spelling)
    except TypeError:
        if _FOREIGN_FLOAT.fullmatch(spelling):
            raise UnimplementedError(f"numpy has no dtype {spelling} here") from None
        raise


@functools.lru_cache(1024)
def build_header(spelling: str, shape: Shape) -> bytes:
    """Returns the header of a row-major array whose `dtype.str` is `spelling`."""
    file = io.BytesIO()
    fields = {"descr": spelling, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()
