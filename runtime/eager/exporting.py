"""`export`: traced functions as a SavedModel."""

import os
from collections.abc import Mapping

from fsio import store, uris
from fsio.checkpoint.formats.registry import DEFAULT as DEFAULT_FORMAT
from fsio.checkpoint.formats.registry import SAVED_MODEL_FILES
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.transfer.sources import ArraySource, Source
from fsio.directories import remove_files
from fsio.errors import InvalidArgumentError
from fsio.runtime.eager.graphs import TraceWriter
from fsio.runtime.eager.tracing import Function
from fsio.runtime.loading.saving import GRAPH, Folder, read_sources, serialized
from fsio.uris import UriLike


def export(
    uri: UriLike, signatures: Mapping[str, Function] | Function, overwrite: bool = False
) -> None:
    """Writes a SavedModel. Whatever happens, the folder holds the old model or the new one.

    Args:
        uri: The folder.
        signatures: Traced functions by name, or one as "serving_default".
        overwrite: Whether a model that is already there may be replaced.
    """
    named = signatures if isinstance(signatures, Mapping) else {"serving_default": signatures}
    if not named or not all(isinstance(f, Function) for f in named.values()):
        raise InvalidArgumentError(
            "export takes functions from runtime.function", uris.expanded(uri)
        )
    folder = Folder(uri, overwrite)
    graph, tensors = _written(named, "")
    if folder.has_other(graph):
        _move_aside(folder, named, tensors)
    folder.write_variables(tensors)
    folder.write_graph(GRAPH, graph)


def _written(functions: Mapping[str, Function], key_prefix: str) -> tuple[bytes, dict[str, Source]]:
    """Returns the contents of the graph file, and the tensors that it restores."""
    writer = TraceWriter()
    for name, function in functions.items():
        writer.add_signature(name, function.trace, function.outputs)
    writer.add_saver(key_prefix)
    values = {key_prefix + name: cell.read() for name, cell in writer.variables.items()}
    tensors: dict[str, Source] = {
        key: ArraySource(dtypes.for_reading(value.dtype), value) for key, value in values.items()
    }
    return serialized(writer.meta_graph), tensors


def _move_aside(
    folder: Folder, functions: Mapping[str, Function], final: dict[str, Source]
) -> None:
    """Replaces another graph by way of spare keys, so that each graph always finds its tensors."""
    graph, spare = _written(functions, f"{os.urandom(8).hex()}/")
    has_variables = store.find(folder.prefix + DEFAULT_FORMAT.head_end)
    folder.write_variables((read_sources(folder.prefix, None, {}) if has_variables else {}) | spare)
    folder.write_graph(GRAPH, graph)
    folder.write_variables(spare | final)
    folder.write_graph(GRAPH, _written(functions, "")[0])
    remove_files([uris.join(folder.uri, name) for name in SAVED_MODEL_FILES[1:]])
