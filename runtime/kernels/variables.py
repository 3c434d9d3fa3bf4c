"""Resource and reference variables. An op on a reference variable also gives it back."""

from collections.abc import Callable
from functools import wraps
from inspect import signature

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.errors import InvalidArgumentError, OutOfRangeError
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import like
from fsio.runtime.core.values import VariableCell, fits
from fsio.runtime.kernels.common import INT32, DType, require
from fsio.runtime.kernels.gather import (
    BadIndices,
    gather,
    gather_nd,
    gathered,
    gathered_nd,
    scatter_nd,
)
from fsio.runtime.kernels.slices import strided_update

Update = Callable[..., Array]
"""Takes a variable's value and the op's other inputs, and returns the variable's next value."""


@op("VarHandleOp", resource=True, ignore=["allowed_devices", "debug_name"])
@op("VariableV2", resource=True)
def _variable(*, dtype: DType, shape: Shape | None) -> VariableCell:
    return VariableCell(dtype=dtype, shape=shape)


@op("Variable", resource=True)
def _first_generation_variable(*, dtype: DType, shape: Shape | None) -> VariableCell:
    """Here a scalar's shape also stands for an unknown one."""
    return VariableCell(dtype=dtype, shape=shape or None)


@op("TemporaryVariable", stateful=True, ignore=["var_name"])
def _temporary(*, dtype: DType, shape: Shape | None) -> VariableCell:
    """Unlike other variables, it is made anew in each run."""
    return VariableCell(dtype=dtype, shape=shape)


@op("DestroyTemporaryVariable", stateful=True, ignore=["var_name"])
@op("ReadVariableOp", stateful=True, ignore=["dtype"], reads_variable=True, sizes=like(0))
def _read(variable: VariableCell) -> Array:
    return variable.read()


@op("VarIsInitializedOp", stateful=True)
@op("IsVariableInitialized", stateful=True, ignore=["dtype"])
def _is_initialized(variable: VariableCell) -> Array:
    return np.array(variable.value is not None)


@op("VariableShape", stateful=True, reads_variable=True, sizes=lambda x, **_: [len(x.shape)])
def _shape(variable: VariableCell, *, out_type: DType = INT32) -> Array:
    return np.array(variable.read().shape, out_type)


@op("DisableCopyOnRead", outputs=[], sized_by_data=False)
def _tune_storage(variable: VariableCell) -> None:
    """Reading never copies here."""


@op(
    "ResourceGather",
    stateful=True,
    ignore=["dtype", "validate_indices"],
    reads_variable=True,
    sizes=gathered,
)
def _gather(variable: VariableCell, indices: Array, *, batch_dims: int = 0) -> Array:
    batch_dims += indices.ndim if batch_dims < 0 else 0
    return gather(variable.read(), indices, batch_dims, batch_dims)


@op("ResourceGatherNd", stateful=True, ignore=["dtype"], reads_variable=True, sizes=gathered_nd)
def _gather_nd(
    variable: VariableCell, indices: Array, *, bad_indices_policy: BadIndices = ""
) -> Array:
    return gather_nd(variable.read(), indices, bad_indices_policy=bad_indices_policy)


def check_assignment(variable: VariableCell, value: Array, shape: Shape | None) -> None:
    """Refuses a value that does not have the variable's type, or does not fit `shape`."""
    if variable.dtype is not None and value.dtype != variable.dtype:
        raise InvalidArgumentError(
            f"variable {variable.name!r} has type {variable.dtype}, not {value.dtype}"
        )
    if not fits(value.shape, shape):
        raise InvalidArgumentError(
            f"variable {variable.name!r} has shape {shape}, not {value.shape}"
        )


@op("Assign", stateful=True, ignore=["use_locking"], scratch=0)
def _assign(variable: VariableCell, value: Array, *, validate_shape: bool = True) -> VariableCell:
    with variable.lock:
        shape = variable.shape if variable.value is None else variable.value.shape
        check_assignment(variable, value, shape if validate_shape else None)
        variable.assign(value)
    return variable


@op("AssignVariableOp", outputs=[], stateful=True, ignore=["dtype"], scratch=0)
def _assign_resource(variable: VariableCell, value: Array, *, validate_shape: bool = False) -> None:
    _assign(variable, value, validate_shape=validate_shape)


@op("CountUpTo", stateful=True)
@op("ResourceCountUpTo", stateful=True)
def _count_up_to(variable: VariableCell, *, limit: int) -> Array:
    with variable.lock:
        count = variable.read()
        if count >= limit:
            raise OutOfRangeError(f"the count has reached its limit of {limit}")
        variable.assign(count + 1)
    return count


def _register(update: Update, on_reference: str, on_resource: str) -> None:
    """Makes an update the kernel of one op for each kind of variable."""

    @wraps(update)
    def kernel(variable: VariableCell, *inputs: Array, **attributes: object) -> VariableCell:
        with variable.lock:
            current = variable.read()
            variable.assign(np.asarray(update(current, *inputs, **attributes), current.dtype))
        return variable

    first, *others = signature(update).parameters.values()
    kernel.__dict__["__signature__"] = signature(kernel, follow_wrapped=False).replace(
        parameters=[first.replace(annotation=VariableCell), *others], return_annotation=VariableCell
    )
    kernel.__module__ = __name__
    ignore = ["use_locking", "dtype", "Index"]
    op(on_reference, stateful=True, ignore=ignore, scratch=16)(kernel)
    op(on_resource, outputs=[], stateful=True, ignore=ignore, scratch=16)(kernel)


def _whole(combine: np.ufunc) -> Update:
    def update(current: Array, value: Array) -> Array:
        require(current.shape == value.shape, "the update must have the variable's shape")
        return np.asarray(combine(current, value))

    return update


def _rows(combine: np.ufunc | None) -> Update:
    def update(current: Array, indices: Array, values: Array) -> Array:
        if not values.ndim:
            values = np.broadcast_to(values, indices.shape + current.shape[1:])
        if combine is np.divide and current.dtype.kind in "iu":
            return _divide_rows(current, indices, values)
        return scatter_nd(current, indices[..., None], values, combine)

    return update


def _divide_rows(current: Array, indices: Array, divisors: Array) -> Array:
    """Integers are rounded towards zero, which makes it the same to divide by the product."""
    require(divisors.all(), "integer division by zero")
    ones = np.ones(current.shape, object)
    product = scatter_nd(ones, indices[..., None], divisors.astype(object), np.multiply)
    return np.asarray(abs(current) // abs(product) * np.sign(current) * np.sign(product))


def _points(combine: np.ufunc | None) -> Update:
    def update(
        current: Array, indices: Array, values: Array, *, bad_indices_policy: BadIndices = ""
    ) -> Array:
        return scatter_nd(current, indices, values, combine, bad_indices_policy)

    return update


_COMBINERS: dict[str, np.ufunc | None] = {
    "Update": None,
    "Add": np.add,
    "Sub": np.subtract,
    "Min": np.minimum,
    "Max": np.maximum,
}
for _name, _combine in _COMBINERS.items():
    _register(_points(_combine), f"ScatterNd{_name}", f"ResourceScatterNd{_name}")
for _name, _combine in (_COMBINERS | {"Mul": np.multiply, "Div": np.divide}).items():
    _register(_rows(_combine), f"Scatter{_name}", f"ResourceScatter{_name}")
_register(_whole(np.add), "AssignAdd", "AssignAddVariableOp")
_register(_whole(np.subtract), "AssignSub", "AssignSubVariableOp")
_register(strided_update, "StridedSliceAssign", "ResourceStridedSliceAssign")
