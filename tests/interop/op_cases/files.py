import tempfile
from pathlib import Path

import tensorflow as tf

from tests.support.op_cases import floats, program, words

raw = tf.raw_ops


def files_of_checkpoints():
    with tempfile.TemporaryDirectory() as folder:
        names = {"tensor_names": ["w", "s"]}
        data = [floats(4, 3), words(2)]
        raw.SaveV2(prefix=f"{folder}/new", shape_and_slices=["", ""], tensors=data, **names)
        raw.Save(filename=f"{folder}/old", data=data, **names)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@program
def restores():
    part = "4 3 1,2:-"
    bundle = raw.RestoreV2(
        prefix="./new",
        tensor_names=["s", "w", "w"],
        shape_and_slices=["", "", part],
        dtypes=[tf.string, tf.float32, tf.float32],
    )
    old = {"file_pattern": "./old", "tensor_name": "w", "dt": tf.float32}
    return [bundle, raw.Restore(**old), raw.RestoreSlice(**old, shape_and_slice=part)]


@program
def reads_a_file():
    return [tf.io.read_file("notes.bin")]


CASES = [
    restores.beside(files_of_checkpoints()),
    reads_a_file.beside({"notes.bin": b"a\0\xff\r\n"}),
]
