"""Attention layers."""

import math
from functools import partial, reduce
from typing import Any, Literal

from fsio.runtime.loading.keras import activations
from fsio.runtime.loading.keras import functions as f
from fsio.runtime.loading.keras.config import leaves
from fsio.runtime.loading.keras.layers.core import hidden, project
from fsio.runtime.loading.keras.shapes import axes_of
from fsio.runtime.loading.keras.symbols import BOOL, Symbol
from fsio.runtime.loading.keras.table import Site, Sizes, layer

_HOW = r"(query|key|value)_shape|flash_attention|softmax_robust_masking"


def _distances(query: Symbol, value: Symbol, axis: int = 1) -> Any:
    """Returns how many steps each query comes after each value."""
    rows, columns = (x.graph.op("Range", 0, x.size(axis), 1) for x in (query, value))
    return f.expand_dims(f.expand_dims(rows, 1) - columns, 0)


def _all_of(masks: list[Symbol]) -> Symbol | None:
    return reduce(partial(f.binary, "LogicalAnd"), masks).astype(BOOL) if masks else None


def _projected(
    at: Site, name: str, x: Symbol, sizes: list[int], use_bias: bool, taken: int = 1
) -> Symbol:
    """Maps the last `taken` axes to `sizes`."""
    holder, front, width = f"{name}_dense", x.sizes()[:-taken], math.prod(sizes)
    kernel = f.reshape(at.weight("kernel", [*x.shape[-taken:], *sizes], holder=holder), [-1, width])
    bias = f.reshape(at.weight("bias", sizes, holder=holder), [width]) if use_bias else None
    return f.reshape(project(f.reshape(x, [-1, kernel.size(0)]), kernel, bias), [*front, *sizes])


@layer("MultiHeadAttention GroupedQueryAttention", ignore=_HOW)
def _multi_head_attention(
    at: Site,
    query: Symbol,
    value: Symbol,
    key: Symbol | None = None,
    attention_mask: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    query_mask: Symbol | None = None,
    value_mask: Symbol | None = None,
    key_mask: Symbol | None = None,
    *,
    num_heads: int = 0,
    key_dim: int = 0,
    value_dim: int | None = None,
    head_dim: int = 0,
    num_query_heads: int = 0,
    num_key_value_heads: int = 0,
    use_bias: bool = True,
    use_gate: bool = False,
    output_shape: Sizes | None = None,
    attention_axes: Sizes | None = None,
    sliding_window: int | None = None,
    dropout: float = 0.0,
) -> Any:
    masks = [] if attention_mask is None else [at.graph.tensor(attention_mask)]
    takes_masks = at.era.version >= (3, 8) and at.layer.kind == "MultiHeadAttention"
    query_mask = query.mask if takes_masks or query_mask is None else query_mask
    for x, mask, axis in (query, query_mask, -1), (value, value_mask, -2), (key, key_mask, -2):
        mask = x.mask if mask is None and x is not None else mask
        if mask is not None and (at.era.version >= (2, 10)):
            masks.append(f.expand_dims(mask, axis))
    if use_causal_mask:
        masks.append(_distances(query, value) >= 0)
    if sliding_window is not None:
        masks.append(abs(_distances(query, value)) < sliding_window)

    heads, width = num_heads or num_query_heads, key_dim or head_dim
    shared, value_width = num_key_value_heads or heads, value_dim or width
    queries = _projected(at, "query", query, [heads, width], use_bias) * (1 / math.sqrt(width))
    keys = _projected(at, "key", value if key is None else key, [shared, width], use_bias)
    gate = _projected(at, "gate", query, [heads, value_width], use_bias) if use_gate else None
    values = _projected(at, "value", value, [shared, value_width], use_bias)
    if shared != heads:
        keys, values = (f.repeat(x, heads // shared, -2) for x in (keys, values))

    every = list(range(1, query.ndim - 1))
    axes = axes_of(every if attention_axes is None else attention_axes, query.ndim)
    target, others = f.letters(queries.ndim), f.letters(queries.ndim, queries.ndim)
    source = "".join((others if axis in axes else target)[axis] for axis in range(queries.ndim))
    product = "".join(letter for axis, letter in enumerate(target[:-1]) if axis not in axes)
    product += "".join(term[axis] for term in (target, source) for axis in axes)
    scores = f.einsum(f"{target},{source}->{product}", queries, keys)
    if (mask := _all_of(masks)) is not None:
        while mask.ndim < scores.ndim:
            mask = mask.op("ExpandDims", max(-2 * len(axes) - 1, -mask.ndim - 1))
        scores = hidden(at, scores, mask)
    scores = activations.softmax(scores, list(range(-len(axes), 0)))
    is_spelled_out = dropout or return_attention_scores or queries.ndim != 4
    if mask is not None and at.era.has_softmax_zeroed and is_spelled_out:
        scores = f.where(mask, scores, 0)

    y = f.einsum(f"{product},{source}->{target}", scores, values)
    y = y if gate is None else y * gate.op("Sigmoid")
    y = _projected(at, "output", y, leaves(output_shape or query.shape[-1]), use_bias, taken=2)
    y = y.masked(query_mask)
    for x in (query, value, key) if takes_masks else ():
        if x is not None:
            x.mask = None  # Layers that run later find it gone, as they do in Keras.
    return [y, scores] if return_attention_scores else y


@layer("Attention AdditiveAttention")
def _attention(
    at: Site,
    inputs: Any,
    mask: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    *,
    use_scale: bool = False,
    score_mode: Literal["dot", "concat"] = "dot",
    causal: bool = False,
) -> Any:
    if not isinstance(inputs, list):
        raise NotImplementedError("one input, which makes it a custom layer")
    query, value, key = inputs if len(inputs) == 3 else (*inputs, inputs[1])
    is_given = any(each is not None for each in leaves(mask))
    query_mask, value_mask = mask[:2] if is_given else (query.mask, value.mask)
    is_additive = at.layer.kind == "AdditiveAttention"
    scale = at.weight("scale", value.shape[-1:] if is_additive else []) if use_scale else 1
    if is_additive or score_mode == "concat":
        pairs = f.expand_dims(query, -2) + f.expand_dims(key, -3)
        terms = scale * pairs.op("Tanh") if is_additive else (scale * pairs).op("Tanh")
        scores = f.reduction("Sum", terms, -1)
        scores = scores if is_additive else scores * at.weight("concat_score_weight", [])
    else:
        scores = f.matmul(query, key, transpose_b=True) * scale
    masks = [] if value_mask is None else [f.expand_dims(value_mask, -2)]
    if causal or use_causal_mask:
        masks.append(_distances(query, key, -2) >= 0)
    mask = _all_of(masks)
    scores = (scores if mask is None else hidden(at, scores, mask)).op("Softmax")
    if mask is not None and at.era.version >= (3, 16):
        scores = f.where(mask, scores, 0)
    y = f.matmul(scores, value)
    if query_mask is not None:
        y = f.where(f.expand_dims(query_mask, -1), y, 0).masked(query_mask)
    return [y, scores] if return_attention_scores else y
