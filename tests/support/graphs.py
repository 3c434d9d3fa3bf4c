"""Writes graphs node by node, with no TensorFlow, so that they can be as odd as a test needs."""

import numpy as np

from fsio import runtime
from fsio.checkpoint.schema import dtypes, tensor_proto, tf_types
from fsio.checkpoint.schema.protos.graph_pb2 import AttrValue, FunctionDef, GraphDef, NodeDef
from fsio.checkpoint.schema.protos.saved_model_pb2 import SavedModel

FLOAT, INT, STRING = np.dtype("float32"), np.dtype("int32"), np.dtype(object)


def attribute(value):
    """A tuple is a shape, a list is of integers, and a FunctionDef is named."""
    match value:
        case AttrValue():
            return value
        case bool():
            return AttrValue(b=value)
        case int():
            return AttrValue(i=value)
        case str():
            return AttrValue(s=value.encode())
        case np.dtype():
            return AttrValue(type=tf_types.CODES[dtypes.from_numpy(value)])
        case tuple() | None:
            return AttrValue(shape=tensor_proto.encode_shape(value))
        case list():
            return AttrValue(list={"i": value})
        case FunctionDef():
            return AttrValue(func={"name": value.signature.name})
    return AttrValue(tensor=tensor_proto.encode(value))


def node(name, op, *inputs, **attributes):
    encoded = {key: attribute(value) for key, value in attributes.items()}
    return NodeDef(name=name, op=op, input=inputs, attr=encoded)


def const(name, value, dtype=None):
    if isinstance(value, str):
        return node(name, "Const", value=np.array(value.encode(), object))
    array = np.asarray(value)
    return node(
        name,
        "Const",
        value=array.astype(dtype or {"f": FLOAT, "i": INT}.get(array.dtype.kind, array.dtype)),
    )


def placeholder(name, dtype=FLOAT, shape=None):
    return node(name, "Placeholder", dtype=dtype, shape=shape)


def function(name, parameters, results, *nodes, targets=()):
    """Inputs and results are written as in the main graph. They can only be first outputs."""

    def reference(source):
        return source if source in parameters or source.startswith("^") else f"{source}:output:0"

    definition = FunctionDef(node_def=nodes, control_ret={target: target for target in targets})
    definition.signature.name = name
    for inner in definition.node_def:
        inner.input[:] = map(reference, list(inner.input))
    for parameter in parameters:
        definition.signature.input_arg.add(name=parameter)
    for index, result in enumerate(results):
        definition.signature.output_arg.add(name=f"out{index}")
        definition.ret[f"out{index}"] = reference(result)
    return definition


def graph(*parts):
    """Returns the GraphDef of some nodes and functions."""
    functions = [part for part in parts if isinstance(part, FunctionDef)]
    nodes = [part for part in parts if isinstance(part, NodeDef)]
    return GraphDef(node=nodes, library={"function": functions}, versions={"producer": 1000})


def saved_model(*parts, inputs=(), outputs=()):
    """Returns a SavedModel whose default signature calls each tensor after its node."""
    model = SavedModel(meta_graphs=[{"graph_def": graph(*parts)}])
    signature = model.meta_graphs[0].signature_def["serving_default"]
    nodes = {part.name: part for part in parts if isinstance(part, NodeDef)}
    for name in inputs:
        info, attributes = signature.inputs[name], nodes[name].attr
        info.name, info.dtype = f"{name}:0", attributes["dtype"].type
        info.tensor_shape.CopyFrom(attributes["shape"].shape)
    for name in outputs:
        signature.outputs[name].name = f"{name}:0"
    return model


def write(folder, model):
    """Writes a SavedModel into a new folder, and returns that."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "saved_model.pb").write_bytes(model.SerializeToString())
    return folder


def model_of(*parts, inputs=(), outputs=(), policy=None):
    """Returns a model that lives in memory."""
    return runtime.Model(saved_model(*parts, inputs=inputs, outputs=outputs).meta_graphs[0], policy)
