"""Tensors of a graph that is being built, and adding the ops that compute them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.protos.graph_pb2 import AttrValue, FunctionDef
from fsio.runtime.core import budgets, op_defs
from fsio.runtime.core.ports import convert
from fsio.runtime.core.values import VariableCell
from fsio.runtime.kernels.common import DType
from fsio.runtime.loading.keras import shapes
from fsio.runtime.loading.keras.shapes import Shape
from fsio.runtime.loading.writer import GraphWriter, attribute, type_of

BOOL, INT32, INT64, FLOAT32 = map(np.dtype, ("bool", "int32", "int64", "float32"))
_HANDLE = np.dtype([("handle", "u1")])  # A variant or a resource.
_VARIANT_CODE = 21
_MOST_ITEMS = 128

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""What op layers and users' functions may call, by numpy's or Keras's name. See `functions`."""


def function_named(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise NotImplementedError(f"the function {name!r}")
    return FUNCTIONS[name]


def dtype_named(name: Any) -> DType:
    """Returns the type that a config, or a user's function, names."""
    name = name if isinstance(name, str) else dtypes.for_reading(np.dtype(name)).name
    name = {"float": "float32", "int": "int64"}.get(name, name)
    if name not in dtypes.BY_NAME or name in ("variant", "resource"):
        raise NotImplementedError(f"the type {name!r}")
    return dtypes.BY_NAME[name].numpy


def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


@dataclass(eq=False, repr=False)
class Symbol(NDArrayOperatorsMixin):
    """A tensor with no value yet. Operators, subscripts and numpy's functions add ops."""

    graph: "Builder"
    name: str
    dtype: DType
    shape: Shape
    items: Shape | None = None
    mask: "Symbol | None" = None
    in_loop: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def masked(self, mask: "Symbol | None") -> "Symbol":
        return self if mask is self.mask else replace(self, mask=mask)

    def op(self, op: str, *others: Any, **attributes: Any) -> "Symbol":
        """Adds an op whose first input is this."""
        return self.graph.op(op, self, *others, **attributes)

    def size(self, axis: int) -> Any:
        """Returns a size as a number if it is known, or else as a tensor."""
        size = self.shape[axis]
        return self.op("Shape", out_type=INT32)[axis] if size is None else size

    def sizes(self) -> list[Any]:
        return [self.size(axis) for axis in range(self.ndim)]

    def astype(self, dtype: Any) -> "Symbol":
        dtype = dtype if isinstance(dtype, np.dtype) else dtype_named(dtype)
        return self if dtype == self.dtype else self.op("Cast", DstT=dtype)

    def reshape(self, *shape: Any) -> "Symbol":
        return self._call("reshape", self, shape[0] if len(shape) == 1 else shape)

    def __getitem__(self, key: Any) -> "Symbol":
        return self._call("get_item", self, key)

    def __iter__(self) -> Iterator["Symbol"]:
        yield from function_named("unstack")(self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        keywords.pop("out", None)  # `x += y` only rebinds `x`.
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self._call(name, *inputs, **keywords)

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        return self._call(function.__name__, *arguments, **keywords)

    def _call(self, name: str, /, *arguments: Any, **keywords: Any) -> "Symbol":
        result: Symbol = function_named(name)(*arguments, **keywords)
        return result

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("this tensor has no value while the graph is being built")

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __repr__(self) -> str:
        return f"<tensor {self.dtype} {self.shape}>"


@dataclass
class _Body:
    """A loop's function, and the tensors from outside that it takes."""

    writer: GraphWriter = field(default_factory=GraphWriter)
    taken: list[Symbol] = field(default_factory=list)
    captured: dict[str, str] = field(default_factory=dict)

    def take(self, outer: Symbol) -> Symbol:
        self.taken.append(outer)
        return replace(outer, name=f"in_{len(self.taken) - 1}", items=None, in_loop=True)


class Builder:
    """Adds ops to a graph, working out their types and shapes."""

    def __init__(self) -> None:
        self.writer = GraphWriter()
        self.scope = ""
        """The start of each new node's name."""
        self.effects: list[str] = []
        """The nodes that each call must run."""
        self.initializers: list[str] = []
        self._run = budgets.current()
        self._count = 0
        self._body: _Body | None = None
        self._constants: dict[tuple[DType, Shape, bytes], Symbol] = {}

    def tensor(self, value: Any, dtype: DType | None = None) -> Symbol:
        """Returns a tensor, a constant, or a list that holds both, as one tensor."""
        if isinstance(value, Symbol):
            return value
        if isinstance(value, list | tuple) and (found := first_symbol(value)) is not None:
            return self.op("Pack", [self.tensor(item, found.dtype) for item in value])
        array = convert("a constant", value, dtype)
        if dtype is None and not isinstance(value, np.ndarray) and array.dtype.kind in "if":
            array = convert("a constant", array, INT32 if array.dtype.kind == "i" else FLOAT32)
        is_small = array.size <= _MOST_ITEMS and not array.dtype.hasobject
        key = array.dtype, array.shape, array.tobytes() if is_small else b""
        if not is_small or key not in self._constants:
            items = tuple(array.ravel().tolist()) if is_small and array.dtype.kind == "i" else None
            name = self.writer.constant(array, f"{self.scope}Const")
            self._constants[key] = Symbol(self, name, array.dtype, array.shape, items)
        return self._constants[key]

    def variable(self, cell: VariableCell, dtype: DType, shape: Shape) -> tuple[Symbol, Symbol]:
        """Adds a variable, and returns its handle and its value. `cell` gets its final name."""
        cell.value = np.broadcast_to(np.zeros((), dtype), [size or 0 for size in shape])
        cell.name = self.writer.variable(cell)
        handle = Symbol(self, cell.name, _HANDLE, ())
        return handle, handle.op("ReadVariableOp", gives=shape, dtype=dtype)

    def op(self, op: str, *inputs: Any, **attributes: Any) -> Symbol:
        """Does `ops`, and returns the first output."""
        return self.ops(op, *inputs, **attributes)[0]

    def ops(self, op: str, *inputs: Any, gives: Any = None, **attributes: Any) -> list[Symbol]:
        """Adds an op. It `gives` a shape or a list of them, if `shapes` has no rule for it.

        An op with no outputs becomes one of `effects`.
        """
        definition = op_defs.find(op)
        if definition is None or (gives is None and op not in shapes.RULES):
            raise NotImplementedError(f"the op {op!r}")
        self.charge()
        groups = self._inputs(definition, inputs)
        pairs = zip(definition.inputs, groups, strict=True)
        tensors = [group if argument.sized_by else group[0] for argument, group in pairs]
        types = [[x.dtype for x in group] for group in groups]
        items = shapes.items_of(op, tensors, attributes)
        own, attributes = attributes, attributes | op_defs.implied(definition.inputs, types)
        encoded = {k: attribute(definition.attributes[k], v) for k, v in attributes.items()}
        gives = shapes.RULES[op](*tensors, **own) if gives is None else gives
        name = self._node(op, [x for group in groups for x in group], encoded)
        if not definition.outputs:
            self.effects.append(name)
            return []
        outputs = []
        for index, shape in enumerate(gives if isinstance(gives, list) else [gives]):
            self.charge()
            if len(shape) > self._run.policy.max_rank:
                raise self._run.policy.exceeded("max_rank", f"a tensor of rank {len(shape)}")
            if not all(size is None or 0 <= size < 1 << 62 for size in shape):
                raise ValueError(f"a tensor cannot have the shape {shape}")
            output = definition.outputs[min(index, len(definition.outputs) - 1)]
            dtype = attributes[output.type] if output.type[0] != "=" else _fixed(output.type[1:])
            where = f"{output.name}:{index if output.sized_by else 0}" if self._body else index
            known = items if dtype.kind == "i" and len(shape) < 2 else None
            known = known if all(abs(n or 0) < 1 << 31 for n in known or ()) else None
            symbol = Symbol(self, f"{name}:{where}", dtype, shape, known, None, bool(self._body))
            outputs.append(symbol)
        return outputs

    def charge(self) -> None:
        """Counts one piece of work against the budgets."""
        self._count += 1
        if self._count > 2 * self._run.policy.max_graph_nodes:
            raise self._run.policy.exceeded("max_graph_nodes", "the graph of this model")
        budgets.check_time()

    def _inputs(self, definition: op_defs.OpDef, inputs: Sequence[Any]) -> list[list[Symbol]]:
        """A constant takes the type of a tensor that must have the same."""
        pairs = list(zip(definition.inputs, inputs, strict=True))
        types = {a.type: found.dtype for a, x in pairs if (found := first_symbol(x)) is not None}
        groups = []
        for argument, value in pairs:
            dtype = types.get(argument.type)
            if argument.type[0] == "=":
                dtype = _fixed(argument.type[1:])
            elif dtype is None and definition.attributes[argument.type] == "index":
                dtype = value.dtype if isinstance(value, np.ndarray) else INT32
            group = value if argument.sized_by else [value]
            groups.append([self.tensor(x, None if argument.is_mixed else dtype) for x in group])
        return groups

    def _node(self, op: str, inputs: list[Symbol], attributes: dict[str, AttrValue]) -> str:
        if not (body := self._body):
            return self.writer.node(self.scope + op, op, [x.name for x in inputs], attributes)
        for x in inputs:
            if not x.in_loop and x.name not in body.captured:
                body.captured[x.name] = body.take(x).name
        names = [x.name if x.in_loop else body.captured[x.name] for x in inputs]
        return body.writer.node(op, op, names, attributes)

    def loop(
        self, count: Any, initial: list[Symbol], step: Callable[..., list[Symbol]]
    ) -> list[Symbol]:
        """Adds a loop that calls `step(turn, *values)` for the next values, `count` times."""
        body = self._body = _Body()
        turn, _, *values = map(body.take, [self.tensor(0), self.tensor(count), *initial])
        following = [turn + 1, *step(turn, *values)]
        self._body = None
        results = {0: following[0].name} | {i: x.name for i, x in enumerate(following[1:], 2)}
        condition = GraphWriter()
        going = condition.node("Less", "Less", ["in_0", "in_1"], {"T": type_of(INT32)})
        codes = [_code(x.dtype) for x in body.taken]
        returned = [(results.get(i, f"in_{i}"), code) for i, code in enumerate(codes)]
        attributes = {"T": AttrValue(), "cond": AttrValue(), "body": AttrValue()}
        attributes["T"].list.type.extend(codes)
        attributes["body"].func.name = self._function(body.writer, codes, returned)
        test = [(f"{going}:z:0", _code(BOOL))]
        attributes["cond"].func.name = self._function(condition, codes, test)
        name = self._node("StatelessWhile", body.taken, attributes)
        return [replace(x, name=f"{name}:{i}", items=None) for i, x in enumerate(initial, 2)]

    def _function(
        self, writer: GraphWriter, codes: list[Any], results: list[tuple[str, Any]]
    ) -> str:
        library = self.writer.meta_graph.graph_def.library.function
        function = FunctionDef(node_def=writer.meta_graph.graph_def.node)
        function.signature.name = f"loop_{len(library)}"
        for index, code in enumerate(codes):
            function.signature.input_arg.add(name=f"in_{index}", type=code)
        for index, (tensor, code) in enumerate(results):
            function.signature.output_arg.add(name=f"out_{index}", type=code)
            function.ret[f"out_{index}"] = tensor
        library.append(function)
        return function.signature.name


def first_symbol(nest: Any) -> Symbol | None:
    if isinstance(nest, list | tuple):
        return next((found for found in map(first_symbol, nest) if found is not None), None)
    return nest if isinstance(nest, Symbol) else None


def _fixed(name: str) -> DType:
    return _HANDLE if name in ("variant", "resource") else dtypes.BY_NAME[name].numpy


def _code(dtype: DType) -> Any:
    return _VARIANT_CODE if dtype == _HANDLE else type_of(dtype).type
