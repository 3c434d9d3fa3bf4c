"""The passes that every plan gets: folding constants, pruning, and releasing dead values."""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from typing import Any

from fsio.errors import Error
from fsio.runtime.core import budgets
from fsio.runtime.core.values import VariableCell
from fsio.runtime.planning.executor import Executor
from fsio.runtime.planning.steps import (
    DEAD,
    Block,
    Branch,
    Forward,
    Loop,
    Merge,
    Obstacle,
    Slot,
    Step,
)

# A constant larger than its ingredients by more than this is cheaper to make again than to keep.
_MAX_GROWTH_BYTES = 1 << 20
_SPARE_BYTES = 256 << 20


def fold(block: Block, aliases: dict[Slot, Slot]) -> None:
    """Runs the steps whose inputs are constant, and settles the conditionals that they decide."""
    _Folder(aliases).fold(block)


class _Folder:
    def __init__(self, aliases: dict[Slot, Slot]) -> None:
        self._aliases = aliases
        self._executor = Executor()
        self._run = budgets.current()
        self._allowance = min(
            _SPARE_BYTES + 2 * self._run.given_bytes, self._run.policy.max_run_bytes
        )

    def fold(self, block: Block) -> None:
        steps, block.steps = block.steps, []
        self._fold_steps(steps, block.steps)
        block.results = self._resolved(block.results)

    def _resolved(self, slots: Sequence[Slot]) -> list[Slot]:
        resolved = []
        for slot in slots:
            while slot in self._aliases:
                slot = self._aliases[slot]
            resolved.append(slot)
        return resolved

    def _fold_steps(self, steps: list[Step], kept: list[Step]) -> None:
        for step in steps:
            step.inputs = self._resolved(step.inputs)
            if step.gates:
                gates = self._resolved(step.gates)
                if any(gate.constant is DEAD for gate in gates):
                    _settle(step, [DEAD] * len(step.outputs))
                    continue
                step.gates = tuple(gate for gate in gates if gate.constant is None)
            if not self._dissolve(step, kept):
                for block in step.blocks:
                    self.fold(block)
                kept.append(step)

    def _dissolve(self, step: Step, kept: list[Step]) -> bool:
        """Returns whether the step has been replaced by its results."""
        if isinstance(step, Forward):
            return not step.gates and self._alias(step.outputs, step.inputs)
        if isinstance(step, Merge):
            live = [i for i, slot in enumerate(step.inputs) if slot.constant is not DEAD]
            if len(live) == 1 and not step.gates:
                return self._alias(step.outputs, [step.inputs[live[0]], Slot(step.kernel(live[0]))])
        if step.stateful or isinstance(step, Loop | Obstacle):
            return False
        if any(slot.constant is None for slot in step.inputs):
            return False
        if isinstance(step, Branch):
            return not step.gates and self._inline_chosen(step, kept)
        return self._evaluate(step)

    def _alias(self, slots: Sequence[Slot], meanings: Sequence[Slot]) -> bool:
        self._aliases.update(zip(slots, meanings, strict=True))
        return True

    def _inline_chosen(self, step: Branch, kept: list[Step]) -> bool:
        chosen = step.blocks[self._executor.decide(step, step.inputs[0].constant)]
        self._fold_steps(chosen.steps, kept)
        return self._alias(step.outputs, chosen.results)

    def _evaluate(self, step: Step) -> bool:
        """A step that fails or grows too much is left for the run, which may never reach it."""
        if self._allowance < 0 or (step.gates and type(step) is not Step):
            return False
        inputs = [slot.constant for slot in step.inputs]
        run = self._run
        modest = _MAX_GROWTH_BYTES + 2 * sum(value.nbytes for value in inputs)
        run.max_tensor_bytes = min(modest, run.policy.max_tensor_bytes)
        try:
            outputs = step.execute(self._executor, inputs)
        except Error:
            return False
        finally:
            run.max_tensor_bytes = run.policy.max_tensor_bytes
            budgets.check_time()
        self._allowance -= sum(map(budgets.size_of, outputs))
        _settle(step, outputs)
        return True


def _settle(step: Step, outputs: Sequence[Any]) -> None:
    for slot, value in zip(step.outputs, outputs, strict=True):
        slot.constant = value


