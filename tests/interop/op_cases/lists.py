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


@program
def stacks():
    stack = raw.StackV2(max_size=-1, elem_type=tf.float32)
    steps = [raw.StackPushV2(handle=stack, elem=floats(2))]
    with tf.control_dependencies(steps):
        steps.append(raw.StackPushV2(handle=stack, elem=floats(3)))
    for _ in range(2):
        with tf.control_dependencies(steps):
            steps.append(raw.StackPopV2(handle=stack, elem_type=tf.float32))
    with tf.control_dependencies(steps):
        return [[*steps, raw.StackCloseV2(handle=stack)]]


CASES = [
    lists_keep_their_earlier_versions,
    lists_push_pop_and_resize,
    lists_scatter_gather_split_and_join,
    tensor_arrays,
    stacks,
]
