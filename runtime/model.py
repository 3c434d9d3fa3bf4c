"""A restored model, and `load`."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, overload

from fsio import store, uris
from fsio.checkpoint.access.reader import with_reader
from fsio.checkpoint.formats.registry import DEFAULT as DEFAULT_FORMAT
from fsio.checkpoint.formats.registry import owner_of
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.names import listed
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.schema.protos.saved_model_pb2 import MetaGraphDef
from fsio.errors import DataLossError, InvalidArgumentError, NotFoundError, naming
from fsio.runtime.core import registry
from fsio.runtime.core.graph import Endpoint, Graph
from fsio.runtime.core.ports import port_of
from fsio.runtime.core.sandbox import Sandbox
from fsio.runtime.core.values import Stored, VariableCell
from fsio.runtime.kernels.files import OBJECT_GRAPH, read_tensors
from fsio.runtime.loading import reading, restoring, saving, trainable
from fsio.runtime.loading.model_file import CustomObjects, KerasOptions, ModelFile
from fsio.runtime.loading.objects import Objects
from fsio.runtime.loading.reading import META, Tags
from fsio.runtime.loading.restoring import Restored
from fsio.runtime.planning.executor import Executor, OpTime, Profiler
from fsio.runtime.planning.functions import Functions, SavedFunction
from fsio.runtime.planning.lowering import HANDLERS
from fsio.runtime.planning.planner import Request
from fsio.runtime.planning.session import Session
from fsio.runtime.planning.signatures import Signature, Signatures, signature_defs
from fsio.uris import UriLike

if TYPE_CHECKING:
    from fsio.runtime.eager import Variable

Feeds = Mapping[str, Any] | None
Fetches = str | Sequence[Any] | Mapping[str, Any]


class Model:
    """A graph and its variables. Several threads may call it at once.

    `load` makes one from files. Made directly, from a meta graph in memory, it has nothing restored
    and may read no folder.
    """

    signatures: Signatures
    meta_graph: MetaGraphDef
    """The message that the model came from, with the fields that we do not know. Do not edit it."""
    folder: str | None
    """Where its assets are."""
    checkpoint: str | None = None
    """Where its variables came from."""

    def __init__(
        self, meta_graph: MetaGraphDef, policy: Policy | None = None, file: ModelFile | None = None
    ) -> None:
        self.policy = policy = policy or DEFAULT
        self.file = file
        self.meta_graph = meta_graph
        has_folder = file and file.kind != "keras"  # What lies beside a Keras file is not its own.
        self.folder = _absolute(uris.split(file.uri)[0]) if file and has_folder else None
        graph = Graph(meta_graph.graph_def, policy)
        self._objects = Objects(meta_graph, graph, file.uri if file else None)
        self._session = Session(
            graph,
            policy,
            Sandbox(self.folder, policy.readable),
            uri=file.uri if file else None,
            size=file.size if file else meta_graph.ByteSize(),
            constants=restoring.asset_paths(meta_graph, self.folder) if self.folder else {},
            saved_gradient=self._objects.gradient,
        )
        self._restored: Restored | None = None
        if file and file.weights:
            self._adopt(Restored(restoring.assign(self._session, file.weights)))
        self.signatures = Signatures(
            (name, Signature(name, definition, self._session))
            for name, definition in signature_defs(meta_graph).items()
        )

    @cached_property
    def functions(self) -> Functions:
        """The functions that the model holds beside its signatures."""
        if self.file and self.file.functions:
            return Functions(list(self.file.functions), self.file.functions.get, self._session)
        with self._session.running():
            return Functions(list(self._objects.functions), self._objects.variants, self._session)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Calls the model's own `__call__`."""
        return self._main(*arguments, **keywords)

    @cached_property
    def _main(self) -> SavedFunction:
        if "__call__" not in self.functions:
            ways = {"functions": list(self.functions), "signatures": list(self.signatures)}
            known = [f"its {kind}, {listed(names)}" for kind, names in ways.items() if names]
            message = f"the model has no __call__; use {', or '.join(known) or 'model.run'}"
            raise InvalidArgumentError(message, self._session.uri)
        return self.functions["__call__"]

    @property
    def stored(self) -> dict[str, Stored]:
        """The variables behind each checkpoint key; with no checkpoint, those that have a value."""
        if self._restored is not None:
            return self._restored.variables
        resources = list(self._session.state.resources.values())
        cells = [r for r in resources if isinstance(r, VariableCell) and r.value is not None]
        return {cell.name: Stored(cell.read().shape, {cell: ()}) for cell in cells}

    @property
    def variables(self) -> "dict[str, Variable]":
        """The variables, by their keys in the checkpoint. Assigning one changes the model."""
        from fsio.runtime.eager import Variable  # Inference does not pay for this import.

        return {key: Variable.of(key, stored) for key, stored in sorted(self.stored.items())}

    def save(self, uri: UriLike, overwrite: bool = False) -> None:
        """Writes the model as a SavedModel, with its variables and tables as they are now."""
        restored = self._restored or Restored(self.stored)
        saving.save_again(saving.Folder(uri, overwrite), self, self._session, restored)

    def _restore(self, checkpoint: str, own: str | None) -> None:
        """The model's `own` checkpoint makes up for tables, and for what only training uses."""
        restore = partial(restoring.restore, self._session, self.meta_graph.saver_def)
        try:
            self._adopt(restore(checkpoint, None))
        except NotFoundError as error:
            if own is None or own == checkpoint:
                raise
            self._adopt(restored := restore(own, checkpoint))
            if lacking := restored.lacking(self._objects.is_captured):
                if repr(lacking[0]) not in error.message:
                    error.message = f"no tensor matches {lacking[0]!r}, by its name or its object"
                raise
            if not restored.replaced - {OBJECT_GRAPH}:
                raise
        if own is not None and own != checkpoint:
            self._check_baked_in(own, checkpoint)
        self.checkpoint = _absolute(checkpoint)

    def _check_baked_in(self, own: str, checkpoint: str) -> None:
        """Refuses new values that the graph would take no notice of."""
        if not (keys := list(filter(self._objects.is_baked_in, self.stored))):
            return
        with self._session.running():
            saved = with_reader(own, self.policy, lambda reader: read_tensors(reader, keys))
        for key in keys:
            if self.stored[key].read().tobytes() != saved[key].tobytes():
                message = (
                    f"{key!r} differs from the model's, which Keras made a constant of the graph; "
                    "load these weights in Keras, and export the model again"
                )
                raise InvalidArgumentError(message, checkpoint)

    def _adopt(self, restored: Restored) -> None:
        self._restored, self._objects.stored = restored, restored.variables
        trainable.mark(self.meta_graph, self._objects)

    @overload
    def run(self, fetches: str, feeds: Feeds = None) -> Array: ...
    @overload
    def run(self, fetches: Mapping[str, Any], feeds: Feeds = None) -> dict[str, Any]: ...
    @overload
    def run(self, fetches: Sequence[Any], feeds: Feeds = None) -> Sequence[Any]: ...

    def run(self, fetches: Fetches, feeds: Feeds = None) -> Any:
        """Returns the tensors named in `fetches`, in its structure of lists, tuples and dicts.

        A name with no `:index` means the node's first output. A node with none gives None.
        """
        return self._run(fetches, feeds or {}, None)

    def profile(self, fetches: Fetches, feeds: Feeds = None) -> tuple[Any, list[OpTime]]:
        """Does `run`, and also returns the time that each type of op took."""
        profiler = Profiler()
        return self._run(fetches, feeds or {}, profiler), profiler.times()

    def _run(self, fetches: Fetches, feeds: Mapping[str, Any], executor: Executor | None) -> Any:
        graph = self._session.graph
        with self._session.running():
            if not isinstance(feeds, Mapping):
                raise InvalidArgumentError("feeds must be a mapping from tensor names to values")
            fed = {}
            for name, value in feeds.items():
                tensor = graph.tensor(name)
                fed[tensor] = port_of(graph, tensor).accept(name, value)
            wanted = {name: self._fetch(name, fed) for name in _names(fetches)}
        request = Request(tuple(sorted(fed)), tuple(wanted.values()))
        arrays = self._session.call(request, [fed[name] for name in request.feeds], executor)
        tensors = [name for name, fetch in wanted.items() if isinstance(fetch, Endpoint)]
        return _filled(fetches, dict(zip(tensors, arrays, strict=True)))

    def _fetch(self, name: str, fed: Mapping[Endpoint, Array]) -> Endpoint | str:
        graph = self._session.graph
        tensor = graph.tensor(name.removeprefix("^"))
        node = graph.main[tensor.node]
        if tensor in fed or (name != node.name and not name.startswith("^")):
            return tensor
        op = registry.OPS.get(node.op)
        is_silent = (
            node.op == "NoOp" or node.attributes.get("Tout") == () or (op and op.outputs == ())
        )
        is_opaque = node.op in graph.library or (op is None and node.op not in HANDLERS)
        return node.name if name.startswith("^") or is_silent or is_opaque else tensor

    def __repr__(self) -> str:
        return f"<Model {self._session.uri or 'in memory'} with signatures {list(self.signatures)}>"


