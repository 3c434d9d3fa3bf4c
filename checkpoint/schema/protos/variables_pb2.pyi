from fsio.checkpoint.schema.protos import objects_pb2 as _objects_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SavedObjectGraph(_message.Message):
    __slots__ = ["nodes"]
    class Node(_message.Message):
        __slots__ = ["children", "variable"]
        CHILDREN_FIELD_NUMBER: _ClassVar[int]
        VARIABLE_FIELD_NUMBER: _ClassVar[int]
        children: _containers.RepeatedCompositeFieldContainer[_objects_pb2.TrackableObjectGraph.Child]
        variable: SavedObjectGraph.Variable
        def __init__(self, children: _Optional[_Iterable[_Union[_objects_pb2.TrackableObjectGraph.Child, _Mapping]]] = ..., variable: _Optional[_Union[SavedObjectGraph.Variable, _Mapping]] = ...) -> None: ...
    class Variable(_message.Message):
        __slots__ = ["trainable"]
        TRAINABLE_FIELD_NUMBER: _ClassVar[int]
        trainable: bool
        def __init__(self, trainable: bool = ...) -> None: ...
    NODES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[SavedObjectGraph.Node]
    def __init__(self, nodes: _Optional[_Iterable[_Union[SavedObjectGraph.Node, _Mapping]]] = ...) -> None: ...

class VariableDef(_message.Message):
    __slots__ = ["initializer_name", "is_resource", "snapshot_name", "trainable", "variable_name"]
    INITIALIZER_NAME_FIELD_NUMBER: _ClassVar[int]
    IS_RESOURCE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_NAME_FIELD_NUMBER: _ClassVar[int]
    TRAINABLE_FIELD_NUMBER: _ClassVar[int]
    VARIABLE_NAME_FIELD_NUMBER: _ClassVar[int]
    initializer_name: str
    is_resource: bool
    snapshot_name: str
    trainable: bool
    variable_name: str
    def __init__(self, variable_name: _Optional[str] = ..., initializer_name: _Optional[str] = ..., snapshot_name: _Optional[str] = ..., is_resource: bool = ..., trainable: bool = ...) -> None: ...
