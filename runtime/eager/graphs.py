"""Writes traces as a meta graph, with all that TensorFlow needs to restore and run it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fsio.checkpoint.schema import dtypes, tensor_proto, tf_types
from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.checkpoint.schema.protos.graph_pb2 import AttrValue
from fsio.checkpoint.schema.protos.saved_model_pb2 import MetaGraphDef, SaverDef, TensorInfo
from fsio.checkpoint.schema.protos.variables_pb2 import VariableDef
from fsio.errors import UnimplementedError
from fsio.runtime.eager import op_defs
from fsio.runtime.eager.conversion import as_dtype
from fsio.runtime.eager.dispatch import Input
from fsio.runtime.eager.probing import Node, Trace, declared_attributes
from fsio.runtime.eager.tensor import Tensor
from fsio.runtime.kernels.common import STRING, strings
from fsio.runtime.simplify import VARIABLE_READS
from fsio.runtime.values import VariableCell

# Late enough for scalar placeholders, and early enough for most of the ops that were later retired.
_PRODUCER = 27
_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b", "type": "type", "shape": "shape"}
_FIELDS |= {"index": "type", "tensor": "tensor"}
_KINDS = {bool: "bool", int: "int", float: "float", bytes: "string", str: "string"}


class GraphWriter:
    """Gathers signatures, which share their variables."""

    def __init__(self) -> None:
        self.meta_graph = MetaGraphDef()
        self.meta_graph.meta_info_def.tags.append("serve")
        self.meta_graph.graph_def.versions.producer = _PRODUCER
        self.variables: dict[str, VariableCell] = {}
        """By the name of the node, which is also the shared name."""
        self._uses: dict[str, int] = {}
        self._tensors: dict[int, str] = {}
        """The graph's name for each symbol, constant and cell, by its `id`."""

    def add_signature(self, name: str, trace: Trace, outputs: Mapping[str, Tensor]) -> None:
        """Adds a trace's ops. Control inputs keep those with effects in their order."""
        signature = self.meta_graph.signature_def[name]
        signature.method_name = "tensorflow/serving/predict"
        for key, symbol in trace.parameters.items():
            declared = {"dtype": _code(symbol), "shape": _attribute("shape", _shape(symbol))}
            self._tensors[id(symbol)] = self._node(f"{name}_{key}", "Placeholder", [], declared)
            signature.inputs[key].CopyFrom(_info(self._tensors[id(symbol)], symbol))
        effect: list[str] = []
        reads: list[str] = []
        for node in trace.nodes:
            if not node.step.stateful:
                self._add_op(name, node, [])
            elif node.step.op in VARIABLE_READS:
                reads.append(f"^{self._add_op(name, node, effect)}")
            else:
                effect, reads = [f"^{self._add_op(name, node, effect + reads)}"], []
        for key, tensor in outputs.items():
            inputs = [self._name_of(tensor), *effect]
            result = self._node(f"{name}/{key}", "Identity", inputs, {"T": _code(tensor)})
            signature.outputs[key].CopyFrom(_info(result, tensor))

    def _add_op(self, scope: str, node: Node, controls: list[str]) -> str:
        inputs = [*map(self._name_of, node.inputs), *controls]
        name = self._node(f"{scope}/{node.step.op}", node.step.op, inputs, _attributes(node))
        self._tensors.update({id(y): f"{name}:{index}" for index, y in enumerate(node.outputs)})
        return name

    def _name_of(self, x: Input) -> str:
        if id(x) not in self._tensors:
            if isinstance(x, VariableCell):
                self._tensors[id(x)] = self._variable(x)
            elif x.is_opaque:
                raise UnimplementedError("a model with tables or loops cannot be traced")
            else:
                self._tensors[id(x)] = self._constant(x.array)
        return self._tensors[id(x)]

    def _constant(self, array: Array, name: str = "Const") -> str:
        attributes = {"dtype": _code(array), "value": _attribute("tensor", array)}
        return self._node(name, "Const", [], attributes)

    def _variable(self, cell: VariableCell) -> str:
        value = cell.read()
        attributes = {"dtype": _code(value), "shape": _attribute("shape", value.shape)}
        name = self._node(cell.name, "VarHandleOp", [], attributes)
        self.meta_graph.graph_def.node[-1].attr["shared_name"].s = name.encode()
        self.variables[name] = cell
        return name

    def add_saver(self, key_prefix: str = "") -> None:
        """Adds the ops that save and restore each variable, under its name after `key_prefix`."""
        if not self.variables:
            return
        file = self._constant(np.array(b"model", STRING), "save/filename")
        keys = self._constant(strings((key_prefix + name).encode() for name in self.variables))
        slices = self._constant(strings(b"" for _ in self.variables))
        types = [cell.read().dtype for cell in self.variables.values()]
        listed = {"dtypes": _attribute("list(type)", types)}
        restore = self._node("save/RestoreV2", "RestoreV2", [file, keys, slices], listed)
        described = [
            self._describe(name, f"{restore}:{i}") for i, name in enumerate(self.variables)
        ]
        reads = [variable.snapshot_name for variable in described]
        save = self._node("save/SaveV2", "SaveV2", [file, keys, slices, *reads], listed)
        saved = self._node("save/done", "Identity", [file, f"^{save}"], {"T": _code(strings([]))})
        assignments = [f"^{variable.initializer_name}" for variable in described]
        saver = self.meta_graph.saver_def
        saver.filename_tensor_name, saver.save_tensor_name = f"{file}:0", f"{saved}:0"
        saver.restore_op_name = self._node("save/restore_all", "NoOp", assignments, {})
        saver.version = SaverDef.V2

    def _describe(self, name: str, restored: str) -> VariableDef:
        """Lists a variable in the collections from which TensorFlow makes its objects."""
        cell = self.variables[name]
        typed = {"dtype": _code(cell.read())}
        described = VariableDef(
            variable_name=f"{name}:0",
            initializer_name=self._node(
                f"{name}/Assign", "AssignVariableOp", [name, restored], typed
            ),
            snapshot_name=self._node(f"{name}/Read", "ReadVariableOp", [name], typed) + ":0",
            is_resource=True,
            trainable=cell.trainable,
        )
        for collection in ["variables", "trainable_variables"][: 1 + cell.trainable]:
            items = self.meta_graph.collection_def[collection].bytes_list.value
            items.append(described.SerializeToString())
        return described

    def _node(
        self, name: str, op: str, inputs: Iterable[str], attributes: Mapping[str, AttrValue]
    ) -> str:
        """Adds a node, and returns the valid and unused name that it was given."""
        name = stem = re.sub(r"[^A-Za-z0-9_./-]", "_", name).lstrip("_./-") or op
        while name.lower() in self._uses:
            self._uses[stem.lower()] += 1
            name = f"{stem}_{self._uses[stem.lower()]}"
        self._uses[name.lower()] = 0
        self.meta_graph.graph_def.node.add(name=name, op=op, input=inputs, attr=attributes)
        return name


