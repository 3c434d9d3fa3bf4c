import numpy as np
import tensorflow as tf

from tests.support.op_cases import floats, program, words

raw = tf.raw_ops
KEYS = [b"cat", b"Dog", b"nul\0"]


def contents(exported):
    """A table exports its entries in no particular order."""
    keys, values = exported
    order = tf.argsort(keys)
    return [tf.gather(keys, order), tf.gather(values, order)]


@program
def static_tables():
    steps = []
    for suffix in ["", "V2"]:
        table = getattr(raw, f"HashTable{suffix}")(key_dtype=tf.string, value_dtype=tf.int64)
        size = getattr(raw, f"LookupTableSize{suffix}")(table_handle=table)
        fill = getattr(raw, f"InitializeTable{suffix}")(
            table_handle=table, keys=KEYS, values=np.int64([5, 6, 7])
        )
        find = getattr(raw, f"LookupTableFind{suffix}")
        found = [
            find(table_handle=table, keys=keys, default_value=np.int64(-1))
            for keys in [words(3, 4), b"cat", words(0)]
        ]
        steps += [size, fill, fill, size, found]
    return steps


@program
def mutable_tables():
    steps = []
    for suffix in ["", "V2"]:

        def call(name, suffix=suffix, **arguments):
            return getattr(raw, name + suffix)(**arguments)

        types = {"key_dtype": tf.int64, "value_dtype": tf.float32}
        for table, shape in [
            (call("MutableHashTable", **types), ()),
            (call("MutableHashTableOfTensors", value_shape=[2], **types), (2,)),
        ]:
            keys, asked = np.int64([4, -1, 9]), np.int64([[9, 0], [4, 2]])
            default = floats(*shape, seed=1)
            found = call("LookupTableFind", table_handle=table, keys=asked, default_value=default)
            exported = call(
                "LookupTableExport", table_handle=table, Tkeys=tf.int64, Tvalues=tf.float32
            )
            steps += [
                found,
                call("LookupTableInsert", table_handle=table, keys=keys, values=floats(3, *shape)),
                [found, *contents(exported)],
                call(
                    "LookupTableImport",
                    table_handle=table,
                    keys=keys[1:] + 1,
                    values=floats(2, *shape),
                ),
                [found, *contents(exported)],
            ]
    return steps


@program
def removing_keys_and_defaults_per_key():
    table = raw.MutableHashTableV2(key_dtype=tf.string, value_dtype=tf.int32)
    return [
        raw.LookupTableInsertV2(table_handle=table, keys=KEYS, values=[1, 2, 3]),
        raw.LookupTableRemoveV2(table_handle=table, keys=[b"Dog", b"absent"]),
        raw.LookupTableFindV2(table_handle=table, keys=[*KEYS, b""], default_value=[7, 8, 9, 10]),
    ]


@program
def dense_table_restored_from_its_buckets():
    table = raw.MutableDenseHashTableV2(
        empty_key=np.int64(-1),
        deleted_key=np.int64(-2),
        value_dtype=tf.float32,
        initial_num_buckets=4,
    )
    buckets, values = (
        tf.compat.v1.placeholder_with_default(restored, None)
        for restored in [np.int64([[-1], [5], [-2], [7]]), floats(4, 1)]
    )
    return [
        raw.LookupTableImportV2(table_handle=table, keys=buckets, values=values),
        raw.LookupTableSizeV2(table_handle=table),
        raw.LookupTableFindV2(table_handle=table, keys=np.int64([7, 5, 4]), default_value=0.5),
    ]


@program
def anonymous_tables_last_for_one_run():
    types = {"key_dtype": tf.string, "value_dtype": tf.float32}
    found = []
    for table, shape in [
        (raw.AnonymousHashTable(**types), ()),
        (raw.AnonymousMutableHashTable(**types), ()),
        (raw.AnonymousMutableHashTableOfTensors(value_shape=[2], **types), (2,)),
    ]:
        fill = raw.LookupTableImportV2(table_handle=table, keys=KEYS, values=floats(3, *shape))
        with tf.control_dependencies([fill]):
            found.append(
                raw.LookupTableFindV2(
                    table_handle=table, keys=words(5), default_value=floats(*shape)
                )
            )
    return [found, raw.LookupTableSizeV2(table_handle=table)]


@program
def tables_from_vocabulary_files():
    steps = []
    for index, (suffix, key, value, options) in enumerate(
        [
            ("", tf.string, tf.int64, {"key_index": -2, "value_index": -1, "offset": 3}),
            (
                "V2",
                tf.string,
                tf.int64,
                {"key_index": 0, "value_index": -1, "vocab_size": 2, "delimiter": ","},
            ),
            ("V2", tf.string, tf.float32, {"key_index": 0, "value_index": 1, "delimiter": ","}),
            ("V2", tf.int64, tf.string, {"key_index": -1, "value_index": -2}),
        ]
    ):
        table = getattr(raw, f"HashTable{suffix}")(
            key_dtype=key, value_dtype=value, shared_name=f"t{index}"
        )
        fill = getattr(raw, f"InitializeTableFromTextFile{suffix}")
        keys = [*KEYS, b"cat,1.5", "žluť,-3"] if key == tf.string else np.int64([2, 0, 3])
        find = getattr(raw, f"LookupTableFind{suffix}")
        steps += [
            fill(table_handle=table, filename="vocabulary.txt", **options),
            find(table_handle=table, keys=keys, default_value=tf.zeros([], value)),
        ]
    return steps


CASES = [
    static_tables,
    mutable_tables,
    removing_keys_and_defaults_per_key,
    dense_table_restored_from_its_buckets,
    anonymous_tables_last_for_one_run,
    tables_from_vocabulary_files.beside(
        {"vocabulary.txt": "cat,1.5\r\nDog, 2\r\nžluť,-3".encode()}
    ),
    tables_from_vocabulary_files.beside(
        {"vocabulary.txt": "c\rat,1.5\r\nDog, 2\r\r\nžluť,-3\r".encode()}
    ),
]
