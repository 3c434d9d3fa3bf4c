"""Takes a large batch through a convolutional network a few images at a time.

Their activations then stay in cache, and memory does not grow with the batch.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fsio.runtime.core import calls
from fsio.runtime.core.budgets import reserve
from fsio.runtime.planning.simplify import count_reads, results_of
from fsio.runtime.planning.steps import Block, Runner, Slot, Step

_BYTES_AT_A_TIME = 5 << 19
_MIN_STEPS = 4
_RANK = 4


class PerImage(Step):
    """Runs its block, which treats each image alone, on parts of the batch, and joins them."""

    def execute(self, executor: Runner, inputs: list[Any]) -> Sequence[Any]:
        (images,), (block,) = inputs, self.blocks
        if not isinstance(images, np.ndarray) or images.ndim != _RANK or not images.size:
            return executor.run(block, inputs)
        count = max(1, _BYTES_AT_A_TIME // images[0].nbytes)
        if len(images) <= count:
            return executor.run(block, inputs)
        wholes: list[Any] = []
        for start in range(0, len(images), count):
            parts = executor.run(block, [images[start : start + count]])
            with executor.between_steps():
                wholes = wholes or [_room(len(images), part) for part in parts]
                for whole, part in zip(wholes, parts, strict=True):
                    calls.copy(part, whole[start : start + count])
        return wholes


def _room(batch: int, part: Any) -> Any:
    reserve((batch, *part.shape[1:]), part.dtype)
    return calls.empty((batch, *part.shape[1:]), part.dtype)


def split(block: Block) -> None:
    """Gathers each convolution, with the steps after it that keep images apart, in a `PerImage`."""
    reads, steps, start = count_reads(block), block.steps, 0
    block.steps = []
    while start < len(steps):
        stop = _end_of_network(steps, start)
        if stop - start >= _MIN_STEPS:
            block.steps.append(_per_image(steps[start:stop], reads))
        else:
            stop = start + 1
            block.steps.append(steps[start])
        start = stop


def _end_of_network(steps: list[Step], start: int) -> int:
    if not steps[start].traits.convolves:
        return start
    images, stop = set(steps[start].inputs[:1]), start
    while stop < len(steps) and _keeps_images_apart(steps[stop], images):
        images.update(steps[stop].outputs)
        stop += 1
    return stop


def _keeps_images_apart(step: Step, images: set[Slot]) -> bool:
    """Returns whether a step makes each image of its result from the same image of its inputs."""
    others = [slot.constant for slot in step.inputs if slot not in images]
    is_plain = step.built_in and not step.gates and len(others) < len(step.inputs)
    if not is_plain or not all(isinstance(value, np.ndarray) for value in others):
        return False
    inputs = [None if slot in images else slot.constant for slot in step.inputs]
    return bool(step.traits.rowwise and step.traits.rowwise(inputs, step.attributes))


def _per_image(steps: list[Step], reads: Counter[Slot]) -> PerImage:
    source, part = steps[0].inputs[0], Slot()
    for step in steps:
        step.inputs = [part if slot is source else slot for slot in step.inputs]
    block = Block([part], steps, results_of(steps, reads))
    return PerImage("PerImage", "", [source], block.results, blocks=[block])
