"""Decoding and scoring the output of a CTC model, and the edit distance between label sequences."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, count, groupby
from typing import Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.kernels.common import (
    FLOAT32,
    INT64,
    check_indices,
    integers,
    require,
    reserve_objects,
    sparse_rows,
    zeros,
)
from fsio.runtime.kernels.gather import flat_positions

_NEVER = -math.inf


def _sequences(logits: Array, lengths: Array) -> list[Array]:
    steps, batch, classes = logits.shape
    require(lengths.shape == (batch,) and steps and classes, "each sequence needs a length")
    check_indices(lengths, steps + 1, "length")
    return [logits[:length, row] for row, length in enumerate(lengths)]


def _as_sparse(paths: Sequence[Sequence[int]]) -> tuple[Array, Array, Array]:
    return sparse_rows(list(map(len, paths)), np.fromiter(chain.from_iterable(paths), INT64))


def _merged(labels: list[int], merge: bool) -> list[int]:
    return [label for label, _ in groupby(labels)] if merge else labels


@op(
    "CTCGreedyDecoder",
    outputs=["decoded_indices", "decoded_values", "decoded_shape", "log_probability"],
)
def _greedy(
    logits: Array, lengths: Array, *, merge_repeated: bool = False, blank_index: int = -1
) -> list[Array]:
    sequences, blank = _sequences(logits, lengths), range(logits.shape[2])[blank_index]
    best = (_merged(scores.argmax(1).tolist(), merge_repeated) for scores in sequences)
    costs = np.array([-scores.max(1).sum() for scores in sequences], logits.dtype)
    paths = [[label for label in labels if label != blank] for labels in best]
    return [*_as_sparse(paths), costs[:, None]]


@dataclass(eq=False)
class _Prefix:
    """A sequence of labels, with the log probabilities of the paths that spell it."""

    parent: "_Prefix | None" = None
    label: int = -1
    children: dict[int, "_Prefix"] = field(default_factory=dict)
    in_blank: float = _NEVER
    in_label: float = _NEVER
    total: float = _NEVER
    was_in_blank: float = _NEVER
    was_total: float = _NEVER

    def leading_to(self, label: int) -> float:
        """Returns the last step's chance of a path that `label` would lengthen."""
        return self.was_in_blank if label == self.label else self.was_total

    def set(self, in_blank: float, in_label: float) -> None:
        """Sets the chances of ending in a blank and in the last label."""
        self.in_blank, self.in_label = in_blank, in_label
        self.total = float(np.logaddexp(in_blank, in_label))

    def labels(self) -> list[int]:
        """Returns the sequence."""
        labels, prefix = [], self
        while prefix.parent:
            labels.append(prefix.label)
            prefix = prefix.parent
        return labels[::-1]


class _Beam:
    """The best prefixes so far. It prunes in the order that TensorFlow does."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._arrival = count()
        self._heap: list[tuple[float, int, _Prefix]] = []
        self._push(_Prefix(in_blank=0, total=0))

    def best_first(self) -> list[_Prefix]:
        """Returns the prefixes."""
        return [prefix for _, _, prefix in sorted(self._heap, reverse=True)]

    def advance(self, scores: Array) -> None:
        """Takes one step's log probabilities, the blank's last."""
        budgets.check_time()
        prefixes, self._heap, listed = self.best_first(), [], scores.tolist()
        for prefix in prefixes:
            prefix.was_in_blank, prefix.was_total = prefix.in_blank, prefix.total
        for prefix in prefixes:
            in_label = prefix.in_label
            if prefix.parent and prefix.parent.total > _NEVER:
                in_label = np.logaddexp(in_label, prefix.parent.leading_to(prefix.label))
            prefix.set(prefix.was_total + listed[-1], in_label + listed[prefix.label])
            self._push(prefix)
        for prefix in prefixes:
            if prefix.was_total > self._floor():
                promising = np.flatnonzero(scores[:-1] + prefix.was_total > self._floor())
                reserve_objects(8 * len(promising))
                for label in sorted({*promising.tolist(), *prefix.children}):
                    self._lengthen(prefix, label, listed[label])

    def _lengthen(self, prefix: _Prefix, label: int, score: float) -> None:
        child = prefix.children.get(label) or _Prefix(prefix, label)
        if child.total > _NEVER:
            return
        chance = prefix.leading_to(label) + score
        if chance > self._floor():
            prefix.children[label] = child
            child.set(_NEVER, chance)
            self._push(child)
        else:
            child.was_in_blank = child.was_total = _NEVER

    def _floor(self) -> float:
        return self._heap[0][0] if len(self._heap) == self._width else _NEVER

    def _push(self, prefix: _Prefix) -> None:
        heapq.heappush(self._heap, (prefix.total, -next(self._arrival), prefix))
        if len(self._heap) > self._width:
            heapq.heappop(self._heap)[2].set(_NEVER, _NEVER)


@op(
    "CTCBeamSearchDecoder",
    outputs=[
        "decoded_indices*top_paths",
        "decoded_values*top_paths",
        "decoded_shape*top_paths",
        "log_probability",
    ],
)
def _beam_search(
    logits: Array, lengths: Array, *, beam_width: int, top_paths: int, merge_repeated: bool = True
) -> list[Array]:
    require(0 < top_paths <= beam_width, "top_paths must be from 1 to the beam's width")
    reserve_objects(8 * beam_width * len(logits))
    found = []
    for scores in _sequences(logits, lengths):
        beam = _Beam(beam_width)
        for step in scores.astype(np.float64):
            beam.advance(step - np.logaddexp.reduce(step))
        found.append(beam.best_first()[:top_paths])
        require(len(found[-1]) == top_paths, "there are fewer paths than top_paths")
    ranks = [
        _as_sparse([_merged(row[rank].labels(), merge_repeated) for row in found])
        for rank in range(top_paths)
    ]
    chances = np.array([[prefix.total for prefix in row] for row in found], logits.dtype)
    return [*chain.from_iterable(zip(*ranks, strict=True)), chances.reshape(-1, top_paths)]


def _arrivals(chances: Array, may_skip: Array) -> Array:
    """Returns the log chance of reaching each state at each step, before that step's own chance."""
    reached = np.full((len(chances), len(may_skip)), _NEVER)
    reached[:1, :2] = 0
    for step in range(1, len(chances)):
        budgets.check_time()
        before = np.concatenate([[_NEVER, _NEVER], reached[step - 1] + chances[step - 1]])
        skips = np.where(may_skip, before[:-2], _NEVER)
        reached[step] = np.logaddexp(np.logaddexp(before[2:], before[1:-1]), skips)
    return reached


