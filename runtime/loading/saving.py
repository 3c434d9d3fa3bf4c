"""Writes SavedModels: the folder, and a restored model as it is now.

The graph file is written last, since it is what makes a folder a model. Where the folder already
has the same graph, only the variables change, and a bundle is replaced in one step.
"""

from collections.abc import Iterator, Mapping
from typing import Protocol

import fsio
from fsio import store, uris
from fsio.checkpoint.access.reader import Reader, with_reader
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.format import Contents
from fsio.checkpoint.formats.registry import DEFAULT as DEFAULT_FORMAT
from fsio.checkpoint.formats.registry import SAVED_MODEL_FILES
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.protos.saved_model_pb2 import MetaGraphDef, SavedModel
from fsio.checkpoint.transfer.sources import ArraySource, Source
from fsio.directories import descendants, remove_files
from fsio.errors import AlreadyExistsError, FailedPreconditionError, UnimplementedError
from fsio.plugin import WriteOptions
from fsio.runtime.kernels.files import read_tensors
from fsio.runtime.kernels.tables import Table
from fsio.runtime.loading import reading, restoring
from fsio.runtime.loading.model_file import ModelFile
from fsio.runtime.loading.restoring import Restored
from fsio.runtime.loading.writer import GraphWriter, type_of
from fsio.runtime.planning.session import Session
from fsio.uris import UriLike

GRAPH = SAVED_MODEL_FILES[0]
_VARIABLES = "variables/variables"
_FIRST_RESTORES = ("Restore", "RestoreSlice")
_FILLING = "fsio_tables"
_COMPANIONS = ("assets", "assets.extra", "keras_metadata.pb")


class Loaded(Protocol):
    """What `save_again` needs of a model."""

    file: ModelFile | None
    folder: str | None
    checkpoint: str | None
    meta_graph: MetaGraphDef
    policy: Policy


class Folder:
    """Where a model is being written."""

    def __init__(self, uri: UriLike, overwrite: bool) -> None:
        self.uri = uris.expanded(uri)
        self.prefix = uris.join(self.uri, _VARIABLES)
        self._overwrite = overwrite
        paths = (uris.join(self.uri, name) for name in SAVED_MODEL_FILES)
        old = next(filter(store.find, paths), None)
        if old and not overwrite:
            raise AlreadyExistsError("a model is already here; pass overwrite=True", self.uri)
        self.graph = fsio.read_bytes(old) if old else None

    def has_other(self, graph: bytes) -> bool:
        return self.graph is not None and self.graph != graph

    def write_variables(self, tensors: dict[str, Source]) -> None:
        if self.graph is not None:  # It holds a hash of the old variables.
            remove_files([uris.join(self.uri, "fingerprint.pb")])
        if tensors:
            contents = Contents(tensors, Manifest())
            registry.DEFAULT.write(
                registry.destination(self.prefix, self._overwrite), contents, None
            )

    def write_graph(self, name: str, graph: bytes) -> None:
        if graph != self.graph:
            self.write(name, graph)
            self.graph = graph

    def write(self, name: str, data: bytes) -> None:
        uri = uris.join(self.uri, name)
        store.make_parents(uri)
        options = WriteOptions(create_only=not self._overwrite, durable=True, replace_link=True)
        store.put(uri, [data], options)


def serialized(meta_graph: MetaGraphDef) -> bytes:
    model = SavedModel(saved_model_schema_version=1, meta_graphs=[meta_graph])
    return model.SerializeToString(deterministic=True)


def read_sources(
    prefix: str, policy: Policy | None, changed: Mapping[str, dtypes.Array]
) -> dict[str, Source]:
    """Returns a checkpoint's tensors, with `changed` in place of some."""

    def from_reader(reader: Reader) -> dict[str, Source]:
        types = {key: dtypes.for_reading(value.dtype) for key, value in changed.items()}
        types |= {key: tensor.dtype for key, tensor in reader.table.tensors.items()}
        values = read_tensors(reader, [key for key in types if key not in changed]) | dict(changed)
        return {key: ArraySource(types[key], value) for key, value in values.items()}

    return with_reader(prefix, policy, from_reader)


