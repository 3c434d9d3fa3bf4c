import numpy as np

from tests.support.op_cases import (
    COMPLEX,
    EXTREMES,
    FLOATS,
    HALVES,
    INDICES,
    INTEGERS,
    bools,
    case,
    floats,
    ints,
    refused,
    words,
)

SHAPES = [((2, 3), (2, 3)), ((2, 1, 3), (4, 1)), ((), (3,)), ((), ()), ((0, 3), (1, 3))]
WIDE = (np.float32, np.float64)
SIGNED = (*INDICES, np.int8, np.int16)


def sample(shape, dtype, seed=0):
    if np.dtype(dtype).kind in "iu":
        values = ints(*shape, dtype=dtype, low=-100, high=100, seed=seed)
        return np.where(values == 0, dtype(7), values)
    return floats(*shape, dtype=dtype, seed=seed)


def unary(names, dtypes, extremes=EXTREMES):
    for name in names.split():
        yield from (case(name, sample((2, 9), dtype)) for dtype in dtypes)
        yield from (case(name, sample(shape, dtypes[0])) for shape in [(), (0, 2)])
        if dtypes[0] is np.float32:
            yield case(name, extremes)


def binary(names, dtypes, extremes=EXTREMES):
    for name in names.split():
        yield from (case(name, sample((9,), dtype), sample((9,), dtype, 1)) for dtype in dtypes)
        yield from (case(name, sample(a, dtypes[0]), sample(b, dtypes[0], 1)) for a, b in SHAPES)
        yield refused(name, sample((2,), dtypes[0]), sample((3,), dtypes[0]))
        if dtypes[0] is np.float32:
            yield case(name, extremes[:, None], extremes)


FINITE = EXTREMES[np.isfinite(EXTREMES)]
RAMP = np.linspace(-9, 9, 40001, dtype=np.float32)
CAST_TYPES = (np.float32, np.float64, *HALVES, np.int32, np.int64, np.uint8, bool, np.complex64)

CASES = [
    case("AccumulateNV2", [floats(3), floats(3, seed=1)], shape=[3]),
    *unary("Abs", FLOATS + SIGNED),
    *unary("Neg Sign Square", FLOATS + INDICES + COMPLEX),
    *unary("Round", FLOATS + INDICES),
    *unary("Ceil Floor IsFinite IsInf IsNan Erf Erfc", FLOATS),
    *unary("Exp Expm1 Log Log1p Sqrt Rsqrt Reciprocal Inv", FLOATS + COMPLEX),
    *unary("Sigmoid Tanh Sin Cos", FLOATS + COMPLEX),
    *unary("Rint Tan Acos Asin Atan Acosh Asinh Atanh Sinh Cosh", WIDE),
    *unary("Lgamma Digamma Erfinv Ndtri BesselI0 BesselI0e", WIDE, FINITE),
    *unary("Invert PopulationCount", INTEGERS),
    *unary("Conj", COMPLEX),
    *(case(name, RAMP).within(1e-6) for name in ["Erf", "Erfc", "Sigmoid"]),
    *(
        case(name, RAMP.reshape(-1, 13).T).seen_as(lambda y: [np.log(y)]).within(5e-5)
        for name in ["Erfc", "Sigmoid"]
    ),
    case("BesselI0e", np.float64([650, 750, 1e6])),
    case("LogicalNot", bools(2, 3)),
    *binary("Add AddV2 Sub Mul Div", FLOATS + INTEGERS + COMPLEX),
    *binary("RealDiv DivNoNan MulNoNan", FLOATS + COMPLEX),
    *binary("SquaredDifference", FLOATS + INDICES + COMPLEX),
    *binary("Maximum Minimum Less LessEqual Greater GreaterEqual", FLOATS + INTEGERS),
    *binary("Equal NotEqual", FLOATS + INTEGERS + COMPLEX),
    *binary("FloorDiv FloorMod TruncateDiv", FLOATS + INTEGERS),
    *binary("Mod TruncateMod", WIDE + INDICES),
    *binary("Pow Xdivy Xlogy Xlog1py", FLOATS),
    *binary("Atan2 NextAfter", WIDE),
    *binary("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", (*INTEGERS, np.uint64)),
    *(case(name, bools(2, 1), bools(3)) for name in ["LogicalAnd", "LogicalOr", "Equal"]),
    *(
        refused(name, [1, 2], [1, 0])
        for name in ["Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv"]
    ),
    case("FloorDiv", 1.0, 0.1),
    case("Mul", [2**30, -(2**31)], 6),
    *(case("Pow", floats(5), power) for power in [2.0, 3.0, 0.5]),
    case("Pow", ints(6), ints(6, low=0, high=20)),
    refused("Pow", [2, 3], [-1, 1]),
    case("Add", words(2, 3), words(3)),
    case("Add", b"a\0", b"b\0"),
    *(case(name, words(4, 3), words(3)) for name in ["Equal", "NotEqual"]),
    *(
        case(name, [1, 2], [1, 2, 3], incompatible_shape_error=False)
        for name in ["Equal", "NotEqual"]
    ),
    case("ApproximateEqual", floats(9), floats(9, seed=1), tolerance=2.0),
    *(case("AddN", [sample((3,), dtype, seed) for seed in range(4)]) for dtype in FLOATS + INDICES),
    case("AddN", [floats(2)]),
    refused("AddN", [floats(2), floats(1)]),
    case("SelectV2", bools(2, 1), floats(3), 1.5),
    *(case("SelectV2", bools(70, 70), ints(2, 1, 70, dtype=t), t(4)) for t in INTEGERS + WIDE),
    case("SelectV2", bools(400, 13), EXTREMES, EXTREMES[::-1]),
    case("SelectV2", bools(3), words(3), b"x"),
    *(
        case("Select", bools(*shape), floats(3, 3), floats(3, 3, seed=1))
        for shape in [(), (3,), (3, 3)]
    ),
    refused("Select", bools(2), floats(3, 2), floats(3, 2)),
    case("ClipByValue", EXTREMES[:-1], -1.0, 2.0),
    case("ClipByValue", ints(5), ints(5, high=0), ints(5, low=0)),
    *(
        case("Cast", floats(8, low=0, high=9).astype(source), DstT=np.dtype(target))
        for source in CAST_TYPES
        for target in CAST_TYPES
    ),
    case("Cast", [-2.7, 2.7, -0.5], DstT=np.int32),
    case("Cast", [300, -1], DstT=np.uint8),
    case("Cast", EXTREMES, DstT=bool),
    *(case("Bitcast", ints(3, 2), type=dtype) for dtype in [np.uint8, np.uint32, np.int64]),
    case("Bitcast", 1.0, type=np.int16),
    refused("Bitcast", ints(4), type=np.int64),
    case("Complex", floats(2, 1), floats(3)),
    *(
        case(name, floats(2, 3, dtype=dtype), Tout=real)
        for name in ["Real", "Imag", "Angle", "ComplexAbs"]
        for dtype, real in zip(COMPLEX, WIDE, strict=True)
    ),
]
