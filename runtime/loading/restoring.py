"""Gives a graph's variables and tables their values, by the means that its file names."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from fsio import uris
from fsio.checkpoint.access.reader import Reader, with_reader
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.protos.saved_model_pb2 import AssetFileDef, MetaGraphDef, SaverDef
from fsio.errors import DataLossError, InvalidArgumentError, NotFoundError, PermissionDeniedError
from fsio.runtime.core.graph import Endpoint, endpoint
from fsio.runtime.core.sandbox import Sandbox
from fsio.runtime.core.values import Stored, VariableCell
from fsio.runtime.kernels.common import require
from fsio.runtime.kernels.files import OBJECT_GRAPH, parse_part, part_of, read_tensors
from fsio.runtime.kernels.tables import Table
from fsio.runtime.kernels.variables import check_assignment
from fsio.runtime.loading import matching
from fsio.runtime.planning import planner
from fsio.runtime.planning.executor import Executor
from fsio.runtime.planning.lowering import REFERENCE_VARIABLES, kernel_of
from fsio.runtime.planning.session import Session
from fsio.runtime.planning.steps import Step

VARIABLES = (*REFERENCE_VARIABLES, "VarHandleOp")
RESTORES = frozenset(["RestoreV2", "Restore", "RestoreSlice"])
_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_ASSET_COLLECTION = "saved_model_assets"


@dataclass
class Restored:
    """What a checkpoint has given a graph, by key."""

    variables: dict[str, Stored] = field(default_factory=dict)
    tables: dict[tuple[str, ...], Table] = field(default_factory=dict)
    """By the keys of their own keys and values."""
    others: dict[str, Array] = field(default_factory=dict)
    """The tensors that went to neither, such as the state of a resource that has no kernels."""
    computed: list[str] = field(default_factory=list)
    """The nodes that gave a variable or a table something other than a stored tensor."""
    replaced: set[str] = field(default_factory=set)
    """The keys whose values came from a second checkpoint."""

    def lacking(self, is_used: Callable[[str], bool]) -> list[str]:
        """Returns what that one should have had: weights, and the rest of any table that it has."""
        pairs = self.variables.items()
        keys = [key for key, v in pairs if next(iter(v.parts)).trainable or is_used(key)]
        keys += chain(*filter(self.replaced.intersection, self.tables))
        return [key for key in keys if key not in self.replaced]


def _string(text: str) -> Array:
    return np.array(os.fsencode(text), object)


def assets(meta_graph: MetaGraphDef) -> list[AssetFileDef]:
    """Returns the files that a graph declares, wherever its version keeps the list."""
    if meta_graph.asset_file_def or _ASSET_COLLECTION not in meta_graph.collection_def:
        return list(meta_graph.asset_file_def)
    packed = meta_graph.collection_def[_ASSET_COLLECTION].any_list.value
    try:
        return [AssetFileDef.FromString(item.value) for item in packed]
    except DecodeError:
        raise DataLossError("the model's list of assets is damaged") from None


def asset_paths(meta_graph: MetaGraphDef, folder: str) -> dict[Endpoint, Array]:
    """Returns where each asset is now, for the tensor that says where it was when exported."""
    paths = {}
    for asset in assets(meta_graph):
        try:
            path = uris.safe_join(uris.join(folder, "assets"), asset.filename)
        except InvalidArgumentError as error:
            raise PermissionDeniedError(f"asset {error.message}", error.uri) from None
        paths[endpoint(asset.tensor_info.name)] = _string(path)
    return paths


def init_ops(meta_graph: MetaGraphDef) -> list[str]:
    """Returns the nodes to run once the variables are restored."""
    if _INIT_SIGNATURE in meta_graph.signature_def:
        names = [info.name for info in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
    else:
        present = [key for key in _INIT_COLLECTIONS if key in meta_graph.collection_def]
        names = list(meta_graph.collection_def[present[0]].node_list.value) if present else []
    return [endpoint(name).node for name in names]


def initialize(session: Session, nodes: Sequence[str]) -> None:
    """Runs a model's init ops."""
    with session.running(), session.sandbox.remembering():
        request = planner.Request((), tuple(nodes))
        block = planner.plan_setup(session.graph, session.state, request, session.constants)
        Executor().run(block, ())