def _absolute(folder: str) -> str:
    """The model must not lose its assets when the working directory changes."""
    path = uris.system_path(folder)
    return folder if path is None else os.path.abspath(path)


def _names(fetches: object) -> list[str]:
    if isinstance(fetches, str):
        return [fetches]
    if not isinstance(fetches, Mapping | list | tuple):
        raise InvalidArgumentError(f"fetch tensors by names such as 'y:0', not by {fetches!r}")
    items = fetches.values() if isinstance(fetches, Mapping) else fetches
    return [name for item in items for name in _names(item)]


def _filled(fetches: Any, arrays: Mapping[str, Array]) -> Any:
    if isinstance(fetches, str):
        return arrays.get(fetches)
    if isinstance(fetches, Mapping):
        return {key: _filled(item, arrays) for key, item in fetches.items()}
    items = [_filled(item, arrays) for item in fetches]
    return tuple(items) if isinstance(fetches, tuple) else items


def load(
    uri: UriLike,
    *,
    tags: Tags = None,
    checkpoint: UriLike | None = None,
    policy: Policy | None = None,
    custom_objects: CustomObjects | None = None,
) -> Model:
    """Restores a SavedModel, a meta graph with its checkpoint, a frozen graph, or a Keras model.

    `tags` chooses among a SavedModel's graphs. `checkpoint` gives the variables other values.
    `custom_objects` are functions for a Keras model's own layers and activations, by name.
    """
    given = None if checkpoint is None else uris.expanded(checkpoint)
    keras = KerasOptions(given, custom_objects or {})
    file = reading.read(store.pinned(uris.expanded(uri)), tags, policy or DEFAULT, keras)
    with naming(file.uri):
        model = Model(file.meta_graph, policy, file)
        own = _own_checkpoint(file, is_needed=given is None)
        if (source := own if given is None else given) is not None and file.kind != "keras":
            model._restore(source, own)
        if nodes := restoring.init_ops(file.meta_graph):
            restoring.initialize(model._session, nodes)
    return model


def _own_checkpoint(file: ModelFile, is_needed: bool) -> str | None:
    folder, name = uris.split(file.uri)
    if is_needed and file.kind == "meta-graph" and name.lower().endswith(META):
        prefix = name[: -len(META)]
        files = (entry.name for entry in store.entries(folder, prefix) if not entry.is_dir)
        exists = any(owner_of(other) == prefix and other != name for other in files)
        return uris.join(folder, prefix) if exists else None
    if file.kind != "saved-model":
        return None
    prefix = uris.join(folder, "variables", "variables")
    if store.find(prefix + DEFAULT_FORMAT.head_end):
        return prefix
    has_variables = any(node.op in restoring.VARIABLES for node in file.meta_graph.graph_def.node)
    if is_needed and has_variables and file.meta_graph.saver_def.restore_op_name:
        raise DataLossError("the model's variables are missing; copy its whole folder", prefix)
    return None
