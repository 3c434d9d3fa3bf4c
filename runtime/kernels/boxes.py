"""Non-maximum suppression: choosing the best of boxes that overlap."""

from collections.abc import Callable, Iterator

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets
from fsio.runtime.core.registry import op
from fsio.runtime.kernels.common import FLOAT32, require, widen, with_attributes_of, zeros

Overlap = Callable[[Array, Array], Array]
"""Gives the matrix of overlaps between candidates and better boxes, all by their indices."""

_WORK_PER_COMPARISON = 256
_BLOCK = 128
_ANY_SCORE = np.array(-np.inf, np.float32)


def _intersection_over_union(boxes: Array) -> Overlap:
    def measured(indices: Array) -> tuple[Array, Array, Array]:
        corners = widen(boxes[indices]).T.copy()
        low, high = np.minimum(corners[:2], corners[2:]), np.maximum(corners[:2], corners[2:])
        return low, high, (high - low).prod(0)

    def overlap(candidates: Array, better: Array) -> Array:
        (low, high, areas), (their_low, their_high, their_areas) = map(
            measured, (candidates, better)
        )
        sides = np.minimum(high[:, :, None], their_high[:, None])
        sides -= np.maximum(low[:, :, None], their_low[:, None])
        shared = np.multiply(*sides.clip(0, np.inf, out=sides))
        return np.fmax(shared / (areas[:, None] + their_areas - shared), 0)  # Not NaN for no area.

    return overlap


def _suppress(
    overlap: Overlap, scores: Array, limit: int, threshold: float, least: float, sigma: float = 0
) -> tuple[Array, Array]:
    """Returns the chosen boxes' indices and scores, best first.

    With a positive `sigma`, overlap lowers a score by a Gaussian factor instead of ending it.
    """
    require(limit >= 0, "the number of boxes to keep must not be negative")
    candidates = np.flatnonzero(widen(scores) > least)
    budgets.reserve_work(min(limit, len(candidates)) * len(candidates) * _WORK_PER_COMPARISON)
    if sigma > 0:
        return _choose_softly(overlap, scores, candidates, limit, least, sigma)
    chosen = candidates[:0]
    for block in _best_first(candidates, widen(scores)):
        chosen = np.concatenate([chosen, _survivors(overlap, block, chosen, threshold)])
        if len(chosen) >= limit:
            break
    return chosen[:limit].astype(np.int32), scores[chosen[:limit]]


def _best_first(candidates: Array, scores: Array) -> Iterator[Array]:
    """Yields candidates a block at a time. The first few often do, so it sorts as it goes."""
    keys, count = -scores[candidates], 4 * _BLOCK
    while keys.size:
        is_next = keys <= (np.partition(keys, count)[count] if len(keys) > count else np.inf)
        ranked = candidates[is_next][keys[is_next].argsort(kind="stable")]
        for start in range(0, len(ranked), _BLOCK):
            budgets.check_time()
            yield ranked[start : start + _BLOCK]
        candidates, keys, count = candidates[~is_next], keys[~is_next], 4 * count


def _survivors(overlap: Overlap, block: Array, chosen: Array, threshold: float) -> Array:
    """Returns the boxes, given best first, that clash with no better box that is kept."""
    if chosen.size:
        block = block[~(overlap(block, chosen) > threshold).any(1)]
    if len(block) < 2:
        return block
    clashes = (overlap(block, block) > threshold) & np.tri(len(block), k=-1, dtype=bool)
    alive = np.ones(len(block), bool)
    for box in np.flatnonzero(clashes.any(0)).tolist():
        if alive[box]:
            alive[clashes[:, box]] = False
    return block[alive]


def _choose_softly(
    overlap: Overlap, scores: Array, remaining: Array, limit: int, least: float, sigma: float
) -> tuple[Array, Array]:
    current = widen(scores)[remaining]
    chosen: list[int] = []
    chosen_scores: list[float] = []
    while len(chosen) < limit and remaining.size:
        best = current.argmax()
        chosen.append(remaining[best])
        chosen_scores.append(current[best])
        overlaps = overlap(remaining, remaining[best, None])[:, 0]
        current = current * np.exp(-0.5 / sigma * overlaps * overlaps)
        kept = current > least
        kept[best] = False
        remaining, current = remaining[kept], current[kept]
    return np.array(chosen, np.int32), np.array(chosen_scores, scores.dtype)


def _padded(x: Array, length: int) -> Array:
    result = zeros((length, *x.shape[1:]), x.dtype)
    result[: len(x)] = x
    return result


