from fsio.checkpoint.schema.protos import objects_pb2 as _objects_pb2
from fsio.checkpoint.schema.protos import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SavedObjectGraph(_message.Message):
    __slots__ = ["concrete_functions", "nodes"]
    class Asset(_message.Message):
        __slots__ = ["asset_file_def_index"]
        ASSET_FILE_DEF_INDEX_FIELD_NUMBER: _ClassVar[int]
        asset_file_def_index: int
        def __init__(self, asset_file_def_index: _Optional[int] = ...) -> None: ...
    class BareFunction(_message.Message):
        __slots__ = ["argument_keywords", "concrete_function_name", "function_spec"]
        ARGUMENT_KEYWORDS_FIELD_NUMBER: _ClassVar[int]
        CONCRETE_FUNCTION_NAME_FIELD_NUMBER: _ClassVar[int]
        FUNCTION_SPEC_FIELD_NUMBER: _ClassVar[int]
        argument_keywords: _containers.RepeatedScalarFieldContainer[str]
        concrete_function_name: str
        function_spec: SavedObjectGraph.FunctionSpec
        def __init__(self, concrete_function_name: _Optional[str] = ..., argument_keywords: _Optional[_Iterable[str]] = ..., function_spec: _Optional[_Union[SavedObjectGraph.FunctionSpec, _Mapping]] = ...) -> None: ...
    class CapturedTensor(_message.Message):
        __slots__ = ["concrete_function", "name"]
        CONCRETE_FUNCTION_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        concrete_function: str
        name: str
        def __init__(self, name: _Optional[str] = ..., concrete_function: _Optional[str] = ...) -> None: ...
    class ConcreteFunction(_message.Message):
        __slots__ = ["bound_inputs", "canonicalized_input_signature", "output_signature"]
        BOUND_INPUTS_FIELD_NUMBER: _ClassVar[int]
        CANONICALIZED_INPUT_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
        bound_inputs: _containers.RepeatedScalarFieldContainer[int]
        canonicalized_input_signature: StructuredValue
        output_signature: StructuredValue
        def __init__(self, bound_inputs: _Optional[_Iterable[int]] = ..., canonicalized_input_signature: _Optional[_Union[StructuredValue, _Mapping]] = ..., output_signature: _Optional[_Union[StructuredValue, _Mapping]] = ...) -> None: ...
    class ConcreteFunctionsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: SavedObjectGraph.ConcreteFunction
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[SavedObjectGraph.ConcreteFunction, _Mapping]] = ...) -> None: ...
    class Constant(_message.Message):
        __slots__ = ["operation"]
        OPERATION_FIELD_NUMBER: _ClassVar[int]
        operation: str
        def __init__(self, operation: _Optional[str] = ...) -> None: ...
    class Function(_message.Message):
        __slots__ = ["concrete_functions", "function_spec"]
        CONCRETE_FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
        FUNCTION_SPEC_FIELD_NUMBER: _ClassVar[int]
        concrete_functions: _containers.RepeatedScalarFieldContainer[str]
        function_spec: SavedObjectGraph.FunctionSpec
        def __init__(self, concrete_functions: _Optional[_Iterable[str]] = ..., function_spec: _Optional[_Union[SavedObjectGraph.FunctionSpec, _Mapping]] = ...) -> None: ...
    class FunctionSpec(_message.Message):
        __slots__ = ["fullargspec", "is_method"]
        FULLARGSPEC_FIELD_NUMBER: _ClassVar[int]
        IS_METHOD_FIELD_NUMBER: _ClassVar[int]
        fullargspec: StructuredValue
        is_method: bool
        def __init__(self, fullargspec: _Optional[_Union[StructuredValue, _Mapping]] = ..., is_method: bool = ...) -> None: ...
    class Node(_message.Message):
        __slots__ = ["asset", "bare_concrete_function", "captured_tensor", "children", "constant", "function", "resource", "slot_variables", "variable"]
        ASSET_FIELD_NUMBER: _ClassVar[int]
        BARE_CONCRETE_FUNCTION_FIELD_NUMBER: _ClassVar[int]
        CAPTURED_TENSOR_FIELD_NUMBER: _ClassVar[int]
        CHILDREN_FIELD_NUMBER: _ClassVar[int]
        CONSTANT_FIELD_NUMBER: _ClassVar[int]
        FUNCTION_FIELD_NUMBER: _ClassVar[int]
        RESOURCE_FIELD_NUMBER: _ClassVar[int]
        SLOT_VARIABLES_FIELD_NUMBER: _ClassVar[int]
        VARIABLE_FIELD_NUMBER: _ClassVar[int]
        asset: SavedObjectGraph.Asset
        bare_concrete_function: SavedObjectGraph.BareFunction
        captured_tensor: SavedObjectGraph.CapturedTensor
        children: _containers.RepeatedCompositeFieldContainer[_objects_pb2.TrackableObjectGraph.Child]
        constant: SavedObjectGraph.Constant
        function: SavedObjectGraph.Function
        resource: SavedObjectGraph.Resource
        slot_variables: _containers.RepeatedCompositeFieldContainer[_objects_pb2.TrackableObjectGraph.Slot]
        variable: SavedObjectGraph.Variable
        def __init__(self, children: _Optional[_Iterable[_Union[_objects_pb2.TrackableObjectGraph.Child, _Mapping]]] = ..., slot_variables: _Optional[_Iterable[_Union[_objects_pb2.TrackableObjectGraph.Slot, _Mapping]]] = ..., asset: _Optional[_Union[SavedObjectGraph.Asset, _Mapping]] = ..., function: _Optional[_Union[SavedObjectGraph.Function, _Mapping]] = ..., variable: _Optional[_Union[SavedObjectGraph.Variable, _Mapping]] = ..., bare_concrete_function: _Optional[_Union[SavedObjectGraph.BareFunction, _Mapping]] = ..., constant: _Optional[_Union[SavedObjectGraph.Constant, _Mapping]] = ..., resource: _Optional[_Union[SavedObjectGraph.Resource, _Mapping]] = ..., captured_tensor: _Optional[_Union[SavedObjectGraph.CapturedTensor, _Mapping]] = ...) -> None: ...
    class Resource(_message.Message):
        __slots__ = []
        def __init__(self) -> None: ...
    class Variable(_message.Message):
        __slots__ = ["name", "trainable"]
        NAME_FIELD_NUMBER: _ClassVar[int]
        TRAINABLE_FIELD_NUMBER: _ClassVar[int]
        name: str
        trainable: bool
        def __init__(self, trainable: bool = ..., name: _Optional[str] = ...) -> None: ...
    CONCRETE_FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    concrete_functions: _containers.MessageMap[str, SavedObjectGraph.ConcreteFunction]
    nodes: _containers.RepeatedCompositeFieldContainer[SavedObjectGraph.Node]
    def __init__(self, nodes: _Optional[_Iterable[_Union[SavedObjectGraph.Node, _Mapping]]] = ..., concrete_functions: _Optional[_Mapping[str, SavedObjectGraph.ConcreteFunction]] = ...) -> None: ...

