"""TensorFlow 2's graph of objects: the functions that it holds, and what they have captured."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import count
from typing import Any

from fsio.checkpoint.schema import tf_types
from fsio.checkpoint.schema.protos.saved_model_pb2 import MetaGraphDef
from fsio.checkpoint.schema.protos.saved_objects_pb2 import SavedObjectGraph
from fsio.errors import DataLossError, Error, UnimplementedError, naming
from fsio.runtime.core import budgets
from fsio.runtime.core.graph import Gradient, Graph, endpoint
from fsio.runtime.core.ports import Port
from fsio.runtime.core.state import shared_name
from fsio.runtime.core.values import Stored
from fsio.runtime.loading import restoring, structures
from fsio.runtime.planning.functions import Parameters, Variant

_FUNCTIONS = ("function", "bare_concrete_function")
_UPKEEP = ("_create_resource", "_initialize", "_destroy_resource")
_ADAPTED = ("mean", "variance", "idf_weights", "summary")
_VARIABLE_KEY_END = "/.ATTRIBUTES/VARIABLE_VALUE"
_MISTAKES = (AttributeError, LookupError, TypeError, ValueError, StopIteration, RuntimeError)
SLOT = "/.OPTIMIZER_SLOT/"


@contextmanager
def _checked(uri: str | None = None) -> Iterator[None]:
    """Nothing in the file's format makes its parts agree with each other."""
    try:
        with naming(uri):
            yield
    except Error:
        raise
    except _MISTAKES as error:
        raise DataLossError("the model's description of its objects is damaged", uri) from error