@op("NonMaxSuppressionV5", outputs=["selected_indices", "selected_scores", "valid_outputs"])
def _soft_suppression(
    boxes: Array,
    scores: Array,
    limit: Array,
    threshold: Array,
    least: Array,
    sigma: Array,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Array]:
    require(0 <= threshold <= 1 and sigma >= 0, "the threshold or sigma is out of range")
    require(scores.ndim == 1 and boxes.shape == (len(scores), 4), "each score needs one box")
    overlap = _intersection_over_union(boxes)
    found = _suppress(overlap, scores, limit.item(), threshold.item(), least.item(), sigma.item())
    length = limit.item() if pad_to_max_output_size else len(found[0])
    return [*(_padded(part, length) for part in found), np.array(len(found[0]), np.int32)]


@op("NonMaxSuppressionV4", outputs=["selected_indices", "valid_outputs"], ignore=["T_threshold"])
@with_attributes_of(_soft_suppression)
def _counted_suppression(*inputs: Array, **attributes: bool) -> list[Array]:
    boxes, scores, limit, threshold, least = inputs
    return _soft_suppression(boxes, scores, limit, threshold, least, np.array(0), **attributes)[::2]


@op("NonMaxSuppressionV2", "NonMaxSuppressionV3", ignore=["T_threshold"])
def _suppression(
    boxes: Array, scores: Array, limit: Array, threshold: Array, least: Array = _ANY_SCORE
) -> Array:
    return _counted_suppression(boxes, scores, limit, threshold, least)[0]


@op("NonMaxSuppression")
def _fixed_suppression(
    boxes: Array, scores: Array, limit: Array, *, iou_threshold: float = 0.5
) -> Array:
    return _suppression(boxes, scores, limit, np.array(iou_threshold, np.float32))


@op("NonMaxSuppressionWithOverlaps")
def _suppression_by_overlaps(
    overlaps: Array, scores: Array, limit: Array, threshold: Array, least: Array
) -> Array:
    require(overlaps.shape == scores.shape * 2, "overlaps must have a row and column per score")
    limits = (limit.item(), threshold.item(), least.item())
    return _suppress(lambda rows, columns: overlaps[np.ix_(rows, columns)], scores, *limits)[0]


def _detections(
    boxes: Array, scores: Array, per_class: int, limit: int, threshold: float, least: float
) -> Array:
    """Returns rows of corners, score and class. All classes go together, to stop at `limit`."""
    (count, classes), by_class = scores.shape, scores.T.ravel()
    corners = boxes.swapaxes(0, 1).reshape(-1, 4)
    any_overlap = _intersection_over_union(corners)

    def overlap(candidates: Array, better: Array) -> Array:
        amounts = any_overlap(candidates % len(corners), better % len(corners))
        return np.where(candidates[:, None] // count == better // count, amounts, -np.inf)

    chosen, taken = np.empty(0, np.int64), np.zeros(classes, np.int64)
    for block in _best_first(np.flatnonzero(by_class > least), by_class):
        if (block := block[taken[block // count] < per_class]).size:
            block = _survivors(overlap, block, chosen, threshold)
        if block.size:
            labels = block // count
            ahead = np.tril(labels[:, None] == labels, -1).sum(1)
            chosen = np.concatenate([chosen, block[taken[labels] + ahead < per_class]])[:limit]
            taken = np.bincount(chosen // count, minlength=classes)
        if len(chosen) == limit:
            break
    return np.column_stack([corners[chosen % len(corners)], by_class[chosen], chosen // count])


@op(
    "CombinedNonMaxSuppression",
    outputs=["nmsed_boxes", "nmsed_scores", "nmsed_classes", "valid_detections"],
)
def _suppression_by_class(
    boxes: Array,
    scores: Array,
    per_class: Array,
    total: Array,
    threshold: Array,
    least: Array,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> list[Array]:
    """Suppresses within each class, and then keeps each image's best across the classes."""
    batch, count, classes = scores.shape
    require(per_class > 0 and total > 0, "the numbers of boxes to keep must be positive")
    length = min(total.item(), per_class.item() * classes) if pad_per_class else total.item()
    require(boxes.shape in [(batch, count, n, 4) for n in (1, classes)], "each score needs a box")
    limits = (per_class.item(), length, threshold.item(), least.item())
    results, counts = zeros((batch, length, 6), FLOAT32), np.zeros(batch, np.int32)
    for image in range(batch):
        rows = _detections(boxes[image], scores[image], *limits)
        results[image, : len(rows)], counts[image] = rows, len(rows)
    corners = results[..., :4].clip(0, 1) if clip_boxes else results[..., :4]
    return [corners, results[..., 4], results[..., 5], counts]
