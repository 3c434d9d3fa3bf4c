"""Merges a layer's bias, batch normalization and activation into its convolution or product."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.kernels import winograd
from fsio.runtime.kernels.nn import normalization_terms, per_channel, rectify
from fsio.runtime.planning import activations
from fsio.runtime.planning.simplify import count_reads, prune
from fsio.runtime.planning.steps import Block, Slot, Step

_RANKS = {"MatMul": 2, "Conv2D": 4, "DepthwiseConv2dNative": 4, "Conv3D": 5}
_CEILINGS = {"Relu": np.inf, "Relu6": 6.0}
# Large filters belong to small images, which cost less to scale than a second copy of the filter.
_MAX_SCALED_WEIGHTS = 1 << 18


def fuse(plan: Block) -> None:
    """Replaces each layer's steps by one, in the plan and in its loops and branches."""
    for block, sole_reader, _ in _blocks(plan):
        activations.fuse(block, sole_reader)
    prune(plan)
    for block, sole_reader, reads in _blocks(plan):
        absorbed = set()
        for step in block.steps:
            if _is_layer(step):
                absorbed.update(_absorb(step, sole_reader, reads))
        block.steps = [step for step in block.steps if step not in absorbed]


def _blocks(plan: Block) -> Iterator[tuple[Block, dict[Slot, Step], Counter[Slot]]]:
    """Yields each block, with its steps by the slots that nothing else reads, and all reads."""
    reads = count_reads(plan)
    for block in [plan, *(inner for step in plan.walk() for inner in step.blocks)]:
        yield block, {s: step for step in block.steps for s in step.inputs if reads[s] == 1}, reads


def _is_layer(step: Step) -> bool:
    if step.op not in _RANKS or not step.built_in or len(step.inputs) != 2:
        return False
    weights = step.inputs[1].constant
    return (
        isinstance(weights, np.ndarray)
        and weights.ndim == _RANKS[step.op]
        and weights.dtype in (np.float32, np.float64)
        and _has_channels_last(step)
    )


def _has_channels_last(step: Step) -> bool:
    return bool(step.attributes.get("data_format", "C").endswith("C"))


class _Affine:
    """A scale and then a shift for each channel of a layer's output."""

    def __init__(self, layer: Step) -> None:
        self.weights: Array = layer.inputs[1].constant
        if layer.op == "DepthwiseConv2dNative":
            self.channel_axes = (1, 1, *self.weights.shape[2:])
        elif layer.attributes.get("transpose_b"):
            self.channel_axes = (len(self.weights), 1)
        else:
            self.channel_axes = self.weights.shape[-1:]
        self.scale = np.ones(self.channel_axes).ravel()
        self.shift = np.zeros_like(self.scale)

    def absorb(self, step: Step, source: Slot) -> bool:
        """Follows `source` through a step, if that only scales and shifts its channels."""
        operands = [slot.constant for slot in step.inputs if slot is not source]
        if not operands or not all(map(self._is_per_channel, operands)):
            return False
        terms = _terms(step, [value.ravel() for value in operands], step.inputs[0] is source)
        if terms is None or not all(np.isfinite(term).all() for term in terms):
            return False
        self.scale, self.shift = self.scale * terms[0], self.shift * terms[0] + terms[1]
        return True

    def _is_per_channel(self, value: Any) -> bool:
        return (
            isinstance(value, np.ndarray)
            and value.dtype == self.weights.dtype
            and value.ndim <= self.weights.ndim
            and (value.size == 1 or value.size == value.shape[-1] == self.scale.size)
        )


def _terms(step: Step, operands: list[Array], comes_first: bool) -> tuple[Any, Any] | None:
    """Returns the scale and the shift that a step applies, given its other inputs."""
    match step.op, operands:
        case (("Add" | "AddV2" | "BiasAdd"), [shift]):
            return 1.0, shift
        case "Sub", [shift]:
            return (1.0, -shift) if comes_first else (-1.0, shift)
        case "Mul", [scale]:
            return scale, 0.0
        case "RealDiv", [divisor] if comes_first:
            return 1.0 / divisor, 0.0
        case (("FusedBatchNorm" | "FusedBatchNormV2" | "FusedBatchNormV3"), [_, _, _, _]):
            if comes_first and not step.attributes["is_training"]:
                return normalization_terms(*operands, epsilon=step.attributes["epsilon"])
    return None


def _absorb(layer: Step, sole_reader: dict[Slot, Step], reads: Counter[Slot]) -> list[Step]:
    """Makes a layer do the work of the steps that follow it, and returns those steps."""
    affine, ceiling, absorbed = _Affine(layer), None, []
    output = layer.outputs[0]
    while ceiling is None and (step := sole_reader.get(output)):
        is_plain = step.built_in and _has_channels_last(step) and {*step.gates} == {*layer.gates}
        if not is_plain or any(reads[slot] for slot in step.outputs[1:]):
            break
        ceiling = _CEILINGS.get(step.op)
        if ceiling is None and not affine.absorb(step, output):
            break
        absorbed.append(step)
        output = step.outputs[0]
    if absorbed:
        layer.kernel = _fused_kernel(layer, affine, ceiling)
        layer.op, layer.inputs, layer.outputs = f"Fused{layer.op}", layer.inputs[:1], [output]
    return absorbed


def _fused_kernel(layer: Step, affine: _Affine, ceiling: float | None) -> Callable[[Array], Array]:
    weights, dtype = affine.weights, affine.weights.dtype
    adjustments: list[tuple[np.ufunc, Array]] = []
    if (affine.scale != 1).any():
        if weights.size <= _MAX_SCALED_WEIGHTS:
            weights = weights * affine.scale.astype(dtype).reshape(affine.channel_axes)
        else:
            adjustments.append((np.multiply, affine.scale.astype(dtype)))
    if affine.shift.any():
        adjustments.append((np.add, affine.shift.astype(dtype)))
    kernel = layer.kernel
    if layer.op == "Conv2D" and winograd.suits(weights, layer.attributes):
        kernel = winograd.Convolution(kernel, weights, layer.attributes)

    def fused(x: Array) -> Array:
        y = kernel(x, weights)
        for function, vector in adjustments:
            per_channel(function, y, vector, out=y)
        return y if ceiling is None else rectify(y, ceiling, out=y)

    return fused