def save_again(folder: Folder, model: Loaded, session: Session, restored: Restored) -> None:
    """Keeps the graph, and all that its checkpoint has beside its state, such as its objects."""
    name, graph = _graph_file(model, session, restored)
    companions = {}
    for path in _companions(model.folder) if model.folder else ():
        data = session.sandbox.as_loaded(uris.join(model.folder or "", path))
        there = uris.join(folder.uri, path)
        if not store.find(there) or fsio.read_bytes(there) != data:
            companions[path] = data
    replaced = (uris.join(folder.uri, path) for path in companions if path.startswith("assets/"))
    if folder.has_other(graph) or (folder.graph is not None and any(map(store.find, replaced))):
        raise FailedPreconditionError(
            "another model, with its own graph or assets, is here and could not be replaced in "
            "one step; remove it first, or save to a new folder",
            folder.uri,
        )
    tensors = _tensors(model, restored)
    for path, data in companions.items():
        folder.write(path, data)
    folder.write_variables(tensors)
    folder.write_graph(name, graph)


def _tensors(model: Loaded, restored: Restored) -> dict[str, Source]:
    values = restored.others | {key: stored.read() for key, stored in restored.variables.items()}
    for keys, table in restored.tables.items():
        values.update(zip(keys, table.export(), strict=True))
    if model.file and model.file.weights:
        return {key: ArraySource(dtypes.for_reading(v.dtype), v) for key, v in values.items()}
    own = uris.join(model.folder or "", _VARIABLES)
    base = own if model.folder and store.find(own + DEFAULT_FORMAT.head_end) else model.checkpoint
    if values and not base:
        raise UnimplementedError("a graph that came with no checkpoint cannot be saved with one")
    if restored.computed:
        raise UnimplementedError(
            f"node {restored.computed[0]!r} restores what it computes from the checkpoint, so "
            "its state cannot be put back; use checkpoint.save on model.variables"
        )
    return read_sources(base, model.policy, values) if base else {}


def _graph_file(model: Loaded, session: Session, restored: Restored) -> tuple[str, bytes]:
    """A SavedModel's own file is copied, since it may hold other graphs and fields than we read."""
    if model.file is None or model.file.kind != "saved-model":
        if any(node.op in _FIRST_RESTORES for node in model.meta_graph.graph_def.node):
            raise UnimplementedError(
                "this graph reads only V1 checkpoints; use checkpoint.save on model.variables"
            )
        writer = GraphWriter(model.meta_graph)
        if model.checkpoint and not model.meta_graph.saver_def.restore_op_name:
            writer.variables = {n: next(iter(v.parts)) for n, v in restored.variables.items()}
            writer.add_saver()
        if not restoring.init_ops(model.meta_graph):
            _embed_tables(writer, session, restored)
        return GRAPH, serialized(writer.meta_graph)
    name = uris.split(model.file.uri)[1]
    uri = uris.join(model.folder or "", name)
    tags = model.meta_graph.meta_info_def.tags
    if reading.read(uri, tags, model.policy).meta_graph != model.meta_graph:
        raise FailedPreconditionError("the model's graph has changed since it was loaded", uri)
    return name if name in SAVED_MODEL_FILES else GRAPH, fsio.read_bytes(uri)


def _embed_tables(writer: GraphWriter, session: Session, restored: Restored) -> None:
    """Adds an init op that fills the tables which the caller has filled, and no checkpoint has."""
    imports = []
    for node in session.graph.main:
        table = session.state.find(node)
        if isinstance(table, Table) and table.entries and table not in restored.tables.values():
            contents = table.export()
            inputs = [writer.constant(array, f"{_FILLING}/contents") for array in contents]
            types = {"Tin": type_of(table.key_dtype), "Tout": type_of(table.value_dtype)}
            op = "LookupTableImportV2" if node.op.endswith("V2") else "LookupTableImport"
            imports.append("^" + writer.node(f"{_FILLING}/import", op, [node.name, *inputs], types))
    if imports:
        main = writer.node(f"{_FILLING}/all", "NoOp", imports, {})
        writer.meta_graph.collection_def["saved_model_main_op"].node_list.value.append(main)


def _companions(folder: str) -> Iterator[str]:
    """Yields the paths, within a model's folder, of the files that go wherever the model goes."""
    for entry in store.entries(folder):
        if entry.name in _COMPANIONS and entry.is_dir:
            inside = descendants(uris.join(folder, entry.name))
            yield from (f"{entry.name}/{file.name}" for file in inside if not file.is_dir)
        elif entry.name in _COMPANIONS:
            yield entry.name
