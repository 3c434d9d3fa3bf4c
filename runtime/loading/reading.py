"""Finds and parses the file that holds a model's graph, whichever kind it is."""

import re
from collections.abc import Iterable
from typing import Any

from google.protobuf.message import DecodeError

import fsio
from fsio import store, uris
from fsio.checkpoint.formats import registry, state_file
from fsio.checkpoint.formats.registry import SAVED_MODEL_FILES
from fsio.checkpoint.schema.names import listed
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.protos.graph_pb2 import GraphDef
from fsio.checkpoint.schema.protos.saved_model_pb2 import AssetFileDef, MetaGraphDef, SavedModel
from fsio.errors import DataLossError, InvalidArgumentError, NotFoundError, UnimplementedError
from fsio.runtime.loading.keras import containers
from fsio.runtime.loading.model_file import KerasOptions, Kind, ModelFile, NotAGraphError

Tags = str | Iterable[str] | None
_Message = SavedModel | MetaGraphDef | GraphDef

META = ".meta"
GRAPH_SUFFIXES = (META, ".pb", ".pbtxt")

_FIRST_FIELD = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*+([a-z_]+)\s*[:{<]")
_BY_FIRST_FIELD: dict[bytes, type[_Message]] = {
    first.name.encode(): kind
    for kind in (SavedModel, MetaGraphDef, GraphDef)
    for first in kind.DESCRIPTOR.fields
}
_OP_NAME = re.compile(r"[\w>.-]+")
_UTF_16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_BESIDE_A_SAVED_MODEL = {"fingerprint.pb", "keras_metadata.pb", "tfhub_module.pb"}


def read(uri: str, tags: Tags, policy: Policy, keras: KerasOptions | None = None) -> ModelFile:
    """Returns the meta graph with these tags, from a file, a folder or a checkpoint's prefix."""
    uri = find(uri)
    if not uri.lower().endswith(GRAPH_SUFFIXES) and (container := containers.recognise(uri)):
        from fsio.runtime.loading.keras import reading as keras_reading

        _choose([["serve"]], tags, uri)
        return keras_reading.read(uri, container, policy, keras)
    size = fsio.stat(uri).size
    if size > policy.max_graph_bytes:
        raise policy.exceeded("max_graph_bytes", f"a graph of {size:,} bytes", uri)
    message = _parse(fsio.read_bytes(uri), uri)
    kind: Kind = "saved-model"
    if isinstance(message, SavedModel):
        graphs = list(message.meta_graphs)
    elif isinstance(message, MetaGraphDef):
        kind, graphs = "meta-graph", [message]
    else:
        kind, graphs = "graph-def", [MetaGraphDef(graph_def=message)]
    tag_sets = [sorted(graph.meta_info_def.tags) for graph in graphs]
    return ModelFile(uri, kind, graphs[_choose(tag_sets, tags, uri)], tag_sets, size)


def find(uri: str) -> str:
    """Returns the graph file that a path means. It reads no graph."""
    stat = store.find(uri)
    if stat and stat.is_dir:
        return _in_folder(uri)
    if stat and uri.lower().endswith(GRAPH_SUFFIXES):
        return uri
    folder, name = uris.split(uri)
    if stat and name == registry.STATE_FILE:
        return _in_folder(folder)
    beside = registry.owner_of(uri) + META
    if store.find(beside):
        return beside
    if stat and not registry.DEFAULT.member(name):
        return uri
    if stat or store.find(uri + registry.DEFAULT.head_end):
        raise NotFoundError("this checkpoint has weights but no graph (no .meta file)", uri)
    raise NotFoundError("there is no model here", uri)


def _in_folder(folder: str) -> str:
    entries = store.entries(folder)
    names = sorted(e.name for e in entries if not e.is_dir and not e.name.startswith("._"))
    folders = sorted(entry.name for entry in entries if entry.is_dir)
    for name in SAVED_MODEL_FILES:
        if name in names:
            return uris.join(folder, name)
    if containers.CONFIG in names and containers.WEIGHTS in names:
        return uris.join(folder, containers.CONFIG)
    if "saved_model.cpb" in names:
        raise UnimplementedError("SavedModels in chunks (.cpb) are not supported", folder)
    if registry.STATE_FILE in names:
        state = state_file.read_state(uris.join(folder, registry.STATE_FILE))
        for prefix in state_file.candidates(folder, state.model_checkpoint_path):
            if store.find(meta := registry.owner_of(prefix) + META):
                return meta
    if "variables" in folders or _BESIDE_A_SAVED_MODEL.intersection(names):
        names = [name for name in names if name not in _BESIDE_A_SAVED_MODEL]
        if not any(name.lower().endswith(GRAPH_SUFFIXES) for name in names):
            raise DataLossError("saved_model.pb is missing; copy the whole model again", folder)
    graphs = [name for name in names if name.lower().endswith(META)]
    graphs = graphs or [name for name in names if name.lower().endswith(GRAPH_SUFFIXES)]
    if len(graphs) > 1:
        raise InvalidArgumentError(f"this folder has several graphs: {listed(graphs)}", folder)
    if not graphs:
        hint = f"; its subfolders are {listed(folders)}" if folders else ""
        raise NotFoundError(f"this folder has no saved_model.pb, .meta or .pb file{hint}", folder)
    return uris.join(folder, graphs[0])


def _parse(data: bytes, uri: str) -> _Message:
    """The content decides the kind and the encoding. The name only says what to try first."""
    kinds: list[type[_Message]] = [GraphDef, MetaGraphDef, SavedModel]
    if uris.split(uri)[1] in SAVED_MODEL_FILES:
        kinds.reverse()
    for kind in kinds:
        try:
            message = kind.FromString(data)
        except DecodeError:
            continue
        if _has_nodes(message):
            return message
    start = _FIRST_FIELD.match(data)
    if start and start[1] in _BY_FIRST_FIELD:
        message = _parse_text(data, _BY_FIRST_FIELD[start[1]](), uri)
        if _has_nodes(message):
            return message
        raise DataLossError("this text graph has no nodes, or its first has no op", uri)
    if data.startswith(_UTF_16_MARKS) and b"n\0o\0d\0e" in data:
        raise DataLossError("this text graph is in UTF-16; save it as UTF-8", uri)
    if data.startswith(b"version https://git-lfs"):
        raise DataLossError("this is a Git LFS pointer; fetch the file with `git lfs pull`", uri)
    if start:
        problem = f"this text starts with the field {start[1][:40].decode()!r}, which no graph has"
        raise NotAGraphError(problem, uri)
    raise NotAGraphError("this is not a SavedModel, a meta graph or a GraphDef, or is damaged", uri)


def _has_nodes(message: _Message) -> bool:
    if isinstance(message, SavedModel):
        return any(map(_has_nodes, message.meta_graphs))
    nodes = message.graph_def.node if isinstance(message, MetaGraphDef) else message.node
    return bool(nodes and _OP_NAME.fullmatch(nodes[0].op))


class _PackedTypes:
    """Tells the text parser what is inside an `Any`. Only an asset's fields are wanted."""

    def FindMessageTypeByName(self, name: str) -> Any:
        from google.protobuf.empty_pb2 import Empty

        return (AssetFileDef if name.endswith(".AssetFileDef") else Empty).DESCRIPTOR


def _parse_text(data: bytes, message: _Message, uri: str) -> _Message:
    from google.protobuf import text_format

    types: Any = _PackedTypes()
    try:
        text = data.decode("utf-8-sig")
        return text_format.Merge(text, message, descriptor_pool=types, allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise DataLossError(f"this text graph is malformed: {str(error)[:200]}", uri) from None


def _choose(tag_sets: list[list[str]], tags: Tags, uri: str) -> int:
    if tags is None and len(tag_sets) == 1:
        return 0
    wanted = ["serve"] if tags is None else tags.split(",") if isinstance(tags, str) else tags
    wanted = sorted(set(wanted))
    if wanted not in tag_sets:
        raise NotFoundError(f"no graph has the tags {wanted}; pass tags= one of {tag_sets}", uri)
    return tag_sets.index(wanted)
