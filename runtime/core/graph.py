"""A GraphDef as nodes and functions. Each is decoded on first use, as most are never needed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from fsio.checkpoint.schema import tensor_proto, tf_types
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.names import suggestion
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.protos.graph_pb2 import AttrValue, FunctionDef, GraphDef, NodeDef
from fsio.checkpoint.schema.protos.tensor_pb2 import TensorProto
from fsio.errors import DataLossError, InvalidArgumentError, UnimplementedError
from fsio.runtime.core import budgets, registry
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.values import owner

# Inside a function, these name an op's second output. Every other op's names are in the registry.
_SECOND_OUTPUTS = ("output_true", "value_index")
OVERRIDE = "_gradient_op_type"


class Endpoint(NamedTuple):
    """One output of one node."""

    node: str
    output: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.output}"


def endpoint(name: str) -> Endpoint:
    """Parses `node` or `node:index`."""
    node, colon, index = name.rpartition(":")
    if colon and index.isdecimal() and len(index) < 10:
        return Endpoint(node, int(index))
    return Endpoint(name)


class Gradient(NamedTuple):
    """A gradient that the file holds, as a call in the main graph."""

    feeds: tuple[Endpoint, ...]
    """For the gradient of each output of an op, and then for `captures`."""
    results: Sequence[Endpoint | None]
    """For each of the op's inputs."""
    captures: Sequence[tuple[str, Endpoint]] | None
    """The tensors that it uses, each with the function that it is in. None for the op's inputs."""


class Node:
    """One operation in a graph or a function."""

    def __init__(self, body: "Body", proto: NodeDef, position: int) -> None:
        self.name = proto.name
        self.op = proto.op
        self.position = position
        self.in_function = bool(body.name)
        self.controls = [name[1:] for name in proto.input if name.startswith("^")]
        self._body = body
        self._proto = proto

    @cached_property
    def inputs(self) -> list[Endpoint]:
        """The tensors that the node takes."""
        return [self._body.resolve(name) for name in self._proto.input if not name.startswith("^")]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """The attributes in the form that kernels take, and functions by name."""
        stored = self._proto.attr
        return {name: _decode(stored[name]) for name in stored if not name.startswith("_")}

    def attribute(self, name: str, kind: type) -> Any:
        """Returns an attribute that the node must have."""
        value = self.attributes.get(name)
        if not isinstance(value, kind):
            raise DataLossError(f"{self.op} node {self.name!r} lacks its attribute {name!r}")
        return value

    @property
    def gradient_name(self) -> str:
        """The name of the gradient that takes the place of the op's own, if one does."""
        stored = self._proto.attr
        return stored[OVERRIDE].s.decode(errors="replace") if OVERRIDE in stored else ""

    def callees(self) -> Iterator[str]:
        """Yields the names of the functions that the node's attributes refer to."""
        for value in self._proto.attr.values():
            if value.HasField("func"):
                yield value.func.name
            yield from (function.name for function in value.list.func)


