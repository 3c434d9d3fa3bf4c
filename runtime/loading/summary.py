"""What a model is and needs, read from its graph alone. Nothing is restored or run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fsio import uris
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.errors import InvalidArgumentError, UnimplementedError, naming
from fsio.runtime.core import budgets, registry
from fsio.runtime.core.graph import Body, Endpoint, Graph, Node, endpoint
from fsio.runtime.core.ports import Port, port_of
from fsio.runtime.core.sandbox import Sandbox, outside_effect
from fsio.runtime.loading import outputs, reading, restoring
from fsio.runtime.loading.model_file import Kind, ModelFile
from fsio.runtime.loading.objects import Objects
from fsio.runtime.loading.reading import Tags
from fsio.runtime.planning.functions import Variant
from fsio.runtime.planning.lowering import HANDLERS
from fsio.runtime.planning.signatures import ports, signature_defs
from fsio.uris import UriLike


@dataclass(frozen=True)
class SignatureSummary:
    """One signature."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    unsupported: list[str]
    """The ops on its way, or on that of the init op, that cannot be run."""


@dataclass(frozen=True)
class FunctionSummary:
    """The ways to call one saved function."""

    variants: Sequence[Variant]
    unsupported: list[str]
    """What stands in the way of some or all of them."""


@dataclass(frozen=True)
class Summary:
    """One graph of a model."""

    uri: str
    """The graph's file."""
    kind: Kind
    tags: list[str]
    tag_sets: list[list[str]]
    """The tags of every graph in the file."""
    tensorflow_version: str
    signatures: dict[str, SignatureSummary]
    functions: dict[str, FunctionSummary]
    placeholders: dict[str, Port]
    endpoints: list[str]
    """The nodes that no other uses."""
    outputs: list[str]
    """In a graph with no signatures, the few nodes that it is likely to be run for."""
    assets: list[str]
    op_counts: dict[str, int]
    """The commonest first. Like `unsupported` and `outside`, this leaves out the graph's own means
    of saving and restoring itself, and, if it has signatures, functions that those do not call."""
    unsupported: list[str]
    outside: dict[str, str]
    """The ops that would reach outside the graph, with what each would do."""


def summarize(uri: UriLike, *, tags: Tags = None, policy: Policy | None = None) -> Summary:
    """Describes the model that `load` would load."""
    policy = policy or DEFAULT
    file = reading.read(uris.expanded(uri), tags, policy)
    with naming(file.uri), budgets.Run(policy, Sandbox(), file.size):
        return _summary(file, Graph(file.meta_graph.graph_def, policy))


def _summary(file: ModelFile, graph: Graph) -> Summary:
    meta = file.meta_graph
    init_ops = restoring.init_ops(meta)
    signatures, roots = {}, list(init_ops)
    for name, definition in signature_defs(meta).items():
        inputs, results = ports(definition.inputs), ports(definition.outputs)
        fed, fetched = (
            [endpoint(p.tensor).node for p in side.values()] for side in (inputs, results)
        )
        needed = _reachable(graph, fetched + init_ops, set(fed))
        signatures[name] = SignatureSummary(
            inputs, results, [*file.unsupported, *_unsupported(graph, needed)]
        )
        roots += fetched
    used = {endpoint(name.removeprefix("^")).node for n in meta.graph_def.node for name in n.input}
    saver = [meta.saver_def.save_tensor_name, meta.saver_def.restore_op_name]
    saving, restoring_ = (endpoint(name).node for name in saver)
    ends = [node.name for node in graph.main if node.name not in used | {saving, restoring_}]
    nodes = _reachable(graph, roots + ends, set())
    objects = Objects(meta, graph, file.uri)
    bodies = [name for node in objects.functions.values() for name in objects.bodies(node)]
    callable_nodes = graph.with_callees(list(nodes), bodies)
    outside = {node.op for node in callable_nodes}
    nodes = nodes if signatures else callable_nodes
    if restoring_ in graph.main:  # This runs on loading, so it must do no more than restore.
        outside |= {n.op for n in _reachable(graph, [restoring_], set())} - restoring.RESTORES
    placeholders = [
        node.name for node in nodes if not node.in_function and node.op == "Placeholder"
    ]
    return Summary(
        uri=file.uri,
        kind=file.kind,
        tags=sorted(meta.meta_info_def.tags),
        tag_sets=file.tag_sets,
        tensorflow_version=meta.meta_info_def.tensorflow_version,
        signatures=signatures,
        functions=_functions(file, graph, objects),
        placeholders={name: port_of(graph, Endpoint(name)) for name in sorted(placeholders)},
        endpoints=ends,
        outputs=[] if signatures else outputs.likely(graph.main) or ends,
        assets=[asset.filename for asset in restoring.assets(meta)],
        op_counts=dict(Counter(sorted(node.op for node in nodes)).most_common()),
        unsupported=[*file.unsupported, *_unsupported(graph, nodes)],
        outside={op: effect for op in sorted(outside) if (effect := outside_effect(op))},
    )


def _reachable(graph: Graph, roots: list[str], fed: set[str]) -> list[Node]:
    """Returns the nodes that `roots` need, and all those of the functions that they call."""
    return graph.with_callees(list(_ancestors(graph.main, roots, fed)))


def _functions(file: ModelFile, graph: Graph, objects: Objects) -> dict[str, FunctionSummary]:
    functions = {name: FunctionSummary(variants, []) for name, variants in file.functions.items()}
    for path, node in objects.functions.items():
        unsupported = _unsupported(graph, graph.with_callees([], objects.bodies(node)))
        try:
            functions[path] = FunctionSummary(objects.variants(path) or [], unsupported)
        except UnimplementedError as error:
            functions[path] = FunctionSummary([], [error.message, *unsupported])
    return functions


def _ancestors(body: Body, roots: list[str], fed: set[str]) -> Iterator[Node]:
    seen, pending = set(fed), list(roots)
    while pending:
        name = pending.pop()
        if name not in seen:
            seen.add(name)
            node = body[name]
            pending += *node.controls, *(source.node for source in node.inputs)
            yield node


def _unsupported(graph: Graph, nodes: list[Node]) -> list[str]:
    problems = set()
    for node in nodes:
        if node.op in registry.OPS:
            try:
                registry.OPS[node.op].keywords(node.attributes)
            except (UnimplementedError, InvalidArgumentError) as error:
                problems.add(error.message)
        elif node.op not in HANDLERS and node.op not in graph.library:
            problems.add(node.op)
    return sorted(problems)