def _alignment_loss(logits: Array, labels: list[int]) -> tuple[float, Array]:
    """Returns one sequence's loss and gradient, by the forward-backward algorithm."""
    logs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    states = np.full(2 * len(labels) + 1, logits.shape[1] - 1)
    states[1::2] = labels
    reserve((len(logs), len(states), 4), logs.dtype)
    chances = logs[:, states]
    ahead = _arrivals(chances, states != np.roll(states, 2))
    behind = _arrivals(chances[::-1, ::-1], states[::-1] != np.roll(states[::-1], 2))[::-1, ::-1]
    through = ahead + chances + behind
    total, gradient = np.logaddexp.reduce(through[0]), np.exp(logs)
    if total > _NEVER:
        np.subtract.at(gradient.T, states, np.exp(through - total).T)
    return -total, gradient


@op("CTCLoss", outputs=["loss", "gradient"])
def _loss(
    logits: Array,
    indices: Array,
    labels: Array,
    lengths: Array,
    *,
    preprocess_collapse_repeated: bool = False,
    ctc_merge_repeated: Literal[True] = True,
    ignore_longer_outputs_than_inputs: bool = False,
) -> list[Array]:
    """The last class is the blank."""
    sequences = _sequences(logits, lengths)
    check_indices(labels, logits.shape[2] - 1, "label")
    losses, gradients = np.zeros(len(sequences), logits.dtype), np.zeros_like(logits)
    for row, scores in enumerate(sequences):
        wanted = _merged(labels[indices[:, 0] == row].tolist(), preprocess_collapse_repeated)
        if len(scores) < len(wanted):
            require(ignore_longer_outputs_than_inputs, "too few steps for labels")
        elif len(scores):
            losses[row], gradients[: len(scores), row] = _alignment_loss(
                scores.astype(np.float64), wanted
            )
    return [losses, gradients]


def _levenshtein(a: Array, b: Array) -> int:
    steps = np.arange(len(b) + 1)
    row = steps
    for item in a[:, None]:
        reached = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (b != item))])
        row = np.minimum.accumulate(reached - steps) + steps  # Insertions run along the row.
    return int(row[-1])


@op("EditDistance")
def _edit_distance(*inputs: Array, normalize: bool = True) -> Array:
    """Compares two sparse tensors, sequence by sequence along their last axes."""
    guess_indices, guesses, guess_shape, truth_indices, truths, truth_shape = inputs
    require(guess_shape.size == truth_shape.size >= 2, "both tensors need one rank, of 2 or more")
    distances = zeros(integers(np.maximum(guess_shape, truth_shape))[:-1], FLOAT32)
    members: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, indices in enumerate([guess_indices, truth_indices]):
        for number, cell in enumerate(flat_positions(indices[:, :-1], distances.shape).tolist()):
            members[cell][side].append(number)
    for cell, (guess, truth) in members.items():
        budgets.reserve_work(len(guess) * len(truth) * 64)
        distance = np.float32(_levenshtein(guesses[guess], truths[truth]))
        distances.flat[cell] = distance / len(truth) if normalize else distance
    return distances
