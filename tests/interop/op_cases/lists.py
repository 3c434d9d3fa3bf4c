import numpy as np
import tensorflow as tf
from tensorflow.python.ops import list_ops

from tests.support.op_cases import floats, program, words
from tests.support.tf1 import control_flow_v1

raw = tf.raw_ops
FLOAT = {"element_dtype": tf.float32}


def stacked(items, **options):
    return list_ops.tensor_list_stack(items, **FLOAT, **options)


@program
def lists_keep_their_earlier_versions():
    blank = list_ops.tensor_list_reserve([2], 600, tf.float32)
    first = list_ops.tensor_list_set_item(blank, 300, floats(2))
    second = list_ops.tensor_list_set_item(first, 300, floats(2, seed=1))
    longer = list_ops.tensor_list_set_item(
        first, 700, floats(2), resize_if_index_out_of_bounds=True
    )
    versions = [stacked(items) for items in (longer, second, first, blank)]
    return [versions, list_ops.tensor_list_get_item(first, 5, tf.float32)]


@program
def lists_push_pop_and_resize():
    empty = list_ops.empty_tensor_list([None], tf.float32)
    items = empty
    for seed in range(3):
        items = list_ops.tensor_list_push_back(items, floats(2, seed=seed))
    shorter, last = list_ops.tensor_list_pop_back(items, tf.float32)
    cut = raw.TensorListResize(input_handle=items, size=1)
    regrown = raw.TensorListResize(input_handle=cut, size=3)
    facts = [
        list_ops.tensor_list_length(shorter),
        list_ops.tensor_list_element_shape(items, tf.int64),
    ]
    return [[stacked(shorter), last, stacked(regrown), stacked(empty, element_shape=[4])], facts]


@program
def lists_scatter_gather_split_and_join():
    x = floats(4, 3)
    whole = list_ops.tensor_list_from_tensor(x, [3])
    spread = list_ops.tensor_list_scatter(x, [5, 0, 2, 1], element_shape=[3])
    first = raw.TensorListScatter(tensor=x, indices=[1, 0, 4, 2], element_shape=[3])
    merged = list_ops.tensor_list_scatter(x[:2], [3, 1], input_handle=whole)
    pieces = list_ops.tensor_list_split(x, [None, 3], np.int64([1, 0, 3]))
    blank = list_ops.tensor_list_reserve([2, 3], 2, tf.float32)
    text = list_ops.tensor_list_from_tensor(words(3), [])
    return [
        [stacked(items) for items in (whole, spread, first, merged)],
        list_ops.tensor_list_gather(spread, [5, 3, 5], tf.float32),
        raw.TensorListConcatV2(input_handle=pieces, element_shape=-1, leading_dims=[], **FLOAT),
        list_ops.tensor_list_concat(blank, tf.float32),
        list_ops.tensor_list_stack(text, tf.string),
    ]


@program
@control_flow_v1()
def tensor_arrays():
    array = tf.TensorArray
    x = tf.constant(floats(4, 3))
    written = array(tf.float32, 1, dynamic_size=True).write(0, x[0]).write(2, x[1])
    spread = array(tf.float32, 4, clear_after_read=False).scatter([3, 1, 0, 2], x)
    pieces = array(tf.float32, 2, infer_shape=False).split(x, [1, 3])
    picked = [spread.gather([2, 2]), spread.read(1)]
    empty = array(tf.float32, 0, element_shape=[2]).stack()
    gradient = tf.gradients(picked[0] * picked[1], x)
    return [
        [written.size(), written.stack()],
        picked,
        pieces.concat(),
        empty,
        gradient,
        spread.close(),
    ]


def old_array_fetches(version):
    def run(name, **arguments):
        return getattr(raw, f"TensorArray{name}{version}")(**arguments)

    x, float32 = tf.constant(floats(3, 2)), {"dtype": tf.float32}
    rows, pieces = run("", size=4, clear_after_read=False, **float32), run("", size=2, **float32)
    flow = run("Scatter", handle=rows, indices=[2, 0, 3], value=x, flow_in=0.0)
    filled = {"handle": rows}
    filled["flow_in"] = run("Write", handle=rows, index=1, value=x[0] * 2, flow_in=flow)
    gradient = run("Grad", source="g", **filled)
    flow = run("Split", handle=pieces, value=x, lengths=np.int64([1, 2]), flow_in=0.0)
    return [
        [run("Size", **filled), run("Size", handle=gradient, flow_in=0.0)],
        [run("Read", index=1, **filled, **float32)],
        [run("Gather", indices=[3, 1], **filled, **float32)],
        list(run("Concat", handle=pieces, flow_in=flow, **float32)),
        [run("Close", handle=pieces)],
    ]


@program
def tensor_arrays_of_2016():
    tf.import_graph_def(tf.compat.v1.GraphDef(versions={"producer": 15}))
    array = raw.TensorArray(size=3, dtype=tf.float32)
    flow = raw.TensorArrayUnpack(handle=array, value=floats(3, 2), flow_in=0.0)
    packed = raw.TensorArrayPack(handle=array, flow_in=flow, dtype=tf.float32)
    return [packed, *old_array_fetches(""), *old_array_fetches("V2")]


def stack_fetches(stack, push, pop, close):
    steps = [push(handle=stack, elem=floats(2))]
    with tf.control_dependencies(steps):
        steps.append(push(handle=stack, elem=floats(3)))
    for _ in range(2):
        with tf.control_dependencies(steps):
            steps.append(pop(handle=stack, elem_type=tf.float32))
    with tf.control_dependencies(steps):
        return [*steps, close(handle=stack)]


@program
def stacks():
    old, new = raw.Stack(elem_type=tf.float32), raw.StackV2(max_size=-1, elem_type=tf.float32)
    return [
        stack_fetches(old, raw.StackPush, raw.StackPop, raw.StackClose),
        stack_fetches(new, raw.StackPushV2, raw.StackPopV2, raw.StackCloseV2),
    ]


@program
def lists_as_gradients():
    whole = list_ops.tensor_list_from_tensor(floats(3, 2), [2])
    part = list_ops.tensor_list_scatter(floats(1, 2), [2], [2])
    return [[stacked(raw.ZerosLike(x=whole)), stacked(tf.add_n([part, whole, part]))]]


CASES = [
    tensor_arrays_of_2016,
    lists_as_gradients,
    lists_keep_their_earlier_versions,
    lists_push_pop_and_resize,
    lists_scatter_gather_split_and_join,
    tensor_arrays,
    stacks,
]