def freeze(block: Block) -> dict[VariableCell, Any]:
    """Makes constants of the variables that the block only reads, and returns their values."""
    reads = defaultdict(list)
    escaping = [*block.results]
    for step in block.walk():
        is_read = step.traits.reads_variable and step.inputs
        if is_read and isinstance(step.inputs[0].constant, VariableCell):
            reads[step.inputs[0].constant].append(step)
        else:
            escaping += step.inputs
        escaping += (slot for inner in step.blocks for slot in inner.results)
    written = {slot.constant for slot in escaping if isinstance(slot.constant, VariableCell)}
    frozen = {}
    for cell, steps in reads.items():
        value = cell.value
        if value is not None and cell not in written:
            frozen[cell] = value
            snapshot = Slot(VariableCell(cell.name, value))
            for step in steps:
                step.inputs[0], step.stateful = snapshot, False
    return frozen


def prune(block: Block) -> None:
    """Drops the steps and the loop variables that neither a result nor an effect depends on."""
    needs: defaultdict[Slot | Step, list[Slot | Step]] = defaultdict(list)
    pending: list[Slot | Step] = [*block.results]
    _link(block, [], needs, pending)
    needed = set()
    while pending:
        item = pending.pop()
        if item not in needed:
            needed.add(item)
            pending += needs.get(item, ())
    _sweep(block, needed)


def _link(
    block: Block,
    parents: list[Step],
    needs: defaultdict[Slot | Step, list[Slot | Step]],
    effects: list[Slot | Step],
) -> None:
    for step in block.steps:
        needs[step] = [*parents, *step.gates]
        for slot in step.outputs:
            needs[slot].append(step)
        if step.stateful and not step.traits.reads_variable:
            effects.append(step)
        if isinstance(step, Loop):
            effects.append(step)  # One that never ends must not give an answer.
            condition, body = step.blocks
            needs[step] += condition.results
            for index, output in enumerate(step.outputs):
                needs[output] += step.inputs[index], body.results[index]
                needs[condition.parameters[index]].append(output)
                needs[body.parameters[index]].append(output)
        else:
            needs[step] += step.inputs
            for inner in step.blocks:
                for output, result in zip(step.outputs, inner.results, strict=True):
                    needs[output].append(result)
        for inner in step.blocks:
            _link(inner, [step], needs, effects)


def _sweep(block: Block, needed: Container[Slot | Step]) -> None:
    block.steps = [step for step in block.steps if step in needed]
    for step in block.steps:
        if not step.blocks:
            continue
        kept = [index for index, slot in enumerate(step.outputs) if slot in needed]
        if isinstance(step, Loop):
            step.keep_variables(kept)
        else:
            step.outputs = [step.outputs[index] for index in kept]
            for inner in step.blocks:
                inner.results = [inner.results[index] for index in kept]
        for inner in step.blocks:
            _sweep(inner, needed)


def count_reads(block: Block) -> Counter[Slot]:
    """Returns how often each slot is an input, a gate or a result, in nested blocks too."""
    reads = Counter(block.results)
    for step in block.steps:
        for slot in (*step.inputs, *step.gates):
            reads[slot] += 1
        for inner in step.blocks:
            reads.update(count_reads(inner))
    return reads


def results_of(steps: list[Step], reads: Counter[Slot]) -> list[Slot]:
    """Returns the outputs of `steps` that something else reads, given all the plan's reads."""
    inside = count_reads(Block([], steps, []))
    return [slot for step in steps for slot in step.outputs if reads[slot] > inside[slot]]


def schedule_releases(block: Block) -> dict[Slot, None]:
    """Marks where each value dies, and returns the outer slots that the block reads, in order."""
    own = {*block.parameters, *(slot for step in block.steps for slot in step.outputs)}
    read = dict.fromkeys(slot for slot in block.results if slot.constant is None)
    released = own & read.keys()
    for step in reversed(block.steps):
        used = [*step.inputs, *step.gates, *step.outputs]
        for inner in step.blocks:
            used += schedule_releases(inner)
        last = dict.fromkeys(slot for slot in used if slot.constant is None and slot not in read)
        step.releases = [slot for slot in last if slot in own]
        read |= last
    block.releases = [*released, *(slot for slot in block.parameters if slot not in read)]
    return dict.fromkeys(slot for slot in read if slot not in own)
