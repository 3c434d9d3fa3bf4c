"""Kernels on hostile inputs: small ones that ask for a lot, and malformed files."""

import contextlib
import csv
import io
import sys
import tracemalloc
import wave

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fsio
from fsio.checkpoint.schema.policy import Policy
from fsio.runtime.core import budgets, registry
from fsio.runtime.core.sandbox import Sandbox

LIMIT = 1 << 20
HUGE = 1 << 30
FLOAT32, STRING = np.dtype(np.float32), np.dtype(object)
ONE = np.float32(1)
PIXEL = np.ones((1, 1, 1, 1), np.float32)
COLUMN, ROW = np.ones((20_000, 1), np.float32), np.ones((1, 20_000), np.float32)
LONG_TEXT = b"a" * 20_000
NO_INDICES = np.empty((0, 2), np.int64)
RAGGED = {"row_partition_types": ("ROW_SPLITS",)}
GRAMS = {
    "separator": b" ",
    "left_pad": b"<",
    "right_pad": b">",
    "pad_width": -1,
    "preserve_short_sequences": False,
}
CROSS = {"sparse_types": (), "hashed_output": True, "num_buckets": 0, "hash_key": 0}


def run(name, inputs, attributes=None, folder=None):
    arrays = [np.asarray(x, object if isinstance(x, bytes) else None) for x in inputs]
    with budgets.Run(Policy(max_tensor_bytes=LIMIT), Sandbox(folder)):
        return registry.OPS[name].bind(attributes or {})(*arrays)


def picture(kind, size):
    Image.new("L", size).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def sound():
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(range(16)))
    return buffer.getvalue()


GREEDY = {
    "Add": ([COLUMN, ROW], {}),
    "AsString": ([1], {"width": HUGE}),
    "AudioSpectrogram": ([COLUMN], {"window_size": 10_000, "stride": 1}),
    "Bincount": ([[0], HUGE, COLUMN[0]], {}),
    "BroadcastTo": ([ONE, [HUGE]], {}),
    "ConcatV2": ([*[ROW] * 1000, 0], {}),
    "CropAndResize": ([PIXEL, ROW[:, :4], [0], [HUGE, 1]], {}),
    "DecodeJpeg": ([picture("JPEG", (2000, 2000))], {}),
    "DecodePaddedRaw": ([b"", HUGE], {"out_type": FLOAT32}),
    "DecodePng": ([picture("PNG", (2000, 2000))], {}),
    "DecodeWav": ([sound()], {"desired_samples": HUGE}),
    "Diag": ([ROW[0]], {}),
    "DynamicStitch": ([[HUGE], [ONE]], {}),
    "Einsum": ([COLUMN, ROW], {"equation": "ab,cd->ad"}),
    "Fill": ([[HUGE], ONE], {}),
    "GatherV2": ([ROW, np.zeros(20_000, int), 0], {}),
    "LinSpace": ([ONE, ONE, HUGE], {}),
    "MatMul": ([COLUMN, ROW], {}),
    "MatrixDiagV3": ([[ONE], 0, HUGE, 1, ONE], {}),
    "NonMaxSuppressionV4": ([ROW[:, :4], [ONE], HUGE, 0.5, 0.0], {"pad_to_max_output_size": True}),
    "OneHot": ([0, HUGE, ONE, ONE], {}),
    "Pad": ([[ONE], [[0, HUGE]]], {}),
    "ParseTensor": ([b"\x08\x01\x12\x08\x12\x06\x08\x80\x80\x80\x80\x04"], {"out_type": FLOAT32}),
    "RaggedRange": ([0, HUGE, 1], {}),
    "RaggedTensorToTensor": ([[1, HUGE], [ONE], ONE, [0, 1]], RAGGED),
    "Range": ([0, HUGE, 1], {}),
    "Reshape": ([ROW[:0], [HUGE, 0]], {}),
    "ResizeBilinear": ([PIXEL, [HUGE, 1]], {}),
    "ScatterNd": ([[[0]], [ONE], [HUGE]], {}),
    "SparseCross": ([np.ones((1, 1000), np.int64)] * 9, CROSS),
    "SparseFillEmptyRows": ([NO_INDICES, ROW[0, :0], [HUGE, 1], ONE], {}),
    "SparseToDense": ([0, [HUGE], ONE, ONE], {}),
    "StatelessRandomUniform": ([[HUGE], [1, 2]], {}),
    "StaticRegexReplace": ([LONG_TEXT], {"pattern": b"", "rewrite": LONG_TEXT}),
    "StringJoin": ([LONG_TEXT] * 1000, {}),
    "StringNGrams": ([np.array([b"a"], object), [0, 1]], {"ngram_widths": (20_000,), **GRAMS}),
    "Substr": ([LONG_TEXT, np.ones(1000, int), np.full(1000, HUGE)], {}),
    "Tile": ([[ONE], [HUGE]], {}),
    "UnsortedSegmentSum": ([[ONE], [0], HUGE], {}),
}


