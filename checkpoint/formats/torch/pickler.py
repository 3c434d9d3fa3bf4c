"""Makes the pickle of a tree, with only the opcodes and names that `weights_only=True` allows.

The same tree must always give the same bytes, in every release: a seal is believed only if its
tree gives the pickle that is in the file.
"""

import math
import struct
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fsio.checkpoint.formats.torch.tensors import STORAGE_TYPES
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.dtypes import DType, Shape
from fsio.checkpoint.schema.strides import Strides
from fsio.checkpoint.trees.opaque import Opaque
from fsio.errors import InvalidArgumentError

_STORAGES = {name: kind for kind, name in STORAGE_TYPES.items() if "Untyped" not in kind}
_UNTYPED = {
    *(f"uint{bits}" for bits in (16, 32, 64)),
    *(f"float8_{layout}" for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
}
"""The types that came after storage classes. Each is named beside a storage of bytes."""

_START, _STOP = b"\x80\2", b"."
_MARK, _TUPLE, _CALL, _PERSISTENT = b"(", b"t", b"R", b"Q"
_LIST, _APPENDS, _DICT, _SET_ITEMS, _NO_ARGUMENTS = b"]", b"e", b"}", b"u", b")"
_NONE, _TRUE, _FALSE, _BUILD = b"N", b"\x88", b"\x89", b"b"
_MAX_INT_BYTES = 255
_SHARED_LENGTH = 64  # A longer string is written once, however often the tree has it.
_LONG = struct.Struct("<cI")


@dataclass(slots=True, eq=False)
class Leaf:
    """A tensor that is the whole of the member `data/KEY`."""

    key: int
    dtype: DType
    shape: Shape
    size: int


@dataclass(slots=True, eq=False)
class Named:
    """One of the few globals that torch allows, or with an `argument` the result of calling it."""

    module: str
    name: str
    argument: object = None


def is_paired(dtype: DType, shape: Shape) -> bool:
    """Whether torch has such a tensor with two values in each byte."""
    return dtype is dtypes.FLOAT4 and bool(shape) and shape[-1] % 2 == 0


def dumps(tree: object) -> bytes:
    """Pickles plain containers of Python's values, `Leaf`s and `Named`s."""
    pickler = _Pickler()
    try:
        return _START + pickler.visit(tree) + _STOP
    except InvalidArgumentError as error:
        name = "/".join(map(str, reversed(pickler.path)))[:200]
        raise InvalidArgumentError(f"cannot save {name or 'the tree'!r}: {error.message}") from None


class _Pickler:
    """Each method returns opcodes, and must be called in the order that they will have."""

    def __init__(self) -> None:
        self.path: list[object] = []
        """The keys that led to a failure, from the inside."""
        self._memo: dict[object, bytes] = {}
        self._templates: dict[object, tuple[bytes, bytes]] = {}

    def visit(self, node: Any) -> bytes:
        kind = type(node)
        if kind is Leaf:
            return self._memo.get(node) or self._tensor(node) + self._remember(node)
        if kind is tuple:
            return _MARK + self._children(node) + _TUPLE
        if kind is list:
            return _LIST + _MARK + self._children(node) + _APPENDS
        if kind in (dict, OrderedDict):
            empty = _DICT if kind is dict else self._ordered_dict()
            filled = empty + _MARK + self._children(node) + _SET_ITEMS
            if noted := getattr(node, "_metadata", None):
                return filled + self.visit({"_metadata": noted}) + _BUILD
            return filled
        if kind is Named:
            named = self._global(node.module, node.name)
            return named if node.argument is None else named + self.visit((node.argument,)) + _CALL
        if kind is Opaque:  # Its name is never written, as `torch.load` would call it.
            return self.visit(node.fields())
        if isinstance(node, str) and len(node) <= _SHARED_LENGTH:
            return _text(node)
        if isinstance(node, str | bytes):
            return self._once((kind, node), lambda: self._string(node))
        if kind is complex:
            parts = _constant(node.real) + _constant(node.imag)
            return self._global("builtins", "complex") + _MARK + parts + _TUPLE + _CALL
        return _constant(node)

    def _children(self, node: Any) -> bytes:
        has_keys, parts = isinstance(node, dict), list[bytes]()
        for key, child in node.items() if has_keys else enumerate(node):
            try:
                parts += self._key(key) if has_keys else b"", self.visit(child)
            except InvalidArgumentError:
                self.path.append(key)
                raise
        return b"".join(parts)

    def _key(self, key: object) -> bytes:
        if type(key) is tuple:
            return _MARK + b"".join(map(self._key, key)) + _TUPLE
        return self._string(key) if type(key) is bytes else _key(key)

    def _string(self, value: str | bytes) -> bytes:
        if isinstance(value, str):
            return _text(value)
        arguments = _text(value.decode("latin1")) + _text("latin1")  # Protocol 2 has no bytes.
        return self._global("_codecs", "encode") + _MARK + arguments + _TUPLE + _CALL

    def _tensor(self, tensor: Leaf) -> bytes:
        kind = tensor.dtype, tensor.shape, tensor.size
        if not (template := self._templates.get(kind)):
            remembered = len(self._memo)
            template = self._template(*kind)
            if len(self._memo) == remembered:  # Or else it defines what the next would refer to.
                self._templates[kind] = template
        return _text(str(tensor.key)).join(template)

    def _template(self, dtype: DType, shape: Shape, size: int) -> tuple[bytes, bytes]:
        """Returns what comes before a storage's key, and after it."""
        name, shape = _as_torch_sees(dtype, shape, size)
        storage = _STORAGES.get(name)
        before = [
            self._global("torch._utils", f"_rebuild_tensor_v{2 if storage else 3}"),
            _MARK + _MARK + self._word("storage"),
            self._global("torch", f"{storage}Storage")
            if storage
            else self._global("torch.storage", "UntypedStorage"),
        ]
        steps = Strides.row_major(tuple(max(length, 1) for length in shape)).steps
        after = [
            self._word("cpu") + _int(math.prod(shape) if storage else size) + _TUPLE + _PERSISTENT,
            _int(0) + _ints(shape) + _ints(steps),
            _FALSE + self._ordered_dict(),  # `requires_grad`, and the hooks.
            b"" if storage else self._global("torch", name),
            _TUPLE + _CALL,
        ]
        return b"".join(before), b"".join(after)

    def _ordered_dict(self) -> bytes:
        return self._global("collections", "OrderedDict") + _NO_ARGUMENTS + _CALL

    def _global(self, module: str, name: str) -> bytes:
        return self._once((module, name), f"c{module}\n{name}\n".encode)

    def _word(self, word: str) -> bytes:
        return self._once(word, lambda: _text(word))

    def _once(self, identity: object, make: Callable[[], bytes]) -> bytes:
        return self._memo.get(identity) or make() + self._remember(identity)

    def _remember(self, identity: object) -> bytes:
        number = len(self._memo)
        self._memo[identity] = b"h%c" % number if number < 256 else _LONG.pack(b"j", number)
        return b"q%c" % number if number < 256 else _LONG.pack(b"r", number)


def _as_torch_sees(dtype: DType, shape: Shape, size: int) -> tuple[str, Shape]:
    """A type that torch lacks is carried as integers, and strings as their encoded bytes."""
    if not dtype.itemsize:
        return "uint8", (size,)
    if is_paired(dtype, shape):
        return "float4_e2m1fn_x2", (*shape[:-1], shape[-1] // 2)
    name = dtype.held_as or dtype.name
    if name in _STORAGES or name in _UNTYPED:
        return name, shape
    return f"uint{8 * dtype.itemsize}", shape


def _key(key: object) -> bytes:
    """A key must come back from the manifest's JSON, which has one NaN and joins surrogates."""
    if not isinstance(key, str):
        return _constant(key if key == key else math.nan)
    try:
        return _text(key, "strict")
    except UnicodeEncodeError:
        raise InvalidArgumentError("its key is not valid Unicode") from None


def _constant(value: object) -> bytes:
    if value is None or isinstance(value, bool):
        return _NONE if value is None else _TRUE if value else _FALSE
    if isinstance(value, int):
        return _int(value)
    if isinstance(value, float):
        return struct.pack(">cd", b"G", value)
    raise InvalidArgumentError(f"torch.load would refuse a {type(value).__name__}; leave it out")


def _text(text: str, errors: str = "surrogatepass") -> bytes:
    data = str.encode(text, errors=errors)
    return _LONG.pack(b"X", len(data)) + data


def _int(number: int) -> bytes:
    if 0 <= number < 256:
        return b"K%c" % number
    if -(2**31) <= number < 2**31:
        return struct.pack("<ci", b"J", number)
    size = number.bit_length() // 8 + 1
    if size > _MAX_INT_BYTES:
        raise InvalidArgumentError(f"torch.load would refuse an int of over {_MAX_INT_BYTES} bytes")
    return b"\x8a%c" % size + number.to_bytes(size, "little", signed=True)


def _ints(numbers: Shape) -> bytes:
    return _MARK + b"".join(map(_int, numbers)) + _TUPLE
