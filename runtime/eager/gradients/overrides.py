"""The gradients that a restored graph puts in place of its ops' own."""

from fsio.errors import UnimplementedError
from fsio.runtime.core.graph import OVERRIDE
from fsio.runtime.eager.gradients.common import Gradients
from fsio.runtime.eager.rules import RULES, Operation, rule
from fsio.runtime.eager.tensor import Tensor, ops
from fsio.runtime.eager.watching import interpret
from fsio.runtime.planning.overrides import MARK, Override
from fsio.runtime.planning.planner import Request
from fsio.runtime.planning.steps import Step


@rule(MARK)
def _overridden(op: Operation, *incoming: Tensor | None) -> Gradients:
    override: Override = op.attributes[OVERRIDE]
    first, last = len(op.outputs), len(op.outputs) + override.input_count
    inputs, captures = op.inputs[first:last], op.inputs[last:]
    given = [
        ops.ZerosLike(y) if g is None else g for g, y in zip(incoming, op.outputs, strict=True)
    ]
    saved, own_rule = override.gradient, RULES.get(override.name)
    found: Gradients
    if saved and len(saved.feeds) == first + len(captures) and len(saved.results) == len(inputs):
        request = Request(saved.feeds, tuple(filter(None, saved.results)))
        results = iter(interpret(override.session, request, [*given, *captures]))
        found = [result and next(results) for result in saved.results]
    elif override.name == "Identity" and first == len(inputs) == 1:
        found = given
    elif own_rule and not saved:
        step = Step(override.name, "", [], [], attributes=override.node.attributes)
        original = Operation(step, inputs, op.outputs, op.carriers)
        original.needs, original.reached = op.needs[first:last], op.reached
        result = own_rule(original, *given)
        found = result if isinstance(result, list | tuple) else [result]
    else:
        raise UnimplementedError(
            f"node {override.node.name!r} has the custom gradient {override.name!r}, which the "
            "model does not hold in a form that can be run; supply it under that name with "
            "fsio.runtime.register_gradient"
        )
    return [*[None] * first, *found, *[None] * (len(op.inputs) - first - len(found))]
