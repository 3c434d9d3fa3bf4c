"""Optimizer steps. Each rule is written once, on arrays, and serves up to four ops.

`ApplyX` and `ResourceApplyX` update whole variables. `SparseApplyX` and `ResourceSparseApplyX`
take row indices after the gradient, and update those rows alone.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core.registry import op
from fsio.runtime.core.values import VariableCell
from fsio.runtime.kernels.common import check_indices, require, widen

Rule = Callable[..., Sequence[Array]]
"""Takes the variables' values and then the other inputs, and returns the variables' new values."""


def _on_rows(step: Callable[..., Sequence[Array]], state: list[Array], rows: Array) -> list[Array]:
    """Applies `step(values, positions)` to rows. A row that is named twice takes two steps."""
    check_indices(rows, len(state[0]))
    state = [value.copy() for value in state]
    pending = np.arange(len(rows))
    while pending.size:
        _, first = np.unique(rows[pending], return_index=True)
        positions, pending = pending[first], np.delete(pending, first)
        results = step([value[rows[positions]] for value in state], positions)
        for value, result in zip(state, results, strict=True):
            value[rows[positions]] = result
    return state


def _kernel(rule: Rule, variables: int, sparse: bool) -> Callable[..., VariableCell]:
    """Returns a kernel for `rule`, with the signature from which the registry learns its needs."""
    parameters = list(inspect.signature(rule).parameters.values())
    gradient_at = [parameter.name for parameter in parameters].index("grad") - variables
    parameters[:variables] = [p.replace(annotation=VariableCell) for p in parameters[:variables]]

    def update(state: list[Array], inputs: list[Array], **options: bool) -> Sequence[Array]:
        before, (gradient, *after) = inputs[:gradient_at], inputs[gradient_at:]
        rows = after.pop(0) if sparse else None
        shape = state[0].shape if rows is None else (len(rows), *state[0].shape[1:])
        require(all(value.shape == state[0].shape for value in state), "slot shapes differ")
        require(gradient.shape == shape, "the gradient does not have the variable's shape")
        require(not any(scalar.ndim for scalar in before + after), "settings must be scalars")
        if rows is None:
            return rule(*state, *inputs, **options)
        return _on_rows(
            lambda values, at: rule(*values, *before, gradient[at], *after, **options), state, rows
        )

    def kernel(*inputs: VariableCell | Array, **options: bool) -> VariableCell:
        cells = [cell for cell in inputs if isinstance(cell, VariableCell)]
        tensors = [widen(tensor) for tensor in inputs if not isinstance(tensor, VariableCell)]
        require(len(cells) == variables, f"the first {variables} inputs must be variables")
        with ExitStack() as locks:
            for cell in sorted(cells, key=id):  # One order for everyone, so that none deadlocks.
                locks.enter_context(cell.lock)
            results = update([widen(cell.read()) for cell in cells], tensors, **options)
            for cell, result in zip(cells, results, strict=True):
                cell.assign(result.astype(cell.read().dtype, copy=False))
        return cells[0]

    kernel.__dict__["__signature__"] = inspect.Signature(parameters, return_annotation=VariableCell)
    return kernel


def _optimizer(
    name: str, variables: int, *, sparse: bool = True, reference: bool = True
) -> Callable[[Rule], Rule]:
    """Registers a rule's ops. Newer optimizers have none for reference variables."""

    def register(rule: Rule) -> Rule:
        for kind in ("", "Sparse") if sparse else ("",):
            kernel = _kernel(rule, variables, sparse=bool(kind))
            op(f"Resource{kind}Apply{name}", outputs=[], stateful=True, ignore=["use_locking"])(
                kernel
            )
            if reference:
                op(f"{kind}Apply{name}", stateful=True, ignore=["use_locking"])(kernel)
        return rule

    return register


@_optimizer("GradientDescent", 1, sparse=False)
def _gradient_descent(var: Array, rate: Array, grad: Array) -> list[Array]:
    return [var - rate * grad]


@_optimizer("Momentum", 2)
def _momentum(
    var: Array, total: Array, rate: Array, grad: Array, decay: Array, *, use_nesterov: bool = False
) -> list[Array]:
    total = total * decay + grad
    return [var - rate * (grad + total * decay if use_nesterov else total), total]


@_optimizer("KerasMomentum", 2, reference=False)
def _keras_momentum(
    var: Array, speed: Array, rate: Array, grad: Array, decay: Array, *, use_nesterov: bool = False
) -> list[Array]:
    speed = speed * decay - rate * grad
    return [var + (speed * decay - rate * grad if use_nesterov else speed), speed]


@_optimizer("AdagradV2", 2)
def _adagrad(
    var: Array, total: Array, rate: Array, epsilon: Array, grad: Array, *, update_slots: bool = True
) -> Sequence[Array]:
    total = total + grad * grad if update_slots else total
    return [var - rate * grad / (np.sqrt(total) + epsilon), total]


@_optimizer("Adagrad", 2)
def _plain_adagrad(
    var: Array, total: Array, rate: Array, grad: Array, *, update_slots: bool = True
) -> Sequence[Array]:
    return _adagrad(var, total, rate, np.zeros_like(rate), grad, update_slots=update_slots)


