"""Single ops that do not rest on BLAS, at the sizes that real models give them."""

import gc
import os
import sys
from functools import partial

import numpy as np

import tests.support.environment  # noqa: F401
from benchmarks.harness import race, report
from fsio import runtime
from fsio.checkpoint.schema.protos.saved_model_pb2 import MetaGraphDef

# The tests force oneDNN on, which on some processors makes convolutions 100 times slower.
del os.environ["TF_ENABLE_ONEDNN_OPTS"]

PUNCTUATION = r'[!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']'
CALLS = 3

random = np.random.default_rng(0)


def floats(*shape):
    return random.random(shape, np.float32)


def ids(count, limit):
    return random.integers(0, limit, count, np.int32)


def boxes(*shape):
    corners = floats(*shape, 2) * 0.7
    return np.concatenate([corners, corners + floats(*shape, 2) * 0.3], -1)


def texts(count, length):
    words = [b"the", b"film,", b"was", b"rather", b"good!", b"it's", b"1999", b"<br />"]
    return np.array([b" ".join(random.choice(words, length)) for _ in range(count)], object)


def examples(tf, count, width):
    example = tf.train.Example()
    for index in range(width):
        example.features.feature[f"x{index}"].float_list.value.append(index)
    return np.array([example.SerializeToString()] * count, object)


def jobs(tf):
    """Returns, by name, a function of tensors and its inputs."""
    image, text = tf.image, tf.strings
    columns = {f"x{index}": tf.io.FixedLenFeature([], tf.float32) for index in range(20)}
    return {
        "Erf, 1M": (tf.math.erf, floats(1 << 20)),
        "Resize 480x640x3 to 224x224": (
            partial(image.resize, size=(224, 224)),
            floats(1, 480, 640, 3),
        ),
        "Resize 64x64x64 to 256x256": (
            partial(image.resize, size=(256, 256)),
            floats(1, 64, 64, 64),
        ),
        "SegmentSum, 100k x 32 into 10k": (
            tf.math.segment_sum,
            floats(100_000, 32),
            np.sort(ids(100_000, 10_000)),
        ),
        "UnsortedSegmentSum, 100k x 32 into 1k": (
            partial(tf.math.unsorted_segment_sum, num_segments=1000),
            floats(100_000, 32),
            ids(100_000, 1000),
        ),
        "SparseSegmentMean, 256 bags of 50 x 64": (
            tf.sparse.segment_mean,
            floats(50_000, 64),
            ids(12_800, 50_000),
            np.sort(ids(12_800, 256)),
        ),
        "CropAndResize, 100 boxes of 14x14x256": (
            partial(image.crop_and_resize, crop_size=(14, 14)),
            floats(1, 38, 50, 256),
            boxes(100),
            ids(100, 1),
        ),
        "NonMaxSuppression, 100 of 2k": (
            partial(image.non_max_suppression, max_output_size=100),
            boxes(2000),
            floats(2000),
        ),
        "CombinedNonMaxSuppression, 2k x 20 classes": (
            lambda corners, scores: image.combined_non_max_suppression(corners, scores, 100, 100),
            boxes(1, 2000, 1),
            floats(1, 2000, 20),
        ),
        "Hash buckets, 20k words": (
            partial(text.to_hash_bucket_fast, num_buckets=1000),
            texts(20_000, 1),
        ),
        "Strip punctuation, 256 texts": (
            partial(text.regex_replace, pattern=PUNCTUATION, rewrite=""),
            texts(256, 100),
        ),
        "Replace a literal, 256 texts": (
            partial(text.regex_replace, pattern="<br />", rewrite=" "),
            texts(256, 100),
        ),
        "Replace a pattern, 256 texts": (
            partial(text.regex_replace, pattern="<[^>]+>", rewrite=" "),
            texts(256, 100),
        ),
        "ParseExample, 256 x 20 features": (
            partial(tf.io.parse_example, features=columns),
            examples(tf, 256, 20),
        ),
    }


def compare(tf, job, function, arrays):
    with tf.Graph().as_default() as graph:
        inputs = [tf.compat.v1.placeholder(tf.as_dtype(x.dtype), x.shape) for x in arrays]
        fetches = [tensor.name for tensor in tf.nest.flatten(function(*inputs))]
    feeds = {tensor.name: x for tensor, x in zip(inputs, arrays, strict=True)}
    meta_graph = MetaGraphDef()
    meta_graph.graph_def.ParseFromString(graph.as_graph_def().SerializeToString())
    model = runtime.Model(meta_graph)

    def repeated(runner):
        return lambda: [len(runner.run(fetches, feeds)) for _ in range(CALLS)]

    with tf.compat.v1.Session(graph=graph) as session:
        for ours, theirs in zip(*(r.run(fetches, feeds) for r in (model, session)), strict=True):
            check = np.array_equal if ours.dtype.hasobject else partial(np.allclose, atol=1e-4)
            assert check(ours, theirs), job
        seconds = race({"fsio": repeated(model), "TensorFlow": repeated(session)}, rounds=9)
    report(job, {name: total / CALLS for name, total in seconds.items()})


def main():
    import tensorflow as tf

    gc.freeze()  # Or each collection between turns would walk all of TensorFlow.
    for job, (function, *arrays) in jobs(tf).items():
        if job.startswith(tuple(sys.argv[1:]) or ""):
            compare(tf, job, function, arrays)


if __name__ == "__main__":
    main()
