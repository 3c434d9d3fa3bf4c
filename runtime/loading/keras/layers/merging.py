"""Layers that make one tensor of several, and one mask of theirs."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal

from fsio.runtime.loading.keras import functions as f
from fsio.runtime.loading.keras.shapes import axes_of
from fsio.runtime.loading.keras.symbols import BOOL, Symbol
from fsio.runtime.loading.keras.table import Site, Sizes, layer

_OPS = {"Add": "AddV2", "Average": "AddV2", "Subtract": "Sub", "Multiply": "Mul"}
_OPS |= {"Maximum": "Maximum", "Minimum": "Minimum"}
_MODES = {"sum": "Add", "ave": "Average", "mul": "Multiply", "max": "Maximum"}
_OF_SHAPES = r"output_(shape|mask)(_type)?|mode_type|arguments"


def _masks(at: Site, xs: list[Symbol]) -> list[Symbol]:
    """At first, Keras 3 did not look for masks in a list."""
    return [x.mask for x in xs if x.mask is not None and not at.era.is_early_3]


@layer(" ".join(_OPS))
def _elementwise(at: Site, xs: list[Symbol]) -> Symbol:
    return _combined(at, xs, at.layer.kind)


def _combined(at: Site, xs: list[Symbol], kind: str) -> Symbol:
    masks, rank, is_new = _masks(at, xs), max(x.ndim for x in xs), at.era.major > 2
    is_all_masked = len(masks) == len(xs)
    merge: Callable[[Symbol, Symbol], Symbol] = partial(f.binary, _OPS[kind])
    parts = [f.expand_dims(x, list(range(1, 1 + rank - x.ndim))) for x in xs]
    if is_new and masks and kind == "Multiply":
        parts = [x if x.mask is None else f.where(f.expand_dims(x.mask, -1), x, 1) for x in parts]
    elif is_new and masks and kind in ("Maximum", "Minimum"):
        merge = partial(_of_unmasked, merge)
    y = reduce(merge, parts)
    y = y / len(xs) if kind == "Average" else y
    if not masks or (is_new and not is_all_masked):
        return y.masked(None)
    mask = reduce(partial(f.binary, "LogicalOr" if is_new else "LogicalAnd"), masks)
    if is_new and kind == "Multiply":
        y = f.where(f.expand_dims(mask, -1), y, 0)
    return y.masked(mask)


def _of_unmasked(merge: Callable[[Symbol, Symbol], Symbol], x: Symbol, y: Symbol) -> Symbol:
    right = y if y.mask is None else f.where(f.expand_dims(y.mask, -1), y, x)
    left = x if x.mask is None else f.where(f.expand_dims(x.mask, -1), x, right)
    is_masked = x.mask is not None and y.mask is not None
    return merge(left, right).masked(f.binary("LogicalOr", x.mask, y.mask) if is_masked else None)


@layer("Concatenate")
def _concatenate(at: Site, xs: list[Symbol], *, axis: int = -1) -> Symbol:
    y = f.concatenate(xs, axis)
    if not _masks(at, xs):
        return y
    masks = []
    for x in xs:
        mask = f.reduction("Max", x.op("OnesLike"), -1).astype(BOOL) if x.mask is None else x.mask
        masks.append(f.expand_dims(mask, -1) if mask.ndim < x.ndim else mask)
    return y.masked(
        f.reduction("Any" if at.era.major > 2 else "All", f.concatenate(masks, axis), -1)
    )


@layer("Dot")
def _dot(at: Site, xs: list[Symbol], *, axes: Sizes, normalize: bool = False) -> Symbol:
    x, y = xs
    pair = axes if isinstance(axes, list) else [axes, axes]
    [own], [other] = axes_of(pair[0], x.ndim), axes_of(pair[1], y.ndim)
    if normalize:
        x, y = f.l2_normalize(x, own), f.l2_normalize(y, other)
    left, right = f.letters(x.ndim), "a" + f.letters(y.ndim - 1, x.ndim)
    right = right.replace(right[other], left[own])
    kept = (left + right[1:]).replace(left[own], "")
    product = f.einsum(f"{left},{right}->{kept}", x, y)
    return f.expand_dims(product, 1) if product.ndim == 1 else product


@layer("Merge", ignore=_OF_SHAPES)
def _merge(
    at: Site,
    xs: list[Symbol],
    *,
    mode: Literal["sum", "ave", "mul", "max", "concat", "dot", "cos"],
    concat_axis: int = -1,
    dot_axes: Any = -1,
) -> Symbol:
    """Keras 1's layer for all of these."""
    if mode == "concat":
        return _concatenate(at, xs, axis=concat_axis)
    if mode in _MODES:
        return _combined(at, xs, _MODES[mode])
    if mode == "cos" and xs[0].ndim > 2:
        raise NotImplementedError("mode='cos' on sequences")
    product = _dot(at, xs, axes=dot_axes, normalize=mode == "cos")
    return f.expand_dims(product, 1) if mode == "cos" else product