@_optimizer("Adadelta", 3)
def _adadelta(
    var: Array, squares: Array, steps: Array, rate: Array, rho: Array, epsilon: Array, grad: Array
) -> list[Array]:
    squares = squares * rho + grad * grad * (1 - rho)
    step = np.sqrt(steps + epsilon) / np.sqrt(squares + epsilon) * grad
    return [var - rate * step, squares, steps * rho + step * step * (1 - rho)]


def _moved(average: Array, value: Array, decay: Array) -> Array:
    return average + (value - average) * (1 - decay)


@_optimizer("RMSProp", 3)
def _rms_prop(
    var: Array,
    squares: Array,
    speed: Array,
    rate: Array,
    rho: Array,
    momentum: Array,
    epsilon: Array,
    grad: Array,
) -> list[Array]:
    squares = _moved(squares, grad * grad, rho)
    speed = speed * momentum + rate * grad / np.sqrt(squares + epsilon)
    return [var - speed, squares, speed]


@_optimizer("CenteredRMSProp", 4)
def _centered_rms_prop(
    var: Array,
    mean: Array,
    squares: Array,
    speed: Array,
    rate: Array,
    rho: Array,
    momentum: Array,
    epsilon: Array,
    grad: Array,
) -> list[Array]:
    mean, squares = _moved(mean, grad, rho), _moved(squares, grad * grad, rho)
    speed = speed * momentum + rate * grad / np.sqrt(squares - mean * mean + epsilon)
    return [var - speed, mean, squares, speed]


@_optimizer("Adam", 3, sparse=False)
def _adam(
    var: Array,
    m: Array,
    v: Array,
    beta1_power: Array,
    beta2_power: Array,
    rate: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    grad: Array,
    *,
    use_nesterov: bool = False,
) -> list[Array]:
    m, v = _moved(m, grad, beta1), _moved(v, grad * grad, beta2)
    step = rate * np.sqrt(1 - beta2_power) / (1 - beta1_power)
    direction = _moved(m, grad, beta1) if use_nesterov else m
    return [var - step * direction / (np.sqrt(v) + epsilon), m, v]


@_optimizer("AdamWithAmsgrad", 4, sparse=False, reference=False)
def _amsgrad(
    var: Array,
    m: Array,
    v: Array,
    peak: Array,
    beta1_power: Array,
    beta2_power: Array,
    rate: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    grad: Array,
) -> list[Array]:
    m, v = _moved(m, grad, beta1), _moved(v, grad * grad, beta2)
    peak = np.maximum(peak, v)
    step = rate * np.sqrt(1 - beta2_power) / (1 - beta1_power)
    return [var - step * m / (np.sqrt(peak) + epsilon), m, v, peak]


@_optimizer("AdaMax", 3, sparse=False)
def _adamax(
    var: Array,
    m: Array,
    v: Array,
    beta1_power: Array,
    rate: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    grad: Array,
) -> list[Array]:
    m, v = _moved(m, grad, beta1), np.maximum(beta2 * v, np.abs(grad))
    return [var - rate / (1 - beta1_power) * m / (v + epsilon), m, v]


@_optimizer("FtrlV2", 3)
def _ftrl(
    var: Array,
    total: Array,
    linear: Array,
    grad: Array,
    rate: Array,
    l1: Array,
    l2: Array,
    shrinkage: Array,
    power: Array,
    *,
    multiply_linear_by_lr: bool = False,
) -> Sequence[Array]:
    unit = rate if multiply_linear_by_lr else 1
    new_total = total + grad * grad
    change = (new_total**-power - total**-power) / rate
    linear = linear + (grad + 2 * shrinkage * var - change * var) * unit
    quadratic = (new_total**-power / rate + 2 * l2) * unit
    return [(np.clip(linear, -l1 * unit, l1 * unit) - linear) / quadratic, new_total, linear]


@_optimizer("Ftrl", 3)
def _plain_ftrl(
    var: Array,
    total: Array,
    linear: Array,
    grad: Array,
    rate: Array,
    l1: Array,
    l2: Array,
    power: Array,
    *,
    multiply_linear_by_lr: bool = False,
) -> Sequence[Array]:
    settings = (rate, l1, l2, np.zeros_like(l2), power)
    return _ftrl(var, total, linear, grad, *settings, multiply_linear_by_lr=multiply_linear_by_lr)


@_optimizer("ProximalGradientDescent", 1)
def _proximal(var: Array, rate: Array, l1: Array, l2: Array, grad: Array) -> Sequence[Array]:
    var = var - rate * grad
    return [np.sign(var) * np.maximum(np.abs(var) - rate * l1, 0) / (1 + rate * l2)]


@_optimizer("ProximalAdagrad", 2)
def _proximal_adagrad(
    var: Array, total: Array, rate: Array, l1: Array, l2: Array, grad: Array
) -> list[Array]:
    total = total + grad * grad
    return [*_proximal(var, rate / np.sqrt(total), l1, l2, grad), total]
