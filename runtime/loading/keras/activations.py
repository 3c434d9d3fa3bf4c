"""Activations, spelled as the ops that the planner knows how to merge."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fsio.runtime.loading.keras import functions as f
from fsio.runtime.loading.keras.shapes import axes_of
from fsio.runtime.loading.keras.symbols import FUNCTIONS, Symbol

_OPS = ("Relu6", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh")


def relu(x: Symbol, slope: float = 0.0, ceiling: Any = None, threshold: float = 0.0) -> Any:
    if slope and ceiling is None and not threshold:
        return x.op("LeakyRelu", alpha=slope)
    if threshold:
        y = f.clip(f.where(x > threshold, x, 0), None, ceiling)
    else:
        y = x.op("Relu6") if ceiling == 6 else f.clip(x.op("Relu"), None, ceiling)
    return y - slope * (threshold - x).op("Relu") if slope else y


def elu(x: Symbol, alpha: float = 1.0) -> Symbol:
    y = x.op("Elu")
    return y if alpha == 1 else f.where(x > 0, y, alpha * y)


def softmax(x: Symbol, axis: Any = -1, op: str = "Softmax") -> Any:
    axes = axes_of(axis, x.ndim)
    if len(axes) == 1:
        return f.moveaxis(f.moveaxis(x, axes, -1).op(op), -1, axes)
    logarithm = x - f.logsumexp(x, axes, True)
    return logarithm.op("Exp") if op == "Softmax" else logarithm


def _gelu(x: Symbol, approximate: bool = False) -> Any:
    if approximate:
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).op("Tanh"))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).op("Erf"))


def _glu(x: Symbol, axis: int = -1) -> Any:
    values, gates = f.split(x, 2, axis)
    return values * gates.op("Sigmoid")


def _sparsemax(x: Symbol) -> Symbol:
    ranked = x.graph.op("TopKV2", x, x.size(-1), index_type=np.dtype("int32"))
    counts = x.op("OnesLike").op("Cumsum", -1)
    level = f.reduction("Max", (ranked.op("Cumsum", -1) - 1) / counts, -1, True)
    return Symbol.op(x - level, "Relu")


def _op(name: str) -> Callable[[Symbol], Symbol]:
    return lambda x: f.floating(x).op(name)


ACTIVATIONS: dict[str, Any] = {
    "celu": lambda x, alpha=1.0: alpha * (x / alpha).op("Elu"),
    "elu": elu,
    "exponential": _op("Exp"),
    "gelu": _gelu,
    "glu": _glu,
    "hard_shrink": lambda x, threshold=0.5: f.where(abs(x) > threshold, x, 0),
    "hard_sigmoid": lambda x: (x + 3).op("Relu6") * (1 / 6),
    "hard_tanh": lambda x: f.clip(x, -1, 1),
    "hard_silu": lambda x: x * ACTIVATIONS["hard_sigmoid"](x),
    "silu": lambda x: x * x.op("Sigmoid"),
    "leaky_relu": lambda x, negative_slope=0.2: relu(x, negative_slope),
    "linear": lambda x: x,
    "log_sigmoid": lambda x: -(-x).op("Softplus"),
    "log_softmax": lambda x, axis=-1: softmax(x, axis, "LogSoftmax"),
    "mish": lambda x: x * x.op("Softplus").op("Tanh"),
    "relu": lambda x: x.op("Relu"),
    "soft_shrink": lambda x, threshold=0.5: x - f.clip(x, -threshold, threshold),
    "softmax": lambda x, axis=-1: softmax(x, axis),
    "sparse_plus": lambda x: f.where(x < 1, (x + 1).op("Relu").op("Square") / 4, x),
    "sparse_sigmoid": lambda x: f.clip((x + 1) / 2, 0, 1),
    "sparsemax": _sparsemax,
    "squareplus": lambda x, b=4: (x + (x * x + b).op("Sqrt")) / 2,
    "tanh_shrink": lambda x: x - x.op("Tanh"),
}
ACTIVATIONS |= {"swish": ACTIVATIONS["silu"], "hard_swish": ACTIVATIONS["hard_silu"]}
ACTIVATIONS |= {f"{name}_v2": ACTIVATIONS[name] for name in ("softmax", "log_softmax")}
ACTIVATIONS |= {op.lower(): _op(op) for op in _OPS}
FUNCTIONS.update(ACTIVATIONS)
FUNCTIONS["tf.softmax"] = lambda x, axis=None: softmax(x, -1 if axis is None else axis)
FUNCTIONS["tf.log_softmax"] = lambda x, axis=None: softmax(
    x, -1 if axis is None else axis, "LogSoftmax"
)
FUNCTIONS["tf.leaky_relu"] = lambda x, alpha=0.2: relu(x, alpha)

BEFORE_KERAS_3: dict[str, Callable[..., Any]] = {
    "hard_sigmoid": lambda x: f.clip(x * 0.2 + 0.5, 0, 1),
}
