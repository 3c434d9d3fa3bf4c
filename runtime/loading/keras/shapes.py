"""The shapes of an op's outputs, worked out with nothing run. None stands for an unknown size.

The rules of `core.sizes` cannot serve: they only say which sizes are fixed, and need a trial run.
"""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, Protocol

from fsio.runtime.core import budgets, registry

Shape = tuple[Any, ...]


class Described(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def items(self) -> Shape | None:
        """The elements of a small tensor of integers, as far as they are known."""


def product(sizes: Sequence[Any]) -> Any:
    return None if None in sizes else math.prod(sizes)


def axes_of(axis: Any, rank: int) -> list[int]:
    """Returns one axis, several or all, counted from the front."""
    listed = range(rank) if axis is None else axis if isinstance(axis, list | tuple) else [axis]
    return [range(rank)[each] for each in listed]


def replaced(shape: Sequence[Any], axis: int, *sizes: Any) -> Shape:
    """Returns a shape with any number of sizes in place of one."""
    [axis] = axes_of(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast(*shapes: Shape) -> Shape:
    sizes: list[Any] = []
    for column in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        if len(fixed := set(column) - {1, None}) > 1:
            raise ValueError(f"the shapes {shapes} do not broadcast")
        sizes.append(fixed.pop() if fixed else None if None in column else 1)
    return tuple(sizes[::-1])


def _items(x: Described) -> Shape:
    if x.items is None and len(x.shape) == 1 and x.shape[0] in range(65):
        return (None,) * int(x.shape[0])
    return x.items or (() if x.shape else (None,))


def _reduced(x: Described, axes: Described, keep_dims: bool = False, **_: Any) -> Shape:
    gone = axes_of(_items(axes), len(x.shape))
    return tuple(1 if i in gone else n for i, n in enumerate(x.shape) if keep_dims or i not in gone)


def _reshaped(x: Described, shape: Described) -> Shape:
    sizes, total = _items(shape), product(x.shape)
    rest = product([size for size in sizes if size != -1])
    return tuple(n if n != -1 else total // rest if total and rest else None for n in sizes)


def _inserted(shape: Shape, axis: int, size: int) -> Shape:
    [axis] = axes_of(axis, len(shape) + 1)
    return (*shape[:axis], size, *shape[axis:])


def _squeezed(x: Described, squeeze_dims: Sequence[int] = ()) -> Shape:
    gone = axes_of(squeeze_dims or [i for i, n in enumerate(x.shape) if n == 1], len(x.shape))
    return tuple(size for axis, size in enumerate(x.shape) if axis not in gone)


def _common(parts: Sequence[Described]) -> Shape:
    columns = zip(*(part.shape for part in parts), strict=True)
    return tuple(next((size for size in column if size is not None), None) for column in columns)


def _joined(parts: Sequence[Described], axis: Described) -> Shape:
    sizes = [part.shape[_items(axis)[0]] for part in parts]
    return replaced(_common(parts), _items(axis)[0], None if None in sizes else sum(sizes))


def _split(axis: Described, x: Described, num_split: int) -> list[Shape]:
    size = x.shape[_items(axis)[0]]
    return _repeated(replaced(x.shape, _items(axis)[0], size and size // num_split), num_split)


def _split_unevenly(x: Described, sizes: Described, axis: Described, **_: Any) -> list[Shape]:
    [at], parts = _items(axis), _items(sizes)
    rest = None if None in (x.shape[at], *parts) else x.shape[at] - sum(parts) - 1
    return [replaced(x.shape, at, rest if size == -1 else size) for size in parts]


def _repeated(shape: Shape, count: int) -> list[Shape]:
    if count > (policy := budgets.current().policy).max_graph_nodes:
        raise policy.exceeded("max_graph_nodes", f"a split into {count:,} parts")
    return [shape] * count


def _padded(x: Described, paddings: Described, *_: Any, **__: Any) -> Shape:
    amounts = paddings.items or (None,) * 2 * len(x.shape)
    terms = zip(x.shape, amounts[::2], amounts[1::2], strict=True)
    return tuple(None if None in three else sum(three) for three in terms)


def _sliced(x: Described, *bounds: Described, **masks: int) -> Shape:
    def has(mask: str, position: int) -> bool:
        return bool(masks.get(f"{mask}_mask", 0) >> position & 1)

    specs, rest, sizes = list(zip(*map(_items, bounds), strict=True)), list(x.shape), []
    for at, (begin, end, step) in enumerate(specs):
        if has("ellipsis", at):
            later = sum(not has("new_axis", i) for i in range(at + 1, len(specs)))
            sizes += [rest.pop(0) for _ in range(len(rest) - later)]
        elif has("new_axis", at):
            sizes.append(1)
        elif has("shrink_axis", at):
            rest.pop(0)
        else:
            size, is_open = rest.pop(0), (has("begin", at), has("end", at))
            ends = [None if o else n for o, n in zip(is_open, (begin, end), strict=True)]
            is_known = None not in (size, step) and ends.count(None) == sum(is_open)
            sizes.append(len(range(size)[ends[0] : ends[1] : step]) if is_known else None)
    return (*sizes, *rest)


def _boxed(x: Described, begin: Described, size: Described) -> Shape:
    boxes = zip(x.shape, _items(begin), _items(size), strict=True)
    return tuple(n if n != -1 else None if None in (all, at) else all - at for all, at, n in boxes)


def _multiplied(x: Described, y: Described, **flags: bool) -> Shape:
    rows = x.shape[-1 if flags.get("transpose_a") or flags.get("adj_x") else -2]
    columns = y.shape[-2 if flags.get("transpose_b") or flags.get("adj_y") else -1]
    return (*broadcast(x.shape[:-2], y.shape[:-2]), rows, columns)


def labelled(term: str, shape: Shape) -> dict[str, Any]:
    """Returns the size of each letter of an einsum's term, and under `.` those of its ellipsis."""
    front, _, back = term.partition("...")
    end = len(shape) - len(back)
    named = zip(front + back, (*shape[: len(front)], *shape[end:]), strict=True)
    return {**dict(named), ".": shape[len(front) : end]}


def _contracted(operands: Sequence[Described], equation: str) -> Shape:
    terms, result = equation.split("->")
    found = [labelled(t, x.shape) for t, x in zip(terms.split(","), operands, strict=True)]
    sizes: list[Any] = []
    for letter in result.replace("...", "."):
        own = [sizes[letter] for sizes in found if letter in sizes]
        sizes += broadcast(*own) if letter == "." else [max(own, key=lambda size: size or 0)]
    return tuple(sizes)


def _gathered(x: Described, at: Described, axis: Described, batch_dims: int = 0) -> Shape:
    return replaced(x.shape, _items(axis)[0], *at.shape[batch_dims:])


def _resized(x: Described, size: Described, *_: Any, **__: Any) -> Shape:
    return (x.shape[0], *_items(size), x.shape[3])


def _to_space(x: Described, block_size: int, data_format: str = "NHWC") -> Shape:
    if data_format != "NHWC":
        raise NotImplementedError(f"data_format={data_format!r}")
    batch, *image, depth = x.shape
    return (batch, *(n and n * block_size for n in image), depth and depth // block_size**2)


def _to_depth(x: Described, block_size: int, data_format: str = "NHWC") -> Shape:
    batch, *image, depth = _to_space(x, 1, data_format)
    return (batch, *(n and n // block_size for n in image), depth and depth * block_size**2)


_LIKE_FIRST = """
    Identity StopGradient Softmax LogSoftmax BiasAdd ClipByValue Cumsum Cumprod ReverseV2 Roll
    ZerosLike OnesLike LRN MatrixBandPart Bucketize AsString StringLower StaticRegexReplace
    StringToHashBucketFast StringToHashBucketStrong
"""
_BROADCASTING = [name for name, op in registry.OPS.items() if op.traits.elementwise]

RULES: dict[str, Callable[..., Shape | list[Shape]]] = {
    **dict.fromkeys(_LIKE_FIRST.split(), lambda x, *_, **__: x.shape),
    **dict.fromkeys(
        [*_BROADCASTING, "Equal", "NotEqual"], lambda *xs, **_: broadcast(*(x.shape for x in xs))
    ),
    **dict.fromkeys(["Sum", "Mean", "Max", "Min", "Prod", "All", "Any"], _reduced),
    **dict.fromkeys(["ArgMax", "ArgMin"], _reduced),
    **dict.fromkeys(["Pad", "PadV2", "MirrorPad"], _padded),
    **dict.fromkeys(["MatMul", "BatchMatMul", "BatchMatMulV2"], _multiplied),
    **dict.fromkeys(["ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic"], _resized),
    **dict.fromkeys(["ResizeArea", "ScaleAndTranslate"], _resized),
    "AddN": _common,
    "BroadcastTo": lambda x, shape: _items(shape),
    "ConcatV2": _joined,
    "DepthToSpace": _to_space,
    "Einsum": _contracted,
    "ExpandDims": lambda x, axis: _inserted(x.shape, _items(axis)[0], 1),
    "Fill": lambda shape, value: _items(shape),
    "GatherV2": _gathered,
    "OneHot": lambda x, depth, on, off, axis=-1: _inserted(x.shape, axis, _items(depth)[0]),
    "Pack": lambda parts, axis=0: _inserted(_common(parts), axis, len(parts)),
    "Range": lambda *xs: (
        len(range(*bounds)) if None not in (bounds := [_items(x)[0] for x in xs]) else None,
    ),
    "Reshape": _reshaped,
    "Shape": lambda x, **_: (len(x.shape),),
    "Slice": _boxed,
    "SpaceToDepth": _to_depth,
    "Split": _split,
    "SplitV": _split_unevenly,
    "Squeeze": _squeezed,
    "StridedSlice": _sliced,
    "Tile": lambda x, times: tuple(map(product, zip(x.shape, _items(times), strict=True))),
    "TopKV2": lambda x, k, **_: [replaced(x.shape, -1, *_items(k))] * 2,
    "Transpose": lambda x, order: tuple(x.shape[axis] for axis in _items(order)),
    "Unpack": lambda x, num, axis=0: _repeated(replaced(x.shape, axis), num),
}
"""Each takes an op's inputs and attributes, and gives the shape of its output, or a list."""


def items_of(op: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> Shape | None:
    """Follows sizes through the ops that compute shapes from shapes."""
    first: Any = inputs[0] if inputs else None
    match op:
        case "Shape":
            return tuple(inputs[0].shape)
        case "Pack" | "ConcatV2" if len(inputs[0][0].shape) == (op == "ConcatV2"):
            return tuple(item for part in inputs[0] for item in _items(part))
        case "StridedSlice" if first.items and len(first.shape) == 1:
            begin, end, step = (_items(bound)[0] for bound in inputs[1:])
            if None in (begin, end, step) or attributes.get("ellipsis_mask"):
                return None
            if attributes.get("shrink_axis_mask"):
                return (first.items[begin],)
            begin = None if attributes.get("begin_mask") else begin
            return tuple(first.items[begin : None if attributes.get("end_mask") else end : step])
        case "Mul" | "AddV2" | "Sub" | "FloorDiv" if not any(x.shape for x in inputs):
            x, y = (_items(x)[0] for x in inputs)
            if x is not None and y:
                return ({"Mul": x * y, "AddV2": x + y, "Sub": x - y, "FloorDiv": x // y}[op],)
    return None
