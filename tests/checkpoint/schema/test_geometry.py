"""Boxes and encodings, against numpy, protobuf and TensorFlow's documented bytes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from fsio.checkpoint.formats.common import slice_keys, sstable, strings, varints
from fsio.checkpoint.formats.common.sstable import build_table
from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.protos.tensor_pb2 import TensorProto, TensorSliceProto
from fsio.checkpoint.schema.validation import tiles
from fsio.checkpoint.transfer.checksums import crc32c, mask, unmask

shapes = hnp.array_shapes(min_dims=0, max_dims=4, max_side=4)


@given(shapes, st.data())
def test_blocks_are_the_row_major_stretch(shape, data):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    start = data.draw(st.integers(0, array.size))
    stop = data.draw(st.integers(start, array.size))
    found = [n for box in boxes.blocks(shape, start, stop) for n in boxes.view(array, box).flat]
    assert found == list(range(start, stop))


@given(shapes, st.data())
def test_tiles_agrees_with_counting(shape, data):
    size = int(np.prod(shape))
    cuts = data.draw(st.lists(st.integers(0, size), min_size=2, max_size=2))
    extents = [*boxes.blocks(shape, 0, cuts[0]), *boxes.blocks(shape, cuts[1], size)]
    covered = np.zeros(shape, int)
    for extent in extents:
        boxes.view(covered, extent)[...] += 1
    assert tiles(extents, shape) == (covered == 1).all()


def test_an_overlap_cannot_hide_a_hole_of_the_same_size():
    assert not tiles([(range(2),), (range(1, 3),)], (4,))


@given(st.lists(st.integers(0, 2**55), min_size=1, max_size=9))
def test_varints_are_protobufs(values):
    packed = TensorProto(int64_val=values).SerializeToString()[2:]
    assert varints.encode_all(np.array(values)) == b"".join(map(varints.encode, values)) == packed
    decoded, end = varints.decode_all(packed + b"\x01", len(values))
    assert (decoded.tolist(), end) == (values, len(packed))


def test_a_table_of_many_blocks_reads_back():
    records = [(b"%07d" % i, b"x" * (i % 300)) for i in range(5000)]
    blocks = list(sstable.parse(build_table(records)))
    assert len(blocks) > 1
    assert [record for block in blocks for record in block] == records


@pytest.mark.parametrize(
    ("start", "encoded"), [(0, "80"), (63, "bf"), (64, "c040"), (8192, "e02000")]
)
def test_slice_keys_are_tensorflows(start, encoded):
    listed = TensorSliceProto(extent=[{"start": start, "length": 1}, {}])
    assert slice_keys.key(b"a", listed).hex() == f"006100010102{encoded}81807f"


def test_checksums_and_strings_are_tensorflows():
    assert mask(crc32c(b"123456789", 0)) == 0xC78AB0E5
    assert unmask(0xC78AB0E5) == 0xE3069283
    data, _ = strings.encode_strings(np.array([b"ab", b"", b"c"], object))
    assert data.hex() == "02000165148e11616263"


@given(shapes, st.data())
def test_a_finder_gives_the_boxes_that_overlap(shape, data):
    def spans(size):
        return st.integers(0, size - 1).flatmap(
            lambda start: st.builds(range, st.just(start), st.integers(start + 1, size))
        )

    box, *extents = data.draw(st.lists(st.tuples(*map(spans, shape)), min_size=2, max_size=6))
    expected = [i for i, extent in enumerate(extents) if boxes.overlap(box, extent)]
    assert boxes.Finder(extents).touching(box) == expected