class Objects:
    """The objects of one meta graph. `stored` are its variables, once they are restored."""

    def __init__(self, meta_graph: MetaGraphDef, graph: Graph, uri: str | None) -> None:
        self.stored: Mapping[str, Stored] = {}
        self.nodes = meta_graph.object_graph_def.nodes
        self._concrete = meta_graph.object_graph_def.concrete_functions
        self._meta_graph = meta_graph
        self._graph = graph
        self._uri = uri

    @cached_property
    def _edges(self) -> dict[tuple[int, str], int]:
        return {
            (parent, child.local_name): child.node_id
            for parent, node in enumerate(self.nodes)
            for child in node.children
            if 0 <= child.node_id < len(self.nodes)
        }

    def _at(self, labels: Sequence[str]) -> int | None:
        node: Any = 0
        for label in labels:
            node = self._edges.get((node, label))
        return node  # type: ignore[no-any-return]

    def of_key(self, key: str) -> int | None:
        """Returns the object that a checkpoint's key belongs to. A key is a path to it."""
        own, slot = (
            [".".join(part.replace(".S", "/") for part in label.split("..")) for label in labels]
            for labels in (
                p.split("/") for p in key.removesuffix(_VARIABLE_KEY_END).partition(SLOT)[::2]
            )
        )
        if SLOT not in key:
            return self._at(own)
        return self._slots.get((self._at(slot[:-1]), self._at(own), slot[-1]))

    def is_captured(self, key: str) -> bool:
        """Returns whether a function may use what a key belongs to."""
        return (node := self.of_key(key)) is None or node in self._captured

    def is_baked_in(self, key: str) -> bool:
        """Returns whether Keras traced a variable's value as a constant, as it does what adapts."""
        if (node := self.of_key(key)) is None or self.nodes[node].variable.trainable:
            return False
        paths = key.removesuffix(_VARIABLE_KEY_END), self.nodes[node].variable.name
        readers = (name for name, f in self._concrete.items() if node in f.bound_inputs)
        is_adapted = any(path.rpartition("/")[2] in _ADAPTED for path in paths)
        return is_adapted and all("adapt_step" in name for name in readers)

    @cached_property
    def _captured(self) -> set[int]:
        return {node for function in self._concrete.values() for node in function.bound_inputs}

    @cached_property
    def _slots(self) -> dict[tuple[int | None, int | None, str], int]:
        return {
            (optimizer, slot.original_variable_node_id, slot.slot_name): slot.slot_variable_node_id
            for optimizer, node in enumerate(self.nodes)
            for slot in node.slot_variables
        }

    @cached_property
    def functions(self) -> dict[str, int]:
        """The object of each function but the signatures, by its shortest path."""
        policy, found, seen, total = budgets.current().policy, {}, {0}, 0
        queue = [("", 0)] if self.nodes else []
        for prefix, parent in queue:  # The list grows as objects are found.
            for child in self.nodes[parent].children:
                path, node = prefix + child.local_name, self._edges.get((parent, child.local_name))
                if node is None or path == "signatures" or child.local_name in _UPKEEP:
                    continue
                if (total := total + len(path)) > policy.max_header_bytes:
                    raise policy.exceeded("max_header_bytes", "the text of the objects' paths")
                if self.nodes[node].WhichOneof("kind") in _FUNCTIONS:
                    found[path] = node
                elif node not in seen:
                    seen.add(node)
                    queue.append((f"{path}/", node))
        return found

    def bodies(self, node: int) -> Sequence[str]:
        """Returns the functions of the library that a function's object stands for."""
        bare = self.nodes[node].bare_concrete_function.concrete_function_name
        return [bare] if bare else self.nodes[node].function.concrete_functions

    def variants(self, path: str) -> list[Variant] | None:
        """Returns the ways to call the function at a path, or None if there is no function."""
        node = self.functions.get(path, self._at(path.split("/")))
        if node is None or self.nodes[node].WhichOneof("kind") not in _FUNCTIONS:
            return None
        variants: list[Variant] = []
        refusals = []
        with _checked():
            for name in self.bodies(node):
                try:
                    variants += self._variants(self.nodes[node], name)
                except UnimplementedError as error:
                    refusals.append(error.message)
        if refusals and not variants:
            raise UnimplementedError(f"function {path!r} takes or gives {refusals[0]}")
        return variants

    def _variants(self, node: SavedObjectGraph.Node, name: str) -> Iterator[Variant]:
        """A bare concrete function takes its own nests, or else its tensors by flat keywords."""
        described = self._described(name)
        results, link = self._results(name), partial(self._link, name)
        given = structures.decode(described.canonicalized_input_signature, _inputs(name))
        bare = node.bare_concrete_function
        if node.HasField("function"):
            parameters = structures.parameters(node.function.function_spec)
            yield Variant(parameters, parameters.bind(*given), results, link)
            return
        keywords, ports = list(bare.argument_keywords), {}
        if given:
            parameters = structures.parameters(bare.function_spec)
            nested = Variant(parameters, parameters.bind(*given), results, link)
            ports = {port.tensor: port for port in nested.inputs.values()}
            if bare.HasField("function_spec"):
                fixed = {k: v for k, v in nested.arguments.items() if k not in _roots(nested)}
                parameters = Parameters(parameters.positional, {**parameters.defaults, **fixed})
                yield Variant(parameters, nested.arguments, results, link)
                if list(nested.inputs) == keywords:
                    return
        types = [argument.type for argument in self._graph.library[name].signature.input_arg]
        flat = {
            keyword: ports.get(tensor) or Port(tensor, tf_types.from_code(code).numpy, None)
            for keyword, tensor, code in zip(keywords, _inputs(name), types, strict=False)
        }
        yield Variant(Parameters(keywords), flat, results, link)

    def _described(self, name: str) -> SavedObjectGraph.ConcreteFunction:
        if name not in self._concrete:  # Indexing would add it.
            raise DataLossError(f"the model does not describe its function {name!r}")
        return self._concrete[name]

    def _results(self, name: str) -> Any:
        tensors = (f"{name} call:{index}" for index in count())
        return structures.decode(self._described(name).output_signature, tensors)

    def _link(self, name: str) -> list[str]:
        with _checked(self._uri):
            bound = self._described(name).bound_inputs
            own = _inputs(name, len(self._graph.function(name).parameters) - len(bound))
            return [self._graph.add_call(name, own, [self._tensor(node) for node in bound])]

    def _tensor(self, index: int) -> str:
        """Returns what stands in the main graph for an object that a function has captured."""
        node = self.nodes[index]
        match node.WhichOneof("kind"):
            case "constant":
                return node.constant.operation
            case "asset":
                asset = restoring.assets(self._meta_graph)[node.asset.asset_file_def_index]
                return asset.tensor_info.name
            case "variable" if index in self._variables:
                return self._variables[index]
            case "resource":
                (create,) = self.bodies(self._edges[index, "_create_resource"])
                if any(map(shared_name, self._graph.with_callees([], [create]))):
                    return self._link(create)[0]
                raise UnimplementedError("the function uses an anonymous table or other resource")
        raise UnimplementedError(f"the function uses object {index}, which has not been restored")

    @cached_property
    def _variables(self) -> dict[int | None, str]:
        """The node of each variable's object. A partitioned one's parts are known only by name."""
        found = {}
        for key, stored in self.stored.items():
            names = {cell.name for cell in stored.parts}
            if len(names) == 1:
                found[self.of_key(key)] = names.pop()
        parts = {cell.name for s in self.stored.values() for cell in s.parts} - {*found.values()}
        named: dict[str, list[int]] = {}
        for index, node in enumerate(self.nodes):
            named.setdefault(node.variable.name, []).append(index)
        return {named[name][0]: name for name in parts if len(named.get(name, ())) == 1} | found

    def gradient(self, op_type: str) -> Gradient | None:
        """Returns the function that `tf.custom_gradient` saved under a name, if it saved one."""
        registered = self._meta_graph.graph_def.library.registered_gradients
        name = next((g.gradient_func for g in registered if g.registered_op_type == op_type), None)
        if name is None or name not in self._concrete:
            return None
        with _checked(self._uri):
            bound = self._concrete[name].bound_inputs
            feeds = list(_inputs(name, len(self._graph.function(name).parameters)))
            sources, captures, fed = [], [], feeds[: len(feeds) - len(bound)]
            for index, feed in zip(bound, feeds[len(fed) :], strict=True):
                if self.nodes[index].HasField("captured_tensor"):
                    captured = self.nodes[index].captured_tensor
                    captures.append((captured.concrete_function, endpoint(captured.name)))
                    fed.append(feed)
                    sources.append(feed)
                else:
                    sources.append(self._tensor(index))
            self._graph.add_call(name, feeds[: len(feeds) - len(bound)], sources)
            ports = self._results(name)
            ports = [ports] if ports is None or isinstance(ports, Port) else ports
            results = [port and endpoint(port.tensor) for port in ports]
            return Gradient(tuple(map(endpoint, fed)), results, captures)


def _inputs(function: str, limit: int | None = None) -> Iterator[str]:
    return (f"{function} input {index}" for index in (count() if limit is None else range(limit)))


def _roots(variant: Variant) -> set[str]:
    return {path.partition("/")[0] for path in variant.inputs}
