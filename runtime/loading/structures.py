"""The nests of Python values in which a SavedModel describes arguments and results."""

from collections import namedtuple
from collections.abc import Iterator
from typing import Any

from fsio.checkpoint.schema import tensor_proto, tf_types
from fsio.checkpoint.schema.protos.saved_objects_pb2 import SavedObjectGraph, StructuredValue
from fsio.errors import UnimplementedError
from fsio.runtime.core.graph import decode_tensor
from fsio.runtime.core.ports import Port
from fsio.runtime.kernels.common import INT64
from fsio.runtime.planning.functions import Parameters


def decode(value: StructuredValue, tensors: Iterator[str]) -> Any:
    """Returns a nest, whose ports take the names in `tensors` in TensorFlow's order."""
    kind = value.WhichOneof("kind")
    item: Any = kind and getattr(value, kind)
    match kind:
        case None | "none_value":
            return None
        case "tensor_spec_value" | "bounded_tensor_spec_value":
            dtype = tf_types.from_code(item.dtype).numpy
            return Port(next(tensors), dtype, tensor_proto.decode_shape(item.shape))
        case "type_spec_value":
            return _composite(item, tensors)
        case "tensor_shape_value":
            return tensor_proto.decode_shape(item)
        case "tensor_dtype_value":
            return tf_types.from_code(item).numpy
        case "tensor_value" | "numpy_value":
            return decode_tensor(item)
        case "list_value" | "tuple_value":
            items = [decode(inner, tensors) for inner in item.values]
            return items if kind == "list_value" else tuple(items)
        case "dict_value":
            return {key: decode(item.fields[key], tensors) for key in sorted(item.fields)}
        case "named_tuple_value":
            name = item.name if item.name.isidentifier() else "Result"
            named: Any = namedtuple(name, [pair.key for pair in item.values], rename=True)  # type: ignore[misc]
            return named._make(decode(pair.value, tensors) for pair in item.values)
    return item


def _composite(spec: StructuredValue.TypeSpec, tensors: Iterator[str]) -> Any:
    """A sparse or ragged tensor has the parts that it has in a signature."""
    if spec.type_spec_class not in (spec.SPARSE_TENSOR_SPEC, spec.RAGGED_TENSOR_SPEC):
        raise UnimplementedError(f"a {spec.type_spec_class_name or 'composite tensor'}")
    shape, dtype, *more = decode(spec.type_state, iter(()))
    if spec.type_spec_class == spec.SPARSE_TENSOR_SPEC:
        rank = -1 if shape is None else len(shape)
        return {
            "indices": Port(next(tensors), INT64, (-1, rank)),
            "values": Port(next(tensors), dtype, (-1,)),
            "dense_shape": Port(next(tensors), INT64, (rank,)),
        }
    levels, index_type = more
    if shape is not None and levels > len(shape):
        raise ValueError("more row splits than axes")
    values = Port(next(tensors), dtype, shape and (-1, *shape[levels + 1 :]))
    return [values, *(Port(next(tensors), index_type, (-1,)) for _ in range(min(levels, 64)))]


def parameters(spec: SavedObjectGraph.FunctionSpec) -> Parameters:
    """Reads Python's `FullArgSpec`, leaving out a method's `self`."""
    fields = {pair.key: pair.value for pair in spec.fullargspec.named_tuple_value.values}
    names, trailing, keyword_defaults = (
        decode(fields[key], iter(())) or () if key in fields else ()
        for key in ("args", "defaults", "kwonlydefaults")
    )
    defaults = dict(zip(names[::-1], trailing[::-1], strict=False)) | dict(keyword_defaults)
    return Parameters(names[1:] if spec.is_method or "self" in names[:1] else names, defaults)
