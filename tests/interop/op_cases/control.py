import numpy as np
import tensorflow as tf

from tests.support.op_cases import EXTREMES, case, floats, program, refused, words

raw = tf.raw_ops


@program
def optionals():
    some, none = raw.OptionalFromValue(components=[floats(2), 3]), raw.OptionalNone()
    values = raw.OptionalGetValue(
        optional=some, output_types=[tf.float32, tf.int32], output_shapes=[[2], []]
    )
    return [values, [raw.OptionalHasValue(optional=optional) for optional in (some, none)]]


CASES = [
    optionals,
    *(case("ToBool", x) for x in (0, 2.5, b"", b"a", False, np.zeros(2), floats(0))),
    *(
        case(name, x)
        for name in ("StopGradient", "PreventGradient", "Snapshot")
        for x in (floats(2, 3), np.int64(4))
    ),
    case("FakeParam", dtype=tf.float32, shape=[]).seen_as(lambda x: [np.array(x.ndim)]),
    case("Assert", True, [words(2), 1.5]),
    refused("Assert", False, [words(5), 1.5]),
    *(case(name, floats(3), message="m") for name in ("CheckNumerics", "CheckNumericsV2")),
    refused("CheckNumerics", EXTREMES, message="m"),
    case("Print", floats(3), [words(2)], first_n=0),
    case("PrintV2", b"", output_stream="log(info)"),
    case("ShardedFilename", b"a/b", 3, 12),
    case("ShardedFilespec", b"a/b", 12),
]