def _attributes(node: Node) -> dict[str, AttrValue]:
    """Returns the attributes that were given, and those that the tensors' types imply."""
    given, definition = declared_attributes(node.step), op_defs.find(node.step.op)
    if definition is None:
        return {name: _attribute(_kind_of(value), value) for name, value in given.items()}
    for arguments, tensors in (definition.inputs, node.inputs), (definition.outputs, node.outputs):
        if any(argument.is_reference for argument in arguments):
            raise UnimplementedError(f"{node.step.op} needs a reference, and cannot be traced")
        types = op_defs.regroup(arguments, [x.dtype for x in tensors], given)
        given = op_defs.implied(arguments, types) | given
    kinds = definition.attributes
    return {name: _attribute(kinds[name], value) for name, value in given.items() if name in kinds}


def _kind_of(value: object) -> str:
    if isinstance(value, tuple):
        return f"list({_kind_of(value[0]) if value else 'int'})"
    return _KINDS.get(type(value), "type")


def _attribute(kind: str, value: Any) -> AttrValue:
    if kind.startswith("list("):
        kind = kind[len("list(") : -1]
        items: dict[str, Any] = {_FIELDS[kind]: [_encoded(kind, item) for item in value]}
        return AttrValue(list=AttrValue.ListValue(**items))
    return AttrValue(**{_FIELDS[kind]: _encoded(kind, value)})


def _encoded(kind: str, value: Any) -> Any:
    match _FIELDS[kind]:
        case "type":
            return tf_types.CODES[dtypes.for_reading(as_dtype(value))]
        case "shape":
            return tensor_proto.encode_shape(value)
        case "tensor":
            return tensor_proto.encode(value)
    return value.encode() if isinstance(value, str) else value


def _code(x: Tensor | Array) -> AttrValue:
    return _attribute("type", x.dtype)


def _shape(x: Tensor) -> Shape:
    sizes: Sequence[int | None] = x.shape
    return tuple(-1 if size is None else size for size in sizes)


def _info(node: str, tensor: Tensor) -> TensorInfo:
    shape = tensor_proto.encode_shape(_shape(tensor))
    return TensorInfo(name=f"{node}:0", dtype=_code(tensor).type, tensor_shape=shape)