@pytest.mark.parametrize("name", GREEDY)
def test_a_huge_result_is_refused_before_it_is_allocated(name):
    tracemalloc.start()
    try:
        with pytest.raises(fsio.ResourceExhaustedError, match="max_tensor_bytes"):
            run(name, *GREEDY[name])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * LIMIT


@pytest.mark.timeout(10)
def test_a_pattern_that_would_backtrack_for_ever_just_fails_to_match():
    assert not run("RegexFullMatch", [LONG_TEXT, b"(a+)+b"])


@pytest.mark.parametrize(
    ("module", "name", "attributes"),
    [
        ("re2", "StaticRegexFullMatch", {"pattern": b"never compiled before"}),
        ("siphash24", "StringToHashBucketStrong", {"num_buckets": 2, "key": (1, 2)}),
    ],
)
def test_a_missing_library_names_its_extra(monkeypatch, module, name, attributes):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(fsio.FailedPreconditionError, match=r"fsio-checkpoint\[text\]"):
        run(name, [b"a"], attributes)


def test_a_text_encoding_cannot_name_another_codec():
    with pytest.raises(fsio.UnimplementedError, match="unicode_escape"):
        run("UnicodeDecode", [b"x"], {"input_encoding": "unicode_escape"})


def table_from(path, folder):
    table = run("HashTableV2", [], {"key_dtype": STRING, "value_dtype": np.dtype(np.int64)})
    fill = registry.OPS["InitializeTableFromTextFileV2"].bind({"key_index": -2, "value_index": -1})
    with budgets.Run(Policy(), Sandbox(str(folder))):
        fill(table, np.array(bytes(path), object))
    return table


def test_a_vocabulary_is_read_only_from_the_models_folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "words").write_text("one\ntwo\n")
    assert table_from(tmp_path / "words", tmp_path).entries == {b"one": 0, b"two": 1}
    with pytest.raises(fsio.PermissionDeniedError):
        table_from(tmp_path / "words", tmp_path / "model")


def test_a_gap_in_a_vocabulary_is_reported_with_its_file_and_line(tmp_path):
    (tmp_path / "words").write_text("one\n\ntwo\n")
    with pytest.raises(fsio.InvalidArgumentError, match="words: line 2 is empty"):
        table_from(tmp_path / "words", tmp_path)


@st.composite
def damaged(draw, original):
    data = bytearray(original)
    for _ in range(draw(st.integers(0, 4))):
        data[draw(st.integers(0, len(data) - 1))] = draw(st.integers(0, 255))
    return bytes(data[: draw(st.just(len(data)) | st.integers(0, len(data)))])


@given(damaged(sound()))
def test_a_damaged_wav_file_gives_audio_or_a_typed_error(contents):
    with contextlib.suppress(fsio.Error):
        audio, _ = run("DecodeWav", [contents])
        assert audio.size * 2 <= len(contents)
        assert np.abs(audio).max(initial=0) <= 1


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP"])
@given(st.data())
def test_a_damaged_image_gives_pixels_or_a_typed_error(kind, data):
    contents = data.draw(damaged(picture(kind, (5, 4))))
    with contextlib.suppress(fsio.Error):
        assert run("DecodeImage", [contents], {"channels": 3}).shape[-1] == 3


@given(st.lists(st.text('ab,"é ', max_size=5), min_size=2, max_size=4))
def test_csv_fields_are_read_as_the_standard_library_wrote_them(fields):
    csv.writer(line := io.StringIO(), lineterminator="").writerow(fields)
    columns = run("DecodeCSV", [line.getvalue().encode(), *[b""] * len(fields)])
    assert [column.item().decode() for column in columns] == fields


@given(st.lists(st.binary(max_size=3) | st.text(max_size=90).map(str.encode)).map(b"".join))
def test_malformed_utf8_is_replaced_as_the_standard_library_does(data):
    _, points = run("UnicodeDecode", [data], {"input_encoding": "UTF-8"})
    assert "".join(map(chr, points)) == data.decode(errors="replace")
