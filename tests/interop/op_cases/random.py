import numpy as np
import tensorflow as tf

from tests.support.op_cases import FLOATS, INDICES, case, floats, ints, program, refused

SEEDS = {"seed": 87654321, "seed2": -7}
SEED = [3, -4]
RATES = [0.5, 20.0]
KEYED = (np.uint64([2**63 + 5]), np.uint64([2**64 - 2, 9]), 1)
DISTRIBUTIONS = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
}


@program
def seeded_streams_move_on_between_runs():
    logits = tf.constant(floats(2, 5))
    draws = [
        tf.raw_ops.RandomUniform(shape=[5], dtype=tf.float32, **SEEDS),
        tf.raw_ops.TruncatedNormal(shape=[3], dtype=tf.float32, **SEEDS),
        tf.raw_ops.RandomShuffle(value=tf.range(10), **SEEDS),
        tf.raw_ops.Multinomial(logits=logits, num_samples=5, **SEEDS),
    ]
    return [draws] * 3


@program
def generator_keeps_its_state_in_a_variable():
    generator = tf.random.Generator.from_seed(5, alg="philox")
    return [generator.state.initializer, *[generator.normal([3]), generator.state.read_value()] * 2]


CASES = [
    *(
        entry
        for stateful, stateless in DISTRIBUTIONS.items()
        for dtype in FLOATS
        for entry in [
            case(stateful, [3, 7], dtype=dtype, **SEEDS),
            case(stateless, [3, 7], SEED, dtype=dtype),
            case(f"{stateless}V2", np.int64([21]), *KEYED, dtype=dtype),
        ]
    ),
    *(
        case(name, np.int32(s), SEED)
        for name in DISTRIBUTIONS.values()
        for s in [[], [0, 2], [999]]
    ),
    case("RandomStandardNormal", [40000], dtype=np.float32)
    .seen_as(lambda x: [x.mean(), x.std()])
    .within(0.05),
    refused("RandomUniform", [-1], dtype=np.float32),
    *(
        entry
        for dtype in INDICES
        for entry in [
            case("RandomUniformInt", [9], dtype(-5), dtype(2**31 - 1), **SEEDS),
            case("StatelessRandomUniformInt", [9], SEED, dtype(-5), dtype(50)),
            case("StatelessRandomUniformIntV2", [9], *KEYED, dtype(-5), dtype(50)),
            case("StatelessRandomUniformFullInt", [9], SEED, dtype=dtype),
            case("StatelessRandomUniformFullIntV2", [9], *KEYED, dtype=dtype),
        ]
    ),
    refused("RandomUniformInt", [2], 3, 3),
    *(
        case(f"StatelessRandomGetKeyCounter{alg}", s)
        for alg in ["", "Alg"]
        for s in [SEED, np.int64([2**40, 1])]
    ),
    case("StatelessRandomGetAlg"),
    *(case("RandomShuffle", x, **SEEDS) for x in [ints(11, 2), ints(), ints(0)]),
    case("StatelessShuffle", ints(11), *KEYED),
    case("Multinomial", floats(3, 5), 7, **SEEDS),
    case("StatelessMultinomial", [[0.0, -np.inf, 1.0]], 20, SEED, output_dtype=np.int32),
    *(
        entry.seen_as(lambda x: [x.mean(0), x.std(0)]).within(0.05)
        for entry in [
            case("RandomGamma", [20000], RATES, **SEEDS),
            case("StatelessRandomGammaV2", [20000, 2], SEED, RATES),
            case("StatelessRandomGammaV3", [20000, 2], *KEYED, RATES),
            case("RandomPoissonV2", [20000], RATES, **SEEDS),
            case("StatelessRandomPoisson", [20000, 2], SEED, RATES, dtype=np.int32),
            case("StatelessRandomBinomial", [20000, 2], SEED, [3.0, 50.0], [0.5, 0.2]),
        ]
    ),
    seeded_streams_move_on_between_runs,
    generator_keeps_its_state_in_a_variable,
]