def restore(session: Session, saver: SaverDef, checkpoint: str, given: str | None) -> Restored:
    """Assigns the variables and fills the tables from a checkpoint, preferring any `given`."""

    def from_given(own: Reader, reader: Reader) -> dict[str, Array]:
        session.size += sum(reader.files.values())
        return matching.values(own, reader)

    def from_reader(reader: Reader) -> Restored:
        session.size += sum(reader.files.values())
        sandbox = Sandbox(session.sandbox.folder, session.policy.readable, reader)
        with session.running(sandbox=sandbox):
            if saver.restore_op_name:
                job = partial(from_given, reader)
                preferred = with_reader(given, session.policy, job) if given else {}
                return _run_saver(session, saver, reader, _KeyWatcher(preferred))
            return Restored(_match_names(session, reader))

    restored = with_reader(checkpoint, session.policy, from_reader)
    for key, stored in restored.variables.items():
        for cell in stored.parts:
            cell.key, cell.whole = key, stored if len(stored.parts) > 1 else None
    return restored


def _run_saver(
    session: Session, saver: SaverDef, reader: Reader, watcher: "_KeyWatcher"
) -> Restored:
    feeds, target = (endpoint(saver.filename_tensor_name),), endpoint(saver.restore_op_name).node
    request = planner.Request(feeds, (target,))
    block = planner.plan_setup(session.graph, session.state, request, session.constants)
    watcher.run(block, [_string(reader.uri)])
    restored = watcher.restored
    for key in *restored.variables, *chain(*restored.tables), OBJECT_GRAPH:
        restored.others.pop(key, None)
    return restored


class _KeyWatcher(Executor):
    """Sees which key each variable is restored from. Names would not tell: they need not match."""

    def __init__(self, preferred: Mapping[str, Array]) -> None:
        super().__init__()
        self.restored = Restored(replaced=set(preferred))
        self._preferred = preferred
        self._origins: dict[int, tuple[Array, str, bytes]] = {}

    def apply(self, step: Step, inputs: list[Any]) -> Sequence[Any]:
        outputs = list(super().apply(step, inputs))
        if step.op in RESTORES:
            parts = inputs[2].flat if len(inputs) > 2 else [b""]
            for index, (key, part) in enumerate(zip(inputs[1].flat, parts, strict=True)):
                array, name = outputs[index], key.decode(errors="surrogateescape")
                if (other := self._preferred.get(name)) is not None:
                    require(other.dtype == array.dtype, f"{name!r} must be {array.dtype}")
                    array = outputs[index] = part_of(other, part) if part else other
                self._origins[id(array)] = array, name, part
                if not part:
                    self.restored.others[name] = array
        elif step.op.startswith("LookupTableImport"):
            if all(id(value) in self._origins for value in inputs[1:]):
                keys = tuple(self._origins[id(value)][1] for value in inputs[1:])
                self.restored.tables[keys] = inputs[0]
            else:
                self.restored.computed.append(step.node)
        elif step.op in ("Assign", "AssignVariableOp"):
            cell, value = inputs
            if step.attributes["validate_shape"] or step.op == "AssignVariableOp":
                check_assignment(cell, value, cell.shape)
            if id(value) not in self._origins:
                self.restored.computed.append(step.node)
            _, key, part = self._origins.get(id(value), (value, cell.name, b""))
            shape, subscript = parse_part(part) if part else (value.shape, ())
            self.restored.variables.setdefault(key, Stored(shape, {})).parts[cell] = subscript
        return outputs


def _match_names(session: Session, reader: Reader) -> dict[str, Stored]:
    """A graph with no saver gets the tensors that are named as its variables are."""
    names = [node.name for node in session.graph.main if node.op in VARIABLES]
    present = [name for name in names if name in reader.table.tensors]
    if names and not present:
        raise NotFoundError("no tensor here is named like a variable of the graph", reader.uri)
    return assign(session, read_tensors(reader, present))


def assign(session: Session, values: Mapping[str, Array]) -> dict[str, Stored]:
    """Gives values to the variables of these nodes, and returns them by the same names."""
    stored = {}
    for name, value in values.items():
        node = session.graph.main[name]
        cell = session.state.resource(node, kernel_of(node).bind(node.attributes))
        assert isinstance(cell, VariableCell)
        check_assignment(cell, value, cell.shape)
        cell.assign(value)
        stored[name] = Stored(value.shape, {cell: ()})
    return stored
