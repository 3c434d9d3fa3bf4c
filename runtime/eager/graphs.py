"""Writes traces as a meta graph, with all that TensorFlow needs to restore and run it."""

from collections.abc import Mapping, Sequence

from fsio.checkpoint.schema import tensor_proto
from fsio.checkpoint.schema.dtypes import Shape
from fsio.checkpoint.schema.protos.graph_pb2 import AttrValue
from fsio.checkpoint.schema.protos.saved_model_pb2 import TensorInfo
from fsio.errors import UnimplementedError
from fsio.runtime.core import op_defs
from fsio.runtime.core.graph import OVERRIDE
from fsio.runtime.core.values import VariableCell
from fsio.runtime.eager.probing import Node, Trace, declared_attributes
from fsio.runtime.eager.symbols import Symbol
from fsio.runtime.eager.tensor import Input, Tensor
from fsio.runtime.loading.writer import GraphWriter, attribute, type_of

_KINDS = {bool: "bool", int: "int", float: "float", bytes: "string", str: "string"}


class TraceWriter(GraphWriter):
    """Gathers signatures, which share their variables."""

    def __init__(self) -> None:
        super().__init__()
        self._tensors: dict[int, str] = {}
        """The graph's name for each symbol, constant and cell, by its `id`."""

    def add_signature(self, name: str, trace: Trace, outputs: Mapping[str, Tensor]) -> None:
        """Adds a trace's ops. Control inputs keep those with effects in their order."""
        signature = self.meta_graph.signature_def[name]
        signature.method_name = "tensorflow/serving/predict"
        for key, symbol in trace.parameters.items():
            declared = {"dtype": type_of(symbol.dtype), "shape": attribute("shape", _shape(symbol))}
            self._tensors[id(symbol)] = self.node(f"{name}_{key}", "Placeholder", [], declared)
            signature.inputs[key].CopyFrom(_info(self._tensors[id(symbol)], symbol))
        effect: list[str] = []
        reads: list[str] = []
        for node in trace.nodes:
            if not node.step.stateful:
                self._add_op(name, node, [])
            elif node.step.traits.reads_variable:
                reads.append(f"^{self._add_op(name, node, effect)}")
            else:
                effect, reads = [f"^{self._add_op(name, node, effect + reads)}"], []
        for key, tensor in outputs.items():
            inputs = [self._name_of(tensor), *effect]
            result = self.node(f"{name}/{key}", "Identity", inputs, {"T": type_of(tensor.dtype)})
            signature.outputs[key].CopyFrom(_info(result, tensor))

    def _add_op(self, scope: str, node: Node, controls: list[str]) -> str:
        inputs = [*map(self._name_of, node.inputs), *controls]
        name = self.node(f"{scope}/{node.step.op}", node.step.op, inputs, _attributes(node))
        self._tensors.update({id(y): f"{name}:{index}" for index, y in enumerate(node.outputs)})
        return name

    def _name_of(self, x: Input) -> str:
        if id(x) not in self._tensors:
            if isinstance(x, VariableCell):
                self._tensors[id(x)] = self.variable(x)
            elif x.is_opaque:
                raise UnimplementedError("a model with tables or loops cannot be traced")
            else:
                self._tensors[id(x)] = self.constant(x.array)
        return self._tensors[id(x)]


def _attributes(node: Node) -> dict[str, AttrValue]:
    """Returns the attributes that were given, and those that the tensors' types imply."""
    given, definition = declared_attributes(node.step), op_defs.find(node.step.op)
    if OVERRIDE in given:  # The gradient stays behind, so the name must find no other.
        name, own = f"Unsaved-{given[OVERRIDE].name}", [x.dtype for x in node.inputs]
        return {OVERRIDE: attribute("string", name), "T": attribute("list(type)", own)}
    if definition is None:
        return {name: attribute(_kind_of(value), value) for name, value in given.items()}
    for arguments, tensors in (definition.inputs, node.inputs), (definition.outputs, node.outputs):
        if any(argument.is_reference for argument in arguments):
            raise UnimplementedError(f"{node.step.op} needs a reference, and cannot be traced")
        types = op_defs.regroup(arguments, [x.dtype for x in tensors], given)
        given = op_defs.implied(arguments, types) | given
    kinds = definition.attributes
    return {name: attribute(kinds[name], value) for name, value in given.items() if name in kinds}


def _kind_of(value: object) -> str:
    if isinstance(value, tuple):
        return f"list({_kind_of(value[0]) if value else 'int'})"
    return _KINDS.get(type(value), "type")


def _shape(x: Tensor) -> Shape | None:
    if isinstance(x, Symbol) and not x.known.is_ranked:
        return None
    sizes: Sequence[int | None] = x.shape
    return tuple(-1 if size is None else size for size in sizes)


def _info(node: str, tensor: Tensor) -> TensorInfo:
    shape = tensor_proto.encode_shape(_shape(tensor))
    return TensorInfo(name=f"{node}:0", dtype=type_of(tensor.dtype).type, tensor_shape=shape)
