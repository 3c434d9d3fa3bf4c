from functools import partial

import numpy as np
import tensorflow as tf

from tests.support.op_cases import Program, floats, ints, program

v1, raw = tf.compat.v1, tf.raw_ops


def updated(name, initial, *inputs, **attributes):
    """Returns runs that set a variable, update it twice with the op, and read it."""
    is_resource = name.startswith("Resource") or name.endswith("VariableOp")
    variable = v1.Variable(initial, use_resource=is_resource)
    first = variable.handle if is_resource else variable
    names = [a.name for a in tf.compat.v1.get_default_graph().op_def_for_type(name).input_arg]
    update = getattr(raw, name)(**dict(zip(names, [first, *inputs], strict=True)), **attributes)
    return [variable.initializer, update, update, variable.value()]


def update_program(name, *arguments, label="", **attributes):
    return Program(name + label, partial(updated, name, *arguments, **attributes))


@program
def resource_reads():
    table = v1.Variable(floats(3, 4, 2), use_resource=True)
    handle = table.handle
    is_set = raw.VarIsInitializedOp(resource=handle)
    reads = [
        table.sparse_read([[2, 0], [1, 1]]),
        raw.ResourceGather(resource=handle, indices=[[3], [0], [1]], dtype="float32", batch_dims=1),
        table.gather_nd([[2, 3], [0, 1]]),
        raw.VariableShape(input=handle, out_type=tf.int64),
        raw.DisableCopyOnRead(resource=handle),
    ]
    return [
        is_set,
        table.initializer,
        is_set,
        reads,
        table.assign(-table, read_value=False),
        reads,
        reads,
        reads,
    ]


@program
def reference_variables():
    count = raw.Variable(shape=[], dtype=tf.int32)
    resized = raw.VariableV2(shape=[2], dtype=tf.string)
    is_set = raw.IsVariableInitialized(ref=count)
    grow = raw.Assign(ref=resized, value=["a", "b", "c"], validate_shape=False)
    chained = raw.AssignAdd(ref=raw.AssignAdd(ref=count, value=2), value=3)
    return [is_set, raw.Assign(ref=count, value=1), is_set, chained, chained * 2, count, grow]


@program
def control_dependencies_order_reads_and_writes():
    runs = []
    for use_resource in (False, True):
        count = v1.Variable(1.0, use_resource=use_resource)
        before = count * 10
        with tf.control_dependencies([before]):
            step = count.assign_add(1.0)
        with tf.control_dependencies([step]):
            after = count * 100
        runs += [count.initializer, [after, before], [before, after], before, after]
    return runs


@program
def variables_with_one_shared_name_are_one():
    first, second = (raw.VarHandleOp(dtype=tf.int32, shape=[], shared_name="v") for _ in range(2))
    write = raw.AssignVariableOp(resource=first, value=7)
    return [write, raw.ReadVariableOp(resource=second, dtype=tf.int32)]


ROWS = floats(4, 2), [3, 0, 1], floats(3, 2, low=0.5)
REPEATED = ints(4, 2, low=-900, high=900), [[3, 0], [3, 1]], ints(2, 2, 2, low=1, high=4)
POINTS = floats(3, 4), [[2, 1], [0, 3]], floats(2)
SLICE = floats(4, 3), [3, 0], [0, 0], [-2, 1], floats(2, 3)


@program
def temporary_variable():
    total = tf.raw_ops.TemporaryVariable(shape=[2], dtype=tf.float32, var_name="total")
    total = tf.raw_ops.AssignAdd(ref=tf.raw_ops.Assign(ref=total, value=floats(2)), value=[1.0, 2])
    return [tf.raw_ops.DestroyTemporaryVariable(ref=total, var_name="total")] * 2


CASES = [
    temporary_variable,
    resource_reads,
    reference_variables,
    control_dependencies_order_reads_and_writes,
    variables_with_one_shared_name_are_one,
    *(
        update_program(f"Assign{verb}{kind}", floats(2, 3), floats(2, 3, seed=1))
        for verb in ("", "Add", "Sub")
        for kind in ("", "VariableOp")
    ),
    update_program("CountUpTo", np.int64(3), limit=5),
    update_program("ResourceCountUpTo", 3, limit=5, T=tf.int32),
]
for kind in ("", "Resource"):
    for verb in ("Update", "Add", "Sub", "Min", "Max", "Mul", "Div"):
        CASES.append(update_program(f"{kind}Scatter{verb}", *ROWS))
        if verb != "Update":
            CASES.append(update_program(f"{kind}Scatter{verb}", *REPEATED, label="_repeated"))
        if verb not in ("Mul", "Div"):
            CASES.append(update_program(f"{kind}ScatterNd{verb}", *POINTS))
    CASES.append(update_program(f"{kind}ScatterAdd", *ROWS[:2], 2.0, label="_scalar"))
    CASES.append(update_program(f"{kind}StridedSliceAssign", *SLICE, end_mask=2))
