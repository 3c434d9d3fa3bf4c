import numpy as np

from tests.support.op_cases import case, floats, ints, refused, words

LOGITS = floats(12, 3, 5)
LENGTHS = [12, 7, 2]
GUESS = np.int64([[0, 0], [0, 1], [0, 2], [1, 0], [3, 0], [3, 1]])
TRUTH = np.int64([[0, 0], [0, 1], [2, 0], [3, 0], [3, 1], [3, 2], [3, 3]])

CASES = [
    *(
        case(
            "CTCLoss",
            floats(7, 3, 4),
            np.int64([[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [2, 0]]),
            [1, 1, 2, 0, 2, 0],
            lengths,
            **{option: True},
        ).within(1e-4)
        for option, lengths in [
            ("ctc_merge_repeated", [7, 2, 4]),
            ("preprocess_collapse_repeated", [3, 5, 1]),
            ("ignore_longer_outputs_than_inputs", [7, 1, 0]),
        ]
    ),
    *(case("CTCGreedyDecoder", LOGITS, LENGTHS, merge_repeated=merge) for merge in [False, True]),
    case("CTCGreedyDecoder", LOGITS, [0, 3, 12], blank_index=0),
    refused("CTCGreedyDecoder", LOGITS, [13, 1, 1]),
    *(
        case(
            "CTCBeamSearchDecoder",
            floats(12, 3, 5, seed=width),
            LENGTHS,
            beam_width=width,
            top_paths=paths,
            merge_repeated=merge,
        )
        for width, paths, merge in [
            (1, 1, True),
            (2, 2, False),
            (4, 3, True),
            (7, 5, False),
            (100, 2, False),
        ]
    ),
    *(
        case("EditDistance", GUESS, make(6), [4, 3], TRUTH, make(7), [5, 4], normalize=normalize)
        for make in [words, lambda count: ints(count, low=0, high=3)]
        for normalize in [False, True]
    ),
]
