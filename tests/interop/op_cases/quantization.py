import tensorflow as tf

from tests.support.op_cases import case, floats, ints, refused

X = floats(40, 3)
LOWS, HIGHS = [-1.0, -2.5, 0.0], [1.0, 0.3, 2.0]
MODES = ["MIN_COMBINED", "MIN_FIRST", "SCALED"]


def quantized(dtype):
    values = ints(20, 3, dtype=dtype.as_numpy_dtype[0], low=-128, high=128)
    return values.view(dtype.as_numpy_dtype)


CASES = [
    case("FakeQuantWithMinMaxArgs", X),
    case("FakeQuantWithMinMaxArgs", X, min=0.2, max=2.0, num_bits=4, narrow_range=True),
    refused("FakeQuantWithMinMaxArgs", X, min=1.0, max=1.0),
    *(
        case("FakeQuantWithMinMaxVars", X, *limits)
        for limits in [(-1.0, 1.0), (-2.3, -0.1), (0.0, 0.0)]
    ),
    case("FakeQuantWithMinMaxVarsPerChannel", X, LOWS, HIGHS, num_bits=5),
    *(
        entry
        for name in ["QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4"]
        for entry in [
            case(name, X, 0.0, 0.0),
            case(name, X, -1.0, 2.0, range_given=True, num_bits=4, round_mode="HALF_UP"),
            case(name, X, 0.0, 2.0, range_given=True, signed_input=False),
            case(name, X, -2.5, 2.0, range_given=True, narrow_range=True),
            case(name, X, LOWS, HIGHS, axis=1),
            case(name, floats(0), 0.0, 0.0),
        ]
    ),
    case("QuantizeAndDequantizeV3", X, -2.0, 1.0, 6),
    *(
        entry
        for mode in MODES
        for dtype in [tf.quint8, tf.qint8]
        for entry in [
            case("QuantizeV2", X, -2.0, 3.1, T=dtype, mode=mode),
            case("Dequantize", quantized(dtype), -2.0, 3.1, mode=mode),
        ]
    ),
    case(
        "QuantizeV2",
        X,
        LOWS,
        HIGHS,
        T=tf.qint8,
        mode="SCALED",
        axis=1,
        narrow_range=True,
        round_mode="HALF_TO_EVEN",
    ),
    case("Dequantize", quantized(tf.qint8), LOWS, HIGHS, mode="SCALED", axis=1, narrow_range=True),
]
