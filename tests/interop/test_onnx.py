"""Models that the `onnx` package writes and reads."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsio import checkpoint

onnx = pytest.importorskip("onnx")
NUMBERS = [n for n in onnx.TensorProto.DataType.values() if n not in (0, onnx.TensorProto.STRING)]


def save(path, tensors, sparse=(), **options):
    graph = onnx.helper.make_graph([], "g", [], [], tensors, sparse_initializer=sparse)
    model = onnx.helper.make_model(graph, producer_name="tests")
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    onnx.save(model, path, **options)
    return path


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 5), max_size=3), st.sampled_from(["raw", "typed", "one", "each"]))
def test_every_type_in_every_place(tmp_path_factory, shape, place):
    tensors, values = [], np.random.default_rng(0).uniform(-100, 100, shape)
    for number in NUMBERS:
        with np.errstate(all="ignore"):
            array = np.asarray(values).astype(onnx.helper.tensor_dtype_to_np_dtype(number))
        if place == "typed":
            tensors.append(onnx.helper.make_tensor(f"t{number}", number, shape, array.ravel()))
        else:
            tensors.append(onnx.numpy_helper.from_array(array, f"t{number}"))
    expected = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}
    path = save(
        tmp_path_factory.mktemp("onnx") / "m.onnx",
        tensors,
        save_as_external_data=place in ("one", "each"),
        all_tensors_to_one_file=place == "one",
        size_threshold=0,
    )
    loaded = checkpoint.load(path)
    assert list(loaded) == list(expected)
    for name, array in expected.items():
        found = loaded[name]
        assert (found.dtype, found.shape) == (array.dtype, array.shape)
        assert found.tobytes() == array.tobytes()


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_strings_sparse_tensors_and_metadata(tmp_path, indices):
    tensor = onnx.numpy_helper.from_array
    parts = tensor(np.float32([7, 8]), "sparse"), tensor(np.int64(indices))
    words = tensor(np.array(["é", ""], object), "words")
    path = save(tmp_path / "m.onnx", [words], [onnx.helper.make_sparse_tensor(*parts, [2, 3])])
    with checkpoint.open(path) as reader:
        assert reader.metadata == {"producer_name": "tests", "labels": "a,b"}
        assert reader.read("words").tolist() == ["é".encode(), b""]
        assert reader.read("sparse").tolist() == [[0, 7, 0], [0, 0, 8]]
