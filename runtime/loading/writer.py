"""Builds a meta graph, with all that TensorFlow needs to restore and run it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fsio.checkpoint.schema import dtypes, tensor_proto, tf_types
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.protos.graph_pb2 import AttrValue
from fsio.checkpoint.schema.protos.saved_model_pb2 import MetaGraphDef, SaverDef
from fsio.checkpoint.schema.protos.variables_pb2 import VariableDef
from fsio.runtime.core.values import VariableCell
from fsio.runtime.kernels.common import STRING, DType, strings
from fsio.runtime.planning.lowering import REFERENCE_VARIABLES

# Late enough for scalar placeholders, and early enough for most of the ops that were later retired.
_PRODUCER = 27
_COLLECTIONS = ("variables", "trainable_variables")
_OF_REFERENCES = ("Assign", "Identity")
_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b", "type": "type", "shape": "shape"}
_FIELDS |= {"index": "type", "tensor": "tensor"}


class GraphWriter:
    """Adds nodes to `meta_graph`: a new one, or a copy of `base`. Its usual tag is `serve`."""

    def __init__(self, base: MetaGraphDef | None = None) -> None:
        self.meta_graph = MetaGraphDef()
        if base is None:
            self.meta_graph.graph_def.versions.producer = _PRODUCER
        else:
            self.meta_graph.CopyFrom(base)
        tags = self.meta_graph.meta_info_def.tags
        tags[:] = tags[:] or ["serve"]
        self.variables: dict[str, VariableCell] = {}
        """By the name of the node, which is also the shared name."""
        nodes = self.meta_graph.graph_def.node
        self._uses = {node.name.lower(): 0 for node in nodes}
        self._references = {node.name for node in nodes if node.op in REFERENCE_VARIABLES}

    def constant(self, array: Array, name: str = "Const") -> str:
        """Adds a constant, and returns its name."""
        attributes = {"dtype": type_of(array.dtype), "value": attribute("tensor", array)}
        return self.node(name, "Const", [], attributes)

    def variable(self, cell: VariableCell) -> str:
        """Adds a handle on a variable, and returns its name."""
        value = cell.read()
        attributes = {"dtype": type_of(value.dtype), "shape": attribute("shape", value.shape)}
        name = self.node(cell.name, "VarHandleOp", [], attributes)
        self.meta_graph.graph_def.node[-1].attr["shared_name"].s = name.encode()
        self.variables[name] = cell
        return name

    def add_saver(self, key_prefix: str = "") -> None:
        """Adds the ops that save and restore each variable, under its name after `key_prefix`."""
        if not self.variables:
            return
        for collection in _COLLECTIONS:
            self.meta_graph.collection_def.pop(collection, None)
        file = self.constant(np.array(b"model", STRING), "save/filename")
        keys = self.constant(strings((key_prefix + name).encode() for name in self.variables))
        slices = self.constant(strings(b"" for _ in self.variables))
        types = [cell.read().dtype for cell in self.variables.values()]
        listed = {"dtypes": attribute("list(type)", types)}
        restore = self.node("save/RestoreV2", "RestoreV2", [file, keys, slices], listed)
        described = [
            self._describe(name, f"{restore}:{i}") for i, name in enumerate(self.variables)
        ]
        reads = [variable.snapshot_name for variable in described]
        save = self.node("save/SaveV2", "SaveV2", [file, keys, slices, *reads], listed)
        saved = self.node("save/done", "Identity", [file, f"^{save}"], {"T": type_of(STRING)})
        assignments = [f"^{variable.initializer_name}" for variable in described]
        saver = self.meta_graph.saver_def
        saver.filename_tensor_name, saver.save_tensor_name = f"{file}:0", f"{saved}:0"
        saver.restore_op_name = self.node("save/restore_all", "NoOp", assignments, {})
        saver.version = SaverDef.V2

    def _describe(self, name: str, restored: str) -> VariableDef:
        """Lists a variable in the collections from which TensorFlow makes its objects."""
        cell = self.variables[name]
        is_resource = name not in self._references
        assign, read = ("AssignVariableOp", "ReadVariableOp") if is_resource else _OF_REFERENCES
        typed = {"dtype" if is_resource else "T": type_of(cell.read().dtype)}
        described = VariableDef(
            variable_name=f"{name}:0",
            initializer_name=self.node(f"{name}/Assign", assign, [name, restored], typed),
            snapshot_name=self.node(f"{name}/Read", read, [name], typed) + ":0",
            is_resource=is_resource,
            trainable=cell.trainable,
        )
        for collection in _COLLECTIONS[: 1 + cell.trainable]:
            items = self.meta_graph.collection_def[collection].bytes_list.value
            items.append(described.SerializeToString())
        return described

    def node(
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


def attribute(kind: str, value: Any) -> AttrValue:
    """Returns a value as an attribute of a kind that `op_defs` names, such as `list(int)`."""
    if kind.startswith("list("):
        kind = kind[len("list(") : -1]
        items: dict[str, Any] = {_FIELDS[kind]: [_encoded(kind, item) for item in value]}
        return AttrValue(list=AttrValue.ListValue(**items))
    return AttrValue(**{_FIELDS[kind]: _encoded(kind, value)})


def _encoded(kind: str, value: Any) -> Any:
    match _FIELDS[kind]:
        case "type":
            return tf_types.CODES[dtypes.for_reading(np.dtype(value))]
        case "shape":
            return tensor_proto.encode_shape(value)
        case "tensor":
            return tensor_proto.encode(value)
    return value.encode() if isinstance(value, str) else value


def type_of(dtype: DType | None) -> AttrValue:
    """Returns a type as an attribute."""
    return attribute("type", dtype)
