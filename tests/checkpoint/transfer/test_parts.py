"""A file is its layout, whichever parts its sources fall in."""

import zlib

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fsio import store
from fsio.checkpoint.schema.checksums import CRC32
from fsio.checkpoint.transfer.sources import bytes_source
from fsio.checkpoint.transfer.write import Layout, write_file
from fsio.plugin import MIB, WriteOptions
from tests.support.depth import trials

NOISE = np.random.default_rng(0).bytes(6 * MIB)
SIZES = st.sampled_from(
    [0, 1, 7, 4096, 2**17 - 1, 2**17, MIB, MIB + 1, 4 * MIB - 5, 4 * MIB, 5 * MIB]
)


@settings(max_examples=trials(15), deadline=None, derandomize=True)
@given(SIZES, st.lists(st.tuples(SIZES, st.sampled_from([1, 8, 4096])), max_size=8), SIZES)
def test_every_byte_and_checksum_is_where_the_layout_says(tmp_path_factory, head, sources, tail):
    path = tmp_path_factory.getbasetemp() / "parts"
    assert store.part_size(str(path), 0) == 4 * MIB
    layout, expected = Layout(head), NOISE[:head]
    contents = [NOISE[i : i + size] for i, (size, _) in enumerate(sources)]
    for content, (_, alignment) in zip(contents, sources, strict=True):
        expected += bytes(-len(expected) % alignment)
        assert layout.add(bytes_source(content), alignment) == len(expected)
        expected += content
    layout.reserve_tail(tail)

    ends = {"head": lambda _: NOISE[:head], "tail": lambda _: NOISE[:tail]}
    sums = write_file(str(path), layout, WriteOptions(), checksum=CRC32, **ends)

    assert zlib.crc32(path.read_bytes()) == zlib.crc32(expected + NOISE[:tail])
    assert sums.crcs.tolist() == list(map(zlib.crc32, contents))
    assert sums.chunk_crcs == {
        row: [zlib.crc32(content[at : at + MIB]) for at in range(0, len(content), MIB)]
        for row, content in enumerate(contents)
        if len(content) > MIB
    }
