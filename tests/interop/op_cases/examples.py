import numpy as np
import tensorflow as tf

from tests.support.op_cases import case, refused, words


def feature(values):
    if values is None:
        return {}
    kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type([*values, 0][0])]
    return {kind: {"value": values}}


def features(**lists):
    return {"feature": {name: feature(values) for name, values in copied(lists).items()}}


def copied(lists):
    """TensorFlow parses a key in one way only, so each way gets its own copy."""
    return lists | {f"{way}_{key}": lists[key] for key in lists for way in ["sparse", "ragged"]}


def example(**lists):
    return tf.train.Example(features=features(**lists)).SerializeToString()


def sequence(context, **steps):
    lists = {name: {"feature": list(map(feature, rows))} for name, rows in copied(steps).items()}
    record = tf.train.SequenceExample(
        context=features(**context), feature_lists={"feature_list": lists}
    )
    return record.SerializeToString()


RECORDS = [
    example(tags=[b"a", b"b\0"], ids=[1, -2, 3, 2**40], point=[1.5, 2.5], label=[7]),
    example(ids=[], label=[8], point=None, other=[b"x"]),
    example(tags=[b"old"], label=[0]) + example(tags=[b""], ids=[4, 5], label=[9]),
]
SEQUENCES = [
    sequence(
        {"label": [1], "tags": [b"a", b"b"]}, ids=[[1, 2], [], [3]], xy=[[1.0, 2.0], [3.0, 4.0]]
    ),
    sequence({"label": [2]}, ids=[[4]]),
]
NO_KEYS = words(0)
SPARSE = {"sparse_types": [tf.string, tf.int64]}
DENSE_KEYS = [b"point", b"label", b"ids"]
DEFAULTS = [np.float32([-1, -2]), np.int64([]), np.int64(-9)]
DENSE = {"dense_shapes": [[2], [], [None, 2]]}
RAGGED = {"ragged_value_types": [tf.int64], "ragged_split_types": [tf.int32]}
SEQUENCE_TYPES = {
    "context_sparse_types": [tf.string],
    "context_dense_shapes": [[]],
    "feature_list_sparse_types": [tf.int64],
    "feature_list_dense_types": [tf.float32],
    "feature_list_dense_shapes": [[2]],
}


def parse(make, records):
    keys = ([b"tags", b"sparse_ids"], DENSE_KEYS, [b"ragged_ids"])
    return make(
        "ParseExampleV2",
        records,
        NO_KEYS,
        *keys,
        DEFAULTS,
        num_sparse=2,
        **SPARSE,
        **DENSE,
        **RAGGED,
    )


def parse_sequences(make, records, optional):
    return make(
        "ParseSequenceExampleV2",
        records,
        NO_KEYS,
        *([key] for key in [b"tags", b"label", b"ragged_tags", b"ids", b"xy", b"ragged_ids"]),
        [optional],
        [np.int64([])],
        Ncontext_sparse=1,
        Nfeature_list_sparse=1,
        Nfeature_list_dense=1,
        context_ragged_value_types=[tf.string],
        context_ragged_split_types=[tf.int64],
        feature_list_ragged_value_types=[tf.int64],
        feature_list_ragged_split_types=[tf.int32],
        **SEQUENCE_TYPES,
    )


CASES = [
    *(parse(case, records) for records in [RECORDS, RECORDS[0], RECORDS[1], NO_KEYS]),
    parse(refused, [example()]),
    parse(refused, [example(label=[1.0])]),
    parse(refused, [example(label=[1, 2])]),
    parse(refused, [example(label=[1], ids=[1, 2, 3])]),
    parse(refused, [b"\x0a\x7fnot a record"]),
    case(
        "ParseExample",
        RECORDS,
        NO_KEYS,
        [b"tags", b"sparse_ids"],
        DENSE_KEYS,
        DEFAULTS,
        **SPARSE,
        **DENSE,
    ),
    *(
        case(
            "ParseSingleExample",
            record,
            DEFAULTS,
            num_sparse=2,
            sparse_keys=["tags", "sparse_ids"],
            dense_keys=DENSE_KEYS,
            **SPARSE,
            **DENSE,
        )
        for record in RECORDS
    ),
    case(
        "ParseSequenceExample",
        SEQUENCES,
        NO_KEYS,
        [np.int64([])],
        feature_list_dense_missing_assumed_empty=["xy"],
        context_sparse_keys=["tags"],
        context_dense_keys=["label"],
        feature_list_sparse_keys=["ids"],
        feature_list_dense_keys=["xy"],
        Ncontext_sparse=1,
        Ncontext_dense=1,
        Nfeature_list_sparse=1,
        Nfeature_list_dense=1,
        **SEQUENCE_TYPES,
    ),
    parse_sequences(case, SEQUENCES, optional=True),
    parse_sequences(case, SEQUENCES[:1], optional=False),
    parse_sequences(refused, SEQUENCES, optional=False),
    *(
        case(
            "ParseSingleSequenceExample",
            record,
            [b"xy"],
            [b"tags"],
            [b"label"],
            [b"ids"],
            [b"xy"],
            [np.int64([])],
            b"",
            **SEQUENCE_TYPES,
        )
        for record in SEQUENCES
    ),
]