class StructuredValue(_message.Message):
    __slots__ = ["bool_value", "bounded_tensor_spec_value", "dict_value", "float64_value", "int64_value", "list_value", "named_tuple_value", "none_value", "numpy_value", "string_value", "tensor_dtype_value", "tensor_shape_value", "tensor_spec_value", "tensor_value", "tuple_value", "type_spec_value"]
    class Dict(_message.Message):
        __slots__ = ["fields"]
        class FieldsEntry(_message.Message):
            __slots__ = ["key", "value"]
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: StructuredValue
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[StructuredValue, _Mapping]] = ...) -> None: ...
        FIELDS_FIELD_NUMBER: _ClassVar[int]
        fields: _containers.MessageMap[str, StructuredValue]
        def __init__(self, fields: _Optional[_Mapping[str, StructuredValue]] = ...) -> None: ...
    class Items(_message.Message):
        __slots__ = ["values"]
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: _containers.RepeatedCompositeFieldContainer[StructuredValue]
        def __init__(self, values: _Optional[_Iterable[_Union[StructuredValue, _Mapping]]] = ...) -> None: ...
    class NamedTuple(_message.Message):
        __slots__ = ["name", "values"]
        NAME_FIELD_NUMBER: _ClassVar[int]
        VALUES_FIELD_NUMBER: _ClassVar[int]
        name: str
        values: _containers.RepeatedCompositeFieldContainer[StructuredValue.Pair]
        def __init__(self, name: _Optional[str] = ..., values: _Optional[_Iterable[_Union[StructuredValue.Pair, _Mapping]]] = ...) -> None: ...
    class Nothing(_message.Message):
        __slots__ = []
        def __init__(self) -> None: ...
    class Pair(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: StructuredValue
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[StructuredValue, _Mapping]] = ...) -> None: ...
    class TensorSpec(_message.Message):
        __slots__ = ["dtype", "shape"]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        dtype: _tensor_pb2.DataType
        shape: _tensor_pb2.TensorShapeProto
        def __init__(self, shape: _Optional[_Union[_tensor_pb2.TensorShapeProto, _Mapping]] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ...) -> None: ...
    class TypeSpec(_message.Message):
        __slots__ = ["type_spec_class", "type_spec_class_name", "type_state"]
        class Class(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = []
        DATA_DATASET_SPEC: StructuredValue.TypeSpec.Class
        DATA_ITERATOR_SPEC: StructuredValue.TypeSpec.Class
        EXTENSION_TYPE_SPEC: StructuredValue.TypeSpec.Class
        INDEXED_SLICES_SPEC: StructuredValue.TypeSpec.Class
        OPTIONAL_SPEC: StructuredValue.TypeSpec.Class
        PER_REPLICA_SPEC: StructuredValue.TypeSpec.Class
        RAGGED_TENSOR_SPEC: StructuredValue.TypeSpec.Class
        REGISTERED_TYPE_SPEC: StructuredValue.TypeSpec.Class
        ROW_PARTITION_SPEC: StructuredValue.TypeSpec.Class
        SPARSE_TENSOR_SPEC: StructuredValue.TypeSpec.Class
        TENSOR_ARRAY_SPEC: StructuredValue.TypeSpec.Class
        TYPE_SPEC_CLASS_FIELD_NUMBER: _ClassVar[int]
        TYPE_SPEC_CLASS_NAME_FIELD_NUMBER: _ClassVar[int]
        TYPE_STATE_FIELD_NUMBER: _ClassVar[int]
        UNKNOWN: StructuredValue.TypeSpec.Class
        VARIABLE_SPEC: StructuredValue.TypeSpec.Class
        type_spec_class: StructuredValue.TypeSpec.Class
        type_spec_class_name: str
        type_state: StructuredValue
        def __init__(self, type_spec_class: _Optional[_Union[StructuredValue.TypeSpec.Class, str]] = ..., type_state: _Optional[_Union[StructuredValue, _Mapping]] = ..., type_spec_class_name: _Optional[str] = ...) -> None: ...
    BOOL_VALUE_FIELD_NUMBER: _ClassVar[int]
    BOUNDED_TENSOR_SPEC_VALUE_FIELD_NUMBER: _ClassVar[int]
    DICT_VALUE_FIELD_NUMBER: _ClassVar[int]
    FLOAT64_VALUE_FIELD_NUMBER: _ClassVar[int]
    INT64_VALUE_FIELD_NUMBER: _ClassVar[int]
    LIST_VALUE_FIELD_NUMBER: _ClassVar[int]
    NAMED_TUPLE_VALUE_FIELD_NUMBER: _ClassVar[int]
    NONE_VALUE_FIELD_NUMBER: _ClassVar[int]
    NUMPY_VALUE_FIELD_NUMBER: _ClassVar[int]
    STRING_VALUE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_DTYPE_VALUE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_SHAPE_VALUE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_SPEC_VALUE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    TUPLE_VALUE_FIELD_NUMBER: _ClassVar[int]
    TYPE_SPEC_VALUE_FIELD_NUMBER: _ClassVar[int]
    bool_value: bool
    bounded_tensor_spec_value: StructuredValue.TensorSpec
    dict_value: StructuredValue.Dict
    float64_value: float
    int64_value: int
    list_value: StructuredValue.Items
    named_tuple_value: StructuredValue.NamedTuple
    none_value: StructuredValue.Nothing
    numpy_value: _tensor_pb2.TensorProto
    string_value: str
    tensor_dtype_value: _tensor_pb2.DataType
    tensor_shape_value: _tensor_pb2.TensorShapeProto
    tensor_spec_value: StructuredValue.TensorSpec
    tensor_value: _tensor_pb2.TensorProto
    tuple_value: StructuredValue.Items
    type_spec_value: StructuredValue.TypeSpec
    def __init__(self, none_value: _Optional[_Union[StructuredValue.Nothing, _Mapping]] = ..., float64_value: _Optional[float] = ..., int64_value: _Optional[int] = ..., string_value: _Optional[str] = ..., bool_value: bool = ..., tensor_shape_value: _Optional[_Union[_tensor_pb2.TensorShapeProto, _Mapping]] = ..., tensor_dtype_value: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., tensor_spec_value: _Optional[_Union[StructuredValue.TensorSpec, _Mapping]] = ..., type_spec_value: _Optional[_Union[StructuredValue.TypeSpec, _Mapping]] = ..., bounded_tensor_spec_value: _Optional[_Union[StructuredValue.TensorSpec, _Mapping]] = ..., list_value: _Optional[_Union[StructuredValue.Items, _Mapping]] = ..., tuple_value: _Optional[_Union[StructuredValue.Items, _Mapping]] = ..., dict_value: _Optional[_Union[StructuredValue.Dict, _Mapping]] = ..., named_tuple_value: _Optional[_Union[StructuredValue.NamedTuple, _Mapping]] = ..., tensor_value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., numpy_value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ...) -> None: ...