def _decode(value: AttrValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "list":
        fields = value.list.ListFields()
        return tuple(_decode_item(field.name, item) for field, items in fields for item in items)
    if kind == "placeholder":
        raise UnimplementedError("functions that take attributes are not supported")
    return _decode_item(kind, getattr(value, kind)) if kind else ()


def _decode_item(kind: str, item: Any) -> Any:
    match kind:
        case "type":
            return tf_types.from_code(item).numpy if item else None
        case "shape":
            return tensor_proto.decode_shape(item)
        case "tensor":
            return decode_tensor(item)
        case "func":
            return item.name
    return item


def decode_tensor(tensor: TensorProto) -> Array:
    """Returns a tensor that is stored in a graph, within the run's budgets."""
    array = tensor_proto.decode(tensor, lambda size: reserve([size]))
    reserve(array.shape, array.dtype)
    budgets.current().keep(owner(array).nbytes)
    return array


class Body:
    """The nodes of the main graph, or of one function."""

    def __init__(self, nodes: Iterable[NodeDef], name: str = "") -> None:
        self.name = name
        self._protos: dict[str, tuple[NodeDef, int]] = {}
        self._nodes: dict[str, Node] = {}
        for position, proto in enumerate(nodes):
            if self._protos.setdefault(proto.name, (proto, position))[1] != position:
                raise DataLossError(f"two nodes are named {proto.name!r}")

    def add(self, name: str, op: str, inputs: Iterable[str] = ()) -> None:
        """Adds a node of our own, unless it has been added."""
        self._protos.setdefault(name, (NodeDef(name=name, op=op, input=inputs), len(self)))

    def __len__(self) -> int:
        return len(self._protos)

    def __contains__(self, name: str) -> bool:
        return name in self._protos

    def __iter__(self) -> Iterator[Node]:
        return map(self.__getitem__, list(self._protos))

    def __getitem__(self, name: str) -> Node:
        node = self._nodes.get(name)
        if node is None:
            if name not in self._protos:
                raise DataLossError(f"the graph refers to a node {name!r} that it does not have")
            node = self._nodes[name] = Node(self, *self._protos[name])
        return node

    def resolve(self, reference: str) -> Endpoint:
        """Returns the output that one of a node's inputs refers to."""
        return endpoint(reference)


class Function(Body):
    """A function of the graph's library. Its parameters act as nodes with one output."""

    def __init__(self, proto: FunctionDef, library: Mapping[str, FunctionDef]) -> None:
        super().__init__(proto.node_def, proto.signature.name)
        self.parameters = [argument.name for argument in proto.signature.input_arg]
        self._library = library
        self.targets = sorted(proto.control_ret.values())
        self._returned = [proto.ret.get(output.name, "") for output in proto.signature.output_arg]

    @cached_property
    def results(self) -> list[Endpoint]:
        """The tensors that the function returns."""
        return [self.resolve(reference) for reference in self._returned]

    def resolve(self, reference: str) -> Endpoint:
        """Reads `node:argument:index`, where the index counts within that output argument."""
        qualified, index = endpoint(reference)
        name, _, argument = qualified.partition(":")
        return Endpoint(name, index + self._offset(self[name], argument) if argument else index)

    def _offset(self, node: Node, argument: str) -> int:
        op = registry.OPS.get(node.op)
        if node.op in self._library:
            counts = {output.name: 1 for output in self._library[node.op].signature.output_arg}
        elif op is None or op.outputs is None:
            return int(argument in _SECOND_OUTPUTS)
        else:
            counts = op.output_counts(node.attributes)
        offset = 0
        for name, count in counts.items():
            if name == argument:
                return offset
            offset += count
        raise DataLossError(f"{node.op} node {node.name!r} has no output {argument!r}")


class Graph:
    """A main body, and the functions that it may call."""

    def __init__(self, proto: GraphDef, policy: Policy) -> None:
        count = len(proto.node) + sum(len(f.node_def) for f in proto.library.function)
        if count > policy.max_graph_nodes:
            raise policy.exceeded("max_graph_nodes", f"a graph of {count:,} nodes")
        self.main = Body(proto.node)
        self.producer = proto.versions.producer
        self.library: Mapping[str, FunctionDef] = {
            function.signature.name: function for function in proto.library.function
        }
        self._functions: dict[str, Function] = {}
        self._gradient_functions = {
            g.function_name: g.gradient_func for g in proto.library.gradient
        }

    def add_call(self, function: str, fed: Iterable[str], others: Sequence[str] = ()) -> str:
        """Adds a call to the main body, and returns its name, which no node of a file can have."""
        inputs = [*fed, *others]
        for name in inputs:
            if name.startswith(f"{function} input "):
                self.main.add(name, "Placeholder")
        self.main.add(f"{function} call", function, inputs)
        return f"{function} call"

    def gradient_of(self, function: str) -> Gradient | None:
        """Returns the gradient that TensorFlow 1's `Defun` was given for a function."""
        name = self._gradient_functions.get(function)
        if name is None:
            return None
        own = self.function(name)
        feeds = [f"{name} input {index}" for index in range(len(own.parameters))]
        call, count = self.add_call(name, feeds), len(self.function(function).parameters)
        results = [Endpoint(call, index) for index in range(len(own.results))]
        return Gradient(tuple(map(Endpoint, feeds[count:] + feeds[:count])), results, None)

    def function(self, name: str) -> Function:
        """Returns a function of the library."""
        if name not in self._functions:
            if name not in self.library:
                raise DataLossError(f"the graph calls a function {name!r} that it does not have")
            self._functions[name] = Function(self.library[name], self.library)
        return self._functions[name]

    def callees(self, node: Node) -> list[str]:
        """Returns the functions that a node calls. An op may itself be a function's name."""
        return [node.op] if node.op in self.library else list(node.callees())

    def with_callees(self, nodes: list[Node], functions: Sequence[str] = ()) -> list[Node]:
        """Returns `nodes`, with those of `functions` and of all that any of them calls."""
        found, called = dict.fromkeys(nodes), set()
        pending = [*functions, *(name for node in nodes for name in self.callees(node))]
        while pending:
            if (name := pending.pop()) not in called and name in self.library:
                called.add(name)
                found.update(dict.fromkeys(self.function(name)))
                pending += (callee for node in self.function(name) for callee in self.callees(node))
        budgets.check_time()
        return list(found)

    def tensor(self, name: str) -> Endpoint:
        """Returns the output of the main body that a caller has named."""
        found = endpoint(str(name))
        if found.node not in self.main:
            hint = suggestion(found.node, [node.name for node in self.main])
            raise InvalidArgumentError(f"the graph has no node named {found.node!r}{hint}")
        return found
